import json
import os
import signal
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

import longstride
from longstride.supervisor.ports import bind, free_port
from tests.supervisor.fake_services import PROGRAM


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def read_until(process, text):
    for line in process.stderr:
        if text in line:
            return line
    pytest.fail(f"the server ended without printing {text!r}")


@pytest.fixture
def temp_dir(monkeypatch):
    """Replace the services with fakes, and check that they leave no file behind."""
    with tempfile.TemporaryDirectory() as folder:  # Short enough for a socket's path.
        monkeypatch.setenv("TMPDIR", folder)
        monkeypatch.setattr(tempfile, "tempdir", folder)
        monkeypatch.setattr("longstride.supervisor.process.LONGSTRIDE_COMMAND", PROGRAM)
        yield Path(folder)
        assert os.listdir(folder) == []


@pytest.fixture
def serve(temp_dir):
    started = []

    def start(**behaviours):
        ports = [f"--port={free_port()}", f"--grpc-port={free_port()}"]
        command = [*PROGRAM, "serve", json.dumps(behaviours), *ports]
        started.append(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def services(process):
    return {child.cmdline()[2]: child for child in psutil.Process(process.pid).children()}


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_router_first_and_then_the_rest(serve, signum):
    server = serve()
    assert "gRPC at 127.0.0.1:" in read_until(server, "ready")
    children = services(server)
    assert set(children) == {"router", "scheduler", "draft-worker", "target-worker"}
    server.send_signal(signum)
    lines = server.stderr.read().splitlines()
    assert server.wait() == 0
    assert lines[:2] == ["router stopped", "scheduler stopped"]
    assert not any(map(is_running, children.values()))


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGKILL])
def test_even_a_hung_service_ends_with_the_supervisor(serve, signum):
    server = serve(scheduler="hang")
    read_until(server, "scheduler hangs")
    eventually(lambda: len(services(server)) == 4)
    children = services(server)
    server.send_signal(signum)
    server.wait()
    eventually(lambda: not any(map(is_running, children.values())))


def test_services_that_fail_for_one_cause_give_one_message(serve):
    cause = "refuse: no such model"
    server = serve(router=cause, scheduler=cause, draft_worker=cause, target_worker=cause)
    lines = server.stderr.read().splitlines()
    assert server.wait() == 1
    assert lines[1:] == [f"longstride: error: {cause}"]


def test_a_drafter_is_restarted_without_limit_but_a_replica_is_not(tmp_path, serve):
    broken = tmp_path / "broken"
    # A real scheduler does not start without its drafter. A fake one would, so it crashes too.
    server = serve(draft_worker=f"crash if {broken}", scheduler=f"crash if {broken}")
    read_until(server, "ready")
    children = services(server)
    broken.touch()
    children["draft-worker"].kill()
    for wait in 0.25, 0.5, 1, 2:
        assert f"restarting it in {wait} s" in read_until(server, "draft-worker was ended")
    assert sum(map(is_running, children.values())) == 3
    children["target-worker"].kill()
    assert "restarting the replica" in read_until(server, "target-worker was ended by signal 9")
    read_until(server, "error: giving up after 3 failed starts: the ")
    assert server.wait() == 1
    assert not any(map(is_running, children.values()))


def test_launch_describes_its_server_and_outlives_the_starting_thread(temp_dir, monkeypatch):
    monkeypatch.delenv("GOMP_SPINCOUNT", raising=False)
    with ExitStack() as stack:
        launching = longstride.launch("{}", speculation="off")
        with ThreadPoolExecutor(1) as pool:
            client = pool.submit(stack.enter_context, launching).result()
        children = {name: psutil.Process(pid) for name, pid in client.pids.items()}
        assert set(children) == {"router", "scheduler", "target-worker"}
        assert all(map(is_running, children.values()))
        assert client.http_address == f"127.0.0.1:{client.config.port}" != client.grpc_address
        private = Path(client.addresses["scheduler"].removeprefix("unix:")).parent
        assert (private.parent, private.stat().st_mode & 0o777) == (temp_dir, 0o700)
        assert children["target-worker"].environ()["GOMP_SPINCOUNT"] == "10000"
    assert not any(map(is_running, children.values()))


def test_launch_keeps_the_users_choices_and_restarts_a_service(temp_dir, monkeypatch):
    monkeypatch.setenv("GOMP_SPINCOUNT", "7")
    address = f"127.0.0.1:{free_port()}"
    with longstride.launch("{}", scheduler_address=address) as client:
        children = {name: psutil.Process(pid) for name, pid in client.pids.items()}
        assert client.addresses["scheduler"] == address
        assert children["draft-worker"].environ()["GOMP_SPINCOUNT"] == "7"
        children["router"].kill()
        eventually(lambda: client.pids["router"] != children["router"].pid)
        assert sum(map(is_running, children.values())) == 3


def test_a_failed_launch_raises_the_cause_and_not_its_effects(temp_dir):
    before = psutil.Process().children()
    model = json.dumps({"target_worker": "crash", "scheduler": "refuse after a crash"})
    with (
        pytest.raises(longstride.SetupError, match="target-worker was ended by signal 9"),
        longstride.launch(model),
    ):
        pass
    assert psutil.Process().children() == before


@pytest.mark.parametrize("option", ["port", "grpc_port"])
def test_a_port_in_use_is_named(temp_dir, option):
    with bind("127.0.0.1", 0) as taken:
        port = taken.getsockname()[1]
        with (
            pytest.raises(longstride.SetupError, match=f"127.0.0.1:{port}: .* in use"),
            longstride.launch("{}", **{option: port}),
        ):
            pass


def test_a_temporary_folder_too_deep_for_sockets_is_named(tmp_path, monkeypatch):
    (deep := tmp_path / ("d" * 100)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(deep))
    with pytest.raises(longstride.SetupError, match="shorter TMPDIR"), longstride.launch("{}"):
        pass
