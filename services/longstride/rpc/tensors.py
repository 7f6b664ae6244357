"""Serializes tensors of any shape into TensorPart messages, and back."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from longstride.v1.worker_pb2 import TensorPart

_PART_BYTES = 16 * 2**20


def dtype_name(dtype: torch.dtype) -> str:
    """Return the name that messages use for `dtype`, such as "bfloat16"."""
    return str(dtype).removeprefix("torch.")


def to_bytes(tensor: Tensor) -> np.ndarray:
    """Return a tensor's bytes in row-major order on the host, as uint8 [num_bytes]."""
    return tensor.cpu().reshape(-1).view(torch.uint8).numpy()


def from_bytes(data: bytearray, dtype: torch.dtype) -> Tensor:
    """View `data` as a flat tensor, [num_elements], without copying."""
    return torch.frombuffer(data, dtype=dtype)


def tensor_parts(name: str, tensor: Tensor) -> Iterator[TensorPart]:
    """Split a tensor into messages of bounded size. An empty tensor still gives one message."""
    raw, dtype = to_bytes(tensor), dtype_name(tensor.dtype)
    for start in range(0, max(len(raw), 1), _PART_BYTES):
        data = raw[start : start + _PART_BYTES].tobytes()
        yield TensorPart(name=name, shape=tensor.shape, dtype=dtype, data=data)


def join_parts(parts: Iterator[TensorPart]) -> dict[str, Tensor]:
    """Reassemble the messages of any number of tensors, and return the tensors by name."""
    pieces: dict[str, tuple[bytearray, str, list[int]]] = {}
    for part in parts:
        data, _, _ = pieces.setdefault(part.name, (bytearray(), part.dtype, list(part.shape)))
        data += part.data
    return {
        name: from_bytes(data, getattr(torch, dtype)).view(shape)
        for name, (data, dtype, shape) in pieces.items()
    }
