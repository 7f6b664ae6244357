"""Several decoding steps for one plan. With a thousand requests, a plan costs more than a step."""

from dataclasses import replace

import torch

from longstride.target_worker.verifier import Verifier
from longstride.v1.job_pb2 import Run
from longstride.v1.worker_pb2 import Plan, Result
from longstride.worker.device import Milestone, download
from longstride.worker.link.exchange import view_accepted

STEPS = 8  # The scheduler takes them for one run, so its `max_run` must be this.


class MultiStep:
    def __init__(self, verifier: Verifier, plan: Plan) -> None:
        requests, entries = verifier.requests, verifier.entries
        self._round = round = verifier.load(plan)
        decoding = (requests.num_tokens - requests.seq_lens)[entries.future_indices] == 1
        self._steps = []
        for _ in range(STEPS):
            verifier.verify(round)
            self._steps.append(download(verifier.exchange.results))
            entries.chunk_lens.copy_(decoding)
            round = replace(round, num_tokens=len(round.entries))
        self._copied = Milestone(decoding.device)

    def collect(self) -> Result:
        self._copied.wait()
        steps = [view_accepted(step) for step in self._steps]
        tokens = torch.stack([step.tokens[:, 0] for step in steps], 1).tolist()
        emitted = torch.stack([step.num_emitted for step in steps]).sum(0).tolist()
        finish = torch.stack([step.finish for step in steps]).sum(0).tolist()
        runs = [
            Run(token_ids=tokens[i][: emitted[i]], finish=finish[i]) for i in self._round.places
        ]
        return Result(round=self._round.number, runs=runs)
