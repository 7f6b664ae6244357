"""Moves weights between their whole form and the ranks' shards, one matrix at a time.

Every rank must make the same calls, in the same order.
"""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from longstride.models.decoder import Decoder
from longstride.weights.checkpoint import checkpoint_views, outline, parts_of
from longstride.weights.fp8 import write
from longstride_kernels.gemm.fp8 import Fp8Tensor, Matrix, raw_values


class Shards:
    def __init__(self, model: Decoder) -> None:
        self._model, self._split = model, model.split
        self._whole = outline(model)
        self._views, self._own = (dict(checkpoint_views(each)) for each in (self._whole, model))

    def gather(self) -> Iterator[Iterator[Tensor]]:
        """Each of the whole model's parameters, in pieces. Only rank 0 gets those of all."""
        for name, _ in self._whole.named_parameters():
            if _is_split(name):
                scales = name.endswith(".scales")
                yield (self._gather(key, scales) for key in parts_of(self._whole, name))
            else:
                yield iter([self._model.get_parameter(name)])

    def scatter(self, keys: Sequence[str], staged: Mapping[str, Matrix]) -> None:
        """Writes the tensors that rank 0 has staged. The other ranks know only their keys."""
        for key in keys:
            whole = staged.get(key)
            if _is_split(key):
                whole = self._blank(key)
                if key in staged:
                    write(whole, staged[key])
                self._split.ranks.broadcast(
                    *(whole[:2] if isinstance(whole, Fp8Tensor) else [whole])
                )
            if whole is not None and key in self._own:
                write(self._own[key], self._split.cut(key, whole))

    def _gather(self, key: str, scales: bool) -> Tensor:
        whole = self._blank(key)
        if key in self._own:
            write(self._split.cut(key, whole), self._own[key])
        wanted = whole.scales if scales and isinstance(whole, Fp8Tensor) else raw_values(whole)
        return self._split.ranks.merge_nonzero(wanted)

    def _blank(self, key: str) -> Matrix:
        def zeros(like: Tensor) -> Tensor:
            return torch.zeros(like.shape, dtype=like.dtype, device=self._model.head.device)

        view = self._views[key]
        if isinstance(view, Fp8Tensor):
            return Fp8Tensor(zeros(view.values), zeros(view.scales), view.group)
        return zeros(view)


def _is_split(name: str) -> bool:
    return name.startswith("layers.")
