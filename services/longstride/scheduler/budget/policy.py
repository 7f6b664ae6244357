"""Chooses the draft's depth and each request's draft nodes, for the most tokens a second.

A *setting* is a draft depth with a total number of draft nodes for the round; no nodes is plain
decoding. The acceptance model predicts a setting's tokens, and the cost model its time.
"""

from collections import deque
from typing import NamedTuple

import numpy as np

from longstride.config import Config
from longstride.rpc.buckets import buckets
from longstride.scheduler.budget.acceptance import AcceptanceModel, TreeOutcome
from longstride.scheduler.budget.cost import CostModel, RoundLoad
from longstride.scheduler.request import Request
from longstride.v1.job_pb2 import Replica
from longstride.v1.worker_pb2 import Plan, Result

SETTING_ROUNDS = {"cuda": 8, "cpu": 4}  # for which a setting holds, unless the requests change
EXPLORATION_ROUNDS = 3  # for a setting that is chosen only to time it
SWITCH_MARGIN = 0.02  # by which another setting must beat the current one
# Upper confidence bound: rate a setting this many standard deviations faster than predicted. Plain
# decoding gets more, so that drafting never goes on being slower than it unnoticed.
EXPLORATION_SIGMAS, PLAIN_EXPLORATION_SIGMAS = 1.5, 5
# The range of `Plan.min_probability`. A GPU runs the rows that were planned, grown or not, so it
# uses the lowest. A CPU leaves out the nodes that do not pay for their rows.
LOWEST_MIN_PROBABILITY, HIGHEST_MIN_PROBABILITY = 0.002, 0.7
MAX_GRAMMAR_DRAFTS = 15  # Each node of a request with a grammar needs a mask from the host.


class TierRanking(NamedTuple):
    """Every request's tiers of nodes at one draft depth, by falling gain for each row."""

    request_indices: np.ndarray  # [tiers]: whose tier each is, among the eligible requests
    sizes: np.ndarray  # [tiers]
    # [6, tiers + 1]: prefix sums of planned nodes, accepted nodes, and RoundLoad's last four fields
    prefix_sums: np.ndarray


class PlannedRound(NamedTuple):
    """What the models need to know about a round in flight when its result comes."""

    plan: Plan
    depth_index: int
    context_lens: list[int]  # for each entry


class DraftBudget:
    """For each round, the scheduler calls `allocate_drafts`, `finish_plan` and later `observe`."""

    def __init__(self, config: Config, replica: Replica) -> None:
        self.drafting = config.speculates  # False while the draft worker is lost
        self._replica = replica
        self._fixed_tree_size = config.speculative_num_draft_tokens if replica.max_nodes > 1 else 1
        self._is_adaptive = config.speculates and not self._fixed_tree_size
        self._prunes_nodes = not (self._fixed_tree_size or config.simulate_accept_length)
        self._pads_rows = replica.device_type == "cuda"
        self._buckets = np.array(buckets(replica.max_logit_rows))
        self._acceptance = AcceptanceModel(replica)
        self._cost = CostModel(replica)

        # The current setting.
        self._depth_index = len(replica.draft_depths) - 1
        self._total_drafts = -1  # before the first choice
        self._min_probability = LOWEST_MIN_PROBABILITY
        # The batch that it was chosen for: its number of roots, and its eligible requests.
        self._chosen_for: tuple[int, list[Request]] | None = None
        self._num_rounds_left = 0

        self._in_flight: deque[PlannedRound] = deque()
        self._last_round_prefilled = False
        self._last_round_was_fitted = False  # whether its time updated the cost model's weights

    def allocate_drafts(self, decoding: list[Request], max_drafts: int) -> list[int]:
        """Return each request's draft nodes, roots left out, with at most `max_drafts` in all."""
        if not self.drafting:
            return [0] * len(decoding)
        # The target supplies one token itself, so drafts cannot help with a request's last.
        eligible = [
            r
            for r in decoding
            if r.call.speculates and r.max_tokens_left > 1 and not r.num_plain_rounds_left
        ]
        if not eligible:
            return [0] * len(decoding)
        if self._fixed_tree_size:
            eligible = eligible[: self._replica.max_trees]
            per_tree = min(self._fixed_tree_size, self._replica.max_nodes) - 1
            counts = [min(per_tree, max_drafts // len(eligible))] * len(eligible)
        else:
            if self._num_rounds_left <= 0 or self._chosen_for != (len(decoding), eligible):
                self._chosen_for = len(decoding), eligible
                self._choose_setting(decoding, eligible)
            request_indices, sizes, prefix_sums = self._ranking
            per_tier = (min(self._total_drafts, max_drafts) - prefix_sums[0, :-1]).clip(0, sizes)
            counts = np.bincount(request_indices, per_tier, len(eligible)).astype(int).tolist()
        num_drafts = dict(zip(eligible, counts, strict=True))
        return [num_drafts.get(request, 0) for request in decoding]

    def finish_plan(self, plan: Plan, requests: list[Request]) -> None:
        """Write the current setting into a plan whose entries are for `requests`."""
        plan.draft_depth = self._replica.draft_depths[self._depth_index]
        plan.min_probability = self._min_probability if self._prunes_nodes else 0
        if self._is_adaptive:
            context_lens = [request.num_tokens for request in requests]
            self._in_flight.append(PlannedRound(plan, self._depth_index, context_lens))
            for admission in plan.admissions:
                has_prediction = bool(admission.job.prediction)
                self._acceptance.reset_request(admission.future_index, has_prediction)
            self._num_rounds_left -= 1

    def observe(self, result: Result, seconds: float | None) -> None:
        """Update both models from the result and duration of the oldest round in flight."""
        if not self._is_adaptive:
            return
        round = self._in_flight.popleft()
        entries, runs = round.plan.entries[:], result.runs[:]
        run_lens = [len(run.token_ids) for run in runs]
        accepted_nodes, start, outcomes = result.accepted_nodes[:], 0, []
        by_suffix = result.suffix_hits[:] or [0] * len(runs)
        for entry, run, run_len, guessed in zip(entries, runs, run_lens, by_suffix, strict=True):
            if not run_len:
                continue
            nodes, start = accepted_nodes[start : start + run_len - 1], start + run_len - 1
            if entry.max_drafts and not run.finish:
                outcome = TreeOutcome(
                    entry.future_index, entry.max_drafts, run.drafted, nodes, guessed
                )
                outcomes.append(outcome)
        self._acceptance.observe(round.depth_index, outcomes)

        # Only pure decoding is timed. The drafter runs a prompt chunk in the round after it.
        prefilled = bool(round.plan.admissions) or any(entry.chunk > 1 for entry in entries)
        self._last_round_was_fitted = False
        if seconds and all(run_lens) and not (prefilled or self._last_round_prefilled):
            planned = [entry.max_drafts for entry in entries]
            verified = planned if self._pads_rows else [run.drafted for run in runs]
            self._cost.observe(_load_of(round, planned, verified), seconds)
            self._last_round_was_fitted = self._cost.is_warm
        self._last_round_prefilled = prefilled

    def _choose_setting(self, decoding: list[Request], eligible: list[Request]) -> None:
        """Compare plain decoding with every depth at every size of round, and adopt the best."""
        rankings = self._rank_tiers(eligible)
        total_drafts, num_accepted, load = self._list_settings(decoding, rankings)
        times = self._cost.predict(load)
        speeds = (len(decoding) + num_accepted) / times
        scores = (
            speeds if self._total_drafts < 0 else self._upper_bounds(speeds, total_drafts, load)
        )
        best = int(scores.argmax())

        self._depth_index = max(int(load.depth_index[best]), 0)
        self._total_drafts = round(total_drafts[best])
        self._ranking = rankings[self._depth_index]
        is_exploring = speeds[best] * (1 + SWITCH_MARGIN) < speeds.max()
        self._num_rounds_left = (
            EXPLORATION_ROUNDS if is_exploring else SETTING_ROUNDS[self._replica.device_type]
        )
        if not self._pads_rows:
            # A node pays if it is likely to gain more than the time of its row would otherwise.
            extra_rows = 4 + len(decoding) // 4
            wider = self._cost.predict(load._replace(num_drafts=load.num_drafts + extra_rows))
            break_even = (wider[best] - times[best]) / extra_rows * speeds[best]
            self._min_probability = min(
                max(break_even, LOWEST_MIN_PROBABILITY), HIGHEST_MIN_PROBABILITY
            )

    def _list_settings(
        self, decoding: list[Request], rankings: list[TierRanking]
    ) -> tuple[np.ndarray, np.ndarray, RoundLoad]:
        """Return the planned nodes, accepted nodes and load of each setting, all [settings].

        Plain decoding comes first. Then each depth has a setting that fills each bucket of rows.
        """
        num_roots, context = len(decoding), sum(request.num_tokens for request in decoding)
        max_total_drafts = min(
            rankings[0].prefix_sums[0, -1], self._replica.max_logit_rows - num_roots
        )
        sizes = np.unique(
            (self._buckets[self._buckets > num_roots] - num_roots).clip(max=max_total_drafts)
        )
        totals = [[np.interp(sizes, sums[0], row) for row in sums] for _, _, sums in rankings]
        total_drafts, num_accepted, *draft_load = np.hstack([np.zeros((6, 1)), *totals])
        depth_indices = np.repeat(np.arange(-1, len(rankings)), [1] + [len(sizes)] * len(rankings))
        root_load = np.full(len(total_drafts), num_roots), np.full(len(total_drafts), context)
        return total_drafts, num_accepted, RoundLoad(*root_load, depth_indices, *draft_load)

    def _upper_bounds(
        self, speeds: np.ndarray, total_drafts: np.ndarray, load: RoundLoad
    ) -> np.ndarray:
        """Return an optimistic speed for each setting, [settings], favouring the current one."""
        other_depth = load.depth_index != self._depth_index
        distances = np.abs(total_drafts - self._total_drafts) + 1e9 * other_depth
        current = int(distances.argmin()) if self._total_drafts else 0
        sigmas = np.where(total_drafts, EXPLORATION_SIGMAS, PLAIN_EXPLORATION_SIGMAS)
        sigmas *= self._last_round_was_fitted  # Exploring is wasted while rounds go untimed.
        bounds = speeds * np.exp(sigmas * self._cost.relative_std(load, current).clip(max=1))
        bounds[current] *= 1 + SWITCH_MARGIN
        return bounds

    def _rank_tiers(self, eligible: list[Request]) -> list[TierRanking]:
        """Return, for each draft depth, the order in which rows go to the requests' tiers."""
        starts, sizes = self._acceptance.tier_starts, self._acceptance.tier_sizes
        accepted, grown = self._acceptance.predict([request.future_index for request in eligible])
        limits = np.array(
            [MAX_GRAMMAR_DRAFTS if r.call.has_grammar else starts[-1] for r in eligible]
        )
        context_lens = np.array([request.num_tokens for request in eligible])
        rankings = []
        for gains, rows in zip(accepted, grown, strict=True):  # each [requests, tiers]
            rows = np.broadcast_to(sizes, rows.shape) if self._pads_rows else rows
            # A request's tiers stay in their own order, since a tree has no gaps.
            gain_per_row = np.minimum.accumulate(gains / np.maximum(rows, 1e-9), axis=1)
            allowed = starts <= limits[:, None]
            best_requests = np.argsort(-gain_per_row[:, 0], kind="stable")
            allowed[best_requests[self._replica.max_trees :]] = False
            order = np.argsort(-gain_per_row[allowed], kind="stable")
            owners, tiers = (indices[order] for indices in allowed.nonzero())
            trees, drafts, context = tiers == 0, rows[owners, tiers], context_lens[owners]
            load = trees, trees * context, drafts, drafts * context
            terms = np.array([sizes[tiers], gains[owners, tiers], *load])
            prefix_sums = np.pad(terms.cumsum(1), ((0, 0), (1, 0)))
            rankings.append(TierRanking(owners, sizes[tiers], prefix_sums))
        return rankings


def _load_of(round: PlannedRound, planned: list[int], verified: list[int]) -> RoundLoad:
    """Return the load of a round, given each entry's draft nodes as planned and as verified."""
    context_lens = round.context_lens
    tree_lens = [
        context_len for context_len, drafts in zip(context_lens, planned, strict=True) if drafts
    ]
    roots = len(context_lens), sum(context_lens)
    trees = round.depth_index if tree_lens else -1, len(tree_lens), sum(tree_lens)
    drafts = sum(verified), np.dot(verified, context_lens)
    return RoundLoad(*np.array([*roots, *trees, *drafts])[:, None])
