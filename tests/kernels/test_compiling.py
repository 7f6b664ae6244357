"""Compiles, without a GPU, whatever each operation launches for Qwen3-8B and Qwen3-30B-A3B."""

import functools
import importlib
import pkgutil
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton
from torch.utils._pytree import tree_map_only
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import make_launcher
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

import longstride_kernels
from longstride.config import MAX_LOGIT_BIAS, MAX_LOGPROBS, MAX_TREE_NODES
from longstride.layers.attention.delta_state import DeltaStateSpec
from longstride.layers.kv_pool import PoolSize
from longstride_kernels.attention.rope import QKNorm
from longstride_kernels.elementwise.block_conv import ConvCoefficients
from longstride_kernels.elementwise.combine import SharedGate, SplitK
from longstride_kernels.gemm.fp8 import Fp8Tensor
from longstride_kernels.moe.route import Routes
from longstride_kernels.operation import Operation
from longstride_kernels.pdl import pdl_options
from longstride_kernels.sampling.logit_bias import LogitBiases
from longstride_kernels.sampling.penalties import Penalties
from longstride_kernels.speculation.expand_frontier import Frontier
from longstride_kernels.speculation.select_candidates import Codebooks
from longstride_kernels.tables import BRANCHES, MAX_RUN
from tests.kernels.builders import (
    empty_accepted,
    empty_batch,
    empty_guesses,
    empty_lattice,
    empty_proposals,
    empty_trees,
    full,
    make_entries,
    make_requests,
)
from tests.kernels.delta.layer import random_projection, random_weights, split_projection

SHARED_KB = {80: 163, 89: 99, 90: 227}  # the most shared memory that a block can have
NUM_SMS = {80: 108, 89: 142, 90: 132}
NUM_LAYERS, HIDDEN, INTERMEDIATE, VOCAB_SIZE = 36, 4096, 12288, 151936
NUM_HEADS, NUM_KV_HEADS, HEAD_DIM = 32, 8, 128
NUM_ENTRIES, NUM_REQUESTS, NUM_TOKENS, PREFILL_TOKENS = 256, 272, 64, 4096
NUM_EXPERTS, TOP_K, MOE_HIDDEN, MOE_INTERMEDIATE = 128, 8, 2048, 768


def operations():
    """Return every Operation in the package, by name."""
    names = [
        module.name
        for module in pkgutil.walk_packages(longstride_kernels.__path__, "longstride_kernels.")
    ]
    modules = [importlib.import_module(name) for name in names]
    return {n: v for m in modules for n, v in vars(m).items() if isinstance(v, Operation)}


def empty(*shape, dtype=torch.bfloat16):
    """Return a tensor whose memory is never touched, so that its size costs nothing."""
    return torch.empty(shape, dtype=dtype)


def fp8(*shape, group=0):
    num_groups = shape[-1] // group if group else 1
    scales = empty(*shape[:-2], num_groups, shape[-2], dtype=torch.float32).mT
    return Fp8Tensor(empty(*shape, dtype=torch.uint8), scales, group, torch.bfloat16)


def expert_args(num_tokens, gated, group=None):
    routes = Routes(
        full(NUM_EXPERTS),
        full(NUM_EXPERTS, num_tokens),
        empty(num_tokens, TOP_K, dtype=torch.float32),
    )
    x = (num_tokens, MOE_HIDDEN) if gated else (num_tokens * TOP_K, MOE_INTERMEDIATE)
    weight = NUM_EXPERTS, 2 * MOE_INTERMEDIATE if gated else MOE_HIDDEN, x[1]
    if group is None:
        return empty(*x), empty(*weight), routes, gated
    return fp8(*x), fp8(*weight, group=group), routes, gated


@functools.cache
def calls():
    """Return, for each operation, the arguments of the calls that the workers make."""
    requests = make_requests(NUM_REQUESTS, max_len=1024)
    entries = make_entries([], [], size=NUM_ENTRIES)
    proposals = empty_proposals(NUM_ENTRIES, MAX_TREE_NODES)
    trees = empty_trees(NUM_TOKENS, NUM_ENTRIES, MAX_TREE_NODES)
    batch = empty_batch(entries.future_indices, NUM_TOKENS, trees.ancestry[:, :, 1:])
    accepted, paths = empty_accepted(NUM_ENTRIES), full(NUM_ENTRIES, MAX_RUN)
    lattice, guesses = empty_lattice(8, 47), empty_guesses(NUM_REQUESTS)
    hidden, features = empty(NUM_TOKENS, HIDDEN), empty(NUM_TOKENS, 5 * HIDDEN)
    kv_shape = 2, 64, NUM_KV_HEADS
    floats = functools.partial(empty, dtype=torch.float32)
    logits, per_row = floats(NUM_TOKENS, VOCAB_SIZE), full(NUM_TOKENS)
    qk_norm = QKNorm(empty(HEAD_DIM), empty(HEAD_DIM), 1e-6)
    biases = LogitBiases(
        full(NUM_REQUESTS, MAX_LOGIT_BIAS), floats(NUM_REQUESTS, MAX_LOGIT_BIAS), full(NUM_REQUESTS)
    )
    conv = ConvCoefficients(empty(2, 2, HIDDEN), SplitK(empty(NUM_TOKENS, 4, HIDDEN // 4)), 8)
    codebooks = Codebooks(empty(VOCAB_SIZE, 256), empty(VOCAB_SIZE, 256))
    candidates = full(8 * 3, BRANCHES), floats(8 * 3, BRANCHES)
    penalties = Penalties(full(NUM_REQUESTS), *floats(3, NUM_REQUESTS))

    def attention_args(
        num_tokens=NUM_TOKENS, head_dim=HEAD_DIM, dtype=torch.bfloat16, window=0, causal=True
    ):
        q = empty(num_tokens, NUM_HEADS, head_dim, dtype=dtype)
        kv_cache = empty(*kv_shape, head_dim, dtype=dtype)
        return q, kv_cache, batch, requests, window, causal

    def gated_attention_args(num_tokens):
        q = empty(num_tokens, 24, 256)
        return q, empty(2, 64, 4, 256), batch, requests, 0, True, q

    def frontier_args(num_nodes, width, features):
        ancestry = empty(8, num_nodes, 17, dtype=torch.int8)
        frontier = Frontier(full(8, num_nodes), floats(8, num_nodes), ancestry, features)
        tokens, scores = full(8 * num_nodes, BRANCHES), floats(8 * num_nodes, BRANCHES)
        return lattice, frontier, tokens, scores, width

    delta = DeltaStateSpec(16, 48, 128, 128, 4, torch.bfloat16)
    delta_layers = delta.allocate(1, PoolSize(48, NUM_TOKENS, 0, 2, 2), requests).state
    delta_inputs = split_projection(delta, random_projection(delta, NUM_TOKENS))
    delta_weights = random_weights(delta)
    narrow = DeltaStateSpec(16, 48, 16, 128, 4, torch.bfloat16)  # Its keys need no inner loop.
    narrow_state = narrow.allocate(1, PoolSize(48, NUM_TOKENS, 0, 2, 2), requests).state.layer(0)
    delta_state, z = delta_layers.layer(0), delta_inputs.z

    return {
        "commit_state": [(delta_layers, batch, accepted, paths, 48)],
        "delta_conv": [(delta_inputs, delta_weights, delta_state, batch, 48)],
        "delta_prefill": [(z, delta_state.nodes, delta_weights, delta_state, batch)],
        "delta_step": [(delta_inputs, delta_weights, delta_state, batch, 48)],
        "delta_tree": [
            (z, z, delta_weights, state, batch, 48) for state in (delta_state, narrow_state)
        ],
        "accept": [
            (requests, entries, trees, per_row, accepted, paths, simulated_len, lossy_flags)
            for simulated_len, lossy_flags in [(0, None), (0, per_row), (1, None), (3, None)]
        ],
        "apply_logit_bias": [(logits, requests, trees, biases)],
        "add_rms_norm": [
            (hidden, None, empty(HIDDEN), 1e-6),
            (SplitK(empty(NUM_TOKENS, 2, HIDDEN)), hidden, empty(HIDDEN), 1e-6, True),
            (hidden, hidden, empty(HIDDEN), 1e-6, False, True),
        ],
        "advance": [(requests, entries, accepted)],
        "paged_attention": [
            *(attention_args(num_tokens) for num_tokens in (NUM_TOKENS, 256, PREFILL_TOKENS)),
            attention_args(head_dim=64, window=2048, causal=False),
            *map(gated_attention_args, (1, 16, NUM_TOKENS, PREFILL_TOKENS)),
            attention_args(head_dim=256, dtype=torch.float32),
        ],
        "gumbel_topk": [
            (logits, requests, per_row, per_row, 1),
            (logits, requests, per_row, per_row, triton.next_power_of_2(MAX_LOGPROBS)),
            (empty(NUM_TOKENS, VOCAB_SIZE), requests, per_row, per_row, BRANCHES, full(VOCAB_SIZE)),
        ],
        "combine": [
            (empty(NUM_TOKENS, TOP_K, MOE_HIDDEN), torch.bfloat16, floats(NUM_TOKENS, TOP_K), True),
            (
                empty(NUM_TOKENS, TOP_K + 1, HIDDEN),
                torch.bfloat16,
                floats(NUM_TOKENS, TOP_K),
                True,
                SharedGate(hidden, empty(1, HIDDEN)),
            ),
        ],
        "commit_kv": [
            (empty(NUM_LAYERS, *kv_shape, HEAD_DIM), requests, batch, accepted, paths, 8)
        ],
        "convolve_input": [(hidden, conv, True)],
        "convolve_add_rms_norm": [
            (SplitK(empty(NUM_TOKENS, 2, HIDDEN)), conv, hidden, empty(HIDDEN), 1e-6)
        ],
        "select_candidates": [
            (lattice, full(8), *candidates, SplitK(empty(8, 3, 4, 256)), codebooks, BRANCHES)
        ],
        "expand_frontier": [frontier_args(1, 8, empty(8, 1, HIDDEN)), frontier_args(16, 16, None)],
        "expert_linear": [
            expert_args(1, True),
            expert_args(PREFILL_TOKENS, False),
            expert_args(128, True, 128),
        ],
        "apply_bitmask": [(logits, trees, full(4, 2 + VOCAB_SIZE // 32))],
        "merge_suffix": [(lattice, entries, guesses, 15)],
        "grow_trees": [(lattice, requests, entries, proposals, 15, BRANCHES, MAX_RUN)],
        "prepare_inputs": [
            (requests, batch, trees.chunk_starts, trees.chunk_lens, NUM_TOKENS, maybe_trees, 48)
            for maybe_trees in (trees, None)
        ],
        "match_suffixes": [(requests, entries, guesses, 8, 512)],
        "gather_hidden": [(features, batch, trees, accepted, paths, features)],
        "lossy_accept": [(logits, requests, trees, per_row, 0.5, 0.5)],
        "apply_penalties": [(logits, requests, entries, trees, penalties, full(8, VOCAB_SIZE))],
        "gemm": [
            (empty(16, INTERMEDIATE), empty(HIDDEN, INTERMEDIATE), None, "split_k"),
            (
                empty(NUM_TOKENS, HIDDEN),
                empty((NUM_HEADS + 2 * NUM_KV_HEADS) * HEAD_DIM, HIDDEN),
                None,
                "qkv",
            ),
            *(
                (empty(num_tokens, HIDDEN), empty(2 * INTERMEDIATE, HIDDEN), None, "silu_mul")
                for num_tokens in (1, 128)
            ),
            (empty(128, 5120), empty(2 * 17408, 5120), None, "silu_mul"),
            (fp8(1, INTERMEDIATE), fp8(HIDDEN, INTERMEDIATE, group=128), empty(HIDDEN)),
            (fp8(PREFILL_TOKENS, HIDDEN), fp8(2 * INTERMEDIATE, HIDDEN), None, "silu_mul"),
            (
                fp8(PREFILL_TOKENS, INTERMEDIATE),
                fp8(HIDDEN, INTERMEDIATE, group=128),
                None,
                "split_k",
            ),
        ],
        "quantize_rows": [(empty(NUM_TOKENS, INTERMEDIATE),)],
        "rope_and_store": [
            (
                empty(NUM_TOKENS, num_heads * HEAD_DIM),
                empty(*kv_shape, HEAD_DIM),
                batch,
                floats(1024, HEAD_DIM),
                qk_norm,
            )
            for num_heads in (NUM_HEADS + 2 * NUM_KV_HEADS, 2 * NUM_KV_HEADS)
        ]
        + [
            (
                SplitK(empty(NUM_TOKENS, 2, 56 * 256)),
                empty(2, 64, 4, 256),
                batch,
                floats(1024, 64),
                QKNorm(empty(256), empty(256), 1e-6, zero_centered=True),
                True,
            )
        ],
        "route": [
            (empty(num_tokens, NUM_EXPERTS), TOP_K, full(num_tokens), True)
            for num_tokens in (1, PREFILL_TOKENS)
        ],
        "silu_mul": [(empty(NUM_TOKENS, 2 * INTERMEDIATE),)],
        "validate_trees": [(requests, entries, proposals, trees, VOCAB_SIZE, MAX_RUN)],
        "apply_top_k_top_p": [(logits, requests, per_row)],
    }


def pretend_card(monkeypatch, capability):
    """Return a function that makes a CPU tensor tell launchers that it is on such a card."""

    class OnCard(torch.Tensor):
        # Launchers cache what they learn about a device, so each card has its own index.
        device, is_cuda = torch.device("cuda", capability), True

    card = SimpleNamespace(multi_processor_count=NUM_SMS[capability])
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: divmod(capability, 10))
    return lambda tensor: tensor.as_subclass(OnCard)


def compile_launch(function, target, args, kwargs):
    """Compile a launch as `JITFunction.run` does, up to the point where it needs a driver."""
    backend = make_backend(target)
    bind = create_function_from_signature(function.signature, function.params, backend)
    options, *source = function._pack_args(backend, kwargs, *bind(*args, **kwargs))
    kernel = triton.compile(ASTSource(function, *source), target, vars(options))
    # This refuses arguments that would compile, but that a launch could not pass.
    make_launcher({}, kernel.src.signature, getattr(kernel.metadata, "tensordesc_meta", None))
    return kernel


@pytest.mark.parametrize("name", operations())
@pytest.mark.parametrize("capability", SHARED_KB, ids="sm{}".format)
def test_kernels_compile_within_shared_memory(monkeypatch, capability, name):
    target, kernels = GPUTarget("cuda", capability, 32), []

    def run(function, *args, grid, warmup, **kwargs):
        kernels.append(compile_launch(function, target, args, kwargs))

    monkeypatch.setattr(JITFunction, "run", run)
    for args in tree_map_only(torch.Tensor, pretend_card(monkeypatch, capability), calls()[name]):
        operations()[name].kernel(*args)
    assert kernels
    for kernel in kernels:
        assert kernel.asm["cubin"]
        # Pipelining a loop that holds the PDL wait would move its loads to before that wait.
        before_wait, wait, _ = kernel.asm["ptx"].partition("griddepcontrol.wait")
        assert not (wait and "cp.async" in before_wait), kernel.name
        assert kernel.metadata.shared <= SHARED_KB[capability] * 1024, kernel.name


def test_a_newer_card_with_little_shared_memory_gets_the_tiles_of_sm89(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (12, 0))
    assert not any(pdl_options(torch.device("cuda", 120)).values())


def test_every_operation_is_compared_with_its_reference():
    source = "".join(path.read_text() for path in Path(__file__).parent.rglob("test_*.py"))
    assert set(operations()) <= set(re.findall(r"\bcompare\(\s*(\w+),", source))
