"""A checkpoint that cannot be served gets one SetupError that names the cause."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from longstride.config import Config
from longstride.drafters.registry import open_drafter, target_config
from longstride.errors import SetupError
from tests.support.draft_oracles import edit_config
from tests.support.rig import Rig
from tests.support.tiny_models import HIDDEN, VOCAB, write_head, write_target

ONE = torch.ones(1)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    write_target(folder)
    return folder


def opened(target, draft, **options):
    config = Config(str(target), draft=str(draft), **options)
    return open_drafter(config, target_config(config))


def refused(cause, call, *args, **options):
    with pytest.raises(SetupError, match=cause) as caught:
        call(*args, **options)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("dflash", {"hidden_size": 64}, "hidden size 64, but this one has 32"),
        ("eagle3", {"target_hidden_size": 64}, "hidden size 64, but this one has 32"),
        ("eagle", {"vocab_size": 200}, "vocabulary 200, but this one has 96"),
        ("dflash", {"num_target_layers": 36}, "layer count 36, but this one has 4"),
        ("dflash", {"aux_hidden_state_layer_ids": [1, 5]}, r"reads layers \[1, 5\]"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [-1, 1, 2]}, "reads layers"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [1, 2]}, "fc.weight has shape"),
        ("eagle3", {"draft_vocab_size": 41}, r"has shape \[40"),
        ("eagle3", {"draft_vocab_size": 97}, "drafts 97 tokens"),
        ("dflash", {"block_size": 33}, "block_size 33"),
        ("dflash", {"block_size": 1}, "block_size 1"),
        ("dspark", {"block_size": 0}, "block_size 0"),
        ("dflash", {"dflash_config": {"target_layer_ids": [0, 2]}}, "no mask_token_id"),
        ("dflash", {"dflash_config": {"mask_token_id": VOCAB}}, "no mask_token_id"),
        ("dflash", {"block_size": "6"}, "invalid block_size"),
        ("dflash", {"dflash_config": [1]}, "invalid dflash_config"),
        ("dflash", {"dflash_config": {"target_layer_ids": 3}}, "invalid target_layer_ids"),
        ("eagle3", {"norm_output": "false"}, "invalid norm_output"),
        ("eagle3", {"architectures": "Eagle3"}, "invalid architectures"),
        ("eagle", {"num_attention_heads": None}, "needs num_attention_heads"),
        ("eagle", {"num_hidden_layers": 10**9}, "needs num_hidden_layers"),
        ("eagle", {"num_key_value_heads": 3}, "must divide"),
        ("eagle", {"rms_norm_eps": "small"}, "rms_norm_eps"),
        ("eagle", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "RoPE type is 'dynamic'"),
        ("eagle", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("eagle", {"quantization_config": {"quant_method": "awq"}}, r"quantized \(awq\)"),
        ("dspark", {"model_type": "gemma4_text"}, "model_type 'gemma4_text'"),
        ("dflash", {"architectures": ["DFlash2DraftModel"]}, "lacks tensors: candidate_selector"),
        ("dflash2", {"architectures": ["DFlash2DominoDraftModel"]}, "not supported: Domino"),
        ("dflash2", {"dflash_config": {"selector_top_k": 32}}, "invalid selector_top_k"),
        ("dflash2", {"hidden_size": 30}, "conv_group_size 4, which does not divide"),
        (
            "dflash2",
            {"final_logit_softcapping": 30.0, "selector_softcap_mode": "after_correction"},
            "selector_softcap_mode",
        ),
        ("dflash", {"dflash_config": {"projector_type": "domino"}}, "not supported: Domino"),
        ("dflash", {"architectures": ["LiLiCorrDraftModel"]}, "not supported: LiLiCorr"),
        ("dspark", {"markov_head_type": "gated"}, "gated Markov head"),
        ("dspark", {"markov_head_type": "rnn"}, "recurrent Markov head"),
        ("dspark", {"rope_is_neox_style": False}, "interleaved RoPE"),
        ("dflash", {"speculators_model_type": "xpress"}, "speculators' 'xpress'"),
        ("eagle3", {"speculators_model_type": "peagle"}, "not supported: P-EAGLE"),
        ("eagle", {"medusa_num_heads": 4}, "not supported: Medusa"),
    ],
)
def test_a_config_that_does_not_fit(target, tmp_path, kind, changes, cause):
    edit_config(write_head(tmp_path, kind), **changes)
    refused(cause, opened, target, tmp_path)


@pytest.mark.parametrize(
    ("kind", "key", "tensor", "cause"),
    [
        ("dflash", "norm.weight", None, "lacks tensors: norm.weight"),
        ("dflash", "hidden_norm.weight", None, "lacks tensors: hidden_norm.weight"),
        ("dspark", "markov_head.markov_w2.weight", None, "lacks tensors: markov_head"),
        ("eagle3", "lm_head.weight", None, "lacks tensors: lm_head.weight"),
        ("eagle3", "d2t", None, "lacks tensors: d2t"),
        ("eagle3", "d2t", torch.full([40], 57), "d2t names token 96, outside"),
        ("eagle3", "d2t", torch.full([40], -1), "d2t names token -1, outside"),
        ("eagle3", "d2t", torch.zeros(40), "d2t cannot have the type"),
        ("eagle", "d2t", torch.arange(40), "unexpected tensors: d2t"),
        ("eagle", "norm.weight", ONE, "unexpected tensors: norm.weight"),
        ("eagle", "fc.weight", torch.ones(HIDDEN, HIDDEN), r"fc.weight has shape \[32, 32\]"),
        ("eagle", "layers.0.eh_proj.weight", ONE, r"MTP \(NEXTN\)"),
        ("dflash", "dfly_layers.0.weight", ONE, "DFly"),
        ("dspark", "markov_head.gate_proj.weight", ONE, "gated Markov head"),
    ],
)
def test_a_tensor_that_does_not_fit(target, tmp_path, kind, key, tensor, cause):
    file = write_head(tmp_path, kind) / "model.safetensors"
    tensors = load_file(file) | {key: tensor}
    save_file({k: v.clone() for k, v in tensors.items() if v is not None}, file)
    refused(cause, opened, target, tmp_path)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("config.json", b"{", "not valid JSON"),
        ("config.json", b"[]", "does not hold a JSON object"),
        ("model.safetensors", b"", "cannot read"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "cannot read"),
        ("pytorch_model.bin", b"", "damaged"),
        ("pytorch_model.bin", b"PK\x03\x04 cut short", "damaged"),
        ("model.safetensors.index.json", b"[]", "not a valid index"),
        ("model.safetensors.index.json", b'{"weight_map": {"a": "gone"}}', "cannot read"),
        ("README.md", b"", "has no model.safetensors"),
    ],
)
def test_a_damaged_file(target, tmp_path, file, content, cause):
    (write_head(tmp_path, "eagle") / "model.safetensors").unlink()
    (tmp_path / file).write_bytes(content)
    refused(cause, opened, target, tmp_path)


def test_a_config_saved_on_windows_and_weights_in_torchs_old_format(target, tmp_path):
    file = write_head(tmp_path, "eagle") / "model.safetensors"
    old = {"_use_new_zipfile_serialization": False}
    torch.save(load_file(file), tmp_path / "pytorch_model.bin", **old)
    file.unlink()
    text = json.dumps(json.loads((tmp_path / "config.json").read_text()), indent=1)
    (tmp_path / "config.json").write_text(text, "utf-8-sig", newline="\r\n")
    assert opened(target, tmp_path).method == "eagle"


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        ([3, VOCAB], "names token 96"),
        ([], "does not hold a list"),
        ([1.5], "does not hold a list"),
        ({"ids": [1]}, "does not hold a list"),
        (Config("an object"), "holds more than tensors and plain values"),
    ],
)
def test_a_bad_token_map(target, tmp_path, saved, cause):
    torch.save(saved, file := tmp_path / "hot.pt")
    refused(cause, opened, target, write_head(tmp_path, "eagle"), speculative_token_map=str(file))


@pytest.mark.parametrize("kind", ["dflash", "dspark", "eagle", "eagle3"])
def test_a_head_given_as_the_model(tmp_path, kind):
    edit_config(write_head(tmp_path, kind), architectures=["LlamaForCausalLM"])
    refused(rf"is a draft head \({kind}\); pass it as --draft", Rig, tmp_path)


def test_tokenizers(target, tmp_path):
    def with_words(name, words, added):
        folder = shutil.copytree(target, tmp_path / name)
        tokenizer = Tokenizer(WordLevel({word: i for i, word in enumerate(words)}, words[0]))
        tokenizer.add_special_tokens(added)
        tokenizer.save(str(folder / "tokenizer.json"))
        return folder

    model = with_words("model", "abc", ["<|MASK|>"])
    assert opened(model, with_words("renamed", "abc", ["<|pad|>"])).method == "standalone"
    file = with_words("other", "acb", []) / "tokenizer.json"
    file.write_text(file.read_text(), "utf-8-sig")
    refused("different tokenizers", opened, model, file.parent)
    file.write_text("{")
    refused("cannot read .*tokenizer.json", opened, model, file.parent)
    edit_config(write_head(tmp_path, "dflash"), dflash_config={"target_layer_ids": [0, 2]})
    assert opened(model, tmp_path).model.options.mask_token == 3
    edit_config(tmp_path, mask_token="b")
    assert opened(model, tmp_path).model.options.mask_token == 1
