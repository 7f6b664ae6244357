"""Moves weights between their whole form and the ranks' shards, one matrix at a time.

Every rank must make the same calls, in the same order.
"""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from longstride.layers.linear import Linear
from longstride.models.decoder import Decoder
from longstride.models.loader import held_weights, unsharded
from longstride.weights.quantization.base import Weight, copy_weight, storage


class ShardedWeights:
    def __init__(self, model: Decoder) -> None:
        self._model, self._whole = model, unsharded(model)
        self._held, self._held_by_whole = held_weights(model), held_weights(self._whole)

    def gather(self) -> Iterator[Iterator[Tensor]]:
        """Yield each parameter of the whole model, in pieces. Only rank 0 gets every one."""
        for name, _ in self._whole.named_parameters():
            yield (
                self._pieces(name)
                if _is_in_a_layer(name)
                else iter([self._model.get_parameter(name)])
            )

    def scatter(self, keys: Sequence[str], staged: Mapping[str, Weight]) -> None:
        """Write the weights that rank 0 has staged. The other ranks know only their keys."""
        for key in keys:
            whole = staged.get(key)
            if _is_in_a_layer(key) and self._model.tp.size > 1:
                whole = self._zeros(key)
                if key in staged:
                    copy_weight(whole, staged[key])
                self._model.tp.broadcast(*storage(whole).values())
            if whole is not None and key in self._held:
                view, shard = self._held[key]
                shard.extract(view, whole)

    def _pieces(self, name: str) -> Iterator[Tensor]:
        """Gather each of the checkpoint's tensors that the parameter `name` fuses."""
        owner, _, parameter = name.rpartition(".")
        module, keys, tensor = self._whole.get_submodule(owner), [name], "weight"
        if isinstance(module, Linear):
            leaf, tensor = ("bias", "weight") if parameter == "bias" else ("weight", parameter)
            keys = [f"{part}.{leaf}" for part, _ in module.unfuse(owner, module.matrix)]
        for key in keys:
            stored, served = self._zeros(key), self._zeros(key)  # Their rows' orders may differ.
            if key in self._held:
                view, shard = self._held[key]
                shard.insert(stored, view)
            self._held_by_whole[key][1].extract(served, stored)
            yield self._model.tp.merge_nonzero(storage(served)[tensor])

    def _zeros(self, key: str) -> Weight:
        def zeros(like: Tensor) -> Tensor:
            return torch.zeros(like.shape, dtype=like.dtype, device=self._model.head.device)

        view, _ = self._held_by_whole[key]
        return zeros(view) if isinstance(view, Tensor) else view.map(zeros)


def _is_in_a_layer(name: str) -> bool:
    """Outside the layers nothing is sharded, and only rank 0's copy is used."""
    return name.startswith("layers.")
