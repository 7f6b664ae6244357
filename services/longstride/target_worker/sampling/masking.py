"""Applies grammars in a round. Other threads compute the masks while the forward pass runs.

A round waits only briefly for them, so a slow grammar costs only its own call. A tree is cut before
its first node without a mask, and a request without a mask for its root emits nothing in the round.
"""

import math
import os
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

import numpy as np
from llguidance import LLMatcher
from torch import Tensor

from longstride.target_worker.sampling.grammar import Compiler, Follower, Mask, allows
from longstride.v1.worker_pb2 import Admission
from longstride.worker.device import Milestone, download, host_buffer, upload
from longstride.worker.future_map import Round
from longstride.worker.link.exchange import view_accepted
from longstride_kernels.sampling.bitmask import apply_bitmask
from longstride_kernels.tables import Trees


@dataclass(frozen=True)
class Allowance:
    """What grammars may take of a round, in seconds."""

    shared: float = 0.004  # of CPU time, divided among the requests
    call: float = 0.001  # more for each call, divided among its requests
    each: float = 0.0003  # more for each request
    overrun: float = 0.05  # the wait beyond that for a mask which turns out to be slow
    background: float = 0.002  # the wait for masks that were begun in the background


BACKGROUND_SECONDS = 0.1  # after which background work stops, unless a later round still wants it
BACKGROUND_NICENESS = 10
# Calls with this many masks in a row of this length share a quarter of the cores.
VERY_SLOW_MASKS, VERY_SLOW_SECONDS = 3, 0.01
ABANDONED_SECONDS = 1.0  # Work that waited for a thread is dropped if no round has wanted it since.


@dataclass(eq=False)
class _Call:
    """The choices of a call share a grammar, so one that is slow speaks for them all."""

    cost: float = 0.0  # a moving average of the seconds that a mask takes
    very_slow: int = 0  # masks in a row that took VERY_SLOW_SECONDS
    in_foreground: bool = False  # At the start of a round: an earlier one left its mask behind.
    background: Future[None] | None = None
    wanted: float = 0.0  # when a round last lacked one of its masks

    def charge(self, seconds: float) -> None:
        """One slow mask counts at once, and is forgotten over many quick ones."""
        self.cost = max(0.9 * self.cost + 0.1 * seconds, seconds / 3)
        self.very_slow = self.very_slow + 1 if seconds >= VERY_SLOW_SECONDS else 0


@dataclass(eq=False)
class _Seat:
    follower: Follower
    call: _Call
    served: float = 0.0  # when the background last worked for it


@dataclass(eq=False)
class _Tree:
    seat: _Seat
    entry: int
    tokens: list[int]
    parents: list[int]
    share: float = 0.0  # the seconds that its masks may take
    masks: dict[int, Mask] = field(default_factory=dict)  # of draft nodes, as they are computed

    def cut(self, masks: dict[int, Mask]) -> int:
        """The nodes before the first that could be accepted but has no mask."""
        for node, (token, parent) in enumerate(zip(self.tokens, self.parents, strict=True)):
            if node not in masks and parent in masks and allows(masks[parent], token):
                return node
        return len(self.tokens)


class Masking:
    """In a round where `begin` returns True, call `apply`, `trim` and `end` in turn."""

    def __init__(self, compiler: Compiler, trees: Trees) -> None:
        self.compiler, self._trees = compiler, trees
        self.allowance = Allowance()
        # Of the latest round, by entry: who emits nothing for want of a mask, and who fails.
        self.waiting: list[int] = []
        self.problems: dict[int, str] = {}
        self._seats: dict[int, _Seat] = {}  # by future index
        self._active: dict[int, _Seat] = {}  # by entry
        self._calls: WeakValueDictionary[int, _Call] = WeakValueDictionary()
        self._unread: tuple[dict[int, _Seat], Tensor] | None = None
        # Threads start on demand. A round that leaves one behind in a slow mask takes another.
        threads = len(trees.chunk_lens)
        self._foreground = ThreadPoolExecutor(threads, "masks")
        self._background, self._very_slow = (
            ThreadPoolExecutor(count, "slow-masks", os.nice, (BACKGROUND_NICENESS,))
            for count in (threads, max(len(os.sched_getaffinity(0)) // 4, 1))
        )

    def admit(self, admission: Admission) -> None:
        self._seats.pop(admission.future_index, None)
        if admission.job.grammar:
            follower = Follower(self.compiler, admission.job)
            follower.feed(admission.output)
            call = self._calls.setdefault(admission.call, _Call())
            self._seats[admission.future_index] = _Seat(follower, call)

    def begin(self, round: Round) -> bool:
        """Start copying the trees, which have just been taken, to the host."""
        self.waiting, self.problems = [], {}
        self._active = {
            index: seat
            for index, entry in enumerate(round.entries)
            if (seat := self._seats.get(entry.future_index))
        }
        if self._active:
            trees, count = self._trees, len(round.entries)
            tables = trees.starts, trees.chunk_lens, trees.num_drafts, trees.tokens, trees.parents
            self._copies = [download(table[:count]) for table in tables]
            self._copied = Milestone(trees.chunk_lens.device)
            self._begun = self._send_to_background(
                [seat for seat in self._active.values() if not seat.follower.started]
            )
        return bool(self._active)

    def apply(self, logits: Tensor) -> None:
        self._copied.wait()
        if self._unread:  # Enqueued before the trees, so it has arrived too.
            seats, runs = self._unread[0], view_accepted(self._unread[1])
            for index, seat in seats.items():
                seat.follower.feed(runs.tokens[index, : runs.num_emitted[index]].tolist())
        starts, chunks, drafts, tokens, parents = (copy.tolist() for copy in self._copies)
        trees = [
            _Tree(seat, i, tokens[i][: drafts[i] + 1], parents[i][: drafts[i] + 1])
            for i, seat in self._active.items()
            if starts[i] + chunks[i] == seat.follower.known  # Only such a chunk emits.
        ]
        self._compute(trees, alone=len(trees) == len(chunks))

        rows, sizes = [], np.array([chunks, drafts], np.int32)
        for tree in trees:
            follower = tree.seat.follower
            if not follower.ready:
                # Short of its last token a chunk emits nothing, and a later round runs that token.
                self.waiting.append(tree.entry)
                sizes[:, tree.entry] = chunks[tree.entry] - 1, 0
                continue
            if follower.problem:
                self.problems[tree.entry] = follower.problem
            masks = {0: follower.root} | tree.masks
            sizes[1, tree.entry] = tree.cut(masks) - 1
            rows += [(tree.entry, node, mask) for node, mask in masks.items() if mask]
        self._sizes = None if sizes.tolist() == [chunks, drafts] else sizes
        if rows:
            apply_bitmask(logits, self._trees, self._upload(rows))

    def trim(self) -> None:
        """Hide from the acceptance what has no mask."""
        if self._sizes is not None:
            for sizes, table in zip(
                self._sizes, (self._trees.chunk_lens, self._trees.num_drafts), strict=True
            ):
                upload(sizes, table[: len(sizes)])

    def end(self, results: Tensor) -> None:
        """The followers take in this round's runs when they are next needed."""
        self._unread = self._active, download(results)

    def warm_up(self, logits: Tensor) -> None:
        apply_bitmask(
            logits, self._trees, self._trees.chunk_lens.new_zeros(1, 2 + -(-logits.shape[1] // 32))
        )

    def _upload(self, rows: list[tuple[int, int, bytes]]) -> Tensor:
        """[rows, 2 + words]: each entry, node and mask. This is megabytes, so it is copied once."""
        table = self._trees.chunk_lens.new_empty(len(rows), 2 + len(self.compiler.nothing) // 4)
        staged = host_buffer(table)
        for row, (entry, node, mask) in zip(staged.numpy(), rows, strict=True):
            row[0], row[1], row[2:] = entry, node, np.frombuffer(mask, np.int32)
        return table.copy_(staged, non_blocking=True)

    def _compute(self, trees: list[_Tree], alone: bool) -> None:
        """Quick grammars get their masks now. Slow ones get only their roots', when they can."""
        allowance = self.allowance
        widths = Counter(tree.seat.call for tree in trees)
        quick, slow = [], []
        for tree in trees:
            follower, call = tree.seat.follower, tree.seat.call
            tree.share = (
                allowance.shared / len(trees) + allowance.call / widths[call] + allowance.each
            )
            if follower.started and call.cost < tree.share and not call.in_foreground:
                quick.append(tree)
            else:
                slow.append(tree.seat)
        begun = self._begun + self._send_to_background(slow)
        began = time.monotonic()
        if quick:
            late = threading.Event()
            work = self._foreground.submit(_mask_trees, quick, late)
            try:
                work.result(allowance.overrun + sum(tree.share for tree in quick))
            except TimeoutError:
                late.set()
        if not all(seat.follower.ready for seat in slow):
            wait(begun, began + allowance.background - time.monotonic())
            if alone and not any(tree.seat.follower.ready for tree in trees):  # Nobody is held up.
                wait(
                    {seat.call.background for seat in slow if seat.call.background},
                    allowance.overrun,
                )

    def _send_to_background(self, seats: list[_Seat]) -> list[Future[None]]:
        """A call has one thread at a time. Returns the new work that may be done soon."""
        behind = defaultdict(list)
        for seat in sorted(seats, key=lambda seat: seat.served):
            if not seat.follower.ready:
                behind[seat.call].append(seat)
        begun = []
        for call, own in behind.items():
            call.wanted = time.monotonic()
            if call.background:
                if not call.background.done():
                    continue
                call.background.result()
            if call.very_slow < VERY_SLOW_MASKS:
                call.background = self._background.submit(_mask_roots, self.compiler, own)
                begun.append(call.background)
            else:
                call.background = self._very_slow.submit(_mask_roots, self.compiler, own)
        return begun


def _mask_trees(trees: list[_Tree], late: threading.Event) -> None:
    for tree in trees:
        follower, call = tree.seat.follower, tree.seat.call
        if late.is_set() or call.cost >= tree.share or not follower.lock.acquire(blocking=False):
            continue
        try:
            began, call.in_foreground = time.thread_time(), True
            if not follower.started:
                continue
            if not follower.ready:
                follower.catch_up(LLMatcher.consume_token, math.inf)
            follower.visit(tree.tokens, tree.parents, tree.masks, began + tree.share)
            call.charge((time.thread_time() - began) / (1 + len(tree.masks)))
        finally:
            call.in_foreground = False
            follower.lock.release()


def _mask_roots(compiler: Compiler, seats: list[_Seat]) -> None:
    if time.monotonic() > seats[0].call.wanted + ABANDONED_SECONDS:
        return
    consume, deadline = compiler.unlocked_consume(), time.monotonic() + BACKGROUND_SECONDS
    for seat in seats:
        with seat.follower.lock:
            if not seat.follower.ready:
                seat.follower.catch_up(consume, deadline)
                seat.call.charge(seat.follower.root_seconds)
        seat.served = time.monotonic()
        if seat.served > deadline:
            return
