"""The target's use of the link in each round. `draft_worker/rounds.py` is the other side."""

from dataclasses import replace

from longstride.target_worker.verifier import Verifier
from longstride.v1.worker_pb2 import Plan
from longstride.worker.future_map import Round
from longstride.worker.link.base import Link
from longstride.worker.link.streak import Streak, StreakBuffer, can_join_streak


class LinkSync:
    """Waits for the drafter's trees before a round, and posts the accepted runs after it.

    A streak waits only before its first round and posts only after its last. A plan that names no
    open link runs without the drafter.
    """

    _last_round: Round

    def __init__(self, verifier: Verifier, links: dict[int, Link]) -> None:
        """`links` holds the open link by its id. It changes as draft workers come and go."""
        self._links, self._grammar_masker = links, verifier.grammar_masker
        self._exchange, self._replica = verifier.exchange, verifier.replica
        self._streak_buffer = StreakBuffer(
            verifier.future_map,
            verifier.exchange,
            verifier.batch,
            verifier.trees,
            verifier.paths,
            verifier.aux_hidden,
        )
        self._link: Link | None = None
        self._streak: Streak | None = None

    def warm_up(self) -> None:
        """Run an empty streak, so that its kernels are compiled before serving."""
        self._streak_buffer.start(num_entries=1, max_rounds=1)
        self._streak_buffer.save_round(0, deferred_entries=[])
        self._streak_buffer.flush()

    def append_or_end_streak(self, plan: Plan) -> None:
        """Add `plan` to the streak in progress, or else end that streak and post it.

        Call this before the plan is loaded, while the device still holds the streak's entries.
        """
        if self._link and self._streak and not self._streak.try_append(plan):
            self._streak_buffer.flush()
            num_committed = self._last_round.num_committed * self._streak.num_rounds
            merged = replace(self._last_round, num_committed=num_committed)
            self._link.post(merged, self._exchange.target_slices)
            self._streak = None

    def wait_for_trees(self, plan: Plan, round: Round) -> None:
        """Make the round wait for the drafter's trees. A plain plan also starts a streak."""
        if self._streak:
            return
        self._link = self._links.get(plan.link_id)
        if self._link:
            self._link.wait(round, self._exchange.draft_slices)
            if can_join_streak(plan):
                self._streak = Streak(plan, self._replica)
                self._streak_buffer.start(len(plan.entries), self._streak.max_rounds)

    def post_accepted(self, round: Round) -> None:
        """Publish the round's runs and hidden states, or save them until the streak ends."""
        self._last_round = round
        if self._streak:
            step = self._streak.num_rounds - 1
            self._streak_buffer.save_round(step, self._grammar_masker.deferred_entries)
        elif self._link:
            self._link.post(round, self._exchange.target_slices)
