"""Multi-step scheduling. With a thousand requests, a plan costs more than a decoding step."""

import copy
from dataclasses import replace

import torch

from longstride.config import Config
from longstride.offline.engine import OfflineEngine
from longstride.target_worker.engine import TargetEngine
from longstride.target_worker.verifier import Verifier
from longstride.v1.job_pb2 import Run
from longstride.v1.worker_pb2 import Plan, Result
from longstride.worker.device import StreamEvent, download
from longstride.worker.link.exchange import view_accepted

STEPS = 8


class MultiStepEngine(OfflineEngine):
    """Decodes STEPS tokens for each plan, without speculation."""

    def __init__(self, config: Config, target: TargetEngine) -> None:
        replica = copy.copy(target.replica)
        replica.max_run = STEPS  # The scheduler takes the steps for one run, and reserves for it.
        super().__init__(config, target, replica)

    def _enqueue(self, plan: Plan) -> "MultiStep":
        return MultiStep(self.target.verifier, plan)


class MultiStep:
    """Runs the plan once. The entries that were already decoding then take further steps."""

    def __init__(self, verifier: Verifier, plan: Plan) -> None:
        requests, entries = verifier.requests, verifier.entries
        self._round = round = verifier.load(plan)
        uncomputed = requests.num_tokens - requests.num_computed_tokens
        is_decoding = uncomputed[entries.future_indices] == 1
        self._steps = []
        for _ in range(STEPS):
            verifier.verify(round)
            self._steps.append(download(verifier.exchange.accepted_buffer))
            entries.chunk_lens.copy_(is_decoding)
            round = replace(round, num_tokens=len(round.entries))
        self._copied = StreamEvent(is_decoding.device)

    def collect(self) -> Result:
        self._copied.wait()
        steps = [view_accepted(step) for step in self._steps]
        tokens = torch.stack([step.tokens[:, 0] for step in steps], 1).tolist()
        emitted = torch.stack([step.num_emitted for step in steps]).sum(0).tolist()
        finish = torch.stack([step.finish for step in steps]).sum(0).tolist()
        runs = [
            Run(token_ids=tokens[i][: emitted[i]], finish=finish[i])
            for i in self._round.batch_indices
        ]
        return Result(round=self._round.number, runs=runs)
