"""The target's steps around `forward`: take, lay out, accept, advance, commit and pack."""

import random

import pytest
import torch

from longstride_kernels.attention.commit_kv import commit_kv
from longstride_kernels.batch.advance import advance
from longstride_kernels.batch.prepare_inputs import prepare_inputs
from longstride_kernels.speculation.accept import accept
from longstride_kernels.speculation.gather_hidden import gather_hidden
from longstride_kernels.speculation.validate_tree import validate_trees
from longstride_kernels.tables import FAILED, LENGTH, MAX_RUN, STOP
from tests.kernels.tables import (
    NODES,
    ROUND,
    STALE,
    VOCAB,
    Round,
    chain,
    full,
    in_each_dtype,
    lineage,
    padded,
    random_tree,
)


def take_trees(compare, round, max_run=MAX_RUN):
    def live_nodes(_, requests, entries, proposals, trees, *limits):
        sizes = list(enumerate((trees.num_drafts + 1).tolist()))
        return (
            (requests, entries, proposals, trees.starts, trees.chunk_lens, trees.num_drafts),
            [(trees.tokens[e, 1:n], trees.parents[e, 1:n], trees.depths[e, :n]) for e, n in sizes],
            [trees.ancestry[e, :n] for e, n in sizes if n > 1],
        )

    tables = round.requests, round.entries, round.proposals, round.trees
    compare(validate_trees, *tables, VOCAB, max_run, defined=live_nodes)
    return round.trees.num_drafts[: len(round.work)].tolist()


def test_take_copies_good_trees(compare):
    trees = [random_tree(NODES - 1), chain(range(MAX_RUN - 1)), [(0, 0), (VOCAB - 1, 0)], []]
    round = Round([(9, 1, tree) for tree in trees])
    assert take_trees(compare, round) == [len(tree) for tree in trees]
    for entry, tree in enumerate(trees[:-1]):
        for node in range(len(tree) + 1):
            path, expected = lineage(tree, node), [0] * NODES
            for steps, above in enumerate(reversed(path[1:]), 1):
                expected[above] = steps
            assert round.trees.ancestry[entry, node].tolist() == expected
            assert round.trees.depths[entry, node] == len(path) - 1


FAULTS = {
    "rounds": [ROUND - 1, ROUND + 1, -1],
    "positions": [8, 10, -1],
    "num_drafts": [0, -1, 7, NODES, 2**31 - 1, -(2**31)],
    "tokens": [-1, VOCAB, 2**31 - 1, -(2**31)],
    "parents": [-1, 6, 7, NODES, 2**31 - 1, -(2**31)],
}


@pytest.mark.parametrize("field", FAULTS)
def test_take_reduces_a_bad_tree_to_its_root(compare, field):
    values = FAULTS[field]
    round = Round([(9, 1, random_tree(6)) for _ in range(len(values) + 1)])
    table = getattr(round.proposals, field)
    (table[:, 6] if table.dim() == 2 else table)[: len(values)] = torch.tensor(values)
    assert take_trees(compare, round) == [0] * len(values) + [6]
    assert round.trees.chunk_lens[: len(values)].eq(1).all()


def test_take_refuses_cycles_deep_paths_and_trees_that_were_not_asked_for(compare):
    cycle, fine = [(1, 2), (1, 1)], chain(range(3))
    trees = [cycle, chain(range(4)), chain(range(NODES - 1)), fine, fine, fine]
    round = Round([(9, 1, tree) for tree in trees] + [(9, 2, fine)])
    round.requests.finished[round.slots[3]] = STOP
    round.entries.num_drafts[4] = 0
    assert take_trees(compare, round, max_run=4) == [0, 0, 0, 0, 0, 3, 0]
    assert round.trees.chunk_lens[:8].tolist() == [1, 1, 1, 0, 1, 1, 2, 0]


@pytest.mark.parametrize("page_size", [1, 3, 16])
def test_lay_out_packs_chunks_and_trees(compare, page_size):
    tree = [(50, 0), (51, 0), (52, 2)]
    round = Round([(15, 1, tree), (4, 0, []), (14, 3, []), (0, 1, [(53, 0)])], page_size, padding=2)
    requests, batch, trees, scratch = round.requests, round.batch, round.trees, round.scratch
    validate_trees.reference(requests, round.entries, round.proposals, trees, VOCAB, MAX_RUN)
    compare(
        prepare_inputs,
        requests,
        batch,
        trees.starts,
        trees.chunk_lens,
        round.num_tokens,
        trees,
        scratch,
    )
    assert batch.positions.tolist() == [15, 16, 16, 17, 14, 15, 16, 0, 1, 0, 0]
    assert batch.tokens[[1, 2, 3, 8]].tolist() == [50, 51, 52, 53]
    assert batch.slot_mapping.tolist() == [
        *(round.kv_slot(0, 15), scratch + 1, scratch + 2, scratch + 3),
        *(round.kv_slot(2, position) for position in (14, 15, 16)),
        *(round.kv_slot(3, 0), scratch + 6, -1, -1),
    ]
    assert trees.node_rows[:7].tolist() == [0, 1, 2, 3, 6, 7, 8]
    assert trees.node_positions[:7].tolist() == [16, 17, 17, 18, 17, 1, 2]
    assert trees.node_future_indices[7:].eq(-1).all()


def test_lay_out_with_every_entry_in_use_and_few_rows_of_logits(compare):
    round = Round([(entry, 2, []) for entry in range(16)], padding=0).laid_out()
    trees = round.trees._replace(node_rows=full(16), node_future_indices=full(16))
    compare(
        prepare_inputs, round.requests, round.batch, trees.starts, trees.chunk_lens, 32, trees, 0
    )
    assert trees.node_future_indices.tolist() == round.slots


@pytest.mark.parametrize("shift", [0, 1])
def test_lay_out_for_a_drafter(compare, shift):
    round = Round([(4, 0, []), (14, 5, [])])
    requests, batch, entries = round.requests, round.batch, round.entries
    starts = requests.seq_lens[entries.future_indices]
    compare(
        prepare_inputs,
        requests,
        batch,
        starts,
        entries.chunk_lens,
        round.num_tokens,
        None,
        0,
        shift,
    )
    assert torch.equal(batch.tokens[:5], requests.tokens[round.slots[1], 14 + shift : 19 + shift])


def accept_runs(call, round, choices, forced=0, passed=None):
    """Given each entry's choices, returns its (run, finish, committed)."""
    flat = full(round.num_tokens, value=-1)
    flat[: sum(map(len, choices))] = torch.tensor([c for entry in choices for c in entry])
    runs, tables = round.runs, (round.requests, round.entries, round.trees)
    call(accept, *tables, flat, runs, round.paths, forced, passed)
    return [
        (
            runs.tokens[e, : runs.num_emitted[e]].tolist(),
            int(runs.finish[e]),
            int(runs.num_committed[e]),
        )
        for e in range(len(choices))
    ]


def test_accept_finds_the_longest_run_in_random_trees(compare):
    trees = [random_tree(random.randrange(NODES), vocab=2) for _ in range(15)]
    choices = [random.choices(range(2), k=len(tree) + 1) for tree in trees]
    round = Round([(9, 1, tree) for tree in trees]).laid_out()
    runs = accept_runs(compare, round, choices)
    for tree, choice, (run, _, committed) in zip(trees, choices, runs, strict=True):
        paths = [lineage(tree, node) for node in range(len(tree) + 1)]
        right = [p for p in paths if all(tree[n - 1][0] == choice[tree[n - 1][1]] for n in p[1:])]
        assert run == [choice[node] for node in max(right, key=len)]
        assert committed == len(run)


def test_accept_takes_the_deeper_of_duplicate_branches_and_the_longest_chain(compare):
    duplicates, longest = [(5, 0), (5, 0), (9, 1), (6, 2)], list(range(MAX_RUN))
    round = Round([(9, 1, duplicates), (9, 1, chain(longest[:-1]))]).laid_out()
    runs = accept_runs(compare, round, [[5, 6, 6, 0, 7], longest])
    assert runs == [([5, 6, 7], 0, 3), (longest, 0, MAX_RUN)]
    assert round.paths[0, :3].tolist() == [0, 2, 4]


@pytest.mark.parametrize("finish", [STOP, LENGTH])
def test_accept_cuts_the_run_at_each_offset(compare, finish):
    run = [10, 11, 12, 13, 14]
    round = Round([(9, 1, chain(run[:-1]))] * 6).laid_out()
    for offset, slot in enumerate(round.slots):
        round.requests.max_lens[slot] = 11 + offset + (finish == STOP and offset % 2)
        if finish == STOP:  # It wins over a limit at the same token.
            round.requests.stop_tokens[slot, -offset] = 10 + offset
    cut = [(run[:size], finish, size) for size in range(1, 6)]
    assert accept_runs(compare, round, [run] * 6) == [*cut, (run, 0, 5)]


def test_accept_with_prefill_and_failures(compare):
    tree = [(5, 0), (6, 0)]
    round = Round([(0, 8, [])] * 3 + [(9, 0, [])] + [(9, 1, tree)] * 4).laid_out()
    round.requests.num_tokens[round.slots[1:3]] = 20
    round.requests.stop_tokens[round.slots[1], 0] = 4
    round.requests.stop_tokens[round.slots[7], 0] = 5
    choices = [[4], [4], [-1], [], [-1, 1, 1], [5, -1, 1], [5, 1, -1], [5, -1, 1]]
    assert accept_runs(compare, round, choices) == [
        ([4], 0, 8),
        ([], 0, 8),  # Within the prompt, the choice is not a token.
        ([], FAILED, 0),
        ([], 0, 0),
        ([], FAILED, 0),
        ([], FAILED, 0),
        ([5, 1], 0, 2),  # Only a rejected node failed.
        ([5], STOP, 1),
    ]


def test_accept_can_simulate_a_length(compare):
    round = Round([(9, 1, chain([1, 2, 3, 4])), (9, 1, chain([1]))]).laid_out()
    runs = accept_runs(compare, round, [[9] * 5, [9] * 2], forced=3)
    assert runs == [([1, 2, 9], 0, 3), ([1, 9], 0, 2)]


def test_accept_follows_drafts_that_passed_leniently(compare):
    round = Round([(9, 1, chain([1, 2, 3]))] * 2).laid_out()
    passed = padded([0, 1, 0, 0, 0, 0, 1, 1], round.num_tokens)
    runs = accept_runs(compare, round, [[9, 2, 8, 7]] * 2, passed=passed)
    assert runs == [([1, 2, 8], 0, 3), ([9], 0, 1)]


PATH = [0, 2, 4, 6, 8, 10, 12]


def decided_round(page_size=16):
    """Entry 0 accepts PATH, which skips every first branch and crosses position 16."""
    tree = [(token, parent) for parent in PATH[:-1] for token in (1, 2)]
    round = Round([(12, 1, tree), (30, 1, tree), (3, 0, []), (0, 140, [])], page_size).laid_out()
    round.requests.num_tokens[round.slots[3]] = 200
    round.requests.stop_tokens[round.slots[1], 0] = 3
    choices = [[2] * 13, [3] * 13, [], [4]]
    accept_runs(lambda operation, *args: operation.reference(*args), round, choices)
    return round


def test_advance_applies_the_runs(compare):
    round = decided_round()
    requests, slots = round.requests, round.slots
    requests.finished[slots[3]] = LENGTH
    compare(advance, requests, round.entries, round.runs)
    assert requests.tokens[slots[0], 13:20].eq(2).all()
    assert requests.seq_lens[slots].tolist() == [19, 31, 3, 140]
    assert requests.num_tokens[slots].tolist() == [20, 32, 3, 200]
    assert requests.finished[slots].tolist() == [0, STOP, 0, LENGTH]


def check_commit(compare, page_size, dtype):
    round = decided_round(page_size)
    pool = torch.randn(2, 2, round.scratch + round.num_tokens, 3, 8).to(dtype)
    expected = pool.clone()
    for position, node in enumerate(PATH[1:], 13):
        expected[:, :, round.kv_slot(0, position)] = pool[:, :, round.scratch + node]
    compare(commit_kv, pool, round.requests, round.batch, round.runs, round.paths, 5)
    assert torch.equal(pool, expected)


@in_each_dtype
def test_commit_moves_the_path_across_a_page_edge(compare, dtype):
    check_commit(compare, 16, dtype)


@pytest.mark.parametrize("page_size", [1, 3])
def test_commit_with_small_pages(compare, page_size):
    check_commit(compare, page_size, torch.float32)


@in_each_dtype
def test_pack_keeps_the_committed_rows_in_order(compare, dtype):
    round = decided_round()
    features = torch.randn(round.num_tokens, 24).to(dtype)
    out = torch.full_like(features, STALE)
    compare(gather_hidden, features, round.batch, round.trees, round.runs, round.paths, out)
    rows = [*PATH, 13, *range(26, 166)]
    assert torch.equal(out[: len(rows)], features[rows]) and out[len(rows) :].eq(STALE).all()
