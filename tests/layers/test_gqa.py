import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from longstride.layers.args import LayerArgs
from longstride.layers.attention.gqa import GQAConfig
from longstride.layers.forward_batch import DenseBatch
from longstride.layers.parallel import NO_TP
from longstride.layers.rotary import RopeConfig, RopeTables
from longstride.models.loader import held_weights


@pytest.mark.parametrize("length", [1, 9])
def test_gates_partial_rope_and_zero_centered_norms_match_transformers(length):
    torch.manual_seed(0)
    hf_config = qwen.Qwen3_5TextConfig(
        hidden_size=24, num_attention_heads=6, num_key_value_heads=2, head_dim=32
    )
    hf_config._attn_implementation = "sdpa"
    theirs, rotary = qwen.Qwen3_5Attention(hf_config, 0), qwen.Qwen3_5TextRotaryEmbedding(hf_config)
    rope = RopeConfig(tuple(rotary.inv_freq.tolist()))
    assert len(rope.inv_freq) == 4
    config = GQAConfig(6, 2, 32, rope, qk_norm=True, output_gate=True)
    ours = config.build(LayerArgs(0, "", 24, 1e-6, None, NO_TP, zero_centered_norms=True))
    for key, (view, _) in held_weights(ours).items():
        view.copy_(theirs.get_parameter(key).data.normal_(0, 0.3))

    x, positions = torch.randn(2, length, 24), torch.arange(5, 5 + length)
    expected, _ = theirs(x, rotary(x, positions.expand(3, 2, -1)), None)
    out = ours(x, DenseBatch(RopeTables(16, x.device), positions))
    torch.testing.assert_close(out, expected, atol=1e-5, rtol=1e-4)
