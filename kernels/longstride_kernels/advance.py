"""Applies a round's runs to the FutureMap. Both workers do this, each to its own copy."""

import triton
import triton.language as tl

from longstride_kernels.operation import Operation
from longstride_kernels.tables import Entries, Requests, Runs, active, token_row


def _twin(requests: Requests, entries: Entries, runs: Runs) -> None:
    for entry, _ in active(entries.chunks):
        slot, emitted = int(entries.slots[entry]), int(runs.emitted[entry])
        known = int(requests.known[slot])
        requests.tokens[slot, known : known + emitted] = runs.tokens[entry, :emitted]
        requests.known[slot] += emitted
        requests.length[slot] += runs.committed[entry]
        requests.finished[slot] |= runs.finish[entry]


@triton.jit
def _advance(requests, entries, runs, MAX_RUN: tl.constexpr):
    entry = tl.program_id(0)
    if tl.load(entries.chunks + entry) > 0:
        slot, emitted = tl.load(entries.slots + entry), tl.load(runs.emitted + entry)
        known, step = tl.load(requests.known + slot), tl.arange(0, MAX_RUN)
        run = tl.load(runs.tokens + entry * MAX_RUN + step)
        length = tl.load(requests.length + slot) + tl.load(runs.committed + entry)
        finished = tl.load(requests.finished + slot) | tl.load(runs.finish + entry)
        tl.store(token_row(requests, slot) + known + step, run, step < emitted)
        tl.store(requests.known + slot, known + emitted)
        tl.store(requests.length + slot, length)
        tl.store(requests.finished + slot, finished)


def _launch(requests: Requests, entries: Entries, runs: Runs) -> None:
    count, max_run = runs.tokens.shape
    _advance[(count,)](requests, entries, runs, max_run, num_warps=1)


advance = Operation(_launch, _twin)
