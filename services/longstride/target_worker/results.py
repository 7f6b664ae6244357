"""Brings a round's runs to the host without holding up the next round."""

import numpy as np
from torch import Tensor

from longstride.target_worker.sampling.logprobs import PendingScores
from longstride.v1.job_pb2 import FINISH_ERROR, Run
from longstride.v1.worker_pb2 import Result
from longstride.worker.device import Milestone, download
from longstride.worker.future_map import Round
from longstride.worker.link.exchange import view_accepted

_NO_TOKEN = "no token can follow: all are barred, or the logits are not finite"


class PendingResult:
    """Made right after a round is enqueued, and collected from any thread."""

    def __init__(
        self,
        round: Round,
        results: Tensor,
        trace: Tensor,
        scores: list[PendingScores],
        problems: dict[int, str],
    ) -> None:
        """`trace` holds the accepted paths, then suffix matching's guesses.

        `problems` say, by entry, why a request's grammar allows no token.
        """
        self._round, self._scores, self._problems = round, scores, problems
        self._runs = download(results)
        self._trace = download(trace) if round.num_trees else None
        self._copied = Milestone(results.device)

    def collect(self) -> Result:
        self._copied.wait()
        count, tables = len(self._round.entries), view_accepted(self._runs)
        _, emitted, drafted, finish, tokens = (table[:count].tolist() for table in tables)
        runs = [
            Run(token_ids=tokens[i][: emitted[i]], drafted=drafted[i], finish=finish[i])
            for i in range(count)
        ]
        for scores in self._scores:
            scores.add_to(runs)
        for entry, run in enumerate(runs):
            if run.finish == FINISH_ERROR:
                run.invalid = entry in self._problems
                run.error = self._problems.get(entry, _NO_TOKEN)
        places = self._round.places
        result = Result(round=self._round.number, runs=[runs[i] for i in places])
        if self._trace is not None:
            paths, guesses = self._trace.numpy()[:, places]
            drafts = np.arange(1, paths.shape[1]) < np.array(emitted)[places, None]
            result.accepted_nodes.extend(paths[:, 1:][drafts].tolist())
            right = guesses == tables.tokens.numpy()[places]
            result.guessed.extend((right[:, :-1] & drafts).cumprod(1).sum(1).tolist())
        return result
