"""The draft worker's round loop."""

from collections.abc import Iterator

from longstride.draft_worker.metrics import DraftMetrics
from longstride.draft_worker.proposer import Proposer
from longstride.v1.worker_pb2 import Plan
from longstride.worker.future_map import Round
from longstride.worker.link.base import Link
from longstride.worker.link.streak import Streak, can_join_streak


def run_rounds(
    plans: Iterator[Plan], proposer: Proposer, link: Link, metrics: DraftMetrics
) -> None:
    """For each plan: propose trees, post them, wait for the target, and extend the draft KV.

    A streak of plain rounds posts once, at its start, and extends the KV once, at its end.
    """

    def wait_and_extend(round: Round) -> None:
        link.wait(round, proposer.exchange.target_slices)
        metrics.after_wait(round)
        proposer.extend(round)

    streak = None
    for plan in plans:
        if streak and streak.try_append(plan):
            continue
        if streak:
            wait_and_extend(proposer.future_map.load(streak.merged_plan()))
        round = proposer.propose(plan)
        metrics.after_propose(round)
        link.post(round, proposer.exchange.draft_slices)
        metrics.after_post(round)
        streak = Streak(plan, proposer.replica) if can_join_streak(plan) else None
        if not streak:
            wait_and_extend(round)
