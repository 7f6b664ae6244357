"""Compares a family's logits at every node of a tree with those of transformers."""

import torch

from tests.support.lattice_probe import PROMPT, write_tree
from tests.support.rig import Rig, job
from tests.support.tiny_models import greedy, write_target


def tree_logits(rig, script):
    """(the tokens up to a node, its logits) for every node of four rounds."""
    parents, paths, seen = [0, 0, 1, 2, 2, 5, 6], [], []

    def tamper(round):
        paths.clear()
        if round.num_trees:
            requests, slot = rig.verifier.requests, round.entries[0].future_index
            paths.append(requests.tokens[slot, : requests.num_tokens[slot]].tolist())
            first, second = script[len(paths[0]) - len(PROMPT) :][:2]
            tokens = [first ^ 1, first, second, second ^ 1, second, 7, 8]
            write_tree(rig, tokens, parents)
            proposals = rig.verifier.exchange.proposals
            proposals.rounds[0], proposals.positions[0] = round.number, len(paths[0]) - 1
            for token, parent in zip(tokens, parents, strict=True):
                paths.append([*paths[parent], token])

    rig.tamper = tamper
    outcome = rig.submit(job(PROMPT, 40))
    while len(seen) < 4 * 8:
        assert rig.step()
        seen += zip(paths, rig.verifier.logits.cpu().clone(), strict=False)
    return outcome, seen


@torch.no_grad()
def check_against_transformers(folder, family, settings, dtype="float32", device="cpu"):
    """Writes a tiny random model of the `family`, and serves it through pages and trees."""
    model = write_target(folder, family, **settings)
    assert (folder / "model.safetensors.index.json").exists()
    return check_logits(folder, model, dtype, device)


@torch.no_grad()
def check_logits(folder, model, dtype="float32", device="cpu"):
    """`model` is the checkpoint in `folder` as transformers runs it."""
    options = {"speculative_num_draft_tokens": 8, "max_batch_tokens": 16, "page_size": 4}
    rig = Rig(folder, dtype=dtype, device=device, **options)
    script = greedy(model, PROMPT, 16)
    outcome, seen = tree_logits(rig, script)

    def reference():
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(path) for path, _ in seen], True)
        return model(ids).logits[range(len(seen)), [len(path) - 1 for path, _ in seen]].float()

    ours, exact = torch.stack([logits for _, logits in seen]), reference()
    if dtype == "float32":
        torch.testing.assert_close(ours, exact, atol=3e-4, rtol=0)
        assert outcome.tokens == script[: len(outcome.tokens)]
        assert outcome.tokens_per_round >= 3
    else:  # No further from float32 than twice what transformers is in the same type.
        for parameter in model.parameters():
            parameter.data = parameter.data.to(getattr(torch, dtype))
        errors = torch.stack([ours - exact, reference() - exact]).norm(dim=2)
        has_experts = rig.verifier.model.config.has_experts
        # Rounding can swap two experts. That spoils a few rows of either, and if it happens in the
        # prompt, it moves all the others a little. Which swaps happen depends on the processor.
        mine, theirs = errors.median(1).values if has_experts else errors.norm(dim=1)
        assert 0 < mine < (3 if has_experts else 2) * theirs
    return rig
