"""Keys, TLS, the services' secret, limits on callers, and what the log holds."""

import json
import socket
from asyncio import Event

import pytest

from longstride.cli.main import main
from longstride.client.inference import Client
from longstride.config import Config
from longstride.errors import SetupError
from longstride.router import limits
from longstride.router.service import serve
from longstride.router.tls import load_tls
from longstride.rpc.auth import read_keys, service_keys
from longstride.supervisor.ports import free_port
from tests.router.harness import (
    EOS,
    ScriptedScheduler,
    assert_fails,
    run_in_loop,
    serving,
    wait_for,
)

BODY = {"prompt": [1], "max_tokens": 1}


@pytest.fixture
def keys(tmp_path):
    (tmp_path / "keys").write_text("# Team A\r\n first-key \r\n\r\nsecond=", "utf-8-sig")
    return str(tmp_path / "keys")


def test_key_files(keys, tmp_path):
    assert read_keys("--keys", keys) == ["first-key", "second="]
    problems = {b"\n# none": "no key", b'a\n"hush"': "line 2", "hush".encode("utf-16"): "not UTF-8"}
    for content, problem in problems.items():
        (tmp_path / "bad").write_bytes(content)
        with pytest.raises(SetupError, match=problem) as caught:
            read_keys("--keys", str(tmp_path / "bad"))
        assert "hush" not in str(caught.value)


def test_keys_and_tls_guard_both_ports(no_tokenizer, keys, tls, log_lines):
    with serving(**no_tokenizer, **tls, api_key_file=keys) as server:
        server.scheduler.runs = [[5]]
        assert_fails("UNAVAILABLE", server.client.model)  # It speaks no TLS.
        address, cert = server.client.address, tls["tls_cert_file"]
        for key in None, "first-ke", "first-keyy", "# Team A":
            with Client(address, api_key=key, tls=cert) as client:
                assert_fails("UNAUTHENTICATED", client.model)
                error = assert_fails("UNAUTHENTICATED", lambda: client.generate([1]))
                assert error.request_id
            headers = key and {"Authorization": f"Bearer {key}"}
            assert server.http("/v1/completions", BODY, headers)[0] == 401
            assert server.http("/v1/models", None, headers)[0] == 401
        assert [line["outcome"] for line in log_lines()] == ["unauthorized"] * 16
        assert not server.scheduler.jobs
        for key in "first-key", "second=":
            with Client(address, api_key=key, tls=cert) as client:
                assert client.generate([1], max_tokens=1).token_ids == [5]
            assert (
                server.http("/v1/completions", BODY, {"Authorization": f"bearer {key}"})[0] == 200
            )
        assert {server.http(path)[0] for path in ("/health", "/live", "/metrics")} == {200}


def test_bench_presents_its_key_over_tls(no_tokenizer, keys, tls, capsys):
    with serving(**no_tokenizer, **tls, api_key_file=keys) as server:
        server.scheduler.runs = [[5], [6]]
        config = server.config
        bench = f"bench --port={config.port} --grpc-port={config.grpc_port} --input-tokens=2"
        command = [*bench.split(), "--max-tokens=2", "--tls", config.tls_cert_file]
        assert main(command) == 1 and "needs a valid key" in capsys.readouterr().err
        assert main([*command, "--api-key-file", keys, "--api=http"]) == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"host": "0.0.0.0"}, "--allow-no-api-key"),
        ({"api_key_file": ""}, "cannot read --api-key-file"),
        ({"tls_key_file": __file__}, "needs both"),
        ({"router_socket": "127.0.0.1:1"}, "takes unix:PATH"),
    ],
)
def test_unsafe_settings_stop_the_start(no_tokenizer, settings, message):
    async def start():
        await serve(Config(str(no_tokenizer["model"]), **ports, **settings), Event(), Event())

    ports = {"port": free_port(), "grpc_port": free_port()}
    with pytest.raises(SetupError, match=message):
        run_in_loop(start()).result(30)


def test_a_key_that_is_not_the_certificates_is_refused(tls):
    with pytest.raises(SetupError, match="PEM certificate chain"):
        load_tls(Config("model", **tls | {"tls_key_file": tls["tls_cert_file"]}))


def test_services_need_a_secret_beyond_loopback_and_the_router_presents_it(no_tokenizer, keys):
    for address in "127.0.0.1:1", "[::1]:1", "localhost:1", "unix:/a:1":
        assert service_keys(Config("model"), address).accept("")
    for address in "0.0.0.0:1", "[::]:1", ":1", "localhost.example:1", "10.0.0.1:1":
        with pytest.raises(SetupError, match="needs --service-secret-file"):
            service_keys(Config("model"), address)
    scheduler = ScriptedScheduler(no_tokenizer["model"], secrets=["first-key"])
    with serving(**no_tokenizer, schedulers=[scheduler], service_secret_file=keys) as server:
        scheduler.runs = [[5]]
        assert server.client.generate([1], max_tokens=1).token_ids == [5]


def test_a_cache_salt_reaches_the_job_from_both_apis(no_tokenizer):
    with serving(**no_tokenizer) as server:
        server.scheduler.runs = [[5]]
        for salt in None, "a", "b":
            server.client.generate([1], max_tokens=1, cache_salt=salt)
            server.http("/v1/completions", BODY | {"cache_salt": salt})
        salts = [job.cache_salt for job in server.scheduler.jobs]
        assert salts[::2] == salts[1::2] and len(set(salts)) == 3 and not salts[0]
        assert server.http("/v1/completions", BODY | {"cache_salt": "a" * 1025})[0] == 400


def test_open_requests_are_limited(no_tokenizer):
    with serving(**no_tokenizer, max_open_requests=1) as server:
        server.scheduler.runs = [[5]]
        next(stream := server.client.stream([1]))
        assert_fails("RESOURCE_EXHAUSTED", lambda: server.client.generate([1]), "requests open")
        assert (server.http("/v1/completions", BODY)[0], server.http("/health")[0]) == (429, 200)
        stream.close()
        wait_for(lambda: server.http("/v1/completions", BODY)[0] == 200)


def test_callers_that_neither_send_nor_read_are_disconnected(monkeypatch, log_lines):
    def post(body, length):
        connection = socket.create_connection(("127.0.0.1", server.config.port))
        head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {length}\r\n\r\n"
        connection.sendall(head.encode() + body)
        return connection

    monkeypatch.setattr(limits, "READ_SECONDS", 0.1)
    with serving() as server:
        server.scheduler.runs = [[1000] * 500] * 4
        options = {"max_tokens": 2000, "logprobs": 20}
        for count, stream in enumerate([True, False], 1):
            body = json.dumps({"prompt": "a", "stream": stream, "n": 16, **options}).encode()
            with post(body, len(body)):
                wait_for(lambda count=count: len(log_lines()) == count)
        monkeypatch.setattr(limits, "SEND_SECONDS", 0.1)
        with post(b"{", 99) as connection:
            assert b" 408 " in connection.recv(99)
        assert [line["outcome"] for line in log_lines()] == ["cancelled"] * 3
        assert server.metric("open_requests") == 0


def test_each_request_has_an_id_and_one_log_line_without_its_text(log_lines, caplog):
    with serving() as server:
        server.scheduler.runs = [[5], [6, EOS]]
        assert server.client.generate("hush", request_id="my-1").request_id == "my-1"
        assert server.job.request_id == "my-1"
        _, text = server.http("/v1/completions", {"prompt": "hush"}, {"X-Request-Id": "my_2"})
        assert json.loads(text)["id"] == "cmpl-my_2"
        assert server.headers["X-Request-Id"] == server.job.request_id == "my_2"
        server.http("/v1/completions", {"prompt": "a", "stream": True}, {"X-Request-Id": "hush !"})
        ids = ["my-1", "my_2", server.headers["X-Request-Id"]]
        assert server.job.request_id == ids[2]
        server.http("/v1/completions", {"prompt": "a", "hush": 1, "top_k": "hush"})
        ids.append(server.headers["X-Request-Id"])
        ids.append(
            assert_fails(
                "INVALID_ARGUMENT", lambda: server.client.generate("a", tool_choice="hush")
            ).request_id
        )
        assert "hush" not in caplog.text + server.http("/metrics")[1]
    assert [line["request_id"] for line in log_lines()] == ids
    assert [line["outcome"] for line in log_lines()] == ["ok"] * 3 + ["invalid"] * 2
    assert (log_lines()[0]["completion_tokens"], log_lines()[0]["replicas"]) == (
        3,
        [server.scheduler.address],
    )
