"""One `longstride serve` loses its draft worker and then receives SIGTERM, in that order."""

import re

import grpc
import psutil
import pytest

import longstride
from longstride.client.inference import RequestError, join_chunks
from longstride.supervisor.ports import free_port
from tests.e2e.faults.cluster import Command
from tests.support.serving_probes import GREEDY, PATIENCE, is_serving, wait_until

PROMPT = "a private prompt"


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    port, grpc_port, admin_port = free_port(), free_port(), free_port()
    options = {"port": port, "grpc_port": grpc_port, "scheduler_address": f"127.0.0.1:{admin_port}"}
    log = tmp_path_factory.mktemp("log") / "serve.log"
    with (
        log.open("w") as file,
        Command("serve", tiny[0], file, request_log=True, **options) as server,
        longstride.Client(f"127.0.0.1:{grpc_port}") as client,
    ):
        server.client, server.log = client, log.read_text
        wait_until(lambda: "ready: gRPC" in server.log())
        yield server


def test_every_service_logs_a_requests_id_once(server):
    server.client.generate(PROMPT, max_tokens=8, request_id="order-17")
    wait_until(lambda: server.log().count("order-17") == 4)
    for service in "scheduler", "draft-worker", "target-worker":
        assert f"{service}: request order-17" in server.log()
    assert "private" not in server.log()


def stall_the_drafter(server):
    """With the supervisor paused, the target must stop waiting and the drafter must exit."""
    drafter, options = server.services()["draft-worker"], GREEDY | {"max_tokens": 60}
    expected = server.client.generate(PROMPT, **options).token_ids
    server.process.suspend()
    try:
        drafter.suspend()
        stream = server.client.stream(PROMPT, timeout=PATIENCE, **options)
        chunks = [next(stream) for _ in range(5)]
        drafter.resume()
        assert join_chunks([*chunks, *stream]).token_ids == expected
        wait_until(lambda: drafter.status() == psutil.STATUS_ZOMBIE)
    finally:
        server.process.resume()


def test_a_stalled_drafter_exits_and_is_replaced(server):
    stall_the_drafter(server)
    wait_until(lambda: server.log().count("the draft worker is on the grpc link") == 2)


def test_sigterm_to_every_process_at_once_drains(server):
    stream = server.client.stream(PROMPT, max_tokens=1200, timeout=PATIENCE, **GREEDY)
    chunks, services = [next(stream)], server.services()
    for process in [*services.values(), server.process]:
        process.terminate()
    for address in server.client.address, server.config.scheduler_address:
        wait_until(lambda address=address: not is_serving(address))
    with pytest.raises(RequestError) as refusal:
        server.client.generate(PROMPT)
    assert refusal.value.code() == grpc.StatusCode.UNAVAILABLE
    assert is_serving(server.config.scheduler_address, "liveness")

    result = join_chunks([*chunks, *stream])
    assert len(result.token_ids) == 1200
    assert result.usage.speculation.accepted > 840  # The drafter kept working until the end.
    assert server.process.wait(PATIENCE) == 0
    assert not psutil.wait_procs(services.values(), timeout=0)[1]
    assert not re.search("Traceback|Task was destroyed|restarting the replica", server.log())
