"""Suffix matching: no weights, only the request's own tokens and its prediction."""

import torch

from longstride.v1.worker_pb2 import Admission
from longstride.worker.device import ints, upload
from longstride.worker.future_map import FutureMap, position_capacity
from longstride_kernels.speculation.merge_suffix import merge_suffix
from longstride_kernels.speculation.suffix_match import LENGTHS, MAX_MATCH, Guesses, match_suffixes
from longstride_kernels.tables import MAX_RUN, Lattice


class SuffixDrafter:
    """`future_map` has two sections of tokens: the second holds predictions."""

    def __init__(self, future_map: FutureMap) -> None:
        self._requests, self._entries = future_map.requests, future_map.entries
        self._prediction_start = position_capacity(future_map.replica)
        slots, device = len(self._requests.seq_lens), self._requests.seq_lens.device
        self.guesses = Guesses(
            tokens=ints(device, slots, MAX_RUN) - 1,
            rates=torch.zeros(slots, MAX_RUN, device=device),
            matched=ints(device, slots),
            known=ints(device, slots),
            hits=ints(device, slots, LENGTHS),
            tries=ints(device, slots, LENGTHS),
            predicted=ints(device, slots),
            source=ints(device, slots),
            anchor=ints(device, slots),
        )

    def admit(self, admission: Admission) -> None:
        slot, job, guesses = admission.future_index, admission.job, self.guesses
        # Led by the prompt's end, a prediction matches from the first token on.
        text = [*job.prompt[-MAX_MATCH:], *job.prediction] if job.prediction else []
        if text:
            upload(text, self._requests.tokens[slot, self._prediction_start :][: len(text)])
        guesses.predicted[slot].fill_(len(text))
        for table in guesses.rates, guesses.hits, guesses.tries, guesses.anchor:
            table[slot].zero_()

    def propose(self, lattice: Lattice, root: int) -> None:
        """Add states from `root` on, which merge the guess with the states before them."""
        count = len(lattice.tokens)
        match_suffixes(self._requests, self._entries, self.guesses, count, self._prediction_start)
        merge_suffix(lattice, self._entries, self.guesses, root)
