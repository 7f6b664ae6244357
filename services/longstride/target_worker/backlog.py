"""Keeps what a streak of plain rounds commits, and writes it to the exchange as one round."""

import numpy as np
import torch

from longstride.target_worker.verifier import Verifier
from longstride.worker.device import upload
from longstride_kernels.speculation.gather_hidden import gather_hidden
from longstride_kernels.tables import MAX_RUN


class Backlog:
    """The device must hold one of the streak's plans whenever a method is called."""

    def __init__(self, verifier: Verifier) -> None:
        self._verifier, self._slots = verifier, verifier.entries.future_indices
        self._features = torch.zeros_like(verifier.features)
        self._entries, self._steps = (
            torch.arange(size, dtype=torch.int32, device=self._slots.device)
            for size in (len(self._slots), MAX_RUN)
        )

    def begin(self, entries: int, capacity: int) -> None:
        """Call this before the first round runs."""
        requests = self._verifier.requests
        self._length, self._known = requests.seq_lens[self._slots], requests.num_tokens[self._slots]
        self._kept = self._features[: entries * capacity].unflatten(0, (entries, capacity))
        self._missed = np.zeros(entries, np.int32)  # rounds in which each waited for its grammar

    def keep(self, step: int) -> None:
        """Call this after each round."""
        verifier, entries = self._verifier, len(self._kept)
        if not verifier.aux_layers:
            return
        features = verifier.features.index_select(0, verifier.batch.query_starts[:entries])
        if self._missed.any():
            steps = upload(step - self._missed, self._slots.new_empty(entries))
            self._kept[self._entries[:entries], steps] = features
        else:
            self._kept[:, step] = features
        if verifier.masking.waiting:
            self._missed[verifier.masking.waiting] += 1

    def write(self) -> None:
        verifier, slots = self._verifier, self._slots
        requests, runs = verifier.requests, verifier.exchange.accepted
        runs.num_committed.copy_(requests.seq_lens[slots] - self._length)
        runs.num_emitted.copy_(requests.num_tokens[slots] - self._known)
        runs.finish.copy_(requests.finished[slots])
        runs.tokens.copy_(requests.tokens[slots[:, None], self._known[:, None] + self._steps])
        if verifier.aux_layers:
            # An entry that finishes commits nothing more, so its rows read as a prompt chunk.
            batch = verifier.batch._replace(query_starts=self._entries * self._kept.shape[1])
            trees = verifier.trees._replace(chunk_lens=runs.num_committed)
            gather_hidden(
                self._features, batch, trees, runs, verifier.paths, verifier.exchange.hidden
            )
