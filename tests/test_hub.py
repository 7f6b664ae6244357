"""The errors for a model that cannot be found, tested against a fake Hub on loopback."""

import errno
import functools
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants, snapshot_download
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import save

from longstride import hub
from longstride.errors import SetupError
from longstride.weights.files import open_tensors

RESPONSES = {
    "gated": (401, {"X-Error-Code": "GatedRepo"}),
    "missing": (401, {"X-Error-Code": "RepoNotFound"}),
    "stale": (404, {"X-Error-Code": "RevisionNotFound"}),
    "expired": (401, {"X-Error-Message": "Invalid credentials in Authorization header"}),
    "forbidden": (403, {"X-Error-Message": "Enable access to gated repositories"}),
}


class FakeHub(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers = next(RESPONSES[name] for name in RESPONSES if f"/{name}" in self.path)
        self.send_response(status)
        for header in (headers | {"Content-Length": "0"}).items():
            self.send_header(*header)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def local_hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), FakeHub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        local = {"endpoint": endpoint, "cache_dir": tmp_path, "token": False}
        monkeypatch.setattr(hub, "snapshot_download", functools.partial(snapshot_download, **local))
        yield
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("gated", "it is gated; ask for access at .*/owner/gated, then set HF_TOKEN"),
        ("missing", "does not exist or is private; check its name, or set HF_TOKEN"),
        ("stale", "no revision 'v2'"),
        ("expired", "token was refused; set HF_TOKEN.*Invalid credentials"),
        ("forbidden", "token was refused.*Enable access to gated repositories"),
        ("a/b", "not a repository's name"),
    ],
)
def test_a_refusal_comes_with_its_cause_and_remedy(local_hub, name, cause):
    with pytest.raises(SetupError, match=cause):
        hub.locate(f"owner/{name}", "v2")


def test_offline_mode_is_named(local_hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(SetupError, match=r"HF_HUB_OFFLINE .* is set.*unset"):
        hub.locate("owner/missing", None)


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), "set HF_HOME .*No space left"),
        (RuntimeError("IO Error:\nNo space left on device (os error 28)"), "set HF_HOME"),
        (TimeoutError("timed out"), "timed out; check the connection"),
    ],
)
def test_a_full_disk_is_distinguished_from_a_lost_connection(monkeypatch, error, cause):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(hub, "snapshot_download", fail)
    with pytest.raises(SetupError, match=cause):
        hub.locate("owner/model", None)


def test_chat_templates_are_the_only_files_fetched_from_subfolders(tmp_path, monkeypatch):
    wanted, fetched = ["config.json", "additional_chat_templates/tool_use.jinja"], []

    def download(name, allow_patterns, ignore_patterns, **_):
        files = [*wanted, "original/params.json", "onnx/tokenizer.model", "README.md"]
        patterns = {"allow_patterns": allow_patterns, "ignore_patterns": ignore_patterns}
        fetched.extend(filter_repo_objects(files, **patterns))
        return tmp_path

    (tmp_path / "config.json").write_text("{}")
    monkeypatch.setattr(hub, "snapshot_download", download)
    hub.locate("owner/templates", None)
    assert fetched == wanted


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ("adapter_config.json", "LoRA adapter; merge it"),
        ("model.gguf", "llama.cpp's format"),
        ("checkpoint-500/config.json", "its folder .*checkpoint-500 has"),
    ],
)
def test_the_error_for_a_folder_without_a_config_says_what_it_holds(tmp_path, file, cause):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text(json.dumps({}))
    with pytest.raises(SetupError, match=f"has no config.json.*{cause}"):
        hub.locate(str(tmp_path), None)


def test_the_shards_that_an_index_lists_are_fetched_whatever_their_names(tmp_path, monkeypatch):
    shards = {"a": "layers-0.safetensors", "b": "outside.safetensors"}
    files = {shard: save({key: torch.ones(1)}) for key, shard in shards.items()}
    files["model.safetensors.index.json"] = json.dumps({"weight_map": shards}).encode()
    files |= {"config.json": b"{}", "consolidated.safetensors": b""}

    def download(name, allow_patterns, **_):
        for file in filter_repo_objects(files, allow_patterns=allow_patterns):
            (tmp_path / file).write_bytes(files[file])
        return tmp_path

    monkeypatch.setattr(hub, "snapshot_download", download)
    assert open_tensors("owner/model", None).keys() == shards.keys()
    assert not (tmp_path / "consolidated.safetensors").exists()
