"""Suffix matching: no weights, only the request's own tokens and its prediction."""

import torch

from longstride.v1.worker_pb2 import Admission
from longstride.worker.device import upload, zeros_int32
from longstride.worker.future_map import FutureMap, position_capacity
from longstride_kernels.speculation.merge_suffix import merge_suffix
from longstride_kernels.speculation.suffix_match import (
    MAX_MATCH,
    NUM_BUCKETS,
    SuffixState,
    match_suffixes,
)
from longstride_kernels.tables import MAX_RUN, Lattice


class SuffixDrafter:
    """`future_map` has two sections of tokens: the second holds the callers' predicted outputs."""

    def __init__(self, future_map: FutureMap) -> None:
        self._requests, self._entries = future_map.requests, future_map.entries
        self._prediction_start = position_capacity(future_map.replica)
        rows, device = (
            len(self._requests.num_computed_tokens),
            self._requests.num_computed_tokens.device,
        )
        self.guesses = SuffixState(
            tokens=zeros_int32(device, rows, MAX_RUN) - 1,
            hit_rates=torch.zeros(rows, MAX_RUN, device=device),
            match_lens=zeros_int32(device, rows),
            positions=zeros_int32(device, rows),
            hits=zeros_int32(device, rows, NUM_BUCKETS),
            tries=zeros_int32(device, rows, NUM_BUCKETS),
            prediction_lens=zeros_int32(device, rows),
            sources=zeros_int32(device, rows),
            anchors=zeros_int32(device, rows),
        )

    def admit(self, admission: Admission) -> None:
        """Reset the request's row, and upload its predicted output if it has one."""
        future_index, job, guesses = admission.future_index, admission.job, self.guesses
        # With the prompt's end before it, a prediction matches from its first token on.
        text = [*job.prompt[-MAX_MATCH:], *job.prediction] if job.prediction else []
        if text:
            upload(text, self._requests.tokens[future_index, self._prediction_start :][: len(text)])
        guesses.prediction_lens[future_index].fill_(len(text))
        for table in guesses.hit_rates, guesses.hits, guesses.tries, guesses.anchors:
            table[future_index].zero_()

    def propose(self, lattice: Lattice, root_state: int) -> None:
        """Write states from `root_state` on, which merge each guess with the drafter's states."""
        requests, entries, num_trees = self._requests, self._entries, len(lattice.tokens)
        match_suffixes(requests, entries, self.guesses, num_trees, self._prediction_start)
        merge_suffix(lattice, entries, self.guesses, root_state)
