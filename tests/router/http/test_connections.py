"""Callers that leave, malformed HTTP, the limit on open files, and the log line of each failure."""

import gzip
import json
import random
import resource
import socket
import ssl
import zlib
from contextlib import ExitStack, suppress
from http.client import HTTPResponse

import grpc
import pytest

from longstride.router import limits
from longstride.router.http import port as http_port
from longstride.v1.inference_pb2 import GenerateRequest
from longstride.v1.inference_pb2_grpc import InferenceStub
from longstride.v1.job_pb2 import FINISH_ERROR, FINISH_LENGTH, Run
from tests.router.harness import assert_fails, bare_model, serving, wait_for

SHORT = {"prompt": [1], "max_tokens": 1}
ENDLESS = {"prompt": [1], "max_tokens": 2000}
HEALTH = b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"
CHUNKED = b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n"


@pytest.fixture(params=["plain"])
def server(request, tmp_path):
    settings = request.getfixturevalue("tls") if request.param == "tls" else {}
    with serving(**bare_model(tmp_path), **settings) as server:
        server.scheduler.runs = [[5]]
        yield server


def connect(server, data=b""):
    connection = socket.create_connection(("127.0.0.1", server.config.port), 10)
    if cert := server.config.tls_cert_file:
        trust = ssl.create_default_context(cafile=cert)
        connection = trust.wrap_socket(connection, server_hostname="127.0.0.1")
    connection.sendall(data)
    return connection


def raw_post(body, *headers):
    """Return the bytes of a request for a text completion."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = ["POST /v1/completions HTTP/1.1", "Host: a", f"Content-Length: {len(data)}", *headers]
    return "\r\n".join([*head, "", ""]).encode() + data


def read_response(connection):
    response = HTTPResponse(connection)
    response.begin()
    return response.status, json.loads(response.read())


def send_raw(server, data):
    with connect(server, data) as connection:
        return read_response(connection)


def wait_until_all_is_cancelled(server):
    scheduler = server.scheduler
    wait_for(lambda: not server.metric("open_requests"), 10)
    wait_for(lambda: set(scheduler.ids) == set(scheduler.cancelled), 10)


@pytest.mark.parametrize("server", ["plain", "tls"], indirect=True)
@pytest.mark.parametrize("stream", [False, True])
def test_leaving_at_any_moment_cancels(server, stream):
    request, jobs = raw_post(ENDLESS | {"stream": stream}), server.scheduler.ids
    for cut in len(request), len(request) - 1, 20:
        for _ in range(10):
            with connect(server, request[: cut - 1]) as connection:
                server.http("/live")  # The router now waits for the rest.
                connection.sendall(request[cut - 1 : cut])
            connect(server, request[:cut]).close()
    wait_until_all_is_cancelled(server)
    for pipelined in b"", request, HEALTH * 100, raw_post(b" " * 2**23):
        for half_close in False, True:
            count = len(jobs)
            with connect(server, request + pipelined) as connection:
                wait_for(lambda count=count: len(jobs) > count)
                connection.shutdown(socket.SHUT_WR) if half_close else connection.close()
                wait_until_all_is_cancelled(server)


@pytest.mark.parametrize("server", ["plain", "tls"], indirect=True)
def test_a_connection_serves_long_and_pipelined_requests_in_turn(server):
    with connect(server, raw_post(b" " * 2**22 + json.dumps(SHORT).encode())) as connection:
        assert read_response(connection)[0] == 200
        connection.sendall(raw_post(SHORT) * 3 + raw_post(SHORT, "Connection: close"))
        assert connection.makefile("rb").read().count(b"HTTP/1.1 200 OK") == 4


def test_leaving_a_grpc_call_at_any_moment_cancels(server, log_lines):
    request = GenerateRequest(token_ids=[1])
    for attempt in range(30):
        with grpc.insecure_channel(server.client.address) as channel:
            call = InferenceStub(channel).Generate(request, timeout=attempt / 5000 or None)
            call.exception() if attempt else next(call)
    wait_until_all_is_cancelled(server)
    assert ("cancelled", "CANCELLED") in {(line["outcome"], line["status"]) for line in log_lines()}


def test_compressed_bodies(server, caplog):
    data = json.dumps(SHORT).encode()
    zipped, bomb = gzip.compress(data), gzip.compress(bytes(limits.MAX_REQUEST_BYTES + 999), 1)
    for encoding, body, status in [
        ("gzip", zipped, 200),
        ("Deflate", zlib.compress(data), 200),
        ("UTF-8", data, 200),
        ("gzip", data, 400),
        ("gzip", zipped[:-1], 400),
        ("gzip", zipped[:-8] + bytes(8), 400),
        ("gzip", zipped + b"more", 400),
        ("deflate", data, 400),
        ("br", data, 400),
        ("zstd", data, 400),
        ("gzip", bomb, 413),
        ("gzip", bomb[:-8] + bytes(8), 413),  # Inflating stops before the wrong checksum.
    ]:
        got, answer = send_raw(server, raw_post(body, f"Content-Encoding: {encoding}"))
        assert got == status, encoding
        assert status != 400 or "Content-Encoding" in answer["error"]["message"]
    assert not [entry for entry in caplog.records if entry.exc_info]


def test_each_refusal_of_http_has_a_line_with_its_status_and_reason(server, log_lines, caplog):
    malformed = 400, "the request is not valid HTTP"
    too_long = raw_post(b"").replace(b"Length: 0", b"Length: 99999999")
    cases = [
        (b"hush\r\n\r\n", malformed),
        (HEALTH.replace(b"Host: a", b"hush: " + b"hush" * 9000), malformed),
        (HEALTH.replace(b"/health", b"http://a:hush/"), malformed),
        (CHUNKED + b"hush\r\n", malformed),
        (HEALTH.replace(b"health", b"hush"), (404, "not found")),
        (HEALTH.replace(b"health", b"v1/models/hush"), (404, "model not found")),
        (HEALTH.replace(b"health", b"v1/completions?hush"), (405, "method not allowed")),
        (raw_post(SHORT, "Expect: hush"), (417, "expectation failed")),
        (too_long, (413, f"the body may have at most {limits.MAX_REQUEST_BYTES} bytes")),
    ]
    for request, (status, _) in cases:
        got, answer = send_raw(server, request)
        assert (got, answer["error"]["type"]) == (status, "invalid_request_error")
    with connect(server, CHUNKED + b"1\r\n{\r\n") as connection:
        wait_for(lambda: server.metric("open_requests"))
        connection.sendall(b"hush\r\n")
        assert read_response(connection)[0] == 400 and connection.recv(1) == b""
    expected = [logged for _, logged in cases] + [(400, "body has malformed chunks")]
    assert [(line["status"], line["reason"]) for line in log_lines()] == expected
    assert "hush" not in caplog.text
    assert not [entry for entry in caplog.records if entry.exc_info]


def test_mangled_http_never_gives_a_500_or_a_traceback(server, log_lines, caplog):
    rng, data = random.Random(0), json.dumps(SHORT).encode()
    requests = [
        raw_post(SHORT, "Connection: Upgrade", "Upgrade: h2c"),
        raw_post(gzip.compress(data, mtime=0), "Content-Encoding: gzip"),
        CHUNKED + b"%x\r\n%b\r\n0\r\n\r\n" % (len(data), data),
        b"GET http://a:1/v1/models/smol?a=%20 HTTP/1.1\r\nHost: a:1\r\nX-Request-Id: a\r\n\r\n",
    ]
    for _ in range(300):
        request = bytearray(rng.choice(requests))
        at = rng.randrange(len(request))
        request[at : at + rng.randrange(3)] = rng.choices(b"\0\r\n :[]%/-9\xff", k=2)
        with connect(server, request + HEALTH * 2) as connection:
            connection.settimeout(0.02)  # It may still wait for its body.
            with suppress(TimeoutError):
                assert connection.recv(99)[9:10] in (b"2", b"4"), request
    assert {line["status"] // 100 for line in log_lines()} == {2, 4}
    assert not [entry for entry in caplog.records if entry.levelname == "ERROR"]


@pytest.mark.parametrize(
    ("invalid", "status", "kind", "code"),
    [
        (True, 400, "invalid_request_error", "INVALID_ARGUMENT"),
        (False, 500, "server_error", "INTERNAL"),
    ],
)
def test_a_job_that_fails_midway(server, log_lines, invalid, status, kind, code):
    def fail():
        server.scheduler.send(jobs.pop(), Run(finish=FINISH_ERROR, error="cause"), invalid=invalid)

    jobs = server.scheduler.ids
    error = {"error": {"message": "cause", "type": kind, "param": None, "code": None}}
    with connect(server, raw_post(ENDLESS)) as connection:
        wait_for(lambda: jobs)
        fail()
        assert read_response(connection) == (status, error)
    with connect(server, raw_post(ENDLESS | {"stream": True})) as connection:
        (response := HTTPResponse(connection)).begin()
        fail()
        assert json.loads(response.read().split(b"data: ")[-1]) == error
    next(stream := server.client.stream([1]))
    fail()
    assert_fails(code, lambda: next(stream), "cause")
    assert [line["status"] for line in log_lines()] == [status, status, code]
    assert {line["reason"] == "cause" for line in log_lines()} == {not invalid}


def test_the_soft_limit_on_open_files_is_raised(tmp_path):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard - 1, hard))
    with serving(**bare_model(tmp_path)):
        assert resource.getrlimit(resource.RLIMIT_NOFILE) == (hard, hard)


@pytest.fixture
def low_file_limit(monkeypatch):
    """Leave room for 24 HTTP connections, 20 with calls, and 8 gRPC connections, 6 with calls."""
    getrlimit = resource.getrlimit
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (102, getrlimit(kind)[1]))
    monkeypatch.setattr(http_port, "TLS_GRACE_SECONDS", http_port.GRACE_SECONDS)


@pytest.mark.parametrize("server", ["plain", "tls"], indirect=True)
def test_past_the_limit_on_open_files_callers_get_429(low_file_limit, server, log_lines, caplog):
    with ExitStack() as stack:
        running = [stack.enter_context(connect(server, raw_post(ENDLESS))) for _ in range(20)]
        wait_for(lambda: len(server.scheduler.ids) == 20)
        extra = [stack.enter_context(connect(server, raw_post(ENDLESS))) for _ in range(30)]
        assert {read_response(connection)[0] for connection in extra} == {429}
        assert [(line["status"], "open files" in line["reason"]) for line in log_lines()] == [
            (429, True)
        ] * 30
        assert caplog.text.count("raise the hard limit") == 1
        address = "127.0.0.1", server.config.port
        idle = [stack.enter_context(socket.create_connection(address, 10)) for _ in range(40)]
        for connection in idle[:8]:
            connection.sendall(b"\x16" if server.config.tls_cert_file else b"G")
        assert server.http("/health")[0] == 200
        assert idle[0].recv(1) == b""
        for job in server.scheduler.ids:
            server.scheduler.send(job, Run(token_ids=[6], finish=FINISH_LENGTH))
        assert {read_response(connection)[0] for connection in running} == {200}
        assert send_raw(server, raw_post(SHORT))[0] == 200


def test_past_the_limit_on_open_files_grpc_calls_are_refused(low_file_limit, server, log_lines):
    def generate(channel):
        calls.append(InferenceStub(channel).Generate(GenerateRequest(token_ids=[1])))
        try:
            return next(calls[-1]).token_ids
        except grpc.RpcError as error:
            return error.code().name

    calls, address, own = [], server.client.address, [("grpc.use_local_subchannel_pool", 1)]
    with ExitStack() as stack:
        channels = [stack.enter_context(grpc.insecure_channel(address, own)) for _ in range(9)]
        answers = [generate(channel) for channel in [*channels, channels[0]]]
        assert answers == [[5]] * 6 + ["RESOURCE_EXHAUSTED"] * 2 + ["UNAVAILABLE", [5]]
        assert [line["status"] for line in log_lines()] == ["RESOURCE_EXHAUSTED"] * 2
        assert server.http("/v1/completions", SHORT)[0] == 200
