"""Chooses the draft's depth and each request's nodes, for the most tokens a second."""

from collections import deque
from typing import NamedTuple

import numpy as np

from longstride.config import Config
from longstride.rpc.buckets import buckets
from longstride.scheduler.budget.acceptance import Acceptance, Outcome
from longstride.scheduler.budget.cost import Cost, Load
from longstride.scheduler.request import Request
from longstride.v1.job_pb2 import Replica
from longstride.v1.worker_pb2 import Plan, Result

PERIOD = {"cuda": 8, "cpu": 4}  # rounds between choices, unless the requests change
TRIAL = 3  # rounds for a choice that is made only to time it
MARGIN = 0.02  # that another choice must promise over the present one
# The doubts by which a time is taken to be shorter than predicted. Plain decoding gets more, so
# that drafts never go on being slower than it unnoticed.
CURIOSITY, PLAIN_CURIOSITY = 1.5, 5
# A GPU runs the rows that were planned, grown or not. A CPU leaves out those that do not pay.
LEAST_PROBABILITY, MOST_PROBABILITY = 0.002, 0.7
GRAMMAR_DRAFTS = 15  # Each node of a request with a grammar needs a mask from the host.


class Ranking(NamedTuple):
    """Groups of nodes at one depth, in the order in which rows go to them."""

    owners: np.ndarray  # indices of the requests that can use drafts
    sizes: np.ndarray
    # [6, groups + 1], running sums: planned nodes, then accepted ones, then the last four of Load
    sums: np.ndarray


class Budget:
    def __init__(self, config: Config, replica: Replica) -> None:
        self.drafting = config.speculates  # cleared when the draft worker is lost
        self._replica = replica
        self._fixed_nodes = config.speculative_num_draft_tokens if replica.max_nodes > 1 else 1
        self._learns = config.speculates and not self._fixed_nodes
        self._padded = replica.device_type == "cuda"
        self._sizes = np.array(buckets(replica.max_logit_rows))
        self._acceptance, self._cost = Acceptance(replica), Cost(replica)

        self._level, self._nodes = len(replica.draft_depths) - 1, -1  # the present choice
        self._prunes = not (self._fixed_nodes or config.simulate_accept_length)
        self._least = LEAST_PROBABILITY
        self._chosen_for: tuple[int, list[Request]] | None = None
        self._rounds_left = 0
        self._after_prefill = self._timing = False
        # For each round in flight: its plan, its depth's index and its requests' lengths.
        self._flights: deque[tuple[Plan, int, list[int]]] = deque()

    def drafts(self, decoding: list[Request], room: int) -> list[int]:
        """Draft nodes for each request, roots left out: at most `room` in all."""
        # The target supplies one token itself, so drafts cannot help with the last.
        helped = [
            r for r in decoding if r.call.speculates and r.tokens_left > 1 and not r.plain_rounds
        ]
        if not (self.drafting and helped):
            return [0] * len(decoding)
        if self._fixed_nodes:
            helped = helped[: self._replica.max_trees]
            each = min(self._fixed_nodes, self._replica.max_nodes) - 1
            shares = [min(each, room // len(helped))] * len(helped)
        else:
            if self._rounds_left <= 0 or self._chosen_for != (len(decoding), helped):
                self._chosen_for = len(decoding), helped
                self._choose(decoding, helped)
            owners, sizes, sums = self._ranking
            given = (min(self._nodes, room) - sums[0, :-1]).clip(0, sizes)
            shares = np.bincount(owners, given, len(helped)).astype(int).tolist()
        nodes = dict(zip(helped, shares, strict=True))
        return [nodes.get(request, 0) for request in decoding]

    def launch(self, plan: Plan, requests: list[Request]) -> None:
        """Completes a plan, whose entries are for `requests`."""
        plan.draft_depth = self._replica.draft_depths[self._level]
        plan.min_probability = self._least * self._prunes
        if self._learns:
            self._flights.append((plan, self._level, [r.length for r in requests]))
            for admission in plan.admissions:
                self._acceptance.admit(admission.future_index, bool(admission.job.prediction))
            self._rounds_left -= 1

    def observe(self, result: Result, seconds: float | None) -> None:
        """Learns from the oldest round in flight."""
        if not self._learns:
            return
        plan, level, lengths = self._flights.popleft()
        outcomes, drafts, nodes, whole = [], [], result.accepted_nodes[:], True
        first, guessed = 0, result.guessed[:] or [0] * len(lengths)
        for entry, run, guesses in zip(plan.entries, result.runs, guessed, strict=True):
            emitted = len(run.token_ids)
            accepted, first = nodes[first : first + emitted - 1], first + max(emitted - 1, 0)
            if entry.drafts and emitted and not run.finish:
                outcomes.append(
                    Outcome(entry.future_index, entry.drafts, run.drafted, accepted, guesses)
                )
            drafts.append(entry.drafts if self._padded else run.drafted)
            whole &= emitted > 0
        self._acceptance.observe(level, outcomes)

        # The drafter absorbs a prompt chunk in the time of the round after it.
        prefill = bool(plan.admissions) or any(entry.chunk > 1 for entry in plan.entries)
        self._timing = bool(seconds and whole and not (prefill or self._after_prefill))
        if seconds and self._timing:
            trees = [n for n, entry in zip(lengths, plan.entries, strict=True) if entry.drafts]
            load = (len(lengths), sum(lengths), level if trees else -1, len(trees), sum(trees))
            sums = np.array([*load, sum(drafts), np.dot(drafts, lengths)])[:, None]
            self._cost.observe(Load(*sums), seconds)
            self._timing = self._cost.settled
        self._after_prefill = prefill

    def _choose(self, decoding: list[Request], helped: list[Request]) -> None:
        """Weighs plain decoding against every depth with every size of round."""
        roots, context = len(decoding), sum(request.length for request in decoding)
        rankings = self._rank(helped)
        most = min(rankings[0].sums[0, -1], self._replica.max_logit_rows - roots)
        steps = np.unique((self._sizes[self._sizes > roots] - roots).clip(max=most))
        options = [[np.interp(steps, sums[0], row) for row in sums] for _, _, sums in rankings]
        nodes, accepted, *drafted = np.hstack([np.zeros((6, 1)), *options])
        levels = np.repeat(np.arange(-1, len(rankings)), [1] + [len(steps)] * len(rankings))
        load = Load(np.full(len(nodes), roots), np.full(len(nodes), context), levels, *drafted)
        times = self._cost.predict(load)
        rates = (roots + accepted) / times

        best = int(rates.argmax())
        if self._nodes >= 0:
            apart = np.abs(nodes - self._nodes) + 1e9 * (levels != self._level)
            present = int(apart.argmin()) if self._nodes else 0
            # A trial would be wasted while rounds go untimed.
            curiosity = np.where(nodes, CURIOSITY, PLAIN_CURIOSITY) * self._timing
            promise = rates * np.exp(curiosity * self._cost.doubts(load, present).clip(max=1))
            promise[present] *= 1 + MARGIN
            best = int(promise.argmax())
        self._level, self._nodes = max(int(levels[best]), 0), round(nodes[best])
        self._ranking = rankings[self._level]
        trial = rates[best] * (1 + MARGIN) < rates.max()
        self._rounds_left = TRIAL if trial else PERIOD[self._replica.device_type]
        if not self._padded:
            # A node pays if it is likely to gain more than the time of its row would.
            extra = 4 + roots // 4
            row = (self._cost.predict(load._replace(drafts=load.drafts + extra)) - times) / extra
            self._least = min(max(row[best] * rates[best], LEAST_PROBABILITY), MOST_PROBABILITY)

    def _rank(self, helped: list[Request]) -> list[Ranking]:
        """A ranking for each depth."""
        firsts, whole = self._acceptance.firsts, self._acceptance.sizes
        accepted, grown = self._acceptance.expect([request.future_index for request in helped])
        limits = np.array([GRAMMAR_DRAFTS if r.call.has_grammar else firsts[-1] for r in helped])
        lengths = np.array([request.length for request in helped])
        rankings = []
        for gains, rows in zip(accepted, grown, strict=True):
            rows = np.broadcast_to(whole, rows.shape) if self._padded else rows
            # A request's groups stay in their own order, since a tree has no gaps.
            worth = np.minimum.accumulate(gains / np.maximum(rows, 1e-9), axis=1)
            allowed = firsts <= limits[:, None]
            allowed[np.argsort(-worth[:, 0], kind="stable")[self._replica.max_trees :]] = False
            order = np.argsort(-worth[allowed], kind="stable")
            owners, groups = (index[order] for index in allowed.nonzero())
            trees, drafts, length = groups == 0, rows[owners, groups], lengths[owners]
            terms = whole[groups], gains[owners, groups], trees, trees * length, drafts
            sums = np.pad(np.array([*terms, drafts * length]).cumsum(1), ((0, 0), (1, 0)))
            rankings.append(Ranking(owners, whole[groups], sums))
        return rankings
