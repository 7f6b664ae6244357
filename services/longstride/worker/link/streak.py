"""Plain rounds of the same requests cross the link as one round with long runs.

That keeps a drafter out of the way while it does not pay: no handover and no pass, until it absorbs
the whole streak at once. Both workers apply this rule to the same plans, so they agree unprompted.
Any other plan ends a streak first, so no page or future index is reused before it is absorbed.
"""

from longstride.v1.job_pb2 import Replica
from longstride.v1.worker_pb2 import Entry, Plan
from longstride_kernels.tables import MAX_RUN


def is_plain(plan: Plan) -> bool:
    return not plan.admissions and all(e.chunk == 1 and not e.drafts for e in plan.entries)


class Streak:
    def __init__(self, first: Plan, replica: Replica) -> None:
        self.length, self.capacity = 1, min(MAX_RUN, replica.max_batch_tokens // len(first.entries))
        self._slots = [entry.future_index for entry in first.entries]
        self._pages: list[list[int]] = [[] for _ in self._slots]
        self._link_id, self._round = first.link_id, first.round

    def extend(self, plan: Plan) -> bool:
        """Adds the plan, if it belongs."""
        if self.length == self.capacity or plan.link_id != self._link_id or not is_plain(plan):
            return False
        if [entry.future_index for entry in plan.entries] != self._slots:
            return False
        self.length, self._round = self.length + 1, plan.round
        for pages, entry in zip(self._pages, plan.entries, strict=True):
            pages += entry.new_pages
        return True

    def merged(self) -> Plan:
        """One plan for all its rounds, without the first one's new pages."""
        entries = [
            Entry(future_index=slot, chunk=self.length, new_pages=pages)
            for slot, pages in zip(self._slots, self._pages, strict=True)
        ]
        return Plan(round=self._round, entries=entries, link_id=self._link_id)
