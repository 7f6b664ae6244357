"""Records what the real draft worker offers in each round."""

from dataclasses import dataclass

import torch

from tests.support.rig import Rig, job
from tests.support.tiny_models import VOCAB

PROMPT = torch.randint(3, VOCAB, (21,), generator=torch.Generator().manual_seed(0)).tolist()


@dataclass
class Offer:
    tokens: list  # the request's, up to the root
    states: dict  # for one path to each state of the lattice: its children's tokens and scores


def drafting_rig(target, draft, **options):
    """A fixed tree size makes the drafter explore every depth, however unlikely."""
    return Rig(target, draft, **{"no_suffix": True, "speculative_num_draft_tokens": 8} | options)


def record(rig, prompt, max_tokens, script=None, **settings):
    """Runs one request, and returns its outcome and the offers.

    A random drafter is seldom right. Given the true output as `script`, its trees are replaced so
    that 2, 0, 3 and 1 tokens are accepted in turn, each time past a wrong first branch.
    """
    offers, proposer = [], rig.proposer

    def tamper(round):
        if not round.num_trees:
            return
        slot = round.entries[0].future_index
        tokens = proposer.requests.tokens[slot, : proposer.requests.num_tokens[slot]].tolist()
        if len(tokens) >= len(prompt) + max_tokens:
            return
        offers.append(Offer(tokens, _walk(proposer.lattice)))
        if script:
            right = script[len(tokens) - len(prompt) :]
            chain = right[: (2, 0, 3, 1)[(len(offers) - 1) % 4]]
            write_tree(rig, [(right[0] + 1) % VOCAB, *chain], [0, 0, 2, 3][: len(chain) + 1])

    rig.tamper = tamper
    (outcome,) = rig.run(job(prompt, max_tokens, **settings))
    return outcome, offers


def write_tree(rig, tokens, parents):
    """Replaces the first entry's draft nodes."""
    proposals, nodes = rig.verifier.exchange.proposals, slice(1, len(tokens) + 1)
    proposals.num_drafts[0] = len(tokens)
    proposals.tokens[0, nodes] = torch.tensor(tokens)
    proposals.parents[0, nodes] = torch.tensor(parents)


def _walk(lattice):
    tokens, scores, successors = (table[0].tolist() for table in lattice)
    queue = [(0, ())]
    for state, path in queue:
        for token, after in zip(tokens[state], successors[state], strict=True):
            if after >= 0 and after not in dict(queue):
                queue.append((after, (*path, token)))
    return {path: (tokens[state], scores[state]) for state, path in queue}


def assert_offers_follow(offers, logits, depth):
    """Compares the offers for a script of 10 tokens with an oracle's `logits(tokens, path)`."""
    assert [len(offer.tokens) - len(PROMPT) for offer in offers] == [1, 4, 5, 9]
    for offer in offers:
        assert max(map(len, offer.states)) == depth - 1
        for path, (tokens, scores) in offer.states.items():
            expected, scores = logits(offer.tokens, list(path)).log_softmax(0), torch.tensor(scores)
            torch.testing.assert_close(scores, expected[tokens], atol=1e-3, rtol=1e-4)
            torch.testing.assert_close(scores, expected.topk(len(tokens))[0], atol=1e-3, rtol=1e-4)


def assert_same_offers(offers, expected, tolerance=2e-3):
    assert [offer.tokens for offer in offers] == [offer.tokens for offer in expected]
    for offer, other in zip(offers, expected, strict=True):
        assert offer.states.keys() == other.states.keys()
        for path, (tokens, scores) in offer.states.items():
            assert tokens[0] == other.states[path][0][0]
            torch.testing.assert_close(scores, other.states[path][1], atol=tolerance, rtol=0)
