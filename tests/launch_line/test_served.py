"""The flags that act on a whole process: keys, the seed, the log level and the download folder."""

import json
import os
import stat
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import psutil
import pytest

import longstride
from longstride.cli.main import main
from longstride.errors import SetupError
from longstride.launch_line.translate import LaunchLine
from longstride.supervisor.api_keys import with_key_file
from tests.support.tiny_models import write_target

KEY = "key-of-the-test"


def status(address, key, model):
    body = {"model": model, "prompt": [1, 2], "max_tokens": 1}
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    request = urllib.request.Request(
        f"http://{address}/v1/completions", json.dumps(body).encode(), headers
    )
    try:
        return urllib.request.urlopen(request).status
    except urllib.error.HTTPError as error:
        return error.code


def test_launch_follows_the_peers_spellings_and_hides_the_key(tmp_path, monkeypatch, capfd):
    write_target(tmp_path)
    monkeypatch.setenv("VLLM_API_KEY", "overruled")
    with longstride.launch(
        model_path=tmp_path,
        api_key=[KEY, "second"],
        served_model_name=["a", "b"],
        tensor_parallel_size=1,
        max_num_seqs=2,
        max_total_tokens="1K",
        speculation="off",
        load_format="dummy",
        log_level="warning",
        seed=5,
    ) as client:
        assert client.model().name == "a"
        assert status(client.http_address, "overruled", "a") == 401
        assert status(client.http_address, "second", "c") == 404
        assert status(client.http_address, "second", "b") not in (401, 404)
        file = Path(client.config.api_key_file)
        assert stat.S_IMODE(file.stat().st_mode) == 0o600
        for process in map(psutil.Process, client.pids.values()):
            assert KEY not in " ".join(process.cmdline())
            assert "VLLM_API_KEY" not in process.environ()
            assert "--random-seed=5" in process.cmdline()
        assert KEY not in repr(client.config)
        host, port = client.grpc_address.split(":")
        bench = ["bench", f"--grpc-port={port}", "--input-tokens=4", "--max-tokens=2"]
        assert main([*bench, f"--host={host}", f"--api-key={KEY}"]) == 0
    assert not file.exists()
    assert KEY not in "".join(capfd.readouterr())


def test_vllms_variable_gives_a_key_unless_a_flag_does(monkeypatch, caplog):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    with with_key_file({"allow_no_api_key": True}) as settings:
        assert Path(settings["api_key_file"]).read_text() == KEY
    assert "VLLM_API_KEY" in caplog.text and KEY not in caplog.text
    with with_key_file({"api_key_file": "keys"}) as settings:
        assert settings == {"api_key_file": "keys"}


@pytest.mark.parametrize("key", ["", [], "a b", "a\nb", ["a", "#b"], "é\ud800"])
def test_a_key_that_the_router_would_misread_stops_the_start(key):
    with pytest.raises(SetupError, match="a key in --api-key must be"):
        longstride.launch("m", api_key=key).__enter__()


def test_an_empty_key_in_a_config_file_stops_the_start(tmp_path):
    (tmp_path / "c.yaml").write_text("model: m\napi-key:\n")
    with pytest.raises(SetupError, match="a key in --api-key must be"):
        longstride.launch(config=tmp_path / "c.yaml").__enter__()


def test_a_key_and_a_key_file_conflict():
    settings = LaunchLine.from_keywords({"api_key": KEY, "api_key_file": "keys"}).settings
    with pytest.raises(SetupError, match="not both"), with_key_file(settings):
        pass


SERVICE = """
import logging, sys, types
from longstride.cli.main import main

def run(config):
    from huggingface_hub import constants
    level = logging.getLogger("longstride").level
    print(config.random_seed, constants.HF_HUB_CACHE, level, open(config.api_key_file).read())

sys.modules["longstride.router.service"] = types.SimpleNamespace(run=run)
main(sys.argv[1:])
"""


def test_a_router_run_alone_gets_its_seed_folder_level_and_key(tmp_path):
    line = f"router m --seed 5 --download-dir {tmp_path} --log-level warn"
    output = subprocess.check_output(
        [sys.executable, "-c", SERVICE, *line.split()],
        env=os.environ | {"VLLM_API_KEY": KEY},
        text=True,
    )
    assert output.split() == ["5", str(tmp_path), "30", KEY]
