"""A whole replica in one process, without gRPC: the real scheduler core and both real workers."""

from collections import deque
from dataclasses import dataclass, field

import torch

from longstride.check.trial import load_beside
from longstride.config import Config
from longstride.scheduler.request import Request
from longstride.scheduler.scheduler import Scheduler
from longstride.target_worker.engine import TargetEngine
from longstride.target_worker.sampling.masking import Allowance
from longstride.v1.job_pb2 import Job

# So that a busy machine cuts no tree short.
PATIENT = Allowance(each=60, background=60)


def job(prompt, max_tokens=24, **settings):
    defaults = {"top_p": 1, "repetition_penalty": 1, "speculation": True}
    return Job(prompt=prompt, max_tokens=max_tokens, **defaults | settings)


@dataclass
class Outcome:
    request: Request
    runs: list = field(default_factory=list)

    @property
    def tokens(self):
        return [token for run in self.runs for token in run.token_ids]

    @property
    def finish(self):
        return self.runs[-1].finish

    @property
    def tokens_per_round(self):
        """Over the rounds after the one that ends the prefill."""
        lengths = [len(run.token_ids) for run in self.runs if run.token_ids][1:]
        return sum(lengths) / len(lengths)


class Rig:
    """Set `tamper(round)` to look at or rewrite the proposals before the target takes them."""

    def __init__(self, model, draft=None, **options):
        defaults = {"device": "cpu", "kv_tokens": 1024, "max_running_requests": 8}
        self.config = Config(str(model), draft=draft and str(draft), **defaults | options)
        self.tamper = lambda round: None
        with torch.no_grad():
            self.engine = TargetEngine(self.config)
            self.verifier, self.replica = self.engine.verifier, self.engine.replica
            self.verifier.pool.tensor.fill_(torch.nan)  # No unwritten slot may matter.
            self.verifier.warm_up()
            self.verifier.masking.allowance = PATIENT
            self.proposer = self._load_proposer() if self.config.speculates else None
        self.core = Scheduler(self.config, self.replica)
        self._plans, self._outcomes = deque(), {}

    def _load_proposer(self):
        proposer = load_beside(self.engine, self.config)
        if proposer.drafter:
            proposer.drafter.pool.tensor.fill_(torch.nan)
        proposer.warm_up()
        return proposer

    def submit(self, job, output=()):
        request = Request.alone(job, self.replica, output)
        self.core.submit(request)
        self._outcomes[request] = Outcome(request)
        return self._outcomes[request]

    @torch.no_grad()
    def step(self):
        """Runs one round, with the next already planned. False when there is nothing to do."""
        self._plans.extend(iter(self.core.plan, None))
        if not self._plans:
            return False
        plan = self._plans.popleft()
        if self.proposer:
            round = self.proposer.propose(plan)
            self.tamper(round)
        result = self.engine.run(plan).collect()
        if self.proposer:
            self.proposer.extend(round)
        for request, run in self.core.apply(result):
            self._outcomes[request].runs.append(run)
        return True

    def run(self, *jobs):
        outcomes = [self.submit(job) for job in jobs]
        while self.step():
            pass
        return outcomes
