"""Tokenizers and generation settings as checkpoints really ship them."""

import codecs
import json
import logging
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers.trainers import BpeTrainer
from transformers import AutoTokenizer
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX

from longstride.config import Config
from longstride.errors import SetupError
from longstride.hub import locate
from longstride.router.text.model_files import load_model_files
from longstride.tokenizer import tokenizer_json
from longstride.v1.inference_pb2 import GenerateRequest

TEXT = "Why is the sky blue? It isn't, in 2024 (or 1234567).\n\n1. Café  </s> naïve\n"
HINDI = "नमस्ते दुनिया"
TEMPLATE = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
LLAMA3_SPLIT = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+"


def train(backend, alphabet=(), special=("<s>", "</s>"), text=TEXT):
    trainer = BpeTrainer(special_tokens=[*special], initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([text], trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return backend


def byte_level_tokenizer(split=LLAMA3_SPLIT, text=TEXT):
    backend = Tokenizer(models.BPE())
    first = [pre_tokenizers.Split(Regex(split), "isolated")] if split else []
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not split)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*first, last])
    backend.decoder = decoders.ByteLevel()
    return train(backend, pre_tokenizers.ByteLevel.alphabet(), text=text)


def llama2_tokenizer():
    """SentencePiece's pipeline, as transformers 4 converted it."""
    backend = Tokenizer(models.BPE(byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    saved = json.loads(train(backend, special=("<s>", "</s>", "<unk>")).to_str())
    vocab = saved["model"]["vocab"]
    vocab |= {f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)}
    backend = Tokenizer.from_str(json.dumps(saved | {"pre_tokenizer": None}))
    spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    backend.normalizer = normalizers.Sequence(spaces)
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    return backend


def write_model_folder(
    folder, backend, class_name="PreTrainedTokenizerFast", family="llama", **settings
):
    backend.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE} | settings
    (folder / "tokenizer_config.json").write_text(
        json.dumps(settings | {"tokenizer_class": class_name})
    )
    (folder / "config.json").write_text(json.dumps({"model_type": family, "vocab_size": 600}))
    return backend


def load(folder):
    return load_model_files(Config(str(folder)))


def token_ids(folder, text=TEXT):
    return load(folder).vocabulary.backend.encode(text).ids


def render(folder, **fields):
    request = GenerateRequest(messages=[{"role": "user", "content": "a"}], **fields)
    files = load(folder)
    prompt, _ = files.template.encode(request, files.vocabulary, 4096)
    return files.vocabulary.backend.decode(prompt, skip_special_tokens=False)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "mistral"])
@pytest.mark.parametrize(
    "class_name",
    ["LlamaTokenizerFast", "GPT2Tokenizer", "Qwen2Tokenizer", "T5Tokenizer", "ByT5Tokenizer", None],
)
@pytest.mark.parametrize("make", [byte_level_tokenizer, llama2_tokenizer])
def test_no_tokenizer_class_changes_how_text_is_split(tmp_path, make, class_name, family):
    saved, text = write_model_folder(tmp_path, make(), class_name, family), TEXT.replace("</s>", "")
    files = load(tmp_path)
    encoded = files.vocabulary.backend.encode(text).ids
    assert encoded == saved.encode(text).ids and encoded[0] == 0
    assert files.vocabulary.backend.decode(encoded) == text
    assert files.eos_ids == {1}


@pytest.mark.parametrize("settings", [{}, {"legacy": True}, {"pad_token": "[PAD]"}], ids=str)
def test_a_tokenizer_with_the_right_class_is_what_transformers_makes_of_it(tmp_path, settings):
    saved = write_model_folder(tmp_path, llama2_tokenizer(), "LlamaTokenizerFast", **settings)
    text = f" {TEXT}[PAD]"
    assert token_ids(tmp_path, text) == AutoTokenizer.from_pretrained(tmp_path).encode(text)
    assert token_ids(tmp_path, text) != saved.encode(text).ids


def test_the_default_model_keeps_the_ids_of_transformers():
    folder = locate("HuggingFaceTB/SmolLM2-135M-Instruct", None)
    assert token_ids(folder) == AutoTokenizer.from_pretrained(folder).encode(TEXT)


@pytest.mark.parametrize("class_name", ["LlamaTokenizerFast", "PreTrainedTokenizerFast", None])
def test_tekken_json_is_passed_over_for_tokenizer_json_and_refused_alone(tmp_path, class_name):
    saved = write_model_folder(tmp_path, byte_level_tokenizer(), class_name, "mistral")
    data = Path(find_spec("mistral_common").origin).parent / "data"
    (tmp_path / "tekken.json").symlink_to(data / "tekken_240718.json")
    assert token_ids(tmp_path) == saved.encode(TEXT).ids
    assert render(tmp_path) == "a</s>"
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(SetupError, match=r"only Mistral's tekken\.json"):
        load(tmp_path)


def test_vocab_and_merges_stand_in_for_tokenizer_json(tmp_path):
    saved = write_model_folder(tmp_path, byte_level_tokenizer(split=None), "GPT2Tokenizer")
    saved.model.save(str(tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    expected = saved.encode(TEXT, add_special_tokens=False).ids
    assert (
        token_ids(tmp_path)
        == Tokenizer.from_str(tokenizer_json(tmp_path)).encode(TEXT).ids
        == expected
    )


def test_a_folder_without_a_usable_vocabulary_is_refused(tmp_path):
    """transformers would make a tokenizer of three tokens from it."""
    saved = write_model_folder(tmp_path, byte_level_tokenizer(), "LlamaTokenizer")
    (tmp_path / "tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(SetupError, match="git lfs pull"):
        load(tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(SetupError, match=r"but no tokenizer\.json"):
        load(tmp_path)
    saved.model.save(str(tmp_path))
    with pytest.raises(SetupError, match="LlamaTokenizer garbles text"):
        load(tmp_path)


def test_tokenizer_model_is_converted_or_names_the_package_that_does_it(tmp_path):
    write_model_folder(tmp_path, llama2_tokenizer(), "LlamaTokenizer")
    (tmp_path / "tokenizer.json").unlink()
    data = Path(find_spec("mistral_common").origin).parent / "data"
    shutil.copy(data / "tokenizer.model.v1", tmp_path / "tokenizer.model")
    if find_spec("sentencepiece"):
        assert token_ids(tmp_path, "Hello world")[-2:] == [22557, 1526]
    else:
        with pytest.raises(SetupError, match="pip install sentencepiece"):
            load(tmp_path)


def test_chat_templates_are_found_wherever_tools_save_them(tmp_path):
    write_model_folder(tmp_path, byte_level_tokenizer(), chat_template=None)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "old " + TEMPLATE}))
    assert render(tmp_path) == "old a</s>"
    (tmp_path / "chat_template.jinja").write_text("new " + TEMPLATE)
    (tmp_path / "additional_chat_templates").mkdir()
    for_tools = codecs.BOM_UTF8 + b"<tool_call>{{ tools[0].function.name }}"
    (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_bytes(for_tools)
    assert render(tmp_path) == "new a</s>"
    assert render(tmp_path, tools=[{"name": "add"}]) == "<tool_call>add"


@pytest.mark.parametrize("class_name", ["Qwen2Tokenizer", "Qwen3_5Tokenizer", "TokenizersBackend"])
def test_a_multimodal_wrapper_loads_as_text(tmp_path, class_name):
    """Qwen3.5 keeps combining marks in their word. Qwen2Tokenizer, which it may name, does not."""
    saved = byte_level_tokenizer(PRETOKENIZE_REGEX, text=HINDI)
    saved.add_special_tokens(["<|image_pad|>"])
    media_tokens = {"image_token": "<|image_pad|>"}
    settings = {"chat_template": None, "bos_token": None, "extra_special_tokens": media_tokens}
    write_model_folder(tmp_path, saved, class_name, **settings)
    for name, content in {
        "config": {
            "model_type": "qwen3_5",
            "text_config": {"eos_token_id": 700, "vocab_size": 800},
        },
        "chat_template": {"chat_template": TEMPLATE},
        "preprocessor_config": {"processor_class": "Qwen3VLProcessor"},
        "video_preprocessor_config": {"video_processor_type": "Qwen3VLVideoProcessor"},
    }.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    files = load(tmp_path)
    assert files.vocabulary.backend.encode(HINDI).ids == saved.encode(HINDI).ids
    assert files.eos_ids == {1, 700} and render(tmp_path) == "a</s>"


def test_a_chat_template_that_is_not_text_is_refused(tmp_path):
    write_model_folder(tmp_path, byte_level_tokenizer(), chat_template=7)
    with pytest.raises(SetupError, match="chat_template must be text, not 7"):
        load(tmp_path)


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("eos_token_id", bad) for bad in ("2", [1, "2"], [[1]], 1.5, True, -1, 10**6, {})),
        ("eos_token_id", list(range(100))),
        *(("temperature", bad) for bad in ("0.6", True, -1, float("nan"), float("inf"), [1])),
        *(("top_k", bad) for bad in (1.5, "20", -2, 10**12)),
        ("top_p", 95),
        ("min_p", 2),
        ("repetition_penalty", 0),
        ("do_sample", "false"),
    ],
    ids=lambda value: str(value)[:14],
)
def test_a_mistyped_setting_is_refused_by_name(tmp_path, file, name, value):
    write_model_folder(tmp_path, byte_level_tokenizer())
    (tmp_path / file).write_text(json.dumps({name: value}))
    with pytest.raises(SetupError, match=f"^{name} in .*/{file} must be"):
        load(tmp_path)


def test_settings_are_followed_or_named_in_the_log(tmp_path, caplog):
    size = write_model_folder(tmp_path, byte_level_tokenizer(), pad_token="[PAD]").get_vocab_size()
    (tmp_path / "config.json").write_text(json.dumps({"vocab_size": size, "top_k": 5}))
    followed = {"do_sample": False, "top_p": 1, "eos_token_id": [0, size]}  # [PAD] has no row.
    neutral = {"num_beams": 1, "typical_p": 1.0, "bad_words_ids": None, "min_length": 0}
    settings = followed | neutral | {"suppress_tokens": [3], "guidance_scale": 2}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    with caplog.at_level(logging.WARNING, "longstride"):
        files = load(tmp_path)
    assert (files.sampling["temperature"], files.sampling["top_k"]) == (0, 5)
    assert files.eos_ids == {0, 1, size}
    assert "settings suppress_tokens, guidance_scale are not applied" in caplog.text
