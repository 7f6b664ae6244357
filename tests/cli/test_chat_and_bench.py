"""`longstride chat` and `longstride bench` against a fake gRPC server."""

import contextlib
import io
import json
import re
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from longstride.cli.main import main
from longstride.supervisor.ports import free_port
from longstride.v1 import inference_pb2 as pb
from longstride.v1 import inference_pb2_grpc


class ScriptedApi(inference_pb2_grpc.InferenceServicer):
    """Answers with one token from the prefill, and then two rounds of three tokens."""

    def __init__(self):
        self.model = pb.Model(name="[b]m", vocab_size=50, device_name="Abacus", dtype="float32")
        self.texts = ["One", " two\n\nthree", " four"]
        self.requests = []

    def GetModel(self, request, context):
        return self.model

    def Generate(self, request, context):
        self.requests.append(request)
        if request.messages and request.messages[-1].content == "too long":
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the prompt is too long")
        usage = pb.Usage(prompt_tokens=8, cached_tokens=2, completion_tokens=7)
        usage.speculation.rounds = 2
        yield pb.GenerateResponse(token_ids=[1], text=self.texts[0])
        yield pb.GenerateResponse(token_ids=[2, 3, 4], text=self.texts[1])
        yield pb.GenerateResponse(
            token_ids=[5, 6, 7], text=self.texts[2], finish_reason="stop", usage=usage
        )


@pytest.fixture
def api():
    api, server = ScriptedApi(), grpc.server(ThreadPoolExecutor(4))
    inference_pb2_grpc.add_InferenceServicer_to_server(api, server)
    api.flag = f"--grpc-port={server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield api
    server.stop(None)


def test_chat_answers_a_prompt_and_reports_its_speed(api, capsys):
    assert main(["chat", api.flag, "-p", "Hi", "--system", "Be brief", "--seed=0"]) == 0
    out, err = capsys.readouterr()
    assert out == "One two\n\nthree four\n"
    assert re.fullmatch(r"\[7 tokens, [\d.]+ tokens/s, 3.00 tokens a round\]\n", err)
    (request,) = api.requests
    assert [message.content for message in request.messages] == ["Be brief", "Hi"]
    assert request.HasField("seed") and not request.HasField("temperature")


def test_chat_remembers_answered_turns_until_cleared(api, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("a\n\ntoo long\nb\n/clear\nc\n"))
    assert main(["chat", api.flag]) == 0
    turns = [[message.content for message in request.messages] for request in api.requests]
    assert turns[2:] == [["a", "".join(api.texts), "b"], ["c"]]
    assert "the prompt is too long" in capsys.readouterr().err


@pytest.mark.parametrize("flags", [[], ["--show-rounds"]])
def test_model_text_is_never_markup_or_an_escape(api, capsys, monkeypatch, flags):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    api.texts = ["[red]a[/b] :smile: \x1b", "]0;title\x07", "\x9b2J\r"]
    assert main(["chat", api.flag, "-p", "Hi", *flags]) == 0
    out = capsys.readouterr().out
    assert r"[red]a[/b] :smile: \x1b]0;title\x07\x9b2J" in re.sub("\x1b\\[\\d+m", "", out)
    assert not {"\x07", "\x9b"} & set(out)


def test_each_round_has_its_own_color(api, capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert main(["chat", api.flag, "-p", "Hi", "--show-rounds"]) == 0
    out = capsys.readouterr().out
    color = {text: code for code, text in re.findall("\x1b\\[(\\d+)m([^\x1b\n]+)", out)}
    assert color["One"] != color[" two"] == color["three"] != color[" four"]
    assert "tokens/s" in out


def test_a_missing_server_gives_a_one_line_error(capsys):
    port = free_port()
    assert main(["chat", f"--grpc-port={port}", "-p", "Hi"]) == 1
    assert f"no server is ready at 127.0.0.1:{port}" in capsys.readouterr().err


def test_bench_reports_each_concurrency_and_category(api, capsys, tmp_path):
    prompts, output = tmp_path / "prompts.jsonl", tmp_path / "out.json"
    lines = [{"category": name, "messages": [{"role": "user", "content": name}]} for name in "aab"]
    prompts.write_text("\n".join(map(json.dumps, lines)))
    flags = [f"--prompts={prompts}", "--concurrency=1,2", "--requests=6", f"--json={output}"]
    assert main(["bench", api.flag, *flags, '--options={"speculation": false}']) == 0
    report, table = json.loads(output.read_text()), capsys.readouterr().out
    assert (report["device"], report["simulated"]) == ("Abacus", False)
    assert report["options"] == {"max_tokens": 256, "temperature": 0, "speculation": False}
    assert [result["concurrency"] for result in report["results"]] == [1, 2]
    for result in report["results"]:
        assert result["tokens_per_round"] == 3
        assert {name: c["requests"] for name, c in result["categories"].items()} == {"a": 4, "b": 2}
    assert "[b]m on Abacus" in table and '"temperature": 0' in table and "SIMULATED" not in table
    assert len(api.requests) == 1 + 6 + 2 + 6
    assert api.requests[0].messages[0].content not in "ab"
    assert all(request.HasField("speculation") for request in api.requests)


def test_bench_labels_simulated_results_and_never_repeats_a_random_prompt(api, capsys):
    api.model.random_weights, api.model.simulated_accept_length = True, 3
    assert main(["bench", api.flag, "--input-tokens=20"]) == 0
    assert "SIMULATED: random weights, 3 tokens a round" in capsys.readouterr().out
    assert main(["bench", api.flag, "--input-tokens=20", "--json=-"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["simulated"], report["simulated_accept_length"]) == (True, 3)
    prompts = {tuple(request.token_ids) for request in api.requests}
    assert len(prompts) == len(api.requests) == 10
    assert all(len(prompt) == 20 and max(prompt) < 50 for prompt in prompts)
    assert all(request.ignore_eos for request in api.requests)


def test_a_refused_request_ends_the_benchmark(api, capsys, tmp_path, caplog):
    (tmp_path / "prompts.txt").write_text("fine\ntoo long\n")
    assert main(["bench", api.flag, f"--prompts={tmp_path}/prompts.txt", "--concurrency=2"]) == 1
    out, err = capsys.readouterr()
    assert not out and err.endswith("error: a request failed: the prompt is too long\n")
    assert "the prompt at line 2 was not answered" in caplog.text


def test_bench_sends_a_rows_tools(api, tmp_path):
    (tmp_path / "rows.json").write_text('[{"prompt": "Rain?", "tools": [{"name": "weather"}]}]')
    assert main(["bench", api.flag, f"--prompts={tmp_path}/rows.json", "--warm-up=0"]) == 0
    assert {request.tools[0].name for request in api.requests} == {"weather"}


def test_results_survive_a_failure_of_either_output(api, capsys, tmp_path):
    assert main(["bench", api.flag, "--input-tokens=2", "--json=/dev/full"]) == 1
    out, err = capsys.readouterr()
    assert "on Abacus" in out and err.endswith("write /dev/full: No space left on device\n")

    with open("/dev/full", "w") as full, contextlib.redirect_stdout(full):
        assert main(["bench", api.flag, "--input-tokens=2", f"--json={tmp_path}/out.json"]) == 1
    assert capsys.readouterr().err.endswith("standard output: No space left on device\n")
    assert json.loads((tmp_path / "out.json").read_text())["results"][0]["requests"] == 4
