"""New weights, gathered and checked in host memory before any of them reaches a model."""

from collections import defaultdict
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from longstride.errors import SetupError
from longstride.rpc.tensors import dtype_name, join_parts
from longstride.v1.worker_pb2 import TensorPart
from longstride.weights.quantization.base import Weight, copy_weight, dense, storage
from longstride.worker.memory import free_host_memory

_FLOATS, _INTEGERS = ("bfloat16", "float16", "float32", "float64"), ("int32", "int64")
# What a checkpoint may hold beside the weights that are served.
_UNUSED = ("rotary_emb", "t2d", "confidence_head.")


class Staging:
    def __init__(
        self, served: Mapping[str, Weight], rename: Callable[[str], str | None] = str
    ) -> None:
        """`served` are the weights that may be replaced. `rename` is `Model.rename_tensor`."""
        self._served, self._rename = served, rename
        self.weights: dict[str, Weight] = {}  # in the served types, on the host
        self._parts: defaultdict[str, list[TensorPart]] = defaultdict(list)

    def __len__(self) -> int:
        return len(self.weights)

    def add(self, name: str, source: Weight) -> None:
        """Stage a whole weight."""
        dtype = source.dtype if isinstance(source, Tensor) else torch.float32
        served = self._check(name, list(source.shape), dtype_name(dtype))
        # A copy, because a file that is mapped could change before the commit.
        copy = _on_host(served) if isinstance(served, Tensor) else served.map(_on_host)
        self.weights[name] = copy
        copy_weight(copy, source)
        if not dense(copy).isfinite().all():
            kind = dtype_name(served.dtype) if isinstance(served, Tensor) else served.scheme
            raise SetupError(f"{name} has values that are not finite in {kind}")

    def add_part(self, part: TensorPart) -> None:
        """Take the next bytes of a streamed tensor, and stage it once it is whole."""
        name = self._rename(part.name.removeprefix("model.").replace("midlayer.", "layers.0."))
        if name is None or any(word in name for word in _UNUSED):
            return
        if part.dtype.startswith("float8") or "weight_scale" in name:
            raise SetupError(f"{name[:200]} belongs to FP8 weights: send 16-bit ones, or a folder")
        served, parts = self._check(name, list(part.shape), part.dtype), self._parts[name]
        parts.append(part)
        if not part.data or (part.name, part.dtype) != (parts[0].name, parts[0].dtype):
            raise SetupError(f"{name} has a part that is empty or does not match its first")
        size = served.shape.numel() * getattr(torch, part.dtype).itemsize
        missing = size - sum(len(earlier.data) for earlier in parts)
        if missing < 0:
            raise SetupError(f"{name} has more than the {size} bytes that its shape holds")
        if not missing:
            self.add(name, join_parts(iter(self._parts.pop(name)))[part.name])

    def check_complete(self) -> None:
        if self._parts:
            raise SetupError(f"the upload ended in the middle of {min(self._parts)}")

    def commit(self) -> None:
        """Copy in place, since CUDA graphs and the other worker hold the tensors' addresses."""
        for name, weight in self.weights.items():
            copy_weight(self._served[name], weight)

    def _check(self, name: str, shape: list[int], dtype: str) -> Weight:
        """Return the served weight that such a tensor would replace, or raise SetupError."""
        if (served := self._served.get(name)) is None:
            raise SetupError(f"the model has no tensor named {name[:200]!r}")
        if name in self.weights:
            raise SetupError(f"{name} was sent twice")
        if shape != list(served.shape):
            raise SetupError(f"{name} has shape {shape[:8]}, but {list(served.shape)} is needed")
        can_join_streak = isinstance(served, Tensor)
        is_integer = isinstance(served, Tensor) and not served.is_floating_point()
        if dtype not in (_INTEGERS if is_integer else _FLOATS):
            raise SetupError(f"{name} cannot have the type {dtype[:200]!r}")
        # Quantizing works on several copies in float32.
        needed = (
            4 * storage(served)["weight"].nbytes if can_join_streak else 20 * served.shape.numel()
        )
        if needed > free_host_memory():
            raise SetupError("too little host memory to hold the update; send fewer tensors")
        return served


def _on_host(like: Tensor) -> Tensor:
    return torch.empty_like(like, device="cpu")
