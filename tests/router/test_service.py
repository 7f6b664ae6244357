"""Starting, stopping, losing the scheduler, and what the router reads from a model's folder."""

import json
import socket
from collections import Counter

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from longstride.client.inference import RequestError
from longstride.errors import SetupError
from longstride.supervisor.ports import free_port
from longstride.v1.job_pb2 import FINISH_STOP, Run
from tests.router.harness import (
    EOS,
    HI,
    MODEL,
    Server,
    assert_fails,
    encode,
    serving,
    wait_for,
)

# The official client calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


def is_serving(server):
    with grpc.insecure_channel(server.client.address) as channel:
        serving = HealthStub(channel).Check(HealthCheckRequest()).status
    return serving == HealthCheckResponse.SERVING


def test_without_a_tokenizer_only_token_ids_work(no_tokenizer):
    with serving(**no_tokenizer, simulate_accept_length=4) as server:
        server.scheduler.runs = [[5], [6, EOS]]
        result = server.client.generate([1])
        assert (result.text, result.token_ids) == ("", [5, 6, EOS])
        assert server.complete([1]).usage.completion_tokens == 3
        model = server.client.model()
        assert (model.random_weights, model.simulated_accept_length) == (True, 4)
        with pytest.raises(RequestError, match="needs a tokenizer"):
            server.client.generate("a")


def test_losing_the_scheduler_fails_calls_until_it_is_back(no_tokenizer):
    with serving(**no_tokenizer, failover_seconds=0) as server:
        server.scheduler.runs = [[5]]
        stream = server.client.stream([1])
        next(stream)
        assert is_serving(server)
        server.scheduler.stop()
        assert_fails("UNAVAILABLE", lambda: next(stream))
        assert_fails("UNAVAILABLE", lambda: server.client.generate([1]))
        assert not is_serving(server)
        assert (
            server.http("/health")[0] == server.http("/v1/completions", {"prompt": [1]})[0] == 503
        )
        server.scheduler.start()
        server.wait_until_serving()
        assert server.client.generate([1], max_tokens=1).token_ids == [5]


def test_draining_lets_calls_finish_and_stopping_ends_them(no_tokenizer):
    with serving(**no_tokenizer) as server:
        server.scheduler.runs = [[5]]
        finishing, endless = server.client.stream([1]), server.client.stream([1])
        next(finishing), next(endless)
        server.drain()
        wait_for(lambda: not is_serving(server))
        assert_fails("UNAVAILABLE", lambda: server.client.generate([1]))
        assert (server.http("/health")[0], server.http("/live")[0]) == (503, 200)
        server.scheduler.send(server.scheduler.ids[0], Run(token_ids=[EOS], finish=FINISH_STOP))
        assert next(finishing).finish_reason == "stop"
        server.stop()
        assert_fails("UNAVAILABLE", lambda: next(endless))
        assert server.task.result(30) is None


def test_draining_ends_at_its_deadline(no_tokenizer):
    with serving(**no_tokenizer, drain_seconds=0.1) as server:
        server.scheduler.runs = [[5]]
        next(endless := server.client.stream([1]))
        server.drain()
        assert_fails("UNAVAILABLE", lambda: next(endless), "shutting down")
        assert server.task.result(30) is None


@pytest.mark.parametrize("option", ["port", "grpc_port"])
def test_a_port_in_use_is_reported_before_the_model_is_read(tmp_path, option):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        server = Server(tmp_path, {option: port})
        with pytest.raises(SetupError, match=f"cannot listen on 127.0.0.1:{port}"):
            server.task.result(30)


def test_ipv6(no_tokenizer):
    try:
        free_port("::1")
    except SetupError:
        pytest.skip("no IPv6 loopback")
    with serving(**no_tokenizer, host="::1") as server:
        assert server.client.model().name == "smol"


def test_metrics(no_tokenizer):
    def read():
        families = text_string_to_metric_families(server.http("/metrics")[1])
        samples = [sample for family in families for sample in family.samples]
        return Counter({(s.name, *s.labels.values()): s.value for s in samples})

    with serving(**no_tokenizer) as server:  # Nothing answers at its draft worker's address.
        before = read()
        server.scheduler.runs = [[5], [6, 7, 8], [9]]
        server.client.generate([1], max_tokens=5)
        server.http("/v1/completions", {"prompt": [1], "top_p": 2})
        next(server.client.stream([1]))
        wait_for(lambda: server.scheduler.cancelled)
        added = read() - before
        assert before["longstride_scripted",] == 1
    outcomes = {key[1:]: n for key, n in added.items() if key[0] == "longstride_requests_total"}
    assert outcomes == {("grpc", "ok"): 1, ("http", "invalid"): 1, ("grpc", "cancelled"): 1}
    assert added["longstride_time_to_first_token_seconds_count",] == 2
    assert added["longstride_time_per_output_token_seconds_count",] == 1
    assert added["longstride_request_duration_seconds_count",] == 1
    assert 2 <= added["longstride_chunk_gap_seconds_count",] <= 4


def test_defaults_come_from_the_generation_config(no_tokenizer):
    settings = {"temperature": 0.5, "top_k": 20, "top_p": 0.75, "repetition_penalty": 1.25}
    text = json.dumps({**settings, "min_p": None, "eos_token_id": [7, 8]})
    (no_tokenizer["model"] / "generation_config.json").write_text(text, "utf-8-sig")
    with serving(**no_tokenizer) as server:
        server.scheduler.runs = [[5, 8, 6]]
        assert server.client.generate([1]).token_ids == [5, 8]
        assert {name: getattr(server.job, name) for name in settings} == settings
        server.client.generate([1], temperature=0, top_k=0)
        assert (server.job.temperature, server.job.top_k, server.job.repetition_penalty) == (
            0,
            0,
            1.25,
        )


def test_a_template_file_and_its_variables(tmp_path):
    template = tmp_path / "chat.jinja"
    template.write_text("{{ a }} {{ b }}\r\n{{ messages[0].content }}\r\n", "utf-8-sig")
    with serving(chat_template=str(template), chat_template_kwargs='{"a": 1, "b": 2}') as server:
        server.say("a")
        server.client.generate(HI, chat_template_kwargs={"b": 3})
        assert server.job.prompt == encode("1 3\nHi")


@pytest.mark.parametrize(
    ("template", "variables", "message"),
    [
        (None, None, "cannot read --chat-template"),
        ("", None, "never uses `messages`"),
        ("\n{{ messages", None, "chat template, line 2"),
        ("{{ messages }}", "[]", "--chat-template-kwargs must be a JSON object"),
        ("{{ messages }}", '{"tokenize": true}', "may not set 'tokenize'"),
    ],
)
def test_bad_template_options(tmp_path, template, variables, message):
    path = tmp_path / "chat.jinja"
    if template is not None:
        path.write_text(template)
    settings = {"chat_template": str(path), "chat_template_kwargs": variables}
    with pytest.raises(SetupError, match=message), serving(MODEL, **settings):
        pass


def test_a_model_without_a_tokenizer_needs_random_weights(no_tokenizer):
    with pytest.raises(SetupError, match="no tokenizer"), serving(no_tokenizer["model"]):
        pass


def test_sentencepiece_spaces_and_byte_fallback(no_tokenizer):
    pieces = ["<unk>", "<s>", "</s>", "▁one", "▁two", "a", "<0xC3>", "<0xA9>", "<0xFF>"]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(no_tokenizer["model"])
    with serving(no_tokenizer["model"]) as server:
        server.scheduler.runs = [[3, 6], [7, 4, EOS]]
        assert server.client.generate([3]).text == " oneé two"
        server.scheduler.runs = [[3, 6, 7, 8, 4, 4, EOS]]
        assert server.client.generate([3]).text == " oneé\ufffd two two"
        with pytest.raises(RequestError, match="need a chat template"):
            server.client.generate(HI)
