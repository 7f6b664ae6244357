import pytest
import torch
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as qwen

from longstride.layers.args import LayerArgs
from longstride.layers.moe import MoEConfig
from longstride.layers.parallel import TensorParallel
from longstride.models.loader import expert_stacks, held_weights, unstack_experts
from longstride.weights.quantization.fp8 import Fp8Config

HIDDEN, WIDTH, BLOCK = 32, 64, (32, 32)


def build(shared_width, quantization, rank=0, tp_size=1):
    args = LayerArgs(0, "", HIDDEN, 1e-6, quantization, TensorParallel(rank, tp_size))
    return MoEConfig(5, 2, WIDTH, True, shared_width).build(args).requires_grad_(False)


@pytest.mark.parametrize("tp_size", [1, 2])
@pytest.mark.parametrize(
    ("shared_width", "quantization", "is_stacked"),
    [
        (WIDTH, None, True),
        (96, None, False),
        (WIDTH, Fp8Config(block=BLOCK), True),
        (WIDTH, Fp8Config(block=BLOCK, ignored=r"mlp\.shared_expert\."), False),
    ],
    ids=["stacked", "wider", "fp8", "only-routed-in-fp8"],
)
def test_a_shared_expert_matches_transformers(shared_width, quantization, is_stacked, tp_size):
    torch.manual_seed(0)
    hf_config = qwen.Qwen3_5MoeTextConfig(
        hidden_size=HIDDEN, num_experts=5, num_experts_per_tok=2, moe_intermediate_size=WIDTH,
        shared_expert_intermediate_size=shared_width,
    )  # fmt: skip
    theirs = qwen.Qwen3_5MoeSparseMoeBlock(hf_config)
    for parameter in theirs.parameters():  # FP8 holds these values exactly.
        parameter.data = torch.randn_like(parameter).sign() / 4
    theirs.gate.weight.data.normal_(0, 0.2)
    whole, stored = build(shared_width, quantization), theirs.state_dict()
    assert whole.stacks_shared_expert == is_stacked
    assert (whole.experts.down_proj.format is None) == (quantization is None)
    assert all(stack.shape == stored[key].shape for key, stack in expert_stacks(whole).items())

    tensors, x = unstack_experts(whole, stored), torch.randn(2, 7, HIDDEN)
    ranks = [build(shared_width, quantization, rank, tp_size) for rank in range(tp_size)]
    for moe in ranks:
        held = held_weights(moe)
        assert held.keys() == tensors.keys()
        for key, (view, shard) in held.items():
            shard.extract(view, tensors[key])
    torch.testing.assert_close(sum(moe(x, None) for moe in ranks), theirs(x), atol=1e-4, rtol=1e-4)
