"""Runs everything in examples/ as a user would."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

EXAMPLES = ROOT / "examples"
PARIS = "The capital of France is Paris."
needs_grpcurl = pytest.mark.skipif(
    not (shutil.which("grpcurl") or os.environ.get("CI")), reason="grpcurl is not on PATH"
)


def run(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def example(name, *arguments):
    return run(sys.executable if name.endswith(".py") else "sh", EXAMPLES / name, *arguments)


def test_curl(hermes):
    whole, *events, done = example("curl.sh", hermes.server.http_address).strip().split("\ndata: ")
    assert json.loads(whole)["choices"][0]["message"]["content"].startswith(PARIS)
    text = "".join(json.loads(event)["choices"][0]["delta"]["content"] for event in events)
    assert "Rome" in text and done == "[DONE]"


@needs_grpcurl
def test_grpcurl(hermes):
    output = example("grpcurl.sh", hermes.server.grpc_address)
    model, *responses = map(json.loads, re.split(r"\n(?=\{)", output))
    assert model["name"] == "smol"
    assert "".join(response.get("text", "") for response in responses).startswith(PARIS)


@needs_grpcurl
def test_reflection_lists_and_describes_the_services(hermes):
    grpcurl = "grpcurl", "-plaintext", hermes.server.grpc_address
    assert {"longstride.v1.Inference", "grpc.health.v1.Health"} < set(run(*grpcurl, "list").split())
    assert "rpc Generate" in run(*grpcurl, "describe")
    assert json.loads(run(*grpcurl, "grpc.health.v1.Health/Check")) == {"status": "SERVING"}


def test_sync_client(hermes):
    output = example("sync_client.py", hermes.server.grpc_address)
    assert re.fullmatch(rf"{PARIS}.*\n\d+ tokens\n", output)


def test_async_client(hermes):
    output = example("async_client.py", hermes.server.grpc_address)
    assert re.fullmatch(r".*Paris.*\n.*Rome.*\n.*Tokyo.*\n", output)


def test_batch(hermes):
    output = example("batch.py", hermes.server.grpc_address)
    results = [json.loads(line) for line in output.splitlines()]
    assert [len(result["choices"]) for result in results] == [2, 2, 2]
    for result in results:
        assert len(result["prompt_token_ids"]) == result["usage"]["prompt_tokens"]
        for choice in result["choices"]:
            assert [entry["token_id"] for entry in choice["logprobs"]] == choice["token_ids"]
            assert choice["weights_version"]


def test_openai_client(hermes):
    streamed, parsed = example("openai_client.py", hermes.server.http_address).splitlines()
    assert streamed.startswith(PARIS) and parsed.startswith("Capital(country=")


def test_launch():
    assert "    return width * height\n" in example("launch.py")
