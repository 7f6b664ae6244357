"""The device tables that operations read and write. Kernels receive them as tuples of pointers.

Shapes use: R slots (future indices, plus a spare one for padding), E entries (a power of two),
N nodes in a tree (a power of two), T rows in a pass, L rows with logits. Node 0 of a tree is its
root. Tensors are contiguous and int32 unless noted.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

MAX_RUN = 32  # the most tokens that a round can emit for one request
BRANCHES = 16  # children of a lattice state
STOP, LENGTH, FAILED = 1, 2, 3  # values of Runs.finish, as in the Finish message


class Requests(NamedTuple):
    """The FutureMap: what the device knows about each running request."""

    tokens: Tensor  # [R, token_stride] prompt, then output
    page_table: Tensor  # [R, page_stride]
    stop_tokens: Tensor  # [R, a power of two] padded with -1
    seq_lens: Tensor  # [R] positions that have KV
    num_tokens: Tensor  # [R] tokens known; length + 1 while decoding
    finished: Tensor  # [R] sticky
    max_lens: Tensor  # [R] the most tokens, prompt included
    top_k: Tensor  # [R]
    seed_low: Tensor  # [R]
    seed_high: Tensor  # [R]
    temperature: Tensor  # [R] float32; 0 is greedy
    top_p: Tensor  # [R] float32
    min_p: Tensor  # [R] float32
    token_stride: int
    page_stride: int
    page_size: int

    def kv_slots(self, slot: int, positions: Tensor) -> Tensor:
        """Where a request's positions lie in the KV pool."""
        page = self.page_table[slot, positions // self.page_size]
        return page * self.page_size + positions % self.page_size


class Entries(NamedTuple):
    """The plan of the current round. Unused entries have the spare slot and a chunk of 0."""

    future_indices: Tensor  # [E]
    chunk_lens: Tensor  # [E] known tokens to run
    num_drafts: Tensor  # [E] the most draft nodes
    round: Tensor  # [1]
    min_score: Tensor  # [1] float32; the log of the plan's min_probability


class Lattice(NamedTuple):
    """A drafter's candidates. Each state lists the tokens that may follow it, best first."""

    tokens: Tensor  # [entries, states, BRANCHES]; -1 where the logits were not finite
    scores: Tensor  # float32 log-probabilities, the same shape
    successors: Tensor  # the state after each token, or -1


class Proposals(NamedTuple):
    """The trees as the draft worker wrote them. The target trusts none of it."""

    rounds: Tensor  # [E]
    positions: Tensor  # [E] the root's position
    num_drafts: Tensor  # [E] nodes after the root
    tokens: Tensor  # [E, N]
    parents: Tensor  # [E, N]


class Trees(NamedTuple):
    """The target's checked copy of the trees, and where their nodes lie in the pass."""

    starts: Tensor  # [E] position of the chunk's first token
    chunk_lens: Tensor  # [E] 0 for a finished request; the chunk's last token is the root
    num_drafts: Tensor  # [E]
    tokens: Tensor  # [E, N]
    parents: Tensor  # [E, N]
    depths: Tensor  # [E, N]
    ancestry: Tensor  # [E, N, N] int8: 1 + the steps from a node up to a non-root ancestor, else 0
    node_counts: Tensor  # [E] rows of logits
    first_nodes: Tensor  # [E] the root's row of logits; the drafts follow
    node_rows: Tensor  # [L] the pass's row behind each row of logits
    node_entries: Tensor  # [L]
    node_future_indices: Tensor  # [L] -1 for padding
    node_positions: Tensor  # [L] position of the token to choose


class Batch(NamedTuple):
    """The rows of one pass, packed entry by entry, and what each attends to.

    A row sees its request's pages up to its own position, then the entry's scratch under `mask`.
    """

    future_indices: Tensor  # [E]
    query_starts: Tensor  # [E]
    query_lens: Tensor  # [E]
    paged_lens: Tensor  # [E], or as far as entries have rows: positions held in pages
    scratch_starts: Tensor  # [E] a slot of the KV pool
    scratch_lens: Tensor  # [E]
    # [entries, rows, scratch] int8, strided. 0 hides a key. Otherwise its magnitude is 1 + the
    # distance between the two positions, and it is negative for a key that comes later.
    mask: Tensor
    tokens: Tensor  # [T]
    positions: Tensor  # [T]
    slot_mapping: Tensor  # [T] where the row's K and V go; -1 for padding


class Accepted(NamedTuple):
    """What a round decided."""

    num_committed: Tensor  # [E] positions that gained KV
    num_emitted: Tensor  # [E]
    num_drafts: Tensor  # [E]
    finish: Tensor  # [E]
    tokens: Tensor  # [E, MAX_RUN]


def active(counts: Tensor) -> list[tuple[int, int]]:
    """For references: (entry, count) wherever the count is positive."""
    return [(entry, count) for entry, count in enumerate(counts.tolist()) if count > 0]


@triton.jit
def locate(sizes, index):
    """Where `index` falls when groups of `sizes` are laid end to end: (group, offset in it)."""
    before = tl.cumsum(sizes, 0) <= index
    return tl.sum(before.to(tl.int32)), index - tl.sum(tl.where(before, sizes, 0))


@triton.jit
def kv_slot(requests, slot, position, mask):
    """`Requests.kv_slots` for kernels."""
    row = requests.page_table + slot * requests.page_stride
    page = tl.load(row + position // requests.page_size, mask, other=0)
    return page * requests.page_size + position % requests.page_size


@triton.jit
def token_row(requests, slot):
    return requests.tokens + slot.to(tl.int64) * requests.token_stride
