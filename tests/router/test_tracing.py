"""A caller's trace gets the router's spans, as an OTLP collector receives them."""

import secrets
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from longstride.errors import SetupError
from longstride.router.tracing import MAX_TRACED_CHOICES, Tracer
from longstride.v1.inference_pb2 import GenerateRequest
from longstride.v1.inference_pb2_grpc import InferenceStub
from longstride.v1.job_pb2 import FINISH_STOP, Run
from tests.router.harness import EOS, encode, serving, wait_for

PARENT_ID = "00f067aa0ba902b7"
STAGES = ["queue", "prefill", "decode"]


class Collector:
    """Keeps the spans that it is sent. Clear `answers` to leave every export hanging."""

    def __init__(self):
        self.exports = []
        self.answers = threading.Event()
        self.answers.set()

    def Export(self, request, _):
        self.exports.append(request)
        self.answers.wait()
        return trace_service_pb2.ExportTraceServiceResponse()

    @contextmanager
    def over_grpc(self):
        server = grpc.server(ThreadPoolExecutor(1))
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self, server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"grpc://127.0.0.1:{port}"
        finally:
            self.answers.set()
            server.stop(1).wait()

    @contextmanager
    def over_http(self):
        export = self.Export

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                data = self.rfile.read(int(self.headers["Content-Length"]))
                export(trace_service_pb2.ExportTraceServiceRequest.FromString(data), None)
                self.send_response(200 if self.path == "/v1/traces" else 404)
                self.end_headers()

        with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            try:
                yield f"http://127.0.0.1:{server.server_port}/v1/traces"
            finally:
                self.answers.set()
                server.shutdown()

    def spans(self, trace_id=None):
        scopes = [s for e in list(self.exports) for r in e.resource_spans for s in r.scope_spans]
        spans = [span for scope in scopes for span in scope.spans]
        return [span for span in spans if trace_id in (None, span.trace_id.hex())]

    def wait_for_trace(self, trace_id):
        """Return a trace's request span, which is sent last, and its other spans."""
        wait_for(lambda: any(span.name == "request" for span in self.spans(trace_id)))
        *children, request = self.spans(trace_id)
        return request, children


@pytest.fixture(scope="module")
def collector():
    return Collector()


@pytest.fixture(scope="module")
def traced_server(collector):
    with pytest.MonkeyPatch.context() as patch, collector.over_grpc() as endpoint:
        patch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")
        with serving(otlp_traces_endpoint=endpoint) as server:
            yield server


@pytest.fixture
def server(traced_server):
    traced_server.say("A secret answer of some length")
    return traced_server


def new_trace(flags="01"):
    trace_id = secrets.token_hex(16)
    return trace_id, {"traceparent": f"00-{trace_id}-{PARENT_ID}-{flags}"}


def attributes(span):
    def plain(value):
        content = getattr(value, value.WhichOneof("value"))
        return list(map(plain, content.values)) if value.HasField("array_value") else content

    return {each.key: plain(each.value) for each in span.attributes}


def test_a_request_has_a_span_for_each_stage(server, collector):
    trace_id, headers = new_trace()
    before = time.time_ns()
    reply = server.chat([{"role": "user", "content": "A secret"}], extra_headers=headers)
    request, stages = collector.wait_for_trace(trace_id)
    assert (request.parent_span_id.hex(), request.kind) == (PARENT_ID, request.SPAN_KIND_SERVER)
    assert [span.name for span in stages] == STAGES
    assert {span.parent_span_id for span in stages} == {request.span_id}
    times = [at for span in stages for at in (span.start_time_unix_nano, span.end_time_unix_nano)]
    times = [before, request.start_time_unix_nano, *times, request.end_time_unix_nano]
    assert times == sorted(times) and times[-1] < time.time_ns()
    expected = {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.id": server.job.request_id,
        "gen_ai.request.model": "smol",
        "gen_ai.response.finish_reasons": ["stop"],
        "gen_ai.usage.input_tokens": reply.usage.prompt_tokens,
        "gen_ai.usage.cache_read.input_tokens": 1,
        "gen_ai.usage.output_tokens": reply.usage.completion_tokens,
    }
    assert expected.items() <= attributes(request).items()
    assert attributes(stages[2])["longstride.speculation.drafted"] == 14
    assert "secret" not in str(collector.exports)
    assert attributes(collector.exports[0].resource_spans[0].resource)["service.name"] == (
        "longstride"
    )


def test_grpc_metadata_carries_a_trace_and_the_replica_says_how_long_it_queued(server, collector):
    trace_id, metadata = new_trace()
    server.scheduler.runs, num_jobs = [], len(server.scheduler.ids)
    with grpc.insecure_channel(f"127.0.0.1:{server.config.grpc_port}") as channel:
        call = InferenceStub(channel).Generate(
            GenerateRequest(prompt="Hi"), metadata=list(metadata.items())
        )
        wait_for(lambda: len(server.scheduler.ids) > num_jobs)
        time.sleep(0.02)
        run = Run(token_ids=[*encode("Hello"), EOS], finish=FINISH_STOP)
        server.scheduler.send(server.scheduler.ids[-1], run, queue_seconds=0.015)
        list(call)
    request, (queue, prefill, _) = collector.wait_for_trace(trace_id)
    assert attributes(request)["longstride.api"] == "grpc"
    assert queue.end_time_unix_nano - queue.start_time_unix_nano == pytest.approx(15e6, abs=1e4)
    assert prefill.start_time_unix_nano == queue.end_time_unix_nano


def test_a_refusal_is_an_error_without_the_callers_text(server, collector):
    trace_id, headers = new_trace()
    assert server.http("/v1/completions", {"prompt": "Hi", "model": "hush"}, headers)[0] == 404
    request, stages = collector.wait_for_trace(trace_id)
    assert (request.status.code, stages) == (request.status.STATUS_CODE_ERROR, [])
    assert attributes(request)["error.type"] == "invalid" and "hush" not in str(request)


def test_only_the_first_choices_have_spans(server, collector):
    trace_id, headers = new_trace()
    server.complete(["Hi"] * 32, n=32, max_tokens=1, extra_headers=headers)
    request, stages = collector.wait_for_trace(trace_id)
    assert [span.name for span in stages] == STAGES * MAX_TRACED_CHOICES
    assert attributes(request)["gen_ai.usage.output_tokens"] == 1024


def test_an_unsampled_trace_gets_no_span_and_a_malformed_one_starts_anew(server, collector, caplog):
    def request_spans(request_id):
        spans = collector.spans()
        return [span for span in spans if attributes(span).get("gen_ai.request.id") == request_id]

    server.chat(extra_headers=new_trace(flags="00")[1] | {"x-request-id": "unsampled"})
    server.chat(extra_headers={"traceparent": "hush", "x-request-id": "malformed"})
    wait_for(lambda: request_spans("malformed"))
    assert not request_spans("malformed")[0].parent_span_id and not request_spans("unsampled")
    assert "hush" not in caplog.text


def test_a_stopping_router_sends_its_last_spans(no_tokenizer, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "600000")
    monkeypatch.setattr("longstride.router.tracing.FLUSH_SECONDS", 60)
    with (
        (collector := Collector()).over_http() as endpoint,
        serving(**no_tokenizer, otlp_traces_endpoint=endpoint) as server,
    ):
        server.scheduler.runs = [[5, EOS]]
        server.client.generate([1, 2, 3])
        assert not collector.spans()
    assert [span.name for span in collector.spans()] == [*STAGES, "request"]


def test_a_hanging_collector_holds_up_neither_requests_nor_the_stop(no_tokenizer, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "600")
    collector = Collector()
    collector.answers.clear()
    with collector.over_http() as endpoint:
        with serving(**no_tokenizer, otlp_traces_endpoint=endpoint) as server:
            server.scheduler.runs = [[5, EOS]]
            server.client.generate([1, 2, 3])
            wait_for(lambda: collector.exports)
            assert server.client.generate([1, 2, 3]).finish_reason == "stop"
        assert server.task.done() and len(collector.exports) == 1


@pytest.mark.parametrize("endpoint", ["localhost:4318/v1/traces", "ftp://localhost", "a b"])
def test_a_malformed_endpoint_is_named(endpoint):
    with pytest.raises(SetupError, match=f"--otlp-traces-endpoint takes .* not '{endpoint}'"):
        Tracer(endpoint, "smol")


def test_the_option_without_the_extra_names_the_remedy(no_tokenizer, monkeypatch):
    monkeypatch.delitem(sys.modules, "longstride.router.tracing")
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    with (
        Collector().over_grpc() as endpoint,
        pytest.raises(SetupError, match=r"pip install \"\.\[otel\]\""),
        serving(**no_tokenizer, otlp_traces_endpoint=endpoint),
    ):
        pass


def test_the_router_imports_without_the_extra():
    code = "import sys; sys.modules['opentelemetry'] = None; import longstride.router.service"
    subprocess.run([sys.executable, "-c", code], check=True)
