"""The link for workers that share no memory: each has its own exchange, and posts copy it."""

import queue
from collections.abc import Callable, Iterator

from longstride.rpc.tensors import from_bytes, to_bytes
from longstride.v1.worker_pb2 import LinkMessage, Post
from longstride.worker.future_map import Round
from longstride.worker.link.base import GetSlices


class GrpcLink:
    """A post sends the written slices over gRPC, and a wait blocks the host until they arrive."""

    name = "grpc"

    def __init__(self, send: Callable[[LinkMessage], None]) -> None:
        self._send = send
        self._posts: queue.SimpleQueue[Post | None] = queue.SimpleQueue()
        self._released = self._waiting = False

    def post(self, round: Round, get_slices: GetSlices) -> None:
        if not self._released:
            slices = [to_bytes(tensor).tobytes() for tensor in get_slices(round)]
            self._send(LinkMessage(post=Post(round=round.number, slices=slices)))

    def wait(self, round: Round, get_slices: GetSlices) -> None:
        self._waiting = True
        post = None if self._released else self._posts.get()
        self._waiting = False
        if post is not None and post.round == round.number:
            for tensor, data in zip(get_slices(round), post.slices, strict=True):
                if data:
                    tensor.copy_(from_bytes(bytearray(data), tensor.dtype).view(tensor.shape))

    def receive(self, messages: Iterator[LinkMessage]) -> None:
        for message in messages:
            self._posts.put(message.post)

    def release(self) -> None:
        self._released = True
        self._posts.put(None)

    def is_blocked_on_drafter(self) -> bool:
        return self._waiting
