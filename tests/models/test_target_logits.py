"""The target's logits, through pages and trees, against transformers."""

import pytest
import torch

from longstride.weights.files import open_tensors
from tests.support.fp8_models import MOE
from tests.support.lattice_probe import PROMPT, write_tree
from tests.support.rig import Rig, job
from tests.support.tiny_models import greedy, write_target

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = {"original_max_position_embeddings": 64}
WINDOW = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 2}
MODELS = {
    "llama3": ("llama", {"rope_scaling": LLAMA3 | ORIGINAL, "rope_theta": 500.0}),
    "llama biased, tied": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    ),
    "llama linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}, "head_dim": 16}),
    "mistral": ("mistral", {"sliding_window": 3}),
    "qwen2": ("qwen2", WINDOW | {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"rope_scaling": {"rope_type": "yarn", "factor": 8.0} | ORIGINAL}),
    "qwen3_moe": ("qwen3_moe", MOE | {"norm_topk_prob": True}),
    "qwen3_moe, partly dense": (
        "qwen3_moe",
        MOE | WINDOW | {"decoder_sparse_step": 2, "mlp_only_layers": [3]},
    ),
}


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
def check(folder, name, dtype, device):
    family, settings = MODELS[name]
    model = write_target(folder, family, **settings)
    assert (folder / "model.safetensors.index.json").exists()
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
        # Rounding can swap two experts, which spoils a few rows of either.
        mine, theirs = errors.median(1).values if family == "qwen3_moe" else errors.norm(dim=1)
        assert 0 < mine < 2 * theirs


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("name", MODELS)
def test_every_node_has_the_logits_of_its_path(name, dtype, tmp_path):
    check(tmp_path, name, dtype, "cpu")


def test_experts_saved_as_transformers_holds_them(tmp_path):
    model = write_target(tmp_path / "published", "qwen3_moe", **MOE)
    model.save_pretrained(tmp_path / "stacked", save_original_format=False)
    assert "layers.0.mlp.experts.down_proj" in open_tensors(str(tmp_path / "stacked"), None)
    published, stacked = (Rig(tmp_path / name).replica for name in ("published", "stacked"))
    assert published.weights_fingerprint == stacked.weights_fingerprint


@pytest.mark.gpu
def test_on_a_gpu(tmp_path):
    check(tmp_path, "qwen2", "bfloat16", "cuda")
