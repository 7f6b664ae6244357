"""Tiny checkpoints to switch between, and ways to tell which of them a server is using."""

import torch
from safetensors.torch import load_file, save_file

from tests.support.rig import Rig, job
from tests.support.tiny_models import write_head, write_target, write_tokenizer

PROMPTS = [list(range(start, start + 20)) for start in (10, 30, 50)]
GREEDY = {"temperature": 0, "ignore_eos": True}
# So wide that even a random drafter is often accepted, in a pattern of its own.
TREES = {"no_suffix": True, "speculative_num_draft_tokens": 32, "speculative_eagle_topk": 16}
TREES |= {"speculative_num_steps": 2, "dtype": "float32"}


class Pair:
    """A target, and an EAGLE-3 head with its own vocabulary and a copy of the embedding."""

    def __init__(self, folder, seed):
        self.target, self.draft = folder / "target", folder / "draft"
        self.model = write_target(self.target, seed=seed, max_position_embeddings=4096)
        write_tokenizer(self.target)
        file = write_head(self.draft, "eagle3", seed) / "model.safetensors"
        own = {"d2t": torch.full([40], 20 * seed)}
        own["embed_tokens.weight"] = self.model.model.embed_tokens.weight.detach()
        self.draft_tensors = load_file(file) | own
        save_file(self.draft_tensors, file)

    @torch.no_grad()
    def wrote(self, prompt, tokens):
        logits = self.model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
        return bool((logits.amax(1) - logits[range(len(tokens)), tokens]).max() < 1e-3)


def rounds_of(rig):
    return [
        (outcome.tokens, len([run for run in outcome.runs if run.token_ids]) - 1)
        for outcome in rig.run(*(job(prompt, 40) for prompt in PROMPTS))
    ]


def fresh_rounds(target, draft, **options):
    """Each prompt's tokens and rounds on a replica that starts from these folders."""
    return rounds_of(Rig(target, draft, **TREES | options))


def served_rounds(client):
    results = [client.generate(prompt, max_tokens=40, timeout=60, **GREEDY) for prompt in PROMPTS]
    return [(result.token_ids, result.usage.speculation.rounds) for result in results]


def without_embedding(pair, folder):
    """The pair's head as a server runs it: on whichever embedding its target has."""
    write_head(folder, "eagle3")
    tensors = {key: t for key, t in pair.draft_tensors.items() if key != "embed_tokens.weight"}
    save_file(tensors, folder / "model.safetensors")
    return folder
