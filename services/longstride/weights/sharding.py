"""Which part of a model a rank holds.

Attention is split by heads, and each MLP or expert by its width. Rank 0 alone holds the embedding
and the head, which drafters borrow, so where parts are uneven it has a small one.
"""

from dataclasses import replace

from torch import Tensor
from triton import cdiv

from longstride.errors import SetupError
from longstride.layers.parallel import TensorParallel
from longstride.models.config import ModelConfig
from longstride_kernels.gemm.fp8 import Fp8Tensor, Matrix, index_matrix

_ALIGNED = 16  # A width is cut in such steps, which keeps its lines aligned in memory.


class Split:
    def __init__(self, whole: ModelConfig, ranks: TensorParallel) -> None:
        self.whole, self.ranks = whole, ranks
        self._block = how.block[1] if (how := whole.quantization) and how.block else 0
        heads, kv_heads = self._heads()
        queries, keys = (_scale(each, whole.head_dim) for each in (heads, kv_heads))
        if self._block and queries.start % self._block:
            raise self._refusal(f"its heads would part inside an FP8 block of {self._block}")
        moe = whole.mixture
        has_mlp = not moe or len(moe.layers) < whole.layers
        self._mlp = self._width(whole.intermediate) if has_mlp else range(whole.intermediate)
        self._expert = self._width(moe.width) if moe else range(0)
        vocab = range(0 if ranks.rank else whole.vocab)
        self._spans = {"q_proj": queries, "k_proj": keys, "v_proj": keys, "o_proj": queries}
        self._spans |= {"embed_tokens": vocab, "lm_head": vocab}
        self.shape = replace(
            whole,
            vocab=len(vocab),
            heads=len(heads),
            kv_heads=len(kv_heads),
            intermediate=len(self._mlp),
            mixture=moe and replace(moe, width=len(self._expert)),
        )

    def cut(self, key: str, whole: Matrix) -> Matrix:
        """A view of this rank's part of the checkpoint's tensor `key`."""
        module, leaf = key.split(".")[-2:]
        span = self._spans.get(module)
        if module in ("gate_proj", "up_proj", "down_proj"):
            span = self._expert if ".experts." in key else self._mlp
        by_columns = module in ("o_proj", "down_proj")
        if span is None or (by_columns and leaf == "bias"):
            return whole
        part = slice(span.start, span.stop)
        if not by_columns:
            return index_matrix(whole, part)
        if isinstance(whole, Tensor):
            return whole[:, part]
        values, scales, group, _ = whole
        if group:
            scales = scales[:, span.start // group : cdiv(span.stop, group)]
        return Fp8Tensor(values[:, part], scales, group)

    def _heads(self) -> tuple[range, range]:
        """With too few KV heads, several ranks hold the same one and divide its queries."""
        whole, own, count = self.whole, self.ranks.rank, self.ranks.size
        group = whole.heads // whole.kv_heads
        if count > whole.heads:
            raise self._refusal(f"it has only {whole.heads} attention heads")
        if count <= whole.kv_heads:
            kv_heads = _part(range(whole.kv_heads), own, count)
            return _scale(kv_heads, group), kv_heads
        holders = [_part(range(count), head, whole.kv_heads) for head in range(whole.kv_heads)]
        head, sharing = next(each for each in enumerate(holders) if own in each[1])
        kv_heads = range(head, head + 1)
        return _part(_scale(kv_heads, group), sharing.index(own), len(sharing)), kv_heads

    def _width(self, width: int) -> range:
        count = self.ranks.size
        step = self._block or (_ALIGNED if width >= _ALIGNED * count else 1)
        if (steps := cdiv(width, step)) < count:
            unit = f"FP8 blocks of {step}" if self._block else "columns"
            raise self._refusal(f"an MLP of width {width} has only {steps} {unit}")
        span = _scale(_part(range(steps), self.ranks.rank, count), step)
        return range(span.start, min(span.stop, width))

    def _refusal(self, cause: str) -> SetupError:
        return SetupError(f"--tp {self.ranks.size} cannot split this model: {cause}")


def _part(span: range, index: int, parts: int) -> range:
    return span[len(span) * index // parts : len(span) * (index + 1) // parts]


def _scale(span: range, factor: int) -> range:
    return range(span.start * factor, span.stop * factor)
