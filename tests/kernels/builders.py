"""Builds the inputs that operations take. Sizes rarely vary, as each new one is compiled anew."""

import math
import random

import pytest
import torch

from longstride_kernels.batch.prepare_inputs import prepare_inputs
from longstride_kernels.gemm.fp8 import Fp8Tensor, quantize
from longstride_kernels.speculation.accept import accept
from longstride_kernels.speculation.suffix_match import NUM_BUCKETS, SuffixState
from longstride_kernels.speculation.validate_tree import validate_trees
from longstride_kernels.tables import (
    BRANCHES,
    MAX_RUN,
    Accepted,
    Batch,
    Entries,
    Lattice,
    Proposals,
    Requests,
    Trees,
)

NUM_ENTRIES, MAX_NODES, VOCAB_SIZE, ROUND = 16, 64, 100, 7
STALE = 77  # what an earlier round left in a buffer


# The interpreter's bf16 arithmetic is wrong, so only a GPU runs that.
in_each_dtype = pytest.mark.parametrize(
    ("device", "dtype"),
    [("cpu", torch.float32), ("cpu", torch.float16)]
    + [
        pytest.param("cuda", dtype, marks=pytest.mark.gpu)
        for dtype in (torch.float32, torch.float16, torch.bfloat16)
    ],
    ids=str,
)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def full(*shape, value=STALE):
    """Return an int32 tensor, by default full of stale values that must not affect a result."""
    return torch.full(shape, value, dtype=torch.int32)


def padded(values, size=NUM_ENTRIES, value=0):
    return ints([*values] + [value] * (size - len(values)))


def make_requests(num_rows=NUM_ENTRIES + 1, max_len=256, page_size=16, **fields):
    """Return greedy requests with random tokens and shuffled pages. `fields` set the first rows."""
    num_pages = math.ceil(max_len / page_size)
    low, high = torch.randint(-(2**31), 2**31, (2, num_rows), dtype=torch.int32)
    requests = Requests(
        tokens=torch.randint(VOCAB_SIZE, (num_rows, max_len), dtype=torch.int32),
        page_table=torch.randperm(num_rows * num_pages, dtype=torch.int32).view(num_rows, -1),
        stop_tokens=full(num_rows, 64, value=-1),
        num_computed_tokens=full(num_rows, value=0),
        num_tokens=full(num_rows, value=1),
        finished=full(num_rows, value=0),
        max_lens=full(num_rows, value=max_len),
        top_k=full(num_rows, value=0),
        seed_low=low.clone(),
        seed_high=high.clone(),
        temperature=torch.zeros(num_rows),
        top_p=torch.ones(num_rows),
        min_p=torch.zeros(num_rows),
        token_stride=max_len,
        page_stride=num_pages,
        page_size=page_size,
    )
    for name, values in fields.items():
        getattr(requests, name)[: len(values)] = torch.tensor(values)
    return requests


def make_entries(chunk_lens, num_drafts, min_score=-math.inf, size=NUM_ENTRIES):
    """Return a plan. Its future indices are shuffled, so that using an entry's index fails."""
    future_indices = padded(random.sample(range(size), len(chunk_lens)), size, value=size)
    chunk_lens, num_drafts = padded(chunk_lens, size), padded(num_drafts, size)
    return Entries(future_indices, chunk_lens, num_drafts, ints([ROUND]), torch.tensor([min_score]))


def empty_proposals(num_entries=NUM_ENTRIES, max_nodes=MAX_NODES):
    return Proposals(*full(3, num_entries), *full(2, num_entries, max_nodes))


def empty_trees(num_tokens, num_entries=NUM_ENTRIES, max_nodes=MAX_NODES):
    return Trees(
        *(full(num_entries) for _ in range(3)),
        *(full(num_entries, max_nodes) for _ in range(3)),
        full(num_entries, max_nodes, max_nodes).to(torch.int8),
        *(full(num_entries) for _ in range(2)),
        *(full(num_tokens, value=3) for _ in range(4)),  # Stale indices are still in range.
    )


def empty_batch(future_indices, num_tokens, mask):
    return Batch(
        future_indices,
        *(full(len(future_indices)) for _ in range(5)),
        mask,
        *(full(num_tokens) for _ in range(3)),
        full(len(future_indices), MAX_NODES),
        *(full(len(future_indices), value=0) for _ in range(2)),
    )


def empty_accepted(num_entries=NUM_ENTRIES):
    return Accepted(*(full(num_entries) for _ in range(4)), full(num_entries, MAX_RUN))


def empty_lattice(num_entries, num_states):
    shape = num_entries, num_states, BRANCHES
    return Lattice(full(*shape, value=-1), torch.full(shape, -math.inf), full(*shape, value=-1))


def empty_guesses(num_rows=NUM_ENTRIES + 1):
    return SuffixState(
        full(num_rows, MAX_RUN),
        torch.zeros(num_rows, MAX_RUN),
        *(full(num_rows) for _ in range(2)),
        *(full(num_rows, NUM_BUCKETS, value=0) for _ in range(2)),
        *(full(num_rows, value=0) for _ in range(3)),
    )


def random_tree(num_drafts, vocab=VOCAB_SIZE):
    """Return a tree as the tests write it: a (token, parent) for each of nodes 1 and up."""
    return [(random.randrange(vocab), random.randrange(node + 1)) for node in range(num_drafts)]


def chain(tokens):
    return [(token, parent) for parent, token in enumerate(tokens)]


def path_to(tree, node):
    """Return the nodes from the root down to `node`."""
    return [*path_to(tree, tree[node - 1][1]), node] if node else [0]


class Round:
    """The tables of one round. `specs` has a (seq_len, chunk_len, tree) for each entry."""

    def __init__(self, specs, page_size=16, max_len=256, padding=5):
        self.specs = specs
        self.entries = make_entries([s[1] for s in specs], [len(s[2]) for s in specs])
        self.future_indices = self.entries.future_indices[: len(specs)].tolist()
        self.requests = make_requests(max_len=max_len, page_size=page_size)
        self.proposals = empty_proposals()
        for entry, (start, chunk_len, tree) in enumerate(specs):
            future_index = self.future_indices[entry]
            self.requests.num_computed_tokens[future_index] = start
            self.requests.num_tokens[future_index] = start + chunk_len
            self.proposals.rounds[entry], self.proposals.positions[entry] = ROUND, start
            self.proposals.num_drafts[entry] = len(tree)
            for node, (token, parent) in enumerate(tree, 1):
                self.proposals.tokens[entry, node] = token
                self.proposals.parents[entry, node] = parent
        self.num_unpadded = sum(chunk_len + len(tree) for _, chunk_len, tree in specs)
        self.num_tokens = self.num_unpadded + padding
        self.scratch_start = self.requests.page_table.numel() * page_size
        self.trees = empty_trees(self.num_tokens)
        self.batch = empty_batch(
            self.entries.future_indices, self.num_tokens, self.trees.ancestry[:, :, 1:]
        )._replace(parents=self.trees.parents)
        self.accepted, self.paths = empty_accepted(), full(NUM_ENTRIES, MAX_RUN)

    def prepare(self):
        """Validate the trees and fill the batch, with the references."""
        requests, trees = self.requests, self.trees
        validate_trees.reference(requests, self.entries, self.proposals, trees, 2**31 - 1, MAX_RUN)
        assert torch.equal(trees.num_drafts, self.entries.max_drafts), "a tree was refused"
        prepare_inputs.reference(
            requests, self.batch, trees.chunk_starts, trees.chunk_lens, self.num_tokens,
            trees, self.scratch_start,
        )  # fmt: skip
        return self

    def kv_slot(self, entry, position):
        pages = self.requests.page_table[self.future_indices[entry]]
        page_size = self.requests.page_size
        return int(pages[position // page_size]) * page_size + position % page_size


ACCEPTED_PATH = [0, 2, 4, 6, 8, 10, 12]


def accepted_round(page_size=16):
    """Return a round after `accept`, with four entries.

    Entry 0 accepts ACCEPTED_PATH, which skips every first branch and crosses position 16. Entry 1
    stops at its root, entry 2 has no chunk, and entry 3 is in the middle of its prompt.
    """
    tree = [(token, parent) for parent in ACCEPTED_PATH[:-1] for token in (1, 2)]
    round = Round([(12, 1, tree), (30, 1, tree), (3, 0, []), (0, 140, [])], page_size).prepare()
    round.requests.num_tokens[round.future_indices[3]] = 200
    round.requests.stop_tokens[round.future_indices[1], 0] = 3
    choices = padded([2] * 13 + [3] * 13 + [4], round.num_tokens, value=-1)
    accept.reference(
        round.requests, round.entries, round.trees, choices, round.accepted, round.paths
    )
    return round


def fp8_weight(*shape, group):
    """Return an FP8 weight in `Linear`'s layout, with scales that differ along both dimensions."""
    magnitudes = torch.rand(*shape[:-1], 1) * torch.linspace(0.2, 2, shape[-1])
    values, scales, *_ = quantize(torch.randn(shape) * magnitudes / shape[-1] ** 0.5, group)
    return Fp8Tensor(values, scales.mT.contiguous().mT, group)
