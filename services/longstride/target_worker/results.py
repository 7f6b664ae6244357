"""Copies a round's accepted runs to the host, without blocking the next round.

Shapes: B entries in a batch (padded).
"""

import numpy as np
from torch import Tensor

from longstride.target_worker.sampling.logprobs import PendingLogprobs
from longstride.v1.job_pb2 import FINISH_ERROR, Run
from longstride.v1.worker_pb2 import Result
from longstride.worker.device import StreamEvent, download
from longstride.worker.future_map import Round
from longstride.worker.link.exchange import view_accepted

_NO_TOKEN_ERROR = "no token can follow: all are barred, or the logits are not finite"


class PendingResult:
    """A round's result on its way to the host. Create it right after the round is enqueued."""

    def __init__(
        self,
        round: Round,
        accepted_buffer: Tensor,
        paths_and_guesses: Tensor,
        logprobs: list[PendingLogprobs],
        grammar_errors: dict[int, str],
    ) -> None:
        """Enqueue the copies, before the next round overwrites these device tensors.

        `accepted_buffer` [4 + MAX_RUN, B] holds the runs. `paths_and_guesses` [2, B, MAX_RUN] holds
        each entry's accepted nodes, root first, and the tokens that suffix matching guessed.
        `grammar_errors` says, by entry, why a request's grammar allows no token.
        """
        self._round, self._logprobs, self._grammar_errors = round, logprobs, grammar_errors
        self._accepted_buffer = download(accepted_buffer)
        self._paths_and_guesses = download(paths_and_guesses) if round.num_trees else None
        self._copies_done = StreamEvent(accepted_buffer.device)

    def collect(self) -> Result:
        """Wait for the copies, and build the message for the scheduler. Any thread may do this."""
        self._copies_done.wait()
        num_entries, accepted = len(self._round.entries), view_accepted(self._accepted_buffer)
        _, num_emitted, num_drafts, finish, tokens = (
            table[:num_entries].tolist() for table in accepted
        )
        runs = [
            Run(token_ids=tokens[i][: num_emitted[i]], drafted=num_drafts[i], finish=finish[i])
            for i in range(num_entries)
        ]
        for logprobs in self._logprobs:
            logprobs.add_to(runs)
        for entry, run in enumerate(runs):
            if run.finish == FINISH_ERROR:
                run.invalid = entry in self._grammar_errors
                run.error = self._grammar_errors.get(entry, _NO_TOKEN_ERROR)

        # The scheduler expects the plan's order, not the batch's.
        order = self._round.batch_indices
        result = Result(round=self._round.number, runs=[runs[i] for i in order])
        if self._paths_and_guesses is not None:
            paths, guesses = self._paths_and_guesses.numpy()[:, order]
            # [num_entries, MAX_RUN - 1]: every token of a run but its last is an accepted draft.
            is_draft = np.arange(1, paths.shape[1]) < np.array(num_emitted)[order, None]
            result.accepted_nodes.extend(paths[:, 1:][is_draft].tolist())
            matches = guesses == accepted.tokens.numpy()[order]
            num_leading_matches = (matches[:, :-1] & is_draft).cumprod(1).sum(1)
            result.suffix_hits.extend(num_leading_matches.tolist())
        return result
