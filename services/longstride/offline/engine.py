"""Runs the scheduler and both workers in one process, without gRPC or a link."""

from collections import deque
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from longstride.config import Config
from longstride.draft_worker.loading import load_proposer
from longstride.draft_worker.proposer import Proposer
from longstride.scheduler.request import Request
from longstride.scheduler.scheduler import Scheduler
from longstride.target_worker.engine import TargetEngine
from longstride.v1.job_pb2 import Job, Replica, Run
from longstride.v1.worker_pb2 import Plan, Result
from longstride.worker.future_map import Round


class Pending(Protocol):
    def collect(self) -> Result:
        """Wait for a round that has been enqueued."""


class OfflineEngine:
    """Several may use one warm target in turn, each with its own speculation settings."""

    @torch.no_grad()
    def __init__(
        self, config: Config, target: TargetEngine, replica: Replica | None = None
    ) -> None:
        """`replica` holds the limits that the scheduler plans with, if not the target's own."""
        self.config, self.target, self.replica = config, target, replica or target.replica
        self.scheduler = Scheduler(config, self.replica)
        self.proposer = self._load_proposer() if config.speculates else None
        if self.proposer:
            self.proposer.warm_up()
        self._in_flight: deque[Pending] = deque()

    def submit(self, job: Job, output: Sequence[int] = ()) -> Request:
        """Queue a job. `output` holds any tokens that it has already emitted."""
        request = Request.from_job(job, output)
        self.scheduler.submit(request)
        return request

    @torch.no_grad()
    def step(self) -> list[tuple[Request, Run]] | None:
        """Enqueue each round that can be planned, and return the runs of the oldest.

        Return None if there is nothing to do.
        """
        self._in_flight.extend(map(self._enqueue, iter(self.scheduler.plan, None)))
        if not self._in_flight:
            return None
        return self.scheduler.apply(self._in_flight.popleft().collect())

    def _enqueue(self, plan: Plan) -> Pending:
        """The workers share one stream here, which orders them as a link would."""
        if not self.proposer:
            return self.target.run(plan)
        round = self._propose(self.proposer, plan)
        result = self.target.run(plan)
        self.proposer.extend(round)
        return result

    def _propose(self, proposer: Proposer, plan: Plan) -> Round:
        return proposer.propose(plan)

    def _load_proposer(self) -> Proposer:
        verifier = self.target.verifier
        shared = vars(verifier.exchange) | verifier.tables_for_drafter()
        return load_proposer(self.config, self.replica, self.target.device, shared)


def greedy_job(prompt: Sequence[int], max_tokens: int, **settings: Any) -> Job:
    """Make a job that speculates, and is greedy without penalties unless `settings` differ."""
    fields: dict[str, Any] = {"top_p": 1, "repetition_penalty": 1, "speculation": True} | settings
    return Job(prompt=prompt, max_tokens=max_tokens, **fields)
