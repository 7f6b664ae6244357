"""The draft worker's lattices against the packages that define each drafter."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import draft_oracles as oracles
from tests.support.draft_oracles import BLOCK, HOT, TARGET_LAYERS, edit_config
from tests.support.lattice_probe import PROMPT, assert_offers_follow, drafting_rig, record
from tests.support.tiny_models import HIDDEN, VOCAB, greedy, write_target

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("eager")]

STEPS = 3
SLIDING = {
    "layer_types": ["sliding_attention", "full_attention"],
    "use_sliding_window": True,
    "sliding_window": 3,
}
ALL_SLIDING = SLIDING | {"layer_types": ["sliding_attention"] * 2}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4}
SCALES = {"input_embedding_scale": 3, "output_multiplier": 0.5, "final_logit_softcapping": 1.5}
speculators_dflash = partial(oracles.speculators_block, kind="dflash")
speculators_dspark = partial(oracles.speculators_block, kind="dspark")

# name: (the writer, its settings, the depth that is drafted)
CASES = {
    "dflash": (oracles.dflash, {}, BLOCK - 1),
    "dflash default aux_layers": (oracles.dflash, {"layers": 3, "nested": {}}, BLOCK - 1),
    "dflash of one layer": (oracles.dflash, {"layers": 1, "nested": {}}, BLOCK - 1),
    "dflash sliding": (oracles.dflash, SLIDING, BLOCK - 1),
    "dflash non-causal": (oracles.dflash, ALL_SLIDING | {"is_causal": False}, BLOCK - 1),
    "dflash causal": (oracles.dflash, {"is_causal": True, "attention_bias": True}, BLOCK - 1),
    "dflash scales": (oracles.dflash, {"nested": SCALES, "rope_scaling": YARN}, BLOCK - 1),
    "speculators dflash": (speculators_dflash, {"draft_vocab_size": VOCAB}, BLOCK - 1),
    "speculators dflash sliding": (speculators_dflash, {"layer": SLIDING}, BLOCK - 1),
    "speculators dflash non-causal llama": (
        speculators_dflash,
        {"family": "llama", "layer": ALL_SLIDING, "sliding_window_non_causal": True},
        BLOCK - 1,
    ),
    "speculators dflash from anchor": (speculators_dflash, {"sample_from_anchor": True}, BLOCK),
    "specforge dspark": (oracles.specforge_dspark, {}, BLOCK),
    "specforge dspark sliding": (oracles.specforge_dspark, SLIDING | {"sliding_window": 7}, BLOCK),
    "specforge dspark of rank 0": (oracles.specforge_dspark, {"nested": {"markov_rank": 0}}, BLOCK),
    "speculators dspark": (speculators_dspark, {"markov_rank": 6, "layer": ALL_SLIDING}, BLOCK),
    "speculators dspark after anchor": (
        speculators_dspark,
        {"markov_rank": 6, "sample_from_anchor": False, "draft_vocab_size": VOCAB},
        BLOCK - 1,
    ),
    "eagle": (oracles.eagle, {}, STEPS),
    "eagle of two layers, no bias": (oracles.eagle, {"bias": False, "layers": 2}, STEPS),
    "specforge eagle3": (oracles.specforge_eagle3, {}, STEPS),
    "specforge eagle3 nested aux_layers": (
        oracles.specforge_eagle3,
        {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 6, 2]}, "aux_layers": (1, 7, 3)},
        STEPS,
    ),
    "specforge eagle3 top-level aux_layers": (
        oracles.specforge_eagle3,
        {"eagle_aux_hidden_state_layer_ids": [0, 6, 2], "aux_layers": (0, 6, 2)},
        STEPS,
    ),
    "specforge eagle3 target_layer_ids": (
        oracles.specforge_eagle3,
        {"target_layer_ids": [0, 6, 2], "aux_layers": (1, 7, 3)},
        STEPS,
    ),
    "specforge eagle3 norms": (
        oracles.specforge_eagle3,
        {"fc_norm": True, "norm_output": True, "draft_vocab_size": VOCAB},
        STEPS,
    ),
    "specforge eagle3 raw feature": (oracles.specforge_eagle3, {"norm_output": False}, STEPS),
    "specforge eagle3 narrow": (
        oracles.specforge_eagle3,
        {"hidden_size": 16, "target_hidden_size": HIDDEN, "own_embedding": True},
        STEPS,
    ),
    "speculators eagle3": (oracles.speculators_eagle3, {"norm_before_residual": True}, STEPS),
    "speculators eagle3 qwen3": (
        oracles.speculators_eagle3,
        {"family": "qwen3", "norm_before_fc": True, "eagle_aux_hidden_state_layer_ids": [7, 1]},
        STEPS,
    ),
    "speculators eagle3.1 of two layers": (
        oracles.speculators_eagle3,
        {"layers": 2, "fc_norm": True, "norm_output": True, "draft_vocab_size": VOCAB},
        STEPS,
    ),
    "standalone": (oracles.standalone, {"num_hidden_layers": 2}, STEPS),
    "standalone padded, sliding": (
        oracles.standalone,
        {"family": "mistral", "sliding_window": 2, "vocab_size": VOCAB + 32},
        STEPS,
    ),
}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    model = write_target(folder, num_hidden_layers=TARGET_LAYERS)
    return folder, model, greedy(model, PROMPT, 10)


def check(target, draft, logits, depth, **options):
    folder, _, script = target
    steps = STEPS if depth == STEPS else None
    rig = drafting_rig(folder, draft, speculative_num_steps=steps, **options)
    outcome, offers = record(rig, PROMPT, len(script), script)
    assert outcome.tokens == script
    assert_offers_follow(offers, logits, depth)
    return rig


@pytest.mark.parametrize("case", CASES)
def test_the_lattice_is_the_oracles(case, target, tmp_path):
    write, settings, depth = CASES[case]
    check(target, tmp_path / "draft", write(tmp_path / "draft", target[1], **settings), depth)


def test_a_token_map_cuts_eagles_head(target, tmp_path):
    logits = oracles.eagle(tmp_path / "draft", target[1], hot=True)
    torch.save(HOT.flip(0).tolist(), tmp_path / "hot.pt")
    check(target, tmp_path / "draft", logits, STEPS, speculative_token_map=str(tmp_path / "hot.pt"))


def test_the_block_size_can_be_overridden(target, tmp_path):
    logits = oracles.dflash(tmp_path, target[1], run_block=7)
    check(target, tmp_path, logits, 6, speculative_dflash_block_size=7)


@pytest.mark.parametrize(
    ("meant", "nested"),
    [
        ({"is_causal": True}, {"causal": True}),
        (ALL_SLIDING | {"is_causal": False}, {"use_swa": True, "swa_window_size": 3}),
        (ALL_SLIDING, {"use_swa": True, "swa_window_size": 3, "causal": True}),
    ],
)
def test_dflash_as_modelopt_exports_it(target, tmp_path, meant, nested):
    logits = oracles.dflash(tmp_path, target[1], **meant)
    nested = nested | {"mask_token_id": oracles.MASK, "target_layer_ids": [4, 0]}
    unset = dict.fromkeys(["is_causal", "use_sliding_window", "sliding_window"])
    edit_config(tmp_path, dflash_config=nested, layer_types=["full_attention"] * 2, **unset)
    check(target, tmp_path, logits, BLOCK - 1)


def rewrite(folder, renamed, **added):
    tensors = load_file(folder / "model.safetensors")
    for old, new in renamed.items():
        tensors = {key.replace(old, new): value.clone() for key, value in tensors.items()}
    save_file(tensors | added, folder / "model.safetensors")


def test_dflash_with_a_head_of_its_own(target, tmp_path):
    logits = oracles.dflash(tmp_path, target[1], has_own_lm_head=True)
    rewrite(tmp_path, {}, **{"lm_head.weight": target[1].lm_head.weight.flip(0)})
    check(target, tmp_path, lambda *given: logits(*given).flip(0), BLOCK - 1)


def test_a_table_that_is_not_the_targets_is_reported(target, tmp_path, caplog):
    logits = oracles.dflash(tmp_path, target[1])
    rewrite(tmp_path, {}, **{"embed_tokens.weight": torch.ones(VOCAB, HIDDEN)})
    check(target, tmp_path, logits, BLOCK - 1)
    assert "embed_tokens.weight differs from the target's" in caplog.text


def test_dspark_with_top_level_settings_and_copies_of_the_targets_tables(target, tmp_path, caplog):
    model = target[1]
    logits = oracles.specforge_dspark(tmp_path, model)
    settings = {"mask_token_id": oracles.MASK, "target_layer_ids": [1, 5], "markov_rank": 6}
    edit_config(tmp_path, architectures=["Qwen3DSparkModel"], dflash_config=None, **settings)
    copies = {"embed_tokens.weight": model.model.embed_tokens, "lm_head.weight": model.lm_head}
    copies = {key: table.weight.data for key, table in copies.items()}
    rewrite(tmp_path, {"markov_head": "logit_head.markov_head"}, **copies)
    check(target, tmp_path, logits, BLOCK)
    assert "differs" not in caplog.text


def test_eagle3_with_a_config_copied_from_its_target_and_older_names(target, tmp_path):
    logits = oracles.specforge_eagle3(tmp_path, target[1], fc_norm=True)
    copied = {"num_hidden_layers": 8, "layer_types": ["full_attention"] * 8, "model_type": "qwen3"}
    edit_config(
        tmp_path, architectures=["LlamaForCausalLM"], fc_norm=None, use_aux_norm=True, **copied
    )
    older = {
        f"fc_norm.{i}": f"aux_norm_{aux_layer}"
        for i, aux_layer in enumerate(["low", "mid", "high"])
    }
    rewrite(tmp_path, older)
    check(target, tmp_path, logits, STEPS)


def test_eagle3_on_the_last_state_alone(target, tmp_path):
    """No oracle has this option. An `fc` that selects the first of three aux_layers is the same."""
    selecting = torch.eye(HIDDEN, 3 * HIDDEN)
    logits = oracles.specforge_eagle3(tmp_path, target[1], aux_layers=(-1, -1, -1), fc=selecting)
    edit_config(tmp_path, eagle_config={"use_aux_hidden_state": False})
    check(target, tmp_path, logits, STEPS)
