"""Grouped-query attention over paged keys and values, full or within a sliding window."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from longstride.layers.args import LayerArgs
from longstride.layers.attention.base import Attention, AttentionConfig
from longstride.layers.forward_batch import (
    NARROW_NODES,
    DenseBatch,
    ForwardBatch,
    ForwardMode,
    PagedBatch,
)
from longstride.layers.kv_pool import Cache, CacheSpec, PoolSize
from longstride.layers.linear import ColumnParallelLinear, RowParallelLinear
from longstride.layers.rotary import RopeConfig
from longstride.weights.sharding import check_whole_groups, scale_span, split_heads
from longstride_kernels.attention.commit_kv import commit_kv
from longstride_kernels.attention.paged import paged_attention
from longstride_kernels.attention.rope import (
    QKNorm,
    make_rotation,
    rope_and_store,
    split_and_rotate,
)
from longstride_kernels.elementwise.combine import GemmOutput, reduce_split_k
from longstride_kernels.gemm.fp8 import Matrix
from longstride_kernels.tables import Accepted, Batch, Requests

# For training. cuDNN is left out, because it builds a new plan for every shape.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# The most rows of one entry, in the modes that limit them.
_MAX_QUERY_LENS = {ForwardMode.DECODE: 1, ForwardMode.VERIFY_NARROW: NARROW_NODES}


@dataclass(frozen=True)
class GQAConfig(AttentionConfig):
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: RopeConfig | None  # None leaves Q and K unrotated (NoPE)
    window: int = 0  # the most positions that a token attends to, or 0 for all
    qk_norm: bool = False  # an RMSNorm on each head of Q and K
    qkv_bias: bool = False
    output_bias: bool = False
    causal: bool = True  # If not, a draft token also sees the later tokens of its block.
    in_features: int | None = None  # of the Q, K and V projections, if not the hidden size
    # Whether q_proj holds a gate after each head's query. Its sigmoid multiplies the head's output.
    output_gate: bool = False

    def build(self, args: LayerArgs) -> "GQA":
        return GQA(self, args)


def read_full(hf_config: Any, rope: RopeConfig) -> GQAConfig:
    heads, kv_heads = hf_config.num_attention_heads, hf_config.num_key_value_heads
    if heads % kv_heads:
        raise ValueError("num_key_value_heads must divide num_attention_heads")
    bias = bool(getattr(hf_config, "attention_bias", False))
    return GQAConfig(heads, kv_heads, hf_config.head_dim, rope, qkv_bias=bias, output_bias=bias)


def read_sliding(hf_config: Any, rope: RopeConfig) -> GQAConfig:
    window = getattr(hf_config, "sliding_window", None) or 0
    return replace(read_full(hf_config, rope), window=window)


@dataclass(frozen=True)
class KVCache(Cache):
    tensor: Tensor  # [layers, 2, slots, kv_heads, head_dim]: the paged slots, then the scratch

    def commit(
        self, requests: Requests, batch: Batch, accepted: Accepted, paths: Tensor, max_entries: int
    ) -> None:
        """Copy the accepted drafts from the scratch to pages. Other tokens are there already."""
        if max_entries:
            commit_kv(self.tensor, requests, batch, accepted, paths, max_entries)


@dataclass(frozen=True)
class KVCacheSpec(CacheSpec):
    num_kv_heads: int
    head_dim: int
    dtype: torch.dtype
    window: int

    @property
    def bytes_per_token(self) -> int:
        return 2 * self.num_kv_heads * self.head_dim * self.dtype.itemsize

    def allocate(self, num_layers: int, size: PoolSize, requests: Requests) -> KVCache:
        slots = size.paged_slots + size.scratch_slots
        shape = num_layers, 2, slots, self.num_kv_heads, self.head_dim
        return KVCache(
            torch.empty(shape, dtype=self.dtype, device=requests.num_computed_tokens.device)
        )


class GQA(Attention):
    """Tensor parallelism divides the heads. Parameters are named as in transformers."""

    def __init__(self, config: GQAConfig, args: LayerArgs) -> None:
        super().__init__()
        self.config, self.index, tp = config, args.index, args.tp
        self.rope = config.rope or RopeConfig.identity(config.head_dim)
        heads, kv_heads = split_heads(config.num_heads, config.num_kv_heads, tp.rank, tp.size)
        self.num_kv_heads = len(kv_heads)  # on this rank
        queries, keys = scale_span(heads, config.head_dim), scale_span(kv_heads, config.head_dim)
        check_whole_groups(queries, args.group_size, tp.size)
        q_features = scale_span(queries, 2 if config.output_gate else 1)
        self.activation_size = 8 * max(args.hidden_size, len(queries))

        parts = {"q_proj": q_features, "k_proj": keys, "v_proj": keys}
        method = args.linear_method(f"self_attn.{part}" for part in parts)
        in_features = config.in_features or args.hidden_size
        self.qkv_proj = ColumnParallelLinear(in_features, parts, config.qkv_bias, method)
        method = args.linear_method(["self_attn.o_proj"])
        self.o_proj = RowParallelLinear(queries, args.hidden_size, config.output_bias, method)
        self.q_norm = args.norm(config.head_dim) if config.qk_norm else None
        self.k_norm = args.norm(config.head_dim) if config.qk_norm else None

    @property
    def takes_fp8_input(self) -> bool:
        return self.qkv_proj.takes_fp8_input

    def cache_spec(self, dtype: torch.dtype) -> KVCacheSpec:
        return KVCacheSpec(self.num_kv_heads, self.config.head_dim, dtype, self.config.window)

    def forward(self, x: Matrix, batch: ForwardBatch) -> GemmOutput:
        qkv = self.qkv_proj.forward_split_k(x, "qkv")
        if isinstance(batch, PagedBatch):
            return self.o_proj.forward_split_k(self._attend_paged(qkv, batch))
        return self.o_proj.forward_split_k(self._attend_dense(qkv, batch))

    def write_kv(self, x: Matrix, batch: ForwardBatch) -> None:
        """Store the keys and values of `x` [T, hidden], without attending."""
        kv = self.qkv_proj.forward_from(x, self.qkv_proj.parts["q_proj"])
        if isinstance(batch, PagedBatch):
            self._store_paged(kv, self._kv_cache(batch), batch)
        else:
            self._store_dense(kv, batch)

    @property
    def _qk_norm(self) -> QKNorm | None:
        query, key = self.q_norm, self.k_norm
        if query and key:
            return QKNorm(query.weight, key.weight, key.eps, key.zero_centered)
        return None

    def _kv_cache(self, batch: PagedBatch) -> Tensor:
        """Return this layer's keys and values: [2, slots, kv_heads, head_dim]."""
        cache, layer = batch.pool.layers[self.index]
        assert isinstance(cache, KVCache)
        return cache.tensor[layer]

    def _store_paged(
        self, qkv: GemmOutput, kv: Tensor, batch: PagedBatch
    ) -> tuple[Tensor, Tensor | None]:
        """Rotate Q and K and put K and V in `kv`. Return Q and any gate: [T, heads, head_dim]."""
        table, gated = batch.pool.rope_tables[self.rope], self.config.output_gate
        pass_cache = batch.pass_caches[self.config]
        return rope_and_store(qkv, kv, batch.layout, table, self._qk_norm, gated, pass_cache)

    def _attend_paged(self, qkv: GemmOutput, batch: PagedBatch) -> Tensor:
        """Return [T, heads * head_dim]."""
        kv = self._kv_cache(batch)
        q, gate = self._store_paged(qkv, kv, batch)
        config, layout, requests = self.config, batch.layout, batch.pool.requests
        if batch.window_ends is not None:
            layout = layout._replace(positions=batch.window_ends)
        max_query_len, pass_cache = _MAX_QUERY_LENS.get(batch.mode), batch.pass_caches[config]
        return paged_attention(
            q, kv, layout, requests, config.window, config.causal, gate, max_query_len, pass_cache
        ).flatten(1)

    def _store_dense(
        self, qkv: GemmOutput, batch: DenseBatch
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Return Q, K and V after the earlier ones, and any gate.

        All are [sequences, tokens, heads, head_dim].
        """
        rotation = make_rotation(batch.rope_tables[self.rope][batch.positions])
        head_dim, gated = self.config.head_dim, self.config.output_gate
        q, k, v, gate = split_and_rotate(
            reduce_split_k(qkv), rotation, self.num_kv_heads, head_dim, self._qk_norm, gated
        )
        if batch.past is not None:
            if earlier := batch.past.get(self.index):
                k, v = torch.cat([earlier[0], k], 1), torch.cat([earlier[1], v], 1)
            batch.past[self.index] = k, v
        return q, k, v, gate

    def _attend_dense(self, qkv: GemmOutput, batch: DenseBatch) -> Tensor:
        """Return [sequences, length, heads * head_dim]."""
        q, k, v, gate = self._store_dense(qkv, batch)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        window, length = self.config.window, q.shape[2]
        mask = None if batch.mask is None else batch.mask[:, None]
        if mask is None and 0 < window < length:
            mask = q.new_ones(length, length, dtype=torch.bool).tril().triu(1 - window)
        if mask is not None:  # The kernel that takes a mask cannot share KV heads.
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        with sdpa_kernel(_BACKENDS):
            output = F.scaled_dot_product_attention(
                q, k, v, mask, is_causal=mask is None, enable_gqa=mask is None
            ).transpose(1, 2)
        return (output if gate is None else output * gate).flatten(2)
