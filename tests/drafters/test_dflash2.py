"""DFlash2's lattice against the dflash package and speculators, and what its selector gains."""

import functools
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from longstride.config import Config
from longstride.drafters.registry import open_drafter, target_config
from longstride.errors import SetupError
from longstride_kernels.sampling.noise import gumbel_reference
from tests.support import draft_oracles as oracles
from tests.support.draft_oracles import BLOCK, TARGET_LAYERS
from tests.support.lattice_probe import PROMPT, drafting_rig, record
from tests.support.paths import SHAPES
from tests.support.rig import Rig, job
from tests.support.tiny_models import (
    DFLASH2_SIZES,
    HIDDEN,
    VOCAB,
    greedy,
    write_head,
    write_target,
)

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("eager")]

SLIDING = {"layer_types": ["sliding_attention"] * 2, "sliding_window": 3}
SLIDING |= {"use_sliding_window": True}
OTHER_SIZES = {"conv_kernel_size": 3, "conv_group_size": 16, "selector_top_k": 5}
SCALES = {"input_embedding_scale": 3, "output_multiplier": 0.5, "final_logit_softcapping": 4.0}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    return folder, write_target(folder, num_hidden_layers=TARGET_LAYERS)


def write_oracle(folder, target, nested=None, **settings):
    from dflash.model import DFlash2DraftModel

    nested = {"target_layer_ids": [4, 0]} | DFLASH2_SIZES | (nested or {})
    return oracles.dflash_package(DFlash2DraftModel, folder, target, nested=nested, **settings)


def assert_offered(offered, candidates, scores):
    scores, order = scores.sort(descending=True)
    tokens, offered_scores = offered
    assert tokens == candidates[order].tolist() + [-1] * (len(tokens) - len(order))
    torch.testing.assert_close(
        torch.tensor(offered_scores[: len(order)]), scores, atol=2e-3, rtol=0
    )


@pytest.mark.parametrize(
    ("settings", "options", "temperature"),
    [
        ({}, {"speculative_algorithm": "dflash"}, 0),
        (SLIDING | {"is_causal": False}, {"speculative_algorithm": "dflash2"}, 0.7),
        (SLIDING | {"nested": OTHER_SIZES | SCALES}, {"speculative_num_steps": 2}, 0),
        ({"run_block": 7}, {"speculative_dflash_block_size": 7}, 0),
    ],
)
def test_the_lattice_is_the_dflash_packages(target, tmp_path, settings, options, temperature):
    folder, reference = target
    model, states_after = write_oracle(tmp_path, reference, **settings)
    depth = options.get("speculative_num_steps", settings.get("run_block", BLOCK) - 1)
    sampling = {"temperature": temperature, "seed": 5}
    script = Rig(folder, speculation="off").run(job(PROMPT, 8, **sampling))[0].tokens
    rig = drafting_rig(folder, tmp_path, **options)
    outcome, offers = record(rig, PROMPT, len(script), script, **sampling)
    assert outcome.tokens == script and len(offers) >= 3
    noise = functools.partial(gumbel_reference, rig.proposer.requests, future_index_of(rig))
    for offer in offers:
        assert len(offer.states) == 1 + (depth - 1) * model.candidate_selector.top_k
        states = states_after(offer.tokens)
        logits = model.compute_logits(states, reference.lm_head)[0]
        for level, row in enumerate(logits):
            row += temperature * noise(len(offer.tokens) + level, torch.arange(VOCAB))
        for path, offered in offer.states.items():
            level, parent = len(path), [*offer.tokens, *path][-1]
            expected = oracles.selected(model, states[:, level, None], logits[level], parent)
            assert_offered(offered, *expected)


def future_index_of(rig):
    """That of the only request which the rig has run."""
    return int(rig.proposer.requests.num_tokens.argmax())


def test_the_chain_is_the_dflash_packages_with_codebooks_as_published(target, tmp_path):
    folder, reference = target
    model, states_after = write_oracle(tmp_path, reference)
    tensors = load_file(file := tmp_path / "model.safetensors")
    assert "candidate_selector.successor_codebook.weight" in tensors
    save_file({k.replace("codebook.weight", "codebook"): v for k, v in tensors.items()}, file)
    rig, chains = drafting_rig(folder, tmp_path, speculative_eagle_topk=1), []
    proposals = rig.verifier.exchange.proposals
    rig.tamper = lambda round: (
        round.num_trees and chains.append(proposals.tokens[0, 1:BLOCK].clone())
    )
    tokens = PROMPT + rig.run(job(PROMPT, 8))[0].tokens[:1]
    expected, *_ = model.propose(
        states_after(tokens), torch.tensor(tokens[-1:]), reference.lm_head, 0
    )
    assert chains[0].tolist() == expected[0].tolist()


@pytest.mark.parametrize("from_anchor", [False, True])
def test_the_lattice_is_that_of_speculators(target, tmp_path, from_anchor):
    folder, reference = target
    offers_after = oracles.speculators_dflash2(
        tmp_path, reference, SLIDING, sample_from_anchor=from_anchor, **DFLASH2_SIZES
    )
    oracles.edit_config(tmp_path, sliding_window_non_causal=None)  # It is on by default.
    _, offers = record(drafting_rig(folder, tmp_path), PROMPT, 4)
    states, expected = offers[0].states, offers_after(offers[0].tokens)
    assert max(map(len, states)) == BLOCK - 2 + from_anchor
    for path, offered in states.items():
        assert_offered(offered, *expected(path))


@pytest.fixture(scope="module")
def bigram(tmp_path_factory):
    """A target whose next token depends only on the last, and a head whose selector knows that.

    The head's layers give every depth the same logits, which favour the 16 tokens that are used.
    """
    folder, used = tmp_path_factory.mktemp("bigram"), torch.arange(40, 56)
    model = write_target(folder / "target", tie_word_embeddings=False)
    table = torch.randn(16, 16, generator=torch.Generator().manual_seed(0)) * 2  # [last, next]
    for name, weight in model.named_parameters():
        weight.data.fill_("norm" in name)
    # Used tokens are one-hot, and all others lie on channel 16, which the head's states do too.
    model.model.embed_tokens.weight.data[:, 16] = 1
    model.model.embed_tokens.weight.data[used] = torch.eye(16, HIDDEN)
    model.lm_head.weight.data[used, :16] = table.T / HIDDEN**0.5
    model.lm_head.weight.data[used, :17] += 5
    model.save_pretrained(folder / "target", max_shard_size="60KB")

    sizes = {"mask_token_id": 2, "target_layer_ids": [0]} | DFLASH2_SIZES | {"selector_rank": 16}
    file = write_head(folder / "draft", "dflash2", dflash_config=sizes) / "model.safetensors"
    tensors = {key: torch.full_like(each, "norm" in key) for key, each in load_file(file).items()}
    tensors["candidate_selector.hidden_projection.weight"][:, 16] = HIDDEN**-0.5
    tensors["candidate_selector.predecessor_codebook"][used] = table
    tensors["candidate_selector.successor_codebook"][used] = torch.eye(16)
    save_file(tensors, file)
    return folder / "target", folder / "draft", model


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("options", "least"),
    [({"no_suffix": True, "speculative_eagle_topk": 1}, 6), ({}, 5)],
    ids=["whole chains", "trees with suffix matching"],
)
def test_a_selector_that_knows_the_target_is_accepted(bigram, device, options, least):
    """When sampling too, since the drafter ranks under the target's own noise."""
    target, draft, model = bigram
    options = options | {"speculative_num_draft_tokens": 64, "dtype": "float32"}
    rig = Rig(target, draft, device=device, **options)
    certain, sampled = rig.run(job([41], 49), job([42], 49, temperature=1, seed=3))
    assert certain.tokens == greedy(model, [41], 49)
    assert len(set(sampled.tokens)) > 8
    assert min(certain.tokens_per_round, sampled.tokens_per_round) >= least


def test_dflash_is_not_taken_for_dflash2(target, tmp_path):
    write_head(tmp_path, "dflash")
    with pytest.raises(SetupError, match=r"is DFLASH2, but .* is DFLASH$"):
        Rig(target[0], tmp_path, speculative_algorithm="dflash2")


def test_the_shape_of_the_27b_head_opens(tmp_path):
    settings = json.loads((SHAPES / "qwen3-8b" / "config.json").read_text())
    settings |= {"hidden_size": 5120, "num_hidden_layers": 64, "vocab_size": 248320}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    config = Config(str(tmp_path), draft=str(SHAPES / "qwen3.8-27b-dflash2"), random_weights=True)
    drafter = open_drafter(config, target_config(config))
    assert (drafter.method, drafter.aux_layers) == ("dflash2", (6, 20, 34, 48, 62))
    assert drafter.limits(on_gpu=True).num_states == 1 + 6 * 16
    attentions = {layer.attention for layer in drafter.model.config.layers}
    assert [(each.window, each.causal) for each in attentions] == [(2048, False)]
    assert sum(each.numel() for each in drafter.model.parameters()) == 1_924_404_480
