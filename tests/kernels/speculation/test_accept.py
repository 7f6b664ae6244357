import random

import pytest
import torch

from longstride_kernels.speculation.accept import accept
from longstride_kernels.tables import FINISH_ERROR, FINISH_LENGTH, FINISH_STOP, MAX_RUN
from tests.kernels.builders import MAX_NODES, Round, chain, full, padded, path_to, random_tree


def run_accept(compare, round, sampled, simulated_len=0, lossy_flags=None):
    """Given each entry's choices, return its (run, finish, num_committed)."""
    flat = full(round.num_tokens, value=-1)
    flat[: sum(map(len, sampled))] = torch.tensor([c for entry in sampled for c in entry])
    accepted, tables = round.accepted, (round.requests, round.entries, round.trees)
    compare(accept, *tables, flat, accepted, round.paths, simulated_len, lossy_flags)
    return [
        (
            accepted.tokens[e, : accepted.num_emitted[e]].tolist(),
            int(accepted.finish[e]),
            int(accepted.num_committed[e]),
        )
        for e in range(len(sampled))
    ]


def test_accept_finds_the_longest_run_in_random_trees(compare):
    trees = [random_tree(random.randrange(MAX_NODES), vocab=2) for _ in range(15)]
    sampled = [random.choices(range(2), k=len(tree) + 1) for tree in trees]
    round = Round([(9, 1, tree) for tree in trees]).prepare()
    runs = run_accept(compare, round, sampled)
    for tree, choice, (run, _, num_committed) in zip(trees, sampled, runs, strict=True):
        paths = [path_to(tree, node) for node in range(len(tree) + 1)]
        right = [p for p in paths if all(tree[n - 1][0] == choice[tree[n - 1][1]] for n in p[1:])]
        assert run == [choice[node] for node in max(right, key=len)]
        assert num_committed == len(run)


def test_accept_takes_the_deeper_of_duplicate_branches_and_the_longest_chain(compare):
    duplicates, longest = [(5, 0), (5, 0), (9, 1), (6, 2)], list(range(MAX_RUN))
    round = Round([(9, 1, duplicates), (9, 1, chain(longest[:-1]))]).prepare()
    runs = run_accept(compare, round, [[5, 6, 6, 0, 7], longest])
    assert runs == [([5, 6, 7], 0, 3), (longest, 0, MAX_RUN)]
    assert round.paths[0, :3].tolist() == [0, 2, 4]


@pytest.mark.parametrize("finish", [FINISH_STOP, FINISH_LENGTH])
def test_accept_cuts_the_run_at_each_offset(compare, finish):
    run = [10, 11, 12, 13, 14]
    round = Round([(9, 1, chain(run[:-1]))] * 6).prepare()
    for offset, future_index in enumerate(round.future_indices):
        round.requests.max_lens[future_index] = 11 + offset + (finish == FINISH_STOP and offset % 2)
        if finish == FINISH_STOP:  # It wins over a limit at the same token.
            round.requests.stop_tokens[future_index, -offset] = 10 + offset
    cut = [(run[:size], finish, size) for size in range(1, 6)]
    assert run_accept(compare, round, [run] * 6) == [*cut, (run, 0, 5)]


def test_accept_with_prefill_and_failures(compare):
    tree = [(5, 0), (6, 0)]
    round = Round([(0, 8, [])] * 3 + [(9, 0, [])] + [(9, 1, tree)] * 4).prepare()
    round.requests.num_tokens[round.future_indices[1:3]] = 20
    round.requests.stop_tokens[round.future_indices[1], 0] = 4
    round.requests.stop_tokens[round.future_indices[7], 0] = 5
    sampled = [[4], [4], [-1], [], [-1, 1, 1], [5, -1, 1], [5, 1, -1], [5, -1, 1]]
    assert run_accept(compare, round, sampled) == [
        ([4], 0, 8),
        ([], 0, 8),  # Within the prompt, the choice is not a token.
        ([], FINISH_ERROR, 0),
        ([], 0, 0),
        ([], FINISH_ERROR, 0),
        ([], FINISH_ERROR, 0),
        ([5, 1], 0, 2),  # Only a rejected node failed.
        ([5], FINISH_STOP, 1),
    ]


def test_accept_can_simulate_a_length(compare):
    round = Round([(9, 1, chain([1, 2, 3, 4])), (9, 1, chain([1]))]).prepare()
    runs = run_accept(compare, round, [[9] * 5, [9] * 2], simulated_len=3)
    assert runs == [([1, 2, 9], 0, 3), ([1, 9], 0, 2)]


@pytest.mark.parametrize("simulated_len", [1, MAX_RUN])
def test_accept_can_simulate_the_shortest_and_longest_runs(compare, simulated_len):
    round = Round([(9, 1, chain(range(MAX_RUN - 1)))]).prepare()
    runs = run_accept(compare, round, [[99] * MAX_RUN], simulated_len)
    assert runs == [([*range(simulated_len - 1), 99], 0, simulated_len)]


def test_accept_follows_drafts_with_a_lossy_flag(compare):
    round = Round([(9, 1, chain([1, 2, 3]))] * 2).prepare()
    lossy_flags = padded([0, 1, 0, 0, 0, 0, 1, 1], round.num_tokens)
    runs = run_accept(compare, round, [[9, 2, 8, 7]] * 2, lossy_flags=lossy_flags)
    assert runs == [([1, 2, 8], 0, 3), ([9], 0, 1)]
