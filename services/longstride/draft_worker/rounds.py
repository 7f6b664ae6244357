"""The draft worker's round loop."""

from collections.abc import Iterator

from longstride.draft_worker.meter import Meter
from longstride.draft_worker.proposer import Proposer
from longstride.v1.worker_pb2 import Plan
from longstride.worker.future_map import Round
from longstride.worker.link import Link
from longstride.worker.streak import Streak, is_plain


def run_rounds(plans: Iterator[Plan], proposer: Proposer, link: Link, meter: Meter) -> None:
    def absorb(round: Round) -> None:
        link.wait(round, proposer.exchange.verified)
        meter.verified(round)
        proposer.absorb(round)

    streak = None
    for plan in plans:
        if streak and streak.extend(plan):
            continue
        if streak:
            absorb(proposer.futures.load(streak.merged()))
        round = proposer.propose(plan)
        meter.proposed(round)
        link.post(round, proposer.exchange.drafted)
        meter.posted(round)
        streak = Streak(plan, proposer.replica) if is_plain(plan) else None
        if not streak:
            absorb(round)
