"""`longstride bench` against a real server with random weights."""

import json

import pytest

import longstride
from longstride.cli.main import main
from tests.support.paths import SHAPES

TINY = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "dtype": "float32"}


def write_tiny_config(name, folder):
    config = json.loads((SHAPES / name / "config.json").read_text()) | TINY
    (folder / name).mkdir()
    (folder / name / "config.json").write_text(json.dumps(config))
    return str(folder / name)


@pytest.fixture(scope="module")
def bench_command(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    with longstride.launch(
        write_tiny_config("qwen3-8b", folder),
        draft=write_tiny_config("qwen3-8b-dflash", folder),
        random_weights=True,
        simulate_accept_length=3,
        speculative_num_draft_tokens=8,
        device="cpu",
        kv_tokens=512,
        max_model_len=128,
    ) as client:
        yield ["bench", f"--port={client.config.port}", f"--grpc-port={client.config.grpc_port}"]


@pytest.mark.parametrize("api", ["grpc", "http"])
def test_both_apis_time_a_model_with_random_weights(bench_command, api, capsys):
    flags = ["--input-tokens=20", "--max-tokens=7", "--concurrency=2", "--requests=2", "--json=-"]
    assert main([*bench_command, f"--api={api}", "--warm-up=0", *flags]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["simulated"], report["simulated_accept_length"]) == (True, 3)
    (result,) = report["results"]
    assert (result["prompt_tokens"], result["output_tokens"], result["rounds"]) == (40, 14, 4)
    assert result["round_ms"] > 0


@pytest.mark.parametrize("api", ["grpc", "http"])
def test_the_servers_refusal_is_shown(bench_command, api, capsys):
    assert main([*bench_command, f"--api={api}", "--input-tokens=200"]) == 1
    assert "128" in capsys.readouterr().err.splitlines()[-1]
