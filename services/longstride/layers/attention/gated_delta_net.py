"""Gated DeltaNet: linear attention over a recurrent state, which delta_state.py keeps."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from longstride.layers.args import LayerArgs
from longstride.layers.attention.base import Attention, AttentionConfig
from longstride.layers.attention.delta_state import DeltaStateSpec, gated_delta_rule
from longstride.layers.forward_batch import ForwardBatch
from longstride.layers.linear import ColumnParallelLinear, RowParallelLinear
from longstride.layers.rotary import RopeConfig
from longstride.weights.sharding import Shard, check_whole_groups, scale_span, split_key_heads
from longstride_kernels.delta.tables import DeltaInputs, DeltaWeights
from longstride_kernels.elementwise.combine import GemmOutput, reduce_split_k
from longstride_kernels.gemm.fp8 import Matrix

# The least and the most of each setting, in the order of GatedDeltaNetConfig's fields.
_SIZES = {
    "linear_num_key_heads": (1, 1024),
    "linear_num_value_heads": (1, 1024),
    "linear_key_head_dim": (1, 128),
    "linear_value_head_dim": (1, 128),
    "linear_conv_kernel_dim": (2, 4),
}


@dataclass(frozen=True)
class GatedDeltaNetConfig(AttentionConfig):
    module_name = "linear_attn"
    is_recurrent = True

    num_key_heads: int
    num_value_heads: int  # Adjacent ones share a key head.
    key_dim: int
    value_dim: int
    conv_width: int
    # Whether the checkpoint has in_proj_qkvz and in_proj_ba, whose rows go key head by key head.
    grouped_by_key_head: bool = False

    def build(self, args: LayerArgs) -> "GatedDeltaNet":
        return GatedDeltaNet(self, args)


def read_config(hf_config: Any, rope: RopeConfig) -> GatedDeltaNetConfig:
    sizes: list[Any] = [getattr(hf_config, key, None) for key in _SIZES]
    for (key, (least, most)), size in zip(_SIZES.items(), sizes, strict=True):
        if type(size) is not int or not least <= size <= most:
            raise ValueError(f"linear_attention needs {key}, as an integer from {least} to {most}")
    config = GatedDeltaNetConfig(*sizes)
    if config.num_value_heads % config.num_key_heads:
        raise ValueError("linear_num_key_heads must divide linear_num_value_heads")
    if (gate := getattr(hf_config, "output_gate_type", None)) not in (None, "swish", "silu"):
        raise ValueError(f"output_gate_type is {gate!r}; only swish is supported")
    return config


class GatedDeltaNet(Attention):
    """Tensor parallelism divides the key heads. Parameters are named as in transformers.

    One GEMM gives q, k, v, z, b and a, in that order. If the layer is quantized, b and a have a
    GEMM of their own, which stays in 16 bits.
    """

    float32_parameters = ("A_log", "dt_bias", "norm.weight")

    def __init__(self, config: GatedDeltaNetConfig, args: LayerArgs) -> None:
        super().__init__()
        self.config, self.index, self.eps = config, args.index, args.rms_norm_eps
        self.key_heads = split_key_heads(config.num_key_heads, args.tp.rank, args.tp.size)
        self.group = config.num_value_heads // config.num_key_heads  # value heads a key head
        self.value_heads = scale_span(self.key_heads, self.group)
        values = scale_span(self.value_heads, config.value_dim)
        check_whole_groups(values, args.group_size, args.tp.size)
        num_channels, num_heads = self._conv_channels().size, len(self.value_heads)
        self.activation_size = 8 * max(args.hidden_size, num_channels)
        self._qkv_and_z_ends = [num_channels, num_channels + len(values)]

        qkvz, ba = self._projections()
        method = args.linear_method(f"linear_attn.{part}" for part in qkvz)
        parts = qkvz if method else qkvz | ba
        self.in_proj = ColumnParallelLinear(args.hidden_size, parts, method=method)
        self.ba_proj = ColumnParallelLinear(args.hidden_size, ba) if method else None
        method = args.linear_method(["linear_attn.out_proj"])
        self.out_proj = RowParallelLinear(values, args.hidden_size, method=method)
        taps = torch.empty(config.conv_width, num_channels)  # The kernels read a tap at a time.
        self.conv1d = nn.ParameterDict({"weight": taps.T[:, None]})
        self.A_log = nn.Parameter(torch.empty(num_heads))
        self.dt_bias = nn.Parameter(torch.empty(num_heads))
        self.norm = nn.ParameterDict({"weight": torch.empty(config.value_dim)})

    def shards(self) -> dict[str, Shard]:
        heads = Shard((self.value_heads,))
        return {"conv1d.weight": self._conv_channels(), "A_log": heads, "dt_bias": heads}

    def cache_spec(self, dtype: torch.dtype) -> DeltaStateSpec:
        config, heads = self.config, (len(self.key_heads), len(self.value_heads))
        return DeltaStateSpec(*heads, config.key_dim, config.value_dim, config.conv_width, dtype)

    def forward(self, x: Matrix, batch: ForwardBatch) -> GemmOutput:
        conv = self.conv1d["weight"][:, 0]
        weights = DeltaWeights(conv, self.A_log, self.dt_bias, self.norm["weight"], self.eps)
        spec, inputs = self.cache_spec(conv.dtype), self._project(x)
        output = gated_delta_rule(spec, self.index, inputs, weights, batch)
        return self.out_proj.forward_split_k(output)

    def _project(self, x: Matrix) -> DeltaInputs:
        ba = self.ba_proj(x) if self.ba_proj else None
        projected = reduce_split_k(self.in_proj.forward_split_k(x, "qkv"))
        qkv, z, rest = projected.tensor_split(self._qkv_and_z_ends, dim=-1)
        return DeltaInputs(qkv, z, *(rest if ba is None else ba).chunk(2, dim=-1))

    def _projections(self) -> tuple[dict[str, Shard], dict[str, Shard]]:
        """Return this rank's rows of the matrices that give q, k, v and z, and b and a."""
        key_dim, values = self.config.key_dim, self.group * self.config.value_dim
        if self.config.grouped_by_key_head:
            qkvz = self._grouped_rows(key_dim, key_dim, values, values)
            ba = self._grouped_rows(self.group, self.group)
            return {"in_proj_qkvz": qkvz}, {"in_proj_ba": ba}
        qkvz_parts = {"in_proj_qkv": self._conv_channels(), "in_proj_z": self._stacked_rows(values)}
        return qkvz_parts, dict.fromkeys(("in_proj_b", "in_proj_a"), self._stacked_rows(self.group))

    def _conv_channels(self) -> Shard:
        key_dim = self.config.key_dim
        return self._stacked_rows(key_dim, key_dim, self.group * self.config.value_dim)

    def _stacked_rows(self, *sizes: int) -> Shard:
        """Select this rank's rows of parts that lie end to end, with `sizes` rows a key head."""
        spans = []
        for part, size in enumerate(sizes):
            start = self.config.num_key_heads * sum(sizes[:part]) + self.key_heads.start * size
            spans.append(range(start, start + len(self.key_heads) * size))
        return Shard(tuple(spans))

    def _grouped_rows(self, *sizes: int) -> Shard:
        """Select the same rows, in the same order, where each key head's parts lie together."""
        spans = []
        for part, size in enumerate(sizes):
            starts = (head * sum(sizes) + sum(sizes[:part]) for head in self.key_heads)
            spans += [range(start, start + size) for start in starts]
        return Shard(tuple(spans))
