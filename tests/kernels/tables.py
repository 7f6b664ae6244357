"""Builds the tables that operations take. Sizes rarely vary, as each new one is compiled anew."""

import importlib
import math
import pkgutil
import random

import pytest
import torch

import longstride_kernels
from longstride_kernels.batch.prepare_inputs import prepare_inputs
from longstride_kernels.operation import Operation
from longstride_kernels.speculation.suffix_match import LENGTHS, Guesses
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

ENTRIES, NODES, VOCAB, ROUND = 16, 64, 100, 7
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


def operations():
    """Every Operation in the package, by name."""
    names = [
        module.name
        for module in pkgutil.walk_packages(longstride_kernels.__path__, "longstride_kernels.")
    ]
    modules = [importlib.import_module(name) for name in names]
    return {n: v for m in modules for n, v in vars(m).items() if isinstance(v, Operation)}


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def full(*shape, value=STALE):
    return torch.full(shape, value, dtype=torch.int32)


def padded(values, size=ENTRIES, value=0):
    return ints([*values] + [value] * (size - len(values)))


def make_requests(slots=ENTRIES + 1, context=256, page_size=16, **columns):
    """Greedy requests with random tokens and shuffled pages. `columns` set the first slots."""
    pages = math.ceil(context / page_size)
    low, high = torch.randint(-(2**31), 2**31, (2, slots), dtype=torch.int32)
    requests = Requests(
        tokens=torch.randint(VOCAB, (slots, context), dtype=torch.int32),
        page_table=torch.randperm(slots * pages, dtype=torch.int32).view(slots, pages),
        stop_tokens=full(slots, 64, value=-1),
        seq_lens=full(slots, value=0),
        num_tokens=full(slots, value=1),
        finished=full(slots, value=0),
        max_lens=full(slots, value=context),
        top_k=full(slots, value=0),
        seed_low=low.clone(),
        seed_high=high.clone(),
        temperature=torch.zeros(slots),
        top_p=torch.ones(slots),
        min_p=torch.zeros(slots),
        token_stride=context,
        page_stride=pages,
        page_size=page_size,
    )
    for name, values in columns.items():
        getattr(requests, name)[: len(values)] = torch.tensor(values)
    return requests


def make_entries(chunks, drafts, min_score=-math.inf, size=ENTRIES):
    """The slots are shuffled, so that mistaking an entry for its slot shows."""
    slots = padded(random.sample(range(size), len(chunks)), size, value=size)
    chunks, drafts = padded(chunks, size), padded(drafts, size)
    return Entries(slots, chunks, drafts, ints([ROUND]), torch.tensor([min_score]))


def empty_proposals(entries=ENTRIES, nodes=NODES):
    return Proposals(*full(3, entries), *full(2, entries, nodes))


def empty_trees(rows, entries=ENTRIES, nodes=NODES):
    return Trees(
        *(full(entries) for _ in range(3)),
        *(full(entries, nodes) for _ in range(3)),
        full(entries, nodes, nodes).to(torch.int8),
        *(full(entries) for _ in range(2)),
        *(full(rows, value=3) for _ in range(4)),  # Stale indices are still in range.
    )


def empty_batch(slots, rows, mask):
    return Batch(
        slots, *(full(len(slots)) for _ in range(5)), mask, *(full(rows) for _ in range(3))
    )


def empty_runs(entries=ENTRIES):
    return Accepted(*(full(entries) for _ in range(4)), full(entries, MAX_RUN))


def empty_lattice(entries, states):
    shape = entries, states, BRANCHES
    return Lattice(full(*shape, value=-1), torch.full(shape, -math.inf), full(*shape, value=-1))


def empty_guesses(slots=ENTRIES + 1):
    return Guesses(
        full(slots, MAX_RUN),
        torch.zeros(slots, MAX_RUN),
        *(full(slots) for _ in range(2)),
        *(full(slots, LENGTHS, value=0) for _ in range(2)),
        *(full(slots, value=0) for _ in range(3)),
    )


def random_tree(drafts, vocab=VOCAB):
    """(token, parent) for nodes 1 and up."""
    return [(random.randrange(vocab), random.randrange(node + 1)) for node in range(drafts)]


def chain(tokens):
    return [(token, parent) for parent, token in enumerate(tokens)]


def lineage(tree, node):
    """The nodes from the root down to `node`."""
    return [*lineage(tree, tree[node - 1][1]), node] if node else [0]


class Round:
    """The tables of one round. Each of `work` is (positions with KV, chunk, tree)."""

    def __init__(self, work, page_size=16, context=256, padding=5):
        self.work = work
        self.entries = make_entries([w[1] for w in work], [len(w[2]) for w in work])
        self.slots = self.entries.future_indices[: len(work)].tolist()
        self.requests = make_requests(context=context, page_size=page_size)
        self.proposals = empty_proposals()
        for entry, (start, chunk, tree) in enumerate(work):
            slot = self.slots[entry]
            self.requests.seq_lens[slot], self.requests.num_tokens[slot] = start, start + chunk
            self.proposals.rounds[entry], self.proposals.positions[entry] = ROUND, start
            self.proposals.num_drafts[entry] = len(tree)
            for node, (token, parent) in enumerate(tree, 1):
                self.proposals.tokens[entry, node] = token
                self.proposals.parents[entry, node] = parent
        self.live = sum(chunk + len(tree) for _, chunk, tree in work)
        self.num_tokens = self.live + padding
        self.scratch = self.requests.page_table.numel() * page_size
        self.trees = empty_trees(self.num_tokens)
        self.batch = empty_batch(
            self.entries.future_indices, self.num_tokens, self.trees.ancestry[:, :, 1:]
        )
        self.runs, self.paths = empty_runs(), full(ENTRIES, MAX_RUN)

    def laid_out(self):
        requests, trees = self.requests, self.trees
        validate_trees.reference(requests, self.entries, self.proposals, trees, 2**31 - 1, MAX_RUN)
        assert torch.equal(trees.num_drafts, self.entries.num_drafts), "a tree was refused"
        prepare_inputs.reference(
            requests,
            self.batch,
            trees.starts,
            trees.chunk_lens,
            self.num_tokens,
            trees,
            self.scratch,
        )
        return self

    def kv_slot(self, entry, position):
        page, offset = divmod(position, self.requests.page_size)
        return (
            int(self.requests.page_table[self.slots[entry], page]) * self.requests.page_size
            + offset
        )
