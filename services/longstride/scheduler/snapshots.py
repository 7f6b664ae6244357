"""The pool of snapshots, which finds a recurrent state by the key of the page at which it ends.

A snapshot weighs as much as thousands of tokens of KV, so the pool is small and does not evict by
age alone. A new snapshot takes, in this order, the slot of:

1. a *superseded* one, whose conversation has a later one;
2. an *unproven* one, by GreedyDual: each stays in proportion to the prefill that it would save;
3. a *proven* one, least recently used first, but only if the new one is proven too.

A snapshot is proven once two calls have shared it, or if its conversation has come back before.
"""

from bisect import bisect_right, insort
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import chain

from longstride.scheduler import metrics

# Beyond this share of the pool, the oldest proven snapshots count as unproven again.
MAX_PROVEN_SHARE = 2 / 3
# A rolling snapshot is skipped while this share of the pool is reserved.
MAX_RESERVED_SHARE = 1 / 4
_SUPERSEDED = -1  # a priority below all others


class Kind(Enum):
    """Where a snapshot lies in the request that stores it."""

    SHARED = auto()  # at the end of a prefix that other requests have too
    DOCUMENT = auto()  # before the question that may end a long prompt
    PROMPT = auto()  # just before the end of the prompt
    ROLLING = auto()  # as far as a long prefill or the answer has come


@dataclass(eq=False, slots=True)
class SnapshotTable:
    """One request's snapshots. It also stands for that request once the request has ended."""

    call_id: int
    reserved: list["Snapshot"] = field(default_factory=list)  # not yet published, by position
    base_pages: int = 0  # where its hit or its latest snapshot ends, rolling ones aside
    latest_pages: int = 0  # where its hit or its latest attempt at a snapshot ends
    answer_is_reused: bool = False  # whether its prompt continues an earlier request's answer


@dataclass(eq=False, slots=True)
class Snapshot:
    """The recurrent state after a request's first `num_pages` pages."""

    owner: SnapshotTable
    kind: Kind
    num_pages: int
    num_saved_pages: int  # of prefill, that a hit saves over the snapshot that it would use instead
    proven: bool = False
    supersedes: SnapshotTable | None = None  # the request whose snapshots this one makes obsolete
    reused: bool = False  # whether another call has hit it
    id: int = -1
    key: bytes = b""  # set when it is published


class SnapshotPool:
    """Each slot is free, reserved for a request that will write it, or cached: findable by key."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._free = list(range(size))
        self._by_key: dict[bytes, Snapshot] = {}
        self._lengths: list[int] = []  # the sorted `num_pages` of the cached snapshots
        self._proven: OrderedDict[Snapshot, None] = OrderedDict()  # least recently used first
        self._priorities: dict[Snapshot, int] = {}  # of the other cached ones; the lowest goes
        self._clock = 0  # the highest priority that has been evicted
        self._last_rounds = [0] * size  # the latest round that names each slot
        self._round = self._oldest_round = 1

    def __contains__(self, key: bytes) -> bool:
        return key in self._by_key

    def count_by_state(self) -> dict[str, int]:
        """Return the number of slots in each state."""
        free, cached = len(self._free), len(self._by_key)
        return {"free": free, "cached": cached, "reserved": self.size - free - cached}

    def begin_plan(self, round: int, num_in_flight: int) -> None:
        """Note which round is being planned, and how many before it have not reported."""
        self._round, self._oldest_round = round, round - num_in_flight

    def pin(self, snapshot: Snapshot) -> None:
        """Keep a slot from reuse until the round being planned has reported."""
        self._last_rounds[snapshot.id] = self._round

    def find(self, key_of: Callable[[int], bytes], start: int, stop: int) -> Snapshot | None:
        """Return the longest snapshot of more than `start` pages and at most `stop`.

        `key_of` gives the key of the request's page at an index.
        """
        lengths = self._lengths
        for length in reversed(lengths[bisect_right(lengths, start) : bisect_right(lengths, stop)]):
            if snapshot := self._by_key.get(key_of(length - 1)):
                return snapshot
        return None

    def has_room(self) -> bool:
        """Return whether a snapshot that is not rolling would get a slot."""
        ids = chain(self._free, (snapshot.id for snapshot in self._priorities))
        return any(map(self._is_idle, ids))

    def reserve(self, snapshot: Snapshot) -> bool:
        """Give a snapshot a slot, evicting another if needed. Return False if it gets none."""
        if not self._make_room(snapshot):
            metrics.SNAPSHOTS_SKIPPED.inc()
            return False
        snapshot.id = next(filter(self._is_idle, self._free))
        self._free.remove(snapshot.id)
        return True

    def release(self, snapshot: Snapshot) -> None:
        """Free the slot of a snapshot that will not be published."""
        self._free.append(snapshot.id)

    def publish(self, snapshot: Snapshot, key: bytes) -> None:
        """Make a written snapshot findable. Nothing may write to its slot afterwards."""
        for older in list(self._superseded_by(snapshot)):
            self._proven.pop(older, None)
            self._priorities[older], older.proven = _SUPERSEDED, False
        snapshot.supersedes = None
        if duplicate := self._by_key.get(key):
            self.release(snapshot)
            duplicate.proven |= snapshot.proven
            self.touch(duplicate)
            return
        snapshot.key, self._by_key[key] = key, snapshot
        insort(self._lengths, snapshot.num_pages)
        self.touch(snapshot)
        metrics.SNAPSHOTS_STORED.inc()

    def touch(self, snapshot: Snapshot) -> None:
        """Rank a cached snapshot as just used."""
        if not snapshot.proven:
            self._priorities[snapshot] = self._clock + snapshot.num_saved_pages
            return
        self._priorities.pop(snapshot, None)
        self._proven[snapshot] = None
        self._proven.move_to_end(snapshot)
        if len(self._proven) > MAX_PROVEN_SHARE * self.size:
            oldest, _ = self._proven.popitem(last=False)
            oldest.proven = False
            self.touch(oldest)

    def discard(self, key: bytes) -> None:
        """Drop the snapshot that ends at a page, if there is one."""
        if snapshot := self._by_key.pop(key, None):
            self._lengths.remove(snapshot.num_pages)
            self._proven.pop(snapshot, None)
            self._priorities.pop(snapshot, None)
            self.release(snapshot)

    def _is_idle(self, id: int) -> bool:
        """Return whether no round in flight, or being planned, names a slot."""
        return self._last_rounds[id] < self._oldest_round

    def _make_room(self, new: Snapshot) -> bool:
        """Return whether a free slot is idle, after evicting one that matters less than `new`."""
        is_rolling = new.kind is Kind.ROLLING
        if is_rolling and self.count_by_state()["reserved"] >= MAX_RESERVED_SHARE * self.size:
            return False
        if any(map(self._is_idle, self._free)):
            return True
        priorities = self._priorities
        idle = (snapshot for snapshot in priorities if self._is_idle(snapshot.id))
        if victim := min(idle, key=priorities.__getitem__, default=None):
            is_worth_less = self._clock + new.num_saved_pages < priorities[victim]
            if is_rolling and is_worth_less and not new.proven:
                return False
            self._clock = max(self._clock, priorities[victim])
        elif new.proven and not is_rolling:
            victim = next((each for each in self._proven if self._is_idle(each.id)), None)
        if victim:
            self.discard(victim.key)
        return victim is not None

    def _superseded_by(self, new: Snapshot) -> Iterator[Snapshot]:
        """Yield its request's rolling snapshots, and those of the turn that it continues."""
        for snapshot in self._by_key.values():
            if snapshot.owner is new.owner:
                if snapshot.kind is Kind.ROLLING:
                    yield snapshot
            elif snapshot.owner is new.supersedes and snapshot.kind is not Kind.SHARED:
                yield snapshot
