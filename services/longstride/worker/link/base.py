"""The interface of a link, which orders the two workers' reads and writes of the exchange.

In a round the drafter posts its trees, and the target waits for them. Then the target posts what it
accepted, and the drafter waits for that.
"""

from collections.abc import Callable, Iterator
from typing import Protocol

from torch import Tensor

from longstride.v1.worker_pb2 import LinkMessage
from longstride.worker.future_map import Round

# Returns the views of the exchange that the posting worker writes in a round. It is a function, so
# that a link which shares memory and copies nothing does not pay for making the views.
GetSlices = Callable[[Round], list[Tensor]]


class Link(Protocol):
    """One worker's end of a link. The other worker is its peer."""

    name: str  # as in --link

    def post(self, round: Round, get_slices: GetSlices) -> None:
        """Publish to the peer the writes that this worker has enqueued for `round`."""

    def wait(self, round: Round, get_slices: GetSlices) -> None:
        """Hold back this worker's later work until the peer has posted `round`, or is gone."""

    def receive(self, messages: Iterator[LinkMessage]) -> None:
        """Read the peer's gRPC stream, and return when it ends."""

    def release(self) -> None:
        """Unblock the current wait and all later ones, because the peer is gone."""

    def is_blocked_on_drafter(self) -> bool:
        """Return whether the target is waiting for a drafter that has all it needs to proceed."""
