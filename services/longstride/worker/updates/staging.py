"""New weights, gathered and checked in host memory before any of them reaches a model."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from longstride.errors import SetupError
from longstride.rpc.tensors import dtype_name, join_parts
from longstride.v1.worker_pb2 import TensorPart
from longstride.weights.fp8 import write
from longstride.worker.memory import free_host_memory
from longstride_kernels.gemm.fp8 import Fp8Tensor, Matrix, dequantize, raw_values

_FLOATS, _INTEGERS = ("bfloat16", "float16", "float32", "float64"), ("int32", "int64")
# What a checkpoint may hold beside the weights that are served.
_UNUSED = ("rotary_emb", "t2d", "confidence_head.")


class Staging:
    def __init__(self, places: Mapping[str, Matrix]) -> None:
        """`places` are the tensors that may be replaced. They bound what can be staged."""
        self.places = places
        self.tensors: dict[str, Tensor] = {}
        self._fp8: dict[str, Fp8Tensor] = {}
        self._parts: defaultdict[str, list[TensorPart]] = defaultdict(list)

    def __len__(self) -> int:
        return len(self.tensors) + len(self._fp8)

    @property
    def matrices(self) -> dict[str, Matrix]:
        return self.tensors | self._fp8

    def add(self, name: str, source: Matrix) -> None:
        kind = source.dtype if isinstance(source, Tensor) else source.scales.dtype
        place = self._place(name, list(source.shape), dtype_name(kind))
        # A copy, because a file that is mapped could change before the commit.
        copy: Matrix
        if isinstance(place, Fp8Tensor):
            values, scales = (torch.empty_like(part, device="cpu") for part in place[:2])
            copy = self._fp8[name] = Fp8Tensor(values, scales, place.group)
        else:
            copy = self.tensors[name] = torch.empty_like(place, device="cpu")
        write(copy, source)
        if not dequantize(copy).isfinite().all():
            served = "FP8" if isinstance(place, Fp8Tensor) else dtype_name(place.dtype)
            raise SetupError(f"{name} has values that are not finite in {served}")

    def add_part(self, part: TensorPart) -> None:
        name = part.name.removeprefix("model.").replace("midlayer.", "layers.0.")
        if any(word in name for word in _UNUSED):
            return
        if part.dtype.startswith("float8") or "weight_scale" in name:
            raise SetupError(f"{name[:200]} belongs to FP8 weights: send 16-bit ones, or a folder")
        place, parts = self._place(name, list(part.shape), part.dtype), self._parts[name]
        parts.append(part)
        if not part.data or (part.name, part.dtype) != (parts[0].name, parts[0].dtype):
            raise SetupError(f"{name} has a part that is empty or does not match its first")
        size = place.shape.numel() * getattr(torch, part.dtype).itemsize
        missing = size - sum(len(earlier.data) for earlier in parts)
        if missing < 0:
            raise SetupError(f"{name} has more than the {size} bytes that its shape holds")
        if not missing:
            self.add(name, join_parts(iter(self._parts.pop(name)))[part.name])

    def check_complete(self) -> None:
        if self._parts:
            raise SetupError(f"the upload ended in the middle of {min(self._parts)}")

    def commit(self) -> None:
        """In place: CUDA graphs and the other worker hold the tensors' addresses."""
        for name, tensor in self.matrices.items():
            write(self.places[name], tensor)

    def _place(self, name: str, shape: list[int], dtype: str) -> Matrix:
        if (place := self.places.get(name)) is None:
            raise SetupError(f"the model has no tensor named {name[:200]!r}")
        if name in self.tensors or name in self._fp8:
            raise SetupError(f"{name} was sent twice")
        if shape != list(place.shape):
            raise SetupError(f"{name} has shape {shape[:8]}, but {list(place.shape)} is needed")
        floating = isinstance(place, Fp8Tensor) or place.is_floating_point()
        if dtype not in (_FLOATS if floating else _INTEGERS):
            raise SetupError(f"{name} cannot have the type {dtype[:200]!r}")
        # Rounding to FP8 works on copies in float32.
        if (20 if isinstance(place, Fp8Tensor) else 4) * raw_values(
            place
        ).nbytes > free_host_memory():
            raise SetupError("too little host memory to hold the update; send fewer tensors")
        return place
