"""The target's side of the link in each round. Within a streak it neither waits nor posts."""

from dataclasses import replace

from longstride.target_worker.backlog import Backlog
from longstride.target_worker.verifier import Verifier
from longstride.v1.worker_pb2 import Plan
from longstride.worker.future_map import Round
from longstride.worker.link.base import Link
from longstride.worker.link.streak import Streak, is_plain


class Handover:
    _latest: Round

    def __init__(self, verifier: Verifier, links: dict[int, Link]) -> None:
        self._links = links
        self._exchange, self._replica = verifier.exchange, verifier.replica
        self._backlog = Backlog(verifier)
        self._link: Link | None = None
        self._streak: Streak | None = None

    def warm_up(self) -> None:
        self._backlog.begin(1, 1)
        self._backlog.keep(0)
        self._backlog.write()

    def prepare(self, plan: Plan) -> None:
        """Call this before the plan is loaded."""
        if self._link and self._streak and not self._streak.extend(plan):
            self._backlog.write()
            merged = replace(
                self._latest, num_committed=self._latest.num_committed * self._streak.length
            )
            self._link.post(merged, self._exchange.verified)
            self._streak = None

    def wait(self, plan: Plan, round: Round) -> None:
        if self._streak:
            return
        self._link = self._links.get(plan.link_id)
        if self._link:
            self._link.wait(round, self._exchange.drafted)
            if is_plain(plan):
                self._streak = Streak(plan, self._replica)
                self._backlog.begin(len(plan.entries), self._streak.capacity)

    def post(self, round: Round) -> None:
        self._latest = round
        if self._streak:
            self._backlog.keep(self._streak.length - 1)
        elif self._link:
            self._link.post(round, self._exchange.verified)
