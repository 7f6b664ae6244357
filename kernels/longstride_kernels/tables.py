"""The device tables that a round works on, in the order in which it fills them.

    Requests    every running request: tokens, pages and sampling settings
    Entries     the round's plan, with one entry for each request that takes part
    Lattice     a drafter's candidate tokens
    Proposals   the trees that the draft worker grew from the lattice
    Trees       the target's validated copy of those trees
    Batch       the tokens of one forward pass, and the keys that each attends to
    Accepted    the tokens that the target accepted

Each table is a NamedTuple of tensors, which a Triton kernel receives as a tuple of pointers.
Offsets and counts stay on the device, so one CUDA graph fits any mix of requests. Tensors are
contiguous and int32 unless noted. Shapes throughout this package use these letters:

    R   rows of the FutureMap: one for each future index, and a spare one for unused entries
    B   entries in a batch, padded to a power of two
    N   nodes in a tree, padded to a power of two
    T   tokens in a forward pass; a *row* of the pass is one token
    L   rows with logits: one for each node of each tree
    V   the size of the vocabulary

A *future index* is a request's row of `Requests`, and a *slot* is a token's place in the KV pool.
An entry runs a *chunk* of tokens that are already known, then its *drafts*. The chunk is a part of
the prompt or, while decoding, the last emitted token. The chunk's last token is the *root*, node 0
of the entry's tree, and the drafts are nodes 1 and up. Plain decoding is a tree of one node.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

MAX_RUN = 32  # The most tokens that one round can emit for one request.
BRANCHES = 16  # The candidate tokens in each state of a lattice.
FINISH_STOP, FINISH_LENGTH, FINISH_ERROR = 1, 2, 3  # As in job.proto. 0 means not finished.


class Requests(NamedTuple):
    """The FutureMap's tensors: what the device knows about each running request."""

    tokens: Tensor  # [R, token_stride] the prompt, then the output
    page_table: Tensor  # [R, page_stride] the request's pages, in order of position
    stop_tokens: Tensor  # [R, a power of two] padded with -1
    num_computed_tokens: Tensor  # [R] positions whose KV is committed
    num_tokens: Tensor  # [R] known tokens, prompt included; num_computed_tokens + 1 while decoding
    finished: Tensor  # [R] nonzero once the request has finished; later rounds skip it
    max_lens: Tensor  # [R] the limit on num_tokens
    top_k: Tensor  # [R] 0 keeps every token
    seed_low: Tensor  # [R] the low 32 bits of the sampling seed
    seed_high: Tensor  # [R] the high 32 bits
    temperature: Tensor  # [R] float32; 0 is greedy
    top_p: Tensor  # [R] float32
    min_p: Tensor  # [R] float32
    token_stride: int
    page_stride: int
    page_size: int

    def kv_slots(self, future_index: int, positions: Tensor) -> Tensor:
        """Return the slots that hold one request's `positions`, in the shape of `positions`."""
        pages = self.page_table[future_index, positions // self.page_size]
        return pages * self.page_size + positions % self.page_size


class Entries(NamedTuple):
    """The scheduler's plan for the current round.

    Entries that may have drafts come first. Unused entries have the spare future index and an
    empty chunk.
    """

    future_indices: Tensor  # [B]
    chunk_lens: Tensor  # [B] known tokens to run
    max_drafts: Tensor  # [B] the most drafts that the entry's tree may have
    round: Tensor  # [1] the round's number
    min_score: Tensor  # [1] float32; a draft's path must exceed this log-probability


class Lattice(NamedTuple):
    """A drafter's candidates, as a graph from which each entry's tree is grown.

    Each state lists the tokens that may come next, best first, and the state that each leads to.
    `num_trees` covers the first entries of the batch, which are the ones that may have drafts.
    """

    tokens: Tensor  # [num_trees, num_states, BRANCHES] -1 where there is no candidate
    scores: Tensor  # [num_trees, num_states, BRANCHES] float32; the token's log-probability
    successors: Tensor  # [num_trees, num_states, BRANCHES] the state after the token, or -1


class Proposals(NamedTuple):
    """The trees as the draft worker wrote them. The target trusts none of it."""

    rounds: Tensor  # [B] the round that the tree was drafted for
    positions: Tensor  # [B] the position of the tree's root
    num_drafts: Tensor  # [B] nodes after the root
    tokens: Tensor  # [B, N] unused at node 0
    parents: Tensor  # [B, N] unused at node 0


class Trees(NamedTuple):
    """The target's validated copy of the trees, and where their nodes lie in the forward pass.

    `validate_trees` fills the fields down to `ancestry`, and `prepare_inputs` fills the rest. Only
    an entry whose chunk is a single token has drafts. A parent always comes before its children,
    but nodes are not sorted by depth, and no path has more than MAX_RUN nodes. Values past an
    entry's last node are left over from earlier rounds.

    Between the forward pass and `accept`, a grammar that lacks a mask may lower `num_drafts`, or
    take the root off `chunk_lens`. `Batch` still describes the rows that were run.
    """

    chunk_starts: Tensor  # [B] the position of the chunk's first token
    chunk_lens: Tensor  # [B] as planned, or 0 if the request has finished since
    num_drafts: Tensor  # [B] 0 if the proposal was invalid
    tokens: Tensor  # [B, N] unused at node 0: the root's token is in `Requests`
    parents: Tensor  # [B, N] unused at node 0
    depths: Tensor  # [B, N] 0 for the root
    # [B, N, N] int8. [b, i, j] is 1 if draft j is node i, 2 if it is i's parent, and so on, and 0
    # if it is not on i's path. The root's row and column are 0. Undefined without drafts.
    ancestry: Tensor
    node_counts: Tensor  # [B] the entry's rows of logits: 1 + num_drafts, or 0 without a chunk
    logit_starts: Tensor  # [B] node i has row logit_starts + i of the logits
    node_rows: Tensor  # [L] the row of the forward pass that gives these logits
    node_entries: Tensor  # [L]
    node_future_indices: Tensor  # [L] -1 for padding
    node_positions: Tensor  # [L] the position of the token that these logits choose


class Batch(NamedTuple):
    """The rows of one forward pass, and the keys that each row attends to.

    Rows are packed entry after entry, and those from `query_lens.sum()` on are padding. An entry
    whose `query_lens` is 0 takes no part. A row attends to its request's pages, up to its own
    position and below `paged_lens`, and then to the entry's *scratch* under `mask`. The scratch is
    a range of slots past the pool's pages, which holds the K and V of drafts for one round.

    `prepare_inputs` lays out an entry as its chunk in order of position, then its drafts in order
    of node. The chunk has `query_lens - scratch_lens` rows and ends at position `paged_lens - 1`.
    It may start at any position, since it can follow an earlier chunk or a cached prefix. If there
    are drafts, the entry's row i is node i, and the scratch's key j is node j + 1.

    While a drafter proposes, its batch has no chunk. The entry's rows are then the last
    `query_lens` keys of the scratch, and any keys before them are drafts from shallower depths.

    A pass cannot know which of its rows will be kept, not even the chunk's: see `Accepted`.
    Writing K and V to pages early is safe, as `Requests.num_computed_tokens` says which count.
    """

    future_indices: Tensor  # [B]
    query_starts: Tensor  # [B] the entry's first row
    query_lens: Tensor  # [B] the entry's number of rows
    # [B] positions in pages, this pass's chunk included. May stop after the last entry with rows.
    paged_lens: Tensor
    scratch_starts: Tensor  # [B] the slot of the scratch's first key
    scratch_lens: Tensor  # [B] keys in the scratch, this pass's included
    # [entries, rows, keys] int8, at least as large as the entries with a scratch need, and
    # contiguous only in `keys`. 0 hides a scratch key from a row. Otherwise the magnitude is 1 plus
    # the distance between their positions, which sliding windows read. It is negative for a key
    # that comes after the row, which only non-causal attention sees.
    mask: Tensor
    tokens: Tensor  # [T] filled only by `prepare_inputs`; 0 for padding
    positions: Tensor  # [T] a draft's is the root's position plus its depth; 0 for padding
    slot_mapping: Tensor  # [T] the slot for the row's K and V; -1 for padding
    # Only recurrent layers read the rest, and no drafter has such layers.
    parents: Tensor  # [B, N] as in `Trees`
    # [B] from the plan. If the round commits the token before this position, the entry's recurrent
    # state at that point is copied to the state `snapshots`. 0 stores none.
    snapshot_positions: Tensor
    snapshots: Tensor  # [B] counted from the first future index, since snapshots follow those


class Accepted(NamedTuple):
    """What the target decided in a round. Both workers apply it to their own `Requests`.

    An entry's *run* is the tokens that it emits: its accepted drafts, then the target's own choice
    after the last of them. The run's last token has no KV yet, and is the next round's root.

    The rows to commit are the first `Trees.chunk_lens` of the entry's chunk, then the drafts
    `paths[entry, 1:num_emitted]`. `paths` [B, MAX_RUN] is the target's list of accepted nodes,
    root first, which `accept` writes beside this table. A cache must drop all other rows:

        the entry                         num_committed                  num_emitted
        reaches its last known token      chunk_len + num_emitted - 1    1 to MAX_RUN
        stops short of that token         chunk_len                      0
        fails, has finished or is unused  0                              0

    An entry stops short in the middle of a prompt, and when a grammar holds its root back. A later
    round then runs that root again. After a streak, the draft worker gets a single table whose
    runs cover all of the streak's rounds.
    """

    num_committed: Tensor  # [B] positions that gained KV; added to `Requests.num_computed_tokens`
    num_emitted: Tensor  # [B] tokens in the run; added to `Requests.num_tokens`
    num_drafts: Tensor  # [B] drafts that were verified, accepted or not
    finish: Tensor  # [B] FINISH_STOP, FINISH_LENGTH, FINISH_ERROR or 0
    tokens: Tensor  # [B, MAX_RUN] the run; undefined past num_emitted


def positive_counts(counts: Tensor) -> list[tuple[int, int]]:
    """Return (index, count) for each positive value in a vector. The torch references use this."""
    return [(index, count) for index, count in enumerate(counts.tolist()) if count > 0]


@triton.jit
def find_segment(lengths, index):
    """Return (segment, offset in it) for `index`, where segments of `lengths` lie end to end.

    An index past the last segment gives the number of segments.
    """
    ends_before = tl.cumsum(lengths, 0) <= index
    return tl.sum(ends_before.to(tl.int32)), index - tl.sum(tl.where(ends_before, lengths, 0))


@triton.jit
def descending_ranks(scores):
    """Return each branch's place in a sorted state, by counting the `scores` that beat its own."""
    branches = tl.arange(0, scores.shape[0])
    tied = (scores[None, :] == scores[:, None]) & (branches[None, :] < branches[:, None])
    return tl.sum(((scores[None, :] > scores[:, None]) | tied).to(tl.int32), 1)


@triton.jit
def load_kv_slots(requests, future_index, positions, mask):
    """Return the slots that hold one request's `positions`, as `Requests.kv_slots` does."""
    pages_ptr = requests.page_table + future_index * requests.page_stride
    pages = tl.load(pages_ptr + positions // requests.page_size, mask=mask, other=0)
    return pages * requests.page_size + positions % requests.page_size


@triton.jit
def request_tokens_ptr(requests, future_index):
    """Return a pointer to one request's row of `Requests.tokens`."""
    return requests.tokens + future_index.to(tl.int64) * requests.token_stride
