"""Divides heads and features among tensor-parallel ranks, and cuts a rank's shard of a weight.

Where the parts are uneven, rank 0 gets a small one, since it alone holds the embedding and head.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from torch import Tensor
from triton import cdiv

from longstride.errors import SetupError
from longstride.weights.quantization.base import Weight, copy_weight

_ALIGNMENT = (
    16  # Features are divided in such steps, which keeps a matrix's rows aligned in memory.
)


@dataclass(frozen=True)
class Shard:
    """The part of a checkpoint's tensor that one rank holds."""

    spans: tuple[range, ...] = ()  # held end to end, in this order. Empty is the whole tensor.
    dim: Literal[0, 1] = 0  # of a matrix [out_features, in_features]

    @property
    def size(self) -> int:
        return sum(map(len, self.spans))

    def extract(self, held: Weight, whole: Weight) -> None:
        """Fill `held` with this part of `whole`."""
        for ours, theirs in self._pair_views(held, whole):
            copy_weight(ours, theirs)

    def insert(self, whole: Weight, held: Weight) -> None:
        """Overwrite this part of `whole` with `held`."""
        for ours, theirs in self._pair_views(held, whole):
            copy_weight(theirs, ours)

    def _pair_views(self, held: Weight, whole: Weight) -> Iterator[tuple[Weight, Weight]]:
        if not self.spans:
            yield held, whole
        start = 0
        for span in self.spans:
            yield self._view(held, range(start, start + len(span))), self._view(whole, span)
            start += len(span)

    def _view(self, weight: Weight, span: range) -> Weight:
        part = slice(span.start, span.stop)
        if self.dim == 0:
            return weight[part]
        return weight[:, part] if isinstance(weight, Tensor) else weight.columns(span)


def cannot_shard(tp_size: int, cause: str) -> SetupError:
    return SetupError(f"--tp {tp_size} cannot split this model: {cause}")


def split_heads(num_heads: int, num_kv_heads: int, rank: int, tp_size: int) -> tuple[range, range]:
    """Return a rank's query heads and KV heads.

    With fewer KV heads than ranks, several ranks hold the same one and divide its queries.
    """
    group = num_heads // num_kv_heads
    if tp_size > num_heads:
        raise cannot_shard(tp_size, f"it has only {num_heads} attention heads")
    if tp_size <= num_kv_heads:
        kv_heads = _part(range(num_kv_heads), rank, tp_size)
        return scale_span(kv_heads, group), kv_heads
    ranks_by_head = [_part(range(tp_size), head, num_kv_heads) for head in range(num_kv_heads)]
    head, ranks = next(each for each in enumerate(ranks_by_head) if rank in each[1])
    kv_heads = range(head, head + 1)
    return _part(scale_span(kv_heads, group), ranks.index(rank), len(ranks)), kv_heads


def split_key_heads(num_key_heads: int, rank: int, tp_size: int) -> range:
    """Return a rank's key heads of a linear attention layer. Their value heads go with them."""
    if tp_size > num_key_heads:
        raise cannot_shard(tp_size, f"it has only {num_key_heads} linear attention key heads")
    return _part(range(num_key_heads), rank, tp_size)


def check_whole_groups(features: range, group_size: int, tp_size: int) -> None:
    """Refuse a rank's heads if their `features` would start inside a quantization group."""
    if group_size and features.start % group_size:
        cause = f"its heads would part inside a quantization block of {group_size}"
        raise cannot_shard(tp_size, cause)


def split_features(width: int, group_size: int, rank: int, tp_size: int) -> range:
    """Return a rank's part of an MLP's `width`. No quantization group is divided."""
    step = group_size or (_ALIGNMENT if width >= _ALIGNMENT * tp_size else 1)
    if (steps := cdiv(width, step)) < tp_size:
        unit = f"quantization blocks of {step}" if group_size else "columns"
        raise cannot_shard(tp_size, f"an MLP of width {width} has only {steps} {unit}")
    span = scale_span(_part(range(steps), rank, tp_size), step)
    return range(span.start, min(span.stop, width))


def scale_span(span: range, factor: int) -> range:
    """Turn a span of units, such as heads, into the span of their `factor` features each."""
    return range(span.start * factor, span.stop * factor)


def _part(span: range, index: int, parts: int) -> range:
    return span[len(span) * index // parts : len(span) * (index + 1) // parts]
