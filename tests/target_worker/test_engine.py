"""A start that cannot work names its cause."""

import shutil

import pytest
import torch
from tokenizers import Tokenizer, models

from longstride.errors import SetupError
from longstride.worker import device
from tests.support.engine_reference import grammar, prompt
from tests.support.rig import Rig, job


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_tokens": 2**30}, r"too little memory on cpu: .*1073741824 tokens needs 512\.0 GiB"),
        ({"max_model_len": 513}, "--max-model-len 513 exceeds the model's 512 positions"),
        ({"device": "tpu"}, "unknown device 'tpu'"),
        ({"device": "mps"}, "unknown device 'mps'"),
    ],
)
def test_settings_that_cannot_be_met(tiny_rig, options, message):
    with pytest.raises(SetupError, match=message):
        tiny_rig(**options)


def test_a_visible_gpu_that_torch_cannot_use_is_no_silent_cpu_run(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(device.glob, "glob", lambda pattern: ["/dev/nvidia0"])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name in "auto", "cuda":
        with pytest.raises(SetupError, match=r"cannot use the GPU.*--device cpu"):
            device.choose_device(name)
    assert device.choose_device("cpu").type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert device.choose_device("auto").type == "cpu"


@pytest.mark.parametrize(
    ("name", "message"), [("cuda:1", "there is no cuda:1"), ("cuda", "Tesla T4 is too old")]
)
def test_a_missing_or_old_gpu(monkeypatch, name, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (7, 5))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Tesla T4")
    with pytest.raises(SetupError, match=message):
        device.choose_device(name)


@pytest.mark.parametrize("fault", ["missing", "unsupported"])
def test_a_tokenizer_unfit_for_grammars_costs_only_them(tiny_folder, reference, tmp_path, fault):
    shutil.copytree(tiny_folder / "target", tmp_path, dirs_exist_ok=True)
    (tmp_path / "tokenizer.json").unlink()
    if fault == "unsupported":
        Tokenizer(models.WordLevel({"a": 0, "b": 1}, "a")).save(str(tmp_path / "tokenizer.json"))
    rig = Rig(tmp_path)
    reference.check(*rig.run(job(prompt(0), 4)))
    (refused,) = rig.run(job(prompt(0), grammar=grammar("a+")))
    assert refused.runs[-1].invalid and "tokenizer.json" in refused.runs[-1].error


def test_a_token_beyond_the_embedding_does_not_stop_grammars(tiny_folder, reference, tmp_path):
    shutil.copytree(tiny_folder / "target", tmp_path, dirs_exist_ok=True)
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    tokenizer.add_special_tokens(["<pad>"])
    tokenizer.add_tokens(["abc"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    rig = Rig(tmp_path)
    assert tokenizer.get_vocab_size() > rig.replica.vocab_size
    reference.check(*rig.run(job(prompt(0), 8, grammar=grammar("[a-c]+"))))
