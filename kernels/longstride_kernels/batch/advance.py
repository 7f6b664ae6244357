"""`advance` appends each entry's run to its request, and updates the request's lengths.

Both workers do this after every round, each to its own copy of `Requests`.
"""

import triton
import triton.language as tl

from longstride_kernels.operation import Operation
from longstride_kernels.tables import (
    Accepted,
    Entries,
    Requests,
    positive_counts,
    request_tokens_ptr,
)


def _reference(requests: Requests, entries: Entries, accepted: Accepted) -> None:
    for entry, _ in positive_counts(entries.chunk_lens):
        future_index = int(entries.future_indices[entry])
        run = accepted.tokens[entry, : int(accepted.num_emitted[entry])]
        num_tokens = int(requests.num_tokens[future_index])
        requests.tokens[future_index, num_tokens : num_tokens + len(run)] = run
        requests.num_tokens[future_index] += len(run)
        requests.num_computed_tokens[future_index] += accepted.num_committed[entry]
        requests.finished[future_index] |= accepted.finish[entry]


@triton.jit
def _advance_requests_kernel(requests, entries, accepted, MAX_RUN: tl.constexpr):
    entry = tl.program_id(0)
    if tl.load(entries.chunk_lens + entry) > 0:
        future_index = tl.load(entries.future_indices + entry)
        num_emitted = tl.load(accepted.num_emitted + entry)
        num_tokens = tl.load(requests.num_tokens + future_index)
        offsets = tl.arange(0, MAX_RUN)
        run = tl.load(accepted.tokens + entry * MAX_RUN + offsets)
        seq_len = tl.load(requests.num_computed_tokens + future_index)
        seq_len += tl.load(accepted.num_committed + entry)
        finished = tl.load(requests.finished + future_index) | tl.load(accepted.finish + entry)
        tokens_ptr = request_tokens_ptr(requests, future_index)
        tl.store(tokens_ptr + num_tokens + offsets, run, offsets < num_emitted)
        tl.store(requests.num_tokens + future_index, num_tokens + num_emitted)
        tl.store(requests.num_computed_tokens + future_index, seq_len)
        tl.store(requests.finished + future_index, finished)


def _launch(requests: Requests, entries: Entries, accepted: Accepted) -> None:
    num_entries, max_run = accepted.tokens.shape
    _advance_requests_kernel[(num_entries,)](
        requests, entries, accepted, MAX_RUN=max_run, num_warps=1
    )


advance = Operation(_launch, _reference)
