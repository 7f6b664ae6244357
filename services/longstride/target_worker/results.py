"""Brings a round's runs to the host without holding up the next round."""

import torch

from longstride.target_worker.verifier import Verifier
from longstride.v1.job_pb2 import FINISH_ERROR, Run
from longstride.v1.worker_pb2 import Result
from longstride.worker.device import download
from longstride.worker.exchange import view_runs
from longstride.worker.future_map import Round


class PendingResult:
    """Made right after a round is enqueued, and collected from any thread."""

    def __init__(self, verifier: Verifier, round: Round) -> None:
        self._round = round
        self._runs = download(verifier.exchange.results)
        self._copied = None
        if verifier.exchange.results.is_cuda:
            self._copied = torch.cuda.Event(blocking=True)
            self._copied.record()

    def collect(self) -> Result:
        if self._copied:
            self._copied.synchronize()
        count = len(self._round.entries)
        _, emitted, drafted, finish, tokens = (t[:count].tolist() for t in view_runs(self._runs))
        runs = [
            Run(token_ids=tokens[i][: emitted[i]], drafted=drafted[i], finish=finish[i])
            for i in range(count)
        ]
        for run in runs:
            if run.finish == FINISH_ERROR:
                run.error = "the model's logits are not finite, or no token is allowed"
        return Result(round=self._round.number, runs=[runs[i] for i in self._round.places])
