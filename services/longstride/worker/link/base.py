"""A link orders the two workers' access to the exchange."""

from collections.abc import Callable, Iterator
from typing import Protocol

from torch import Tensor

from longstride.v1.worker_pb2 import LinkMessage
from longstride.worker.future_map import Round

Slices = Callable[[Round], list[Tensor]]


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
