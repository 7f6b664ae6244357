"""The draft worker's round loop."""

from collections.abc import Iterator

from longstride.draft_worker.metrics import DraftMetrics
from longstride.draft_worker.proposer import Proposer
from longstride.v1.worker_pb2 import Plan
from longstride.worker.future_map import Round
from longstride.worker.link.base import Link
from longstride.worker.link.streak import Streak, is_plain


def run_rounds(plans: Iterator[Plan], proposer: Proposer, link: Link, meter: DraftMetrics) -> None:
    def extend(round: Round) -> None:
        link.wait(round, proposer.exchange.verified)
        meter.verified(round)
        proposer.extend(round)

    streak = None
    for plan in plans:
        if streak and streak.extend(plan):
            continue
        if streak:
            extend(proposer.future_map.load(streak.merged()))
        round = proposer.propose(plan)
        meter.proposed(round)
        link.post(round, proposer.exchange.drafted)
        meter.posted(round)
        streak = Streak(plan, proposer.replica) if is_plain(plan) else None
        if not streak:
            extend(round)
