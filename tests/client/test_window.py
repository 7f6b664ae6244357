"""The window that paces a batch, against servers that are plain coroutines."""

import asyncio
import random

import pytest

from longstride.client import window as window_module
from longstride.client.window import TryLater, Window


@pytest.fixture(autouse=True)
def quick_widening(monkeypatch):
    monkeypatch.setattr(window_module, "WIDEN_SECONDS", 0.002)


class Server:
    """Refuses requests beyond `room`, and those in `cursed` always."""

    def __init__(self, room, cursed=()):
        self.room, self.cursed, self.random = room, cursed, random.Random(0)
        self.num_open = self.num_refused = 0
        self.open_at_start, self.answers = [], []

    async def send(self, index):
        if self.num_open >= self.room or index in self.cursed:
            self.num_refused += 1
            raise TryLater("full")
        self.num_open += 1
        self.open_at_start.append(self.num_open)
        try:
            for _ in range(self.random.randrange(1, 20)):
                await asyncio.sleep(0)
        finally:
            self.num_open -= 1
        return -index

    def record(self, index, answer):
        assert answer == -index
        self.answers.append(index)
        return index % 10 > 0

    def run(self, num_requests, size, retry_seconds=30, progress=False):
        window = Window(size, retry_seconds, progress)
        asyncio.run(window.run([1] * num_requests, self.send, self.record))


def test_the_window_is_filled_and_never_exceeded():
    server = Server(room=100)
    server.run(500, size=8)
    assert sorted(server.answers) == list(range(500))
    assert max(server.open_at_start) == max(server.open_at_start[400:]) == 8


def test_an_overloaded_server_gets_fewer_requests_and_answers_each_once():
    server = Server(room=5)
    server.run(1000, size=64)
    assert sorted(server.answers) == list(range(1000))
    assert 59 <= server.num_refused < 1000


def test_the_window_widens_again_after_an_outage():
    class Restarting(Server):
        async def send(self, index):
            self.room = 100 if self.num_refused > 20 else 0
            await asyncio.sleep(0.005)
            return await super().send(index)

    server = Restarting(room=0)
    server.run(300, size=8)
    assert sorted(server.answers) == list(range(300)) and max(server.open_at_start) > 4


def test_a_request_that_is_always_refused_holds_up_no_other_and_is_given_up():
    server = Server(room=100, cursed={0})
    with pytest.raises(TryLater, match="full"):
        server.run(50, size=1, retry_seconds=0.5)
    assert server.answers == list(range(1, 50))


def test_a_finished_output_makes_room_before_its_request_ends():
    async def send(index):
        if index == 0:
            for _ in range(3):
                await asyncio.sleep(0.001)
                assert not second_started.is_set()
                window.finish_output(0)
            await second_started.wait()
        second_started.set()

    window, second_started, ended = Window(2, 30, False), asyncio.Event(), []
    run = window.run([4, 4], send, lambda index, _: not ended.append(index))
    asyncio.run(asyncio.wait_for(run, 30))
    assert ended == [1, 0]


def test_an_error_cancels_the_open_requests_and_nothing_more_is_recorded():
    class FullDisk(Server):
        def record(self, index, answer):
            super().record(index, answer)
            raise OSError("no space")

    server = FullDisk(room=100)
    with pytest.raises(OSError, match="no space"):
        server.run(100, size=50)
    assert (len(server.answers), server.num_open) == (1, 0)


@pytest.mark.parametrize(("terminal", "progress"), [("1", True), ("1", False), ("0", True)])
def test_progress_is_drawn_only_on_a_terminal(terminal, progress, capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", terminal)
    monkeypatch.setenv("COLUMNS", "100")
    Server(room=100).run(30, size=8, progress=progress)
    out, err = capsys.readouterr()
    assert not out
    assert "30/30" in err and "3 failed" in err if terminal == "1" and progress else not err
