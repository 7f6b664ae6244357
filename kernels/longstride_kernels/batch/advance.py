"""Applies a round's runs to the FutureMap. Both workers do this, each to its own copy."""

import triton
import triton.language as tl

from longstride_kernels.operation import Operation
from longstride_kernels.tables import Accepted, Entries, Requests, active, token_row


def _reference(requests: Requests, entries: Entries, runs: Accepted) -> None:
    for entry, _ in active(entries.chunk_lens):
        slot, emitted = int(entries.future_indices[entry]), int(runs.num_emitted[entry])
        known = int(requests.num_tokens[slot])
        requests.tokens[slot, known : known + emitted] = runs.tokens[entry, :emitted]
        requests.num_tokens[slot] += emitted
        requests.seq_lens[slot] += runs.num_committed[entry]
        requests.finished[slot] |= runs.finish[entry]


@triton.jit
def _advance(requests, entries, runs, MAX_RUN: tl.constexpr):
    entry = tl.program_id(0)
    if tl.load(entries.chunk_lens + entry) > 0:
        slot, emitted = tl.load(entries.future_indices + entry), tl.load(runs.num_emitted + entry)
        known, step = tl.load(requests.num_tokens + slot), tl.arange(0, MAX_RUN)
        run = tl.load(runs.tokens + entry * MAX_RUN + step)
        length = tl.load(requests.seq_lens + slot) + tl.load(runs.num_committed + entry)
        finished = tl.load(requests.finished + slot) | tl.load(runs.finish + entry)
        tl.store(token_row(requests, slot) + known + step, run, step < emitted)
        tl.store(requests.num_tokens + slot, known + emitted)
        tl.store(requests.seq_lens + slot, length)
        tl.store(requests.finished + slot, finished)


def _launch(requests: Requests, entries: Entries, runs: Accepted) -> None:
    count, max_run = runs.tokens.shape
    _advance[(count,)](requests, entries, runs, max_run, num_warps=1)


advance = Operation(_launch, _reference)
