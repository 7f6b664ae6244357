"""Which part of a model each rank holds, and which models cannot be split."""

import os
from unittest.mock import Mock, patch

import pytest
import torch

from longstride.errors import SetupError
from longstride.layers.parallel import TensorParallel
from longstride.models.loader import (
    checkpoint_views,
    held_weights,
    load_weights,
    size_in_bytes,
)
from longstride.models.registry import build_model, read_model_config
from tests.support.fp8_models import MOE, QWEN
from tests.support.hybrid_models import hybrid_config
from tests.support.tiny_models import TINY_CONFIG


def shape(family="llama", **settings):
    return read_model_config(TINY_CONFIG | {"model_type": family} | settings, "model")


def shards(whole, count):
    return [build_model(whole, TensorParallel(rank, count)) for rank in range(count)]


def held_indices(layer):
    """The rows or columns of each of a checkpoint's tensors that a rank holds, in its order."""
    return {
        key: torch.tensor([index for span in shard.spans for index in span])
        for key, (_, shard) in held_weights(layer).items()
    }


@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (15, 5), (32, 8), (28, 4), (8, 1), (5, 5)])
def test_every_head_and_column_has_one_rank_and_every_head_its_keys(heads, kv_heads):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": 2}
    whole = shape(
        "qwen2", **sizes, hidden_size=2 * heads, intermediate_size=1000, num_hidden_layers=1
    )
    for count in range(1, heads + 1):
        all_queries, all_columns = [], []
        for model in shards(whole, count):
            held = held_indices(model.layers[0])
            queries, keys = (held[f"self_attn.{part}_proj.bias"][::2] // 2 for part in "qk")
            used = keys.repeat_interleave(len(queries) // len(keys))
            assert len(queries) and used.equal(queries // (heads // kv_heads))
            all_queries += queries.tolist()
            all_columns += held["mlp.down_proj.weight"].tolist()
        assert (all_queries, all_columns) == (list(range(heads)), list(range(1000)))


def test_the_shards_together_are_hardly_larger_than_the_model():
    whole = shape(hidden_size=256, intermediate_size=1024)
    (alone,), (first, second) = (
        [size_in_bytes(each, torch.float32) for each in shards(whole, count)] for count in (1, 2)
    )
    assert first - second == 2 * whole.vocab_size * whole.hidden_size * 4
    assert first + second == pytest.approx(alone, rel=0.002)


def test_random_weights_route_alike_on_every_rank():
    routers = []
    for model in shards(shape("qwen3_moe", **MOE), 2):
        load_weights(model, None, "model", torch.device("cpu"), torch.float32)
        routers.append(dict(checkpoint_views(model))["layers.3.mlp.gate.weight"])
    assert routers[0].any() and routers[0].equal(routers[1])


def test_the_environment_cannot_move_nccl_off_loopback():
    theirs = {"NCCL_COMM_ID": "127.0.0.1:1", "NCCL_SOCKET_IFNAME": "eth0", "NCCL_NET": "IB"}
    with patch.dict(os.environ, theirs), patch("longstride.layers.parallel.dist", Mock()):
        TensorParallel(0, 2).join(0, torch.device("cuda", 0))
        assert [os.environ.get(name) for name in theirs] == [None, "=lo", "Socket"]


@pytest.mark.parametrize(
    ("count", "settings", "cause"),
    [
        (5, {}, "it has only 4 attention heads"),
        (
            2,
            {"quantization_config": QWEN},
            "its heads would part inside a quantization block of 32",
        ),
        (
            3,
            {"quantization_config": QWEN, "head_dim": 32},
            "width 48 has only 2 quantization blocks",
        ),
    ],
)
def test_a_split_that_cannot_be_made_is_refused(count, settings, cause):
    with pytest.raises(SetupError, match=f"--tp {count} cannot split this model: .*{cause}"):
        shards(shape(**settings), count)


@pytest.mark.parametrize(
    ("count", "settings", "cause"),
    [
        (3, {}, "it has only 2 linear attention key heads"),
        (2, {"quantization_config": QWEN, "linear_value_head_dim": 16}, "inside a quantization"),
    ],
)
def test_a_split_of_deltanet_that_cannot_be_made_is_refused(count, settings, cause):
    with pytest.raises(SetupError, match=f"--tp {count} cannot split this model: .*{cause}"):
        shards(read_model_config(hybrid_config(**settings), "model"), count)
