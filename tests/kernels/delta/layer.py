"""Random DeltaNet layers, and the plain recurrence that their operations must agree with."""

import torch
import torch.nn.functional as F

from longstride.layers.attention.delta_state import DeltaStateSpec
from longstride.layers.kv_pool import PoolSize
from longstride_kernels.delta.tables import DeltaInputs, DeltaWeights
from tests.kernels.builders import NUM_ENTRIES

SMALL = 2, 6, 16, 24, 4  # key heads, value heads, their dimensions, and the convolution's width
QWEN = 1, 3, 128, 128, 4
NUM_SNAPSHOTS = 8


def random_weights(spec, device="cpu"):
    """Heads go from one that hardly forgets to one that forgets within a few tokens."""
    heads = spec.num_value_heads
    conv, norm = (
        torch.randn(spec.conv_width, spec.channels).T / 2,
        1 + torch.randn(spec.value_dim) / 4,
    )
    tensors = (
        conv.to(spec.dtype),
        torch.linspace(-7, 1, heads),
        torch.randn(heads),
        norm.to(spec.dtype),
    )
    return DeltaWeights(*(tensor.to(device) for tensor in tensors), 1e-6)


def projection_sizes(spec):
    return [spec.channels, spec.v_size, spec.num_value_heads, spec.num_value_heads]


def split_projection(spec, projected):
    return DeltaInputs(*projected.split(projection_sizes(spec), -1))


def random_projection(spec, num_tokens):
    return torch.randn(num_tokens, sum(projection_sizes(spec))).to(spec.dtype)


def random_layer(round, sizes, dtype, num_layers=1):
    """Return the inputs, weights and stacked states for a `builders.Round`."""
    spec = DeltaStateSpec(*sizes, dtype)
    size = PoolSize(round.scratch_start, round.num_tokens, 0, NUM_ENTRIES, NUM_SNAPSHOTS)
    state = spec.allocate(num_layers, size, round.requests).state
    for tensor in state.recurrent, state.conv, state.root_conv, state.node_inputs, *state.nodes:
        tensor.normal_()
    inputs = split_projection(spec, random_projection(spec, round.num_tokens))
    return inputs, random_weights(spec), state


def ask_for_snapshots(round, positions):
    """Entry i's snapshot is state NUM_ENTRIES + i."""
    round.batch.snapshot_positions[: len(positions)] = torch.tensor(positions)
    round.batch.snapshots[: len(positions)] = NUM_ENTRIES + torch.arange(len(positions))
    return round


def recurrence(recurrent, conv, inputs, weights, shape):
    """Run `inputs` token by token in float32. Return the outputs, and the two states after them."""
    history, outputs = torch.cat([conv, inputs.qkv]), []
    mixed = F.conv1d(history.float().T, weights.conv.float()[:, None], groups=shape.channels).T
    q, k, v = shape.split_heads(F.silu(mixed))
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(shape.group, 1) for x in (q / shape.key_dim**0.5, k))
    decay = (-weights.A_log.exp() * F.softplus(inputs.a.float() + weights.dt_bias)).exp()
    beta = inputs.b.float().sigmoid()
    for i in range(len(mixed)):
        recurrent = recurrent * decay[i, :, None, None]
        u = beta[i, :, None] * (v[i] - (recurrent * k[i, :, None]).sum(2))
        recurrent = recurrent + u[:, :, None] * k[i, :, None]
        outputs.append((recurrent * q[i, :, None]).sum(2))
    out = F.rms_norm(torch.stack(outputs), [shape.value_dim], weights.norm.float(), weights.eps)
    return out.flatten(1) * F.silu(inputs.z.float()), recurrent, history[-len(conv) :]


def follow(state, future_index, inputs, weights, rows):
    """Return `recurrence` from a request's states in one layer, over some rows of `inputs`."""
    before = state.recurrent[future_index], state.conv[future_index]
    return recurrence(*before, DeltaInputs(*(x[rows] for x in inputs)), weights, state.shape)


def assert_near(got, wanted, dtype):
    """Compare by the size of the whole, since a 16-bit product errs by that in every element."""
    tolerance = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}[dtype]
    assert (got.float() - wanted.float()).norm() <= tolerance * wanted.float().norm()
