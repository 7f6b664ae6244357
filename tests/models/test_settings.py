"""A setting in config.json is followed or refused by name, whatever its type."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from longstride.config import Config
from longstride.drafters.registry import open_drafter, target_config
from longstride.errors import SetupError
from longstride.models.registry import FAMILIES, read_model_config
from tests.support.draft_oracles import edit_config
from tests.support.fp8_models import MOE
from tests.support.lattice_probe import PROMPT
from tests.support.rig import Rig, job
from tests.support.tiny_models import TINY_CONFIG, write_head, write_target

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128.0}
YARN_GAIN = 1 + 0.1 * math.log(4)
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CHUNKS = {"chunk_size": 262144, "local_size": 8192, "original_max_position_embeddings": 262144}


def config_of(family="qwen3", **settings):
    return read_model_config(TINY_CONFIG | {"model_type": family} | settings, "model")


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    write_target(folder := tmp_path_factory.mktemp("target"))
    return folder


def opened(target, folder, **options):
    config = Config(str(target), draft=str(folder), **options)
    return open_drafter(config, target_config(config))


@torch.no_grad()
def test_yarns_attn_factor_reaches_the_logits(tmp_path):
    """DeepSeek-R1-0528-Qwen3-8B's cancels YaRN's gain, which transformers spells another way."""
    model = write_target(tmp_path, "qwen3", rope_scaling=YARN | {"attention_factor": 1.0})
    scaling = YARN | {"attn_factor": 0.8782488562869419}
    edit_config(tmp_path, rope_parameters=None, rope_scaling=scaling)
    rig = Rig(tmp_path, speculation="off")
    rig.run(job(PROMPT, 1))
    exact = model(torch.tensor([PROMPT])).logits[0, -1]
    torch.testing.assert_close(rig.verifier.logits[0], exact, atol=3e-4, rtol=0)


@torch.no_grad()
@pytest.mark.parametrize("stored", ["a trained head", "a copy", "only the head"])
def test_a_tied_model_as_fine_tuning_tools_save_it(tmp_path, stored):
    """Merging an adapter unties the two tables, and safetensors keeps one name of a shared one."""
    model = write_target(tmp_path / "untied")
    tensors, folder = model.state_dict(), tmp_path / "tied"
    if stored == "a copy":
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    elif stored == "only the head":
        del tensors["model.embed_tokens.weight"]
    model.config.save_pretrained(folder)
    edit_config(folder, tie_word_embeddings=True)
    save_file(tensors, folder / "model.safetensors")

    rig = Rig(folder, folder)
    rig.run(job(PROMPT, 1))
    exact = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([PROMPT])).logits[0, -1]
    torch.testing.assert_close(rig.verifier.logits[0], exact, atol=3e-4, rtol=0)
    target, draft = rig.verifier.model, rig.proposer.drafter.model
    assert draft.head.equal(target.head)
    assert target.config.tie_word_embeddings == (stored != "a trained head")


@pytest.mark.parametrize(
    ("scaling", "gain"),
    [
        ({}, YARN_GAIN),
        ({"attn_factor": 0.5}, YARN_GAIN / 2),
        ({"attn_factor": 0.5, "mscale": 1, "mscale_all_dim": 1}, 0.5),
        ({"attn_factor": 0.5, "attention_factor": 2}, 2),
        ({"apply_yarn_scaling": False}, 1),
        ({"factor": None}, YARN_GAIN),
        ({"extrapolation_factor": 1, "finetuned": True, "beta_fast": None}, YARN_GAIN),
        ({"rope_type": "linear", "attn_factor": 0.5}, 1),
    ],
)
def test_ropes_gain(scaling, gain):
    assert config_of(rope_scaling=YARN | scaling).layers[
        0
    ].attention.rope.attention_factor == pytest.approx(gain)


def test_rope_scaling_added_beside_rope_parameters_keeps_their_base():
    saved = {"rope_type": "default", "rope_theta": 1e6}
    added = config_of(rope_parameters=saved, rope_scaling=YARN)
    assert added == config_of(rope_theta=1e6, rope_scaling=YARN) != config_of(rope_scaling=YARN)
    assert config_of(rope_parameters=saved, rope_scaling=None, rope_theta=None) == config_of(
        rope_theta=1e6
    )


@pytest.mark.parametrize(
    ("settings", "positions"),
    [
        ({"dual_chunk_attention_config": CHUNKS}, 262144),
        ({"dual_chunk_attention_config": CHUNKS | {"chunk_size": 131072}}, 131072),
        ({"dual_chunk_attention_config": CHUNKS | {"original_max_position_embeddings": 9}}, 9),
        ({"dual_chunk_attention_config": {"chunk_size": 2**21}}, 1010000),
        ({"dual_chunk_attention_config": {}}, 1010000),
        ({"llama_4_scaling": {"original_max_position_embeddings": 16384, "beta": 0.1}}, 16384),
        ({"rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}}, 128),
    ],
)
def test_the_context_ends_where_a_setting_would_begin_to_matter(settings, positions, caplog):
    caplog.set_level("INFO")
    shape = config_of("qwen2", max_position_embeddings=1010000, **settings)
    assert shape.max_positions == positions
    assert (f"has {positions} positions: more need" in caplog.text) == (positions < 1010000)


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"is_causal": False}, "is_causal"),
        ({"rope_is_neox_style": False}, "rope_is_neox_style"),
        ({"logit_scale": 0.5}, "logit_scale"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_parameters": {"rope_dim": 4}}, "rope_dim"),
        ({"rope_parameters": {"use_fope": True}}, "use_fope"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5e5}}}, "full_attention"),
        ({"rope_scaling": YARN | {"extrapolation_factor": 0.5}}, "extrapolation_factor"),
        ({"rope_scaling": {"factor": 4.0}}, "no rope_type"),
        ({"rope_scaling": {"type": "linear", "factor": None}}, "factor"),
        ({"rope_scaling": LLAMA3 | {"low_freq_factor": None}}, "low_freq_factor"),
        ({"rope_theta": None}, "rope_theta"),
        ({"rope_theta": 0}, "rope_theta"),
        ({"rms_norm_eps": -1.0}, "rms_norm_eps"),
        ({"max_position_embeddings": 0}, "max_position_embeddings"),
        ({"max_position_embeddings": 10**30}, "max_position_embeddings"),
        ({"layer_types": ["full_attention"]}, "layer_types"),
        ({"torch_dtype": "bf16"}, "torch_dtype"),
    ],
)
def test_a_target_is_refused_by_the_key(settings, key):
    with pytest.raises(SetupError, match=key):
        config_of("llama", **settings)


def test_settings_that_change_nothing_are_served():
    neutral = {"is_causal": True, "logit_scale": 1.0, "partial_rotary_factor": 1.0}
    neutral |= {"final_logit_softcapping": None, "pretraining_tp": 2, "attention_dropout": 0.1}
    neutral |= {"rope_scaling": {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_dim": 8}}
    neutral |= {"sliding_window": -1, "use_sliding_window": False, "rope_interleaved": False}
    assert config_of(**neutral) == config_of()


@pytest.mark.parametrize(
    ("kind", "file", "cause"),
    [("standalone", "adapter_model.bin", "LoRA"), ("dflash", "mask_embedding.pt", "mask embed")],
)
def test_weights_in_a_file_of_their_own_are_not_passed_over(target, tmp_path, kind, file, cause):
    write_target(tmp_path) if kind == "standalone" else write_head(tmp_path, kind)
    (tmp_path / "adapter_config.json").touch()
    assert opened(target, tmp_path)
    (tmp_path / file).touch()
    with pytest.raises(SetupError, match=f"has {file}, but .*{cause}"):
        opened(target, tmp_path)


@pytest.mark.parametrize(
    ("kind", "settings", "key"),
    [
        ("dflash", {"dflash_config": {"attention_value_scale": 0.7}}, "attention_value_scale"),
        ("dflash", {"dflash_config": {"attention_sink_bias": True}}, "attention_sink_bias"),
        ("dflash", {"dflash_config": {"use_swa": True}}, "swa_window_size"),
        ("dflash", {"layer_types": ["sliding_attention"] * 2}, "sliding_window"),
        ("dspark", {"use_gemma_norm": True}, "use_gemma_norm"),
        ("dspark", {"is_neox_style": False}, "is_neox_style"),
        ("dspark", {"dspark_markov_head_type": "gated"}, "gated Markov head"),
        ("dspark", {"dspark_markov_rank": 10**20}, "dspark_markov_rank"),
        ("eagle3", {"rope_theta": []}, "rope_theta"),
        ("eagle3", {"logit_scale": 0.5}, "logit_scale"),
        ("eagle", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
    ],
)
def test_a_head_is_refused_by_the_key(target, tmp_path, kind, settings, key):
    edit_config(write_head(tmp_path, kind), **settings)
    with pytest.raises(SetupError, match=key):
        opened(target, tmp_path)


EAGLE_IDS = "eagle_aux_hidden_state_layer_ids"


@pytest.mark.parametrize(
    ("kind", "settings", "aux_layers"),
    [
        ("eagle3", {"target_layer_ids": [-1, 0, 1, 2, 2]}, (0, 1, 2, 3, 3)),
        ("eagle3", {"target_layer_ids": [0, 1], EAGLE_IDS: [3]}, (3,)),
        ("eagle3", {"eagle_config": {EAGLE_IDS: []}, EAGLE_IDS: [3, 1]}, (3, 1)),
        ("eagle3", {"eagle_config": {"layer_ids": [3, 1]}}, (3, 1)),
        ("eagle3", {"aux_hidden_state_layer_ids": [3, 1]}, (3, 1)),
        ("dflash", {"dflash_config": {"mask_token_id": 2}, EAGLE_IDS: [3, 1]}, (3, 1)),
        ("dspark", {"dspark_target_layer_ids": [2, 1]}, (3, 2)),
    ],
)
def test_every_spelling_of_the_aux_layers(target, tmp_path, kind, settings, aux_layers):
    assert opened(target, write_head(tmp_path, kind, **settings)).aux_layers == aux_layers


def test_dsparks_prefixed_keys(target, tmp_path):
    settings = {"dspark_block_size": 3, "dspark_noise_token_id": 7, "dspark_markov_rank": 4}
    drafter = opened(target, write_head(tmp_path, "dspark", **settings))
    options, rank = drafter.model.options, drafter.markov_head.markov_w1.weight.shape[1]
    assert (options.block_size, options.mask_token, rank) == (3, 7, 4)


def test_dsparks_tensors_as_modelopt_first_named_them(target, tmp_path):
    file = write_head(tmp_path, "dspark") / "model.safetensors"
    saved = {key: tensor.clone() for key, tensor in load_file(file).items()}
    bare = {key.removeprefix("markov_head."): tensor for key, tensor in saved.items()}
    save_file(bare | {"confidence_proj.bias": torch.zeros(1)}, file)
    assert bare.keys() != saved.keys()
    torch.testing.assert_close(opened(target, tmp_path).tensors, saved)


MIXED = {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 9}


@pytest.mark.parametrize(
    ("settings", "windows", "causal"),
    [
        (MIXED | {"use_swa": True, "swa_window_size": 7}, (0, 7), (False, True)),
        (MIXED | {"causal": False}, (0, 9), (False, False)),
        ({"causal": False, "is_causal": True}, (0, 0), (True, True)),
        ({"use_swa": True, "sliding_window": 9}, (9, 9), (False, False)),
        ({"use_swa": False, "swa_window_size": 7}, (0, 0), (False, False)),
        (
            {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
            (0, 9),
            (False, True),
        ),
    ],
)
def test_which_layers_slide_and_which_are_causal(target, tmp_path, settings, windows, causal):
    model = opened(target, write_head(tmp_path, "dflash", **settings)).model
    attentions = [layer.attention for layer in model.config.layers]
    assert [(each.window, each.causal) for each in attentions] == [
        *zip(windows, causal, strict=True)
    ]


def mistyped(value):
    """Values of other types, and numbers that are not finite."""
    others = [json.dumps(value), True, 2, 2.5, [value], {"value": value}]
    fitting = (int, float) if type(value) is float else (type(value),)
    wrong = [other for other in others if type(other) not in fitting]
    if isinstance(value, list):
        return wrong + [[item, *value[1:]] for item in mistyped(value[0])]
    return [*wrong, math.nan]


def damaged(settings):
    """(a key, the settings with it mistyped) for every key, in sections too."""
    for key, value in settings.items():
        yield from ((key, settings | {key: wrong}) for wrong in mistyped(value))
        if isinstance(value, dict):
            yield from ((inner, settings | {key: wrong}) for inner, wrong in damaged(value))


def assert_refused_by_name(settings, read):
    read(settings)
    for key, wrong in damaged(settings):
        if key != "eos_token_id" or wrong[key] != [settings[key]]:  # It may be a list.
            with pytest.raises(SetupError, match=key) as caught:
                read(wrong)
            assert "\n" not in str(caught.value)


COMMON = {key: value for key, value in TINY_CONFIG.items() if key != "bos_token_id"} | {
    "rms_norm_eps": 1e-5,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "attention_bias": False,
    "mlp_bias": False,
    "sliding_window": 4,
    "layer_types": ["full_attention"] * 4,
    "rope_theta": 5e5,
    "torch_dtype": "bfloat16",
}
OWN = {
    "llama": {"rope_scaling": LLAMA3},
    "mistral": {"rope_parameters": {"type": "linear", "factor": 2.0, "rope_theta": 1e6}},
    "qwen2": {"dual_chunk_attention_config": {"chunk_size": 64}, "max_window_layers": 2},
    "qwen3": {
        "rope_scaling": YARN | {"attn_factor": 0.9, "beta_fast": 32.0, "truncate": False},
        "use_sliding_window": False,
    },
    "qwen3_moe": MOE | {"norm_topk_prob": True, "mlp_only_layers": [1], "decoder_sparse_step": 1},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_every_mistyped_setting_of_a_target(family):
    settings = COMMON | OWN.get(family, {}) | {"model_type": family}
    assert_refused_by_name(settings, lambda given: read_model_config(given, "model"))
    for key in settings:  # A null is refused by name, unless it has a meaning.
        try:
            read_model_config(settings | {key: None}, "model")
        except SetupError as error:
            assert key in str(error)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("dflash", {"causal": True, "use_swa": True, "swa_window_size": 8, "mask_token": "x"}),
        ("eagle3", {"target_layer_ids": [0, 1, 2], "norm_output": True, "rope_theta": 5e5}),
    ],
)
def test_every_mistyped_setting_of_a_head(target, tmp_path, kind, settings):
    file = write_head(tmp_path, kind, **settings) / "config.json"
    shape = target_config(Config(str(target)))

    def read(given):
        file.write_text(json.dumps(given))
        open_drafter(Config(str(target), draft=str(tmp_path), random_weights=True), shape)

    written = json.loads(file.read_text())
    assert_refused_by_name({k: v for k, v in written.items() if k != "bos_token_id"}, read)
