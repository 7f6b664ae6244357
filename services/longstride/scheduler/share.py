"""A call's fair share of the replica, and the places in the queue that belong to it."""

import itertools
from collections import OrderedDict
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from longstride.scheduler.request import Request

_PLACE_NUMBERS = itertools.count()


class Share:
    """The requests that count against one call: its own, unless `priority.py` has traded them.

    The choices of a prompt share its pages only while they run together. So up to `group_size` of
    them are admitted as a *group*, which counts as one request when shares are compared.
    """

    def __init__(self) -> None:
        self.waiting: OrderedDict[Place, Request] = OrderedDict()  # in order of admission
        self.running: dict[Request, None] = {}  # an ordered set, oldest first
        self.group_size = 1
        self.group_was_split = False  # by a preemption; its choices then count one by one
        self.num_dequeued = 0  # requests that have left the queue for the first time

    def rank(self, num_running: int) -> int:
        """Return the share's rank while it runs that many requests. The lowest goes first."""
        return num_running if num_running >= self.group_size or self.group_was_split else 0

    def preemption_threshold(self, num_running: int) -> int:
        """Return how many requests another share may run before this one can preempt from it."""
        return max(num_running + 1, self.group_size)


class Place:
    """One request's turn in a share. Each request brings one, and always holds exactly one."""

    __slots__ = ("number", "share")

    def __init__(self, share: Share) -> None:
        self.number = next(_PLACE_NUMBERS)  # ascends in order of arrival
        self.share = share
