"""The offline engine for tests: it records each request's runs, and lets a test alter the trees."""

from dataclasses import dataclass, field

import torch
from torch.utils._pytree import tree_leaves

from longstride.config import Config
from longstride.offline.engine import OfflineEngine, greedy_job
from longstride.scheduler.request import Request
from longstride.target_worker.engine import TargetEngine
from longstride.target_worker.sampling.mask_pool import MaskBudget

# So that a busy machine cuts no tree short.
PATIENT = MaskBudget(per_request=60, background_wait=60)


def job(prompt, max_tokens=24, **settings):
    return greedy_job(prompt, max_tokens, **settings)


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


class Rig(OfflineEngine):
    """Set `tamper(round)` to look at or rewrite the proposals before the target validates them."""

    def __init__(self, model, draft=None, **options):
        defaults = {"device": "cpu", "kv_tokens": 1024, "max_running_requests": 8}
        config = Config(str(model), draft=draft and str(draft), **defaults | options)
        self.tamper = lambda round: None
        with torch.no_grad():
            target = TargetEngine(config)
            self.verifier = target.verifier
            poison(self.verifier.pool)
            self.verifier.warm_up()
            self.verifier.grammar_masker.budget = PATIENT
        super().__init__(config, target)
        self._outcomes = {}

    def _load_proposer(self):
        proposer = super()._load_proposer()
        if proposer.drafter:
            poison(proposer.drafter.runner.pool)
        return proposer

    def _propose(self, proposer, plan):
        round = proposer.propose(plan)
        self.tamper(round)
        return round

    def submit(self, job, output=()):
        request = super().submit(job, output)
        self._outcomes[request] = Outcome(request)
        return self._outcomes[request]

    def step(self):
        """Takes the result of one round. False when there is nothing to do."""
        runs = super().step()
        for request, run in runs or ():
            self._outcomes[request].runs.append(run)
        return runs is not None

    def run(self, *jobs):
        outcomes = [self.submit(job) for job in jobs]
        while self.step():
            pass
        return outcomes


def poison(pool):
    """Fills the caches with NaN, since no unwritten slot may matter."""
    for cache in pool.caches:
        for tensor in tree_leaves(vars(cache)):
            if torch.is_tensor(tensor) and tensor.is_floating_point():
                tensor.fill_(torch.nan)
