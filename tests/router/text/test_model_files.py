"""Model folders load as text editors save them, and mistakes in them are named."""

import codecs

import pytest

from longstride.config import Config
from longstride.errors import SetupError
from longstride.router.text.model_files import load_model_files
from longstride.v1.inference_pb2 import GenerateRequest
from tests.support.tiny_models import write_tokenizer


@pytest.fixture
def folder(tmp_path):
    write_tokenizer(tmp_path)
    (tmp_path / "config.json").write_text('{\n"model_type": "llama"\n}\n')
    return tmp_path


def test_boms_and_crlf_change_nothing(folder, monkeypatch):
    for file in folder.iterdir():
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes().replace(b"\n", b"\r\n"))
    monkeypatch.chdir(folder)
    files = load_model_files(Config("."))
    text, _ = files.template.render(GenerateRequest(messages=[{"role": "user", "content": "a"}]))
    assert text == "<s>a</s><s>"
    assert files.eos_ids == {1}


def test_sampling_defaults_are_read_as_numbers_or_refused(folder):
    file = folder / "generation_config.json"
    file.write_text('{"top_k": 50.0}')
    assert repr(load_model_files(Config(str(folder))).sampling["top_k"]) == "50"
    for text, message in [("[]", "JSON object"), ('{"top_p": "high"}', "top_p in")]:
        file.write_text(text)
        with pytest.raises(SetupError, match=message):
            load_model_files(Config(str(folder)))


@pytest.mark.parametrize(("name", "message"), [("nope", "does not exist"), ("config.json", "file")])
def test_a_mistaken_path_is_not_sought_on_the_hub(folder, name, message):
    with pytest.raises(SetupError, match=f"is not a folder: it .*{message}"):
        load_model_files(Config(str(folder / name)))
