"""What must hold for every kind of drafter, without an oracle."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.lattice_probe import PROMPT, assert_same_offers, drafting_rig, record
from tests.support.rig import job
from tests.support.tiny_models import VOCAB, greedy, write_head, write_target

HEADS = ["dflash", "dflash2", "dspark", "eagle", "eagle3"]
KINDS = [*HEADS, "standalone"]
LONG = [*PROMPT, *reversed(PROMPT)]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Every drafter declares fewer positions than the prompts have."""
    folder = tmp_path_factory.mktemp("models")
    target = write_target(folder / "target")
    for kind in HEADS:
        write_head(folder / kind, kind, max_position_embeddings=8)
    # EAGLE has no norms, so larger states would amplify rounding at each depth.
    tensors = load_file(file := folder / "eagle" / "model.safetensors")
    save_file(tensors | {"fc.weight": tensors["fc.weight"] / 4}, file)
    write_target(folder / "standalone", noise=0.01, max_position_embeddings=8)
    return folder, target


@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize("kind", KINDS)
def test_warm_and_chunked_prefills_draft_as_a_cold_one(models, kind, page_size):
    def rig(**options):
        folder = models[0]
        options |= {"page_size": page_size, "speculative_num_steps": 3}
        return drafting_rig(folder / "target", folder / kind, **options)

    def same_as_cold(rig):
        outcome, offers = record(rig, LONG, 8)
        assert outcome.tokens == cold.tokens
        assert_same_offers(offers, expected)  # Equal roots in each round: equal acceptance.
        return outcome.request.num_cached_tokens

    cold, expected = record(rig(), LONG, 8)
    assert cold.tokens == greedy(models[1], LONG, 8)
    assert same_as_cold(rig(max_batch_tokens=8)) == 0

    # The other prompt parts from ours just after a page, and was served without speculation.
    warm = rig()
    warm.run(job([*LONG[:32], LONG[32] ^ 1, 5, 6], 4, speculation=False))
    assert same_as_cold(warm) == 32 - page_size * kind.startswith("eagle")
    assert same_as_cold(warm) >= 32


@pytest.mark.parametrize("kind", KINDS)
def test_nan_costs_only_acceptance_and_is_counted(models, kind):
    folder, target = models
    rig = drafting_rig(folder / "target", folder / kind)
    record(rig, PROMPT, 4)
    assert rig.proposer.num_faults == 0
    (rope_table,) = rig.proposer.drafter.runner.pool.rope_tables.values()
    with torch.inference_mode():
        rope_table[len(PROMPT) + 10 :] = torch.nan
    broken, sound = rig.run(job(LONG, 6), job(PROMPT[:5], 6))
    assert broken.tokens == greedy(target, LONG, 6)
    assert not any(run.drafted for run in broken.runs)
    assert rig.proposer.num_faults >= 4
    assert sound.tokens == greedy(target, PROMPT[:5], 6)
    assert sum(run.drafted for run in sound.runs) > 0


@pytest.mark.parametrize("padded", ["target", "draft"])
def test_tables_that_differ_by_padding_are_accepted(tmp_path, padded):
    for role in ("target", "draft"):
        model = write_target(tmp_path / role)
        if role == padded:
            torch.manual_seed(0)
            model.resize_token_embeddings(VOCAB + 8, mean_resizing=False)
            model.save_pretrained(tmp_path / role, max_shard_size="60KB")
        if role == "target":
            target = model
    prompt = [*PROMPT[:5], target.config.vocab_size - 1, *PROMPT]
    outcome, _ = record(drafting_rig(tmp_path / "target", tmp_path / "draft"), prompt, 24)
    assert outcome.tokens == greedy(target, prompt, 24)
    assert outcome.tokens_per_round > 1.5


@pytest.mark.parametrize("kind", HEADS)
def test_the_embedding_and_head_are_the_targets_own(models, kind, tmp_path):
    folder, target = models
    file = write_head(tmp_path, kind, draft_vocab_size=VOCAB if kind == "eagle3" else None)
    tables = {"embed_tokens": target.model.embed_tokens, "lm_head": target.lm_head}
    copies = {f"{name}.weight": table.weight.data for name, table in tables.items()}
    save_file(load_file(file / "model.safetensors") | copies, tmp_path / "model.safetensors")
    rig = drafting_rig(folder / "target", tmp_path)
    head, model = rig.proposer.drafter.model, rig.verifier.model
    assert head.embed_tokens is None and head.lm_head is None
    assert head.target_tables.embedding is model.embed_tokens.weight
    assert head.target_tables.lm_head is model.head


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["dflash2", "dspark", "eagle3"])
def test_a_gpu_drafts_as_a_cpu_does(models, kind, tmp_path):
    sliding = {"layer_types": ["sliding_attention"] * 2, "sliding_window": 3}
    settings = sliding | {"speculators_model_type": kind} if kind == "dspark" else {}
    write_head(tmp_path, kind, **settings)
    options = {"dtype": "float32", "speculative_eagle_topk": 2, "max_batch_tokens": 16}
    script, offers = greedy(models[1], PROMPT, 10), {}
    for device in ("cpu", "cuda"):
        rig = drafting_rig(models[0] / "target", tmp_path, device=device, **options)
        _, offers[device] = record(rig, PROMPT, 10, script)
    assert_same_offers(offers["cuda"], offers["cpu"], 1e-2)
