"""A link orders the two workers' access to the exchange. This one copies it over gRPC."""

import queue
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from longstride.v1.worker_pb2 import LinkMessage, Post, TensorPart
from longstride.worker.device import dtype_name
from longstride.worker.future_map import Round

Slices = Callable[[Round], list[Tensor]]
_PART_BYTES = 16 * 2**20


class Link(Protocol):
    name: str

    def post(self, round: Round, written: Slices) -> None:
        """Publish what this worker has enqueued for `round`."""

    def wait(self, round: Round, written: Slices) -> None:
        """Hold later work until the peer has posted `round`, or is gone."""

    def follow(self, messages: Iterator[LinkMessage]) -> None:
        """Read the peer's stream until it ends."""

    def release(self) -> None:
        """End every wait, now and later."""

    def held_up(self) -> bool:
        """For the target: whether it waits for a drafter that has all it needs to go on."""


class GrpcLink:
    name = "grpc"

    def __init__(self, send: Callable[[LinkMessage], None]) -> None:
        self._send = send
        self._posts: queue.SimpleQueue[Post | None] = queue.SimpleQueue()
        self._released = self._waiting = False

    def post(self, round: Round, written: Slices) -> None:
        if not self._released:
            slices = [_raw(tensor).tobytes() for tensor in written(round)]
            self._send(LinkMessage(post=Post(round=round.number, slices=slices)))

    def wait(self, round: Round, written: Slices) -> None:
        self._waiting = True
        post = None if self._released else self._posts.get()
        self._waiting = False
        if post is not None and post.round == round.number:
            for tensor, data in zip(written(round), post.slices, strict=True):
                if data:
                    tensor.copy_(_tensor(bytearray(data), tensor.dtype).view(tensor.shape))

    def follow(self, messages: Iterator[LinkMessage]) -> None:
        for message in messages:
            self._posts.put(message.post)

    def release(self) -> None:
        self._released = True
        self._posts.put(None)

    def held_up(self) -> bool:
        return self._waiting


def _raw(tensor: Tensor) -> np.ndarray:
    return tensor.cpu().reshape(-1).view(torch.uint8).numpy()


def _tensor(data: bytearray, dtype: torch.dtype) -> Tensor:
    return torch.frombuffer(data, dtype=dtype)


def tensor_parts(name: str, tensor: Tensor) -> Iterator[TensorPart]:
    raw, dtype = _raw(tensor), dtype_name(tensor.dtype)
    for start in range(0, max(len(raw), 1), _PART_BYTES):
        data = raw[start : start + _PART_BYTES].tobytes()
        yield TensorPart(name=name, shape=tensor.shape, dtype=dtype, data=data)


def join_parts(parts: Iterator[TensorPart]) -> dict[str, Tensor]:
    """The inverse of `tensor_parts`, for any number of tensors."""
    pieces: dict[str, tuple[bytearray, str, list[int]]] = {}
    for part in parts:
        data, _, _ = pieces.setdefault(part.name, (bytearray(), part.dtype, list(part.shape)))
        data += part.data
    return {
        name: _tensor(data, getattr(torch, dtype)).view(shape)
        for name, (data, dtype, shape) in pieces.items()
    }
