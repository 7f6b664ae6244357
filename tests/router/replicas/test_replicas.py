"""Finding replicas, choosing among them, and moving a request from one to another."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from grpc_health.v1.health_pb2 import HealthCheckResponse

from longstride.client.inference import join_chunks
from longstride.config import Config
from longstride.errors import SetupError
from longstride.router.replicas import placement, pool, scheduler_stream
from longstride.v1.job_pb2 import FINISH_ABORT, FINISH_STOP, Job, Run
from longstride.v1.scheduler_pb2 import Updates
from tests.router.harness import (
    EOS,
    ScriptedScheduler,
    assert_fails,
    bare_model,
    encode,
    run_in_loop,
    serving,
    wait_for,
)

LAST_RUN = Run(token_ids=[EOS], finish=FINISH_STOP)


@pytest.fixture(autouse=True)
def short_intervals(monkeypatch):
    monkeypatch.setattr(pool, "RESOLVE_SECONDS", 0.02)
    monkeypatch.setattr(scheduler_stream, "CHECK_SECONDS", 0.05)
    monkeypatch.setattr(placement, "RETRY_SECONDS", 0.02)


@pytest.fixture
def serve_replicas(tmp_path):
    """Serve one replica for each dict of Replica fields. Each emits token 5, and then waits."""

    @contextmanager
    def start(*replica_fields, **settings):
        model = bare_model(tmp_path)
        schedulers = [ScriptedScheduler(tmp_path, **fields) for fields in replica_fields]
        for scheduler in schedulers:
            scheduler.runs = [[5]]
        with serving(schedulers=schedulers, **model, **settings) as server:
            server.wait_for_replicas("down", 0)
            yield server

    return start


def start_stream(server):
    """Return a stream after its first token, the scheduler that has its job, and any other."""
    stream = server.client.stream([1])
    assert next(stream).token_ids == [5]
    return stream, *sorted(server.schedulers, key=lambda scheduler: not scheduler.jobs)


def remaining_tokens(stream):
    return [token for chunk in stream for token in chunk.token_ids]


def test_prefixes_spread_evenly_and_keep_their_replica_unless_it_is_overloaded():
    streams = [SimpleNamespace(address=f"10.0.0.{i}:1", load=0) for i in range(4)]
    jobs = [Job(prompt=[i] * pool.AFFINITY_TOKENS) for i in range(200)]
    homes = [pool.choose_replica(streams, job.cache_salt, job.prompt) for job in jobs]
    assert all(30 < homes.count(stream) < 70 for stream in streams)
    for job, home in zip(jobs, homes, strict=True):
        assert pool.choose_replica(streams[::-1], b"", [*job.prompt, 7]) is home
        assert home is streams[0] or pool.choose_replica(streams[1:], b"", job.prompt) is home
    salted = [Job(prompt=jobs[0].prompt, cache_salt=bytes([i])) for i in range(50)]
    chosen = [pool.choose_replica(streams, job.cache_salt, job.prompt) for job in salted]
    assert len({stream.address for stream in chosen}) == 4
    for _ in range(400):
        pool.choose_replica(streams, b"", jobs[0].prompt).load += 1
    assert homes[0].load == max(stream.load for stream in streams) < 125


def test_the_load_from_other_routers_counts(serve_replicas):
    with serve_replicas({}, {}) as server:
        stream, home, other = start_stream(server)
        home.outbox.put(Updates(load=50, updates=[{"id": home.ids[0], "run": LAST_RUN}]))
        assert remaining_tokens(stream) == [EOS]
        server.client.generate([1], max_tokens=1)
        assert (len(home.jobs), len(other.jobs)) == (1, 1)


def test_a_moved_request_equals_an_undisturbed_one_wherever_it_is_cut():
    ids = encode("Né 🦒 ENDURE then END unseen")
    options = {"stop": "END ", "logprobs": 1, "prompt_logprobs": 1, "seed": 7, "regex": ".*"}
    options |= {"temperature": 1, "frequency_penalty": 1, "max_tokens": 30, "cache_salt": "a"}
    with serving(schedulers=[ScriptedScheduler(), ScriptedScheduler()]) as server:
        server.wait_for_replicas("ready", 2)
        for scheduler in server.schedulers:
            scheduler.runs = [[token] for token in ids]
        whole = server.client.generate("a b c d", **options)
        before = server.metric("failovers_total")
        assert whole.text == "Né 🦒 ENDURE then "
        home, other = sorted(server.schedulers, key=lambda scheduler: not scheduler.jobs)
        for cut in range(1, len(whole.token_ids)):
            home.runs = other.runs[:cut]
            stream = server.client.stream("a b c d", **options)
            chunks = []
            while sum(len(chunk.token_ids) for chunk in chunks) < cut:
                chunks.append(next(stream))
            home.refuse(home.ids[-1])
            assert join_chunks([*chunks, *stream]) == whole
            moved = other.submissions[-1]
            assert (moved.output, moved.weights_fingerprint) == (ids[:cut], "first")
            home.jobs[-1].ClearField("prompt_logprobs")
            assert moved.job == home.jobs[-1]
        assert server.metric("failovers_total") - before == cut


def test_a_half_scored_prompt_is_scored_again():
    with serving(schedulers=[ScriptedScheduler(), ScriptedScheduler()]) as server:
        server.wait_for_replicas("ready", 2)
        with ThreadPoolExecutor() as threads:
            result = threads.submit(server.client.generate, [4, 5, 6, 7], prompt_logprobs=0)
            wait_for(lambda: any(scheduler.jobs for scheduler in server.schedulers))
            home, other = sorted(server.schedulers, key=lambda scheduler: not scheduler.jobs)
            other.runs = [[EOS]]
            home.outbox.put(None)
            assert [each.token_id for each in result.result().prompt_logprobs] == [5, 6, 7]


@pytest.mark.parametrize("fault", ["dies", "stalls", "is silent"])
def test_a_request_leaves_a_replica_that(fault, serve_replicas, monkeypatch):
    with serve_replicas({}, {}) as server:
        stream, home, other = start_stream(server)
        other.runs = [[5], [6, EOS]]
        if fault == "dies":
            home.stop()
        elif fault == "stalls":
            home.health.set("liveness", HealthCheckResponse.NOT_SERVING)
        else:
            monkeypatch.setattr(scheduler_stream, "CHECK_TIMEOUT_SECONDS", 1.0)
            home.answers_checks.clear()
        assert remaining_tokens(stream) == [6, EOS]
        server.wait_for_replicas("down", 1)
        home.answers_checks.set()
        home.health.set("liveness", HealthCheckResponse.SERVING)
        if fault == "dies":
            home.start()
        server.wait_for_replicas("ready", 2)


def test_a_pause_of_the_router_itself_is_not_held_against_a_replica(serve_replicas, monkeypatch):
    async def pause_both():
        time.sleep(1.5)
        home.answers_checks.set()

    monkeypatch.setattr(scheduler_stream, "CHECK_TIMEOUT_SECONDS", 1.0)
    with serve_replicas({}, {}) as server:
        stream, home, other = start_stream(server)
        other.runs = [[5], [6, EOS]]
        home.answers_checks.clear()
        time.sleep(0.1)  # A check is now under way.
        run_in_loop(pause_both()).result()
        time.sleep(0.1)
        home.send(home.ids[0], LAST_RUN)
        assert remaining_tokens(stream) == [EOS] and not other.jobs


def test_a_request_waits_for_its_own_weights(serve_replicas):
    with serve_replicas({}, {"weights_fingerprint": "second"}) as server:
        stream, home, other = start_stream(server)
        home.stop()
        server.wait_for_replicas("down", 1)
        home.runs = [[5], [6, EOS]]
        home.start()
        assert remaining_tokens(stream) == [6, EOS] and not other.jobs


def test_the_wait_for_failover_is_bounded(serve_replicas):
    with serve_replicas({}, {"weights_fingerprint": "second"}, failover_seconds=0.1) as server:
        stream, home, _ = start_stream(server)
        home.stop()
        assert_fails("UNAVAILABLE", lambda: remaining_tokens(stream), "none with its weights")


def test_a_request_that_crashes_replicas_is_given_up(serve_replicas):
    with serve_replicas({}) as server:
        stream, home = start_stream(server)
        for count in range(1, placement.MAX_LOSSES + 1):
            wait_for(lambda count=count: len(home.jobs) == count)
            home.outbox.put(None)
        assert_fails("UNAVAILABLE", lambda: remaining_tokens(stream), "lost 4 replicas")


def test_a_new_request_tries_each_full_replica_once(serve_replicas):
    with serve_replicas({}, {}) as server:
        for scheduler in server.schedulers:
            scheduler.busy = True
        assert_fails("RESOURCE_EXHAUSTED", lambda: server.client.generate([1]), "queue is full")
        assert [len(scheduler.jobs) for scheduler in server.schedulers] == [1, 1]
        assert server.http("/v1/completions", {"prompt": [1], "stream": True})[0] == 429
        assert server.headers["Retry-After"] == "1"
        server.scheduler.busy = False
        assert all(server.client.generate([i], max_tokens=1).token_ids == [5] for i in range(8))


def test_a_draining_replica_finishes_its_jobs_and_gets_no_more(serve_replicas):
    with serve_replicas({}, {}) as server:
        stream, home, other = start_stream(server)
        home.outbox.put(Updates(draining=True))
        server.wait_for_replicas("draining", 1)
        server.client.generate([1], max_tokens=1)
        home.send(home.ids[0], LAST_RUN)
        assert remaining_tokens(stream) == [EOS]
        assert (len(home.jobs), len(other.jobs)) == (1, 1)


def test_replicas_come_and_go_in_dns(tmp_path, monkeypatch):
    async def resolve(name):
        asked.set()
        if isinstance(answer, Exception):
            raise answer
        return answer

    monkeypatch.setattr(pool, "resolve", resolve)
    model, asked = bare_model(tmp_path), threading.Event()
    old, new = ScriptedScheduler(tmp_path), ScriptedScheduler(tmp_path)
    old.runs, new.runs, answer = [[5]], [[6]], [old.address]
    with serving(schedulers=[old, new], replicas="pods:1", **model) as server:
        next(stream := server.client.stream([1]))
        answer = [new.address]
        wait_for(
            lambda: server.http("/v1/completions", {"prompt": [1], "max_tokens": 1}) and new.jobs
        )
        old.send(old.ids[0], LAST_RUN)
        assert remaining_tokens(stream) == [EOS]
        answer = socket.gaierror(socket.EAI_AGAIN, "DNS is down")
        for _ in range(2):
            asked.clear()
            assert asked.wait(30)
        assert server.client.generate([1], max_tokens=1).token_ids == [6]
        answer = socket.gaierror(socket.EAI_NONAME, "no such name")
        wait_for(lambda: server.http("/health")[0] == 503)


def test_a_call_sends_each_prompt_and_its_settings_once(tmp_path):
    model, replica = bare_model(tmp_path), ScriptedScheduler(tmp_path)
    replica.runs = [[EOS]]
    body = {"prompt": [[7] * 2000, [8] * 2000], "n": 32, "logit_bias": dict.fromkeys(range(500), 1)}
    with serving(schedulers=[replica], **model) as server:
        assert server.http("/v1/completions", body)[0] == 200
    assert [job.prompt[0] for job in replica.jobs] == [7] * 32 + [8] * 32
    assert len({job.seed for job in replica.jobs}) == 64
    assert replica.received_bytes < 2 * 2000 * 4 + 8000


def test_a_name_is_resolved(tmp_path):
    model, scheduler = bare_model(tmp_path), ScriptedScheduler(tmp_path, max_model_len=99)
    name = scheduler.address.replace("127.0.0.1", "localhost")
    with serving(schedulers=[scheduler], replicas=f" {name}, {name},", **model) as server:
        assert server.client.model().max_model_len == 99


def test_mismatched_replicas_are_refused_and_logged_once(serve_replicas, caplog):
    replica_fields = (
        {"protocol_version": 99},
        {"tokenizer_fingerprint": "other"},
        {"secrets": ["s"]},
    )
    with serve_replicas({}, *replica_fields) as server:
        server.wait_for_replicas("refused", 3)
        for token in range(8):
            server.client.generate([token], max_tokens=1)
        assert len(server.scheduler.jobs) == 8
    for cause in "protocol version is 99", "tokenizer is 'other'", "secret is missing":
        assert caplog.text.count(cause) == 1


@pytest.mark.parametrize("text", ["", "pods", "pods:0", "a:99999", "http://a:1", "a..b:1", "::1:5"])
def test_a_bad_list_is_refused(text):
    with pytest.raises(SetupError, match="--replicas takes"):
        pool.ReplicaPool(Config("model", replicas=text))


def test_an_aborted_output_keeps_its_tokens_and_its_weights_and_stays_put(serve_replicas):
    with serve_replicas({}, {}) as server:
        stream, scheduler, other = start_stream(server)
        scheduler.send(scheduler.ids[0], Run(finish=FINISH_ABORT))
        rest = join_chunks(list(stream))
        assert (rest.finish_reason, rest.weights_version) == ("abort", "first")
        assert rest.usage.completion_tokens == 1 and not other.jobs


def test_a_paused_replica_gets_jobs_only_if_no_other_takes_them(serve_replicas):
    with serve_replicas({"weights_fingerprint": "paused"}, {}) as server:
        paused, other = server.schedulers
        paused.outbox.put(Updates(paused=True))

        def versions():
            results = [server.client.generate([token], max_tokens=1) for token in range(1, 21)]
            return {result.weights_version for result in results}

        wait_for(lambda: versions() == {"first"})
        other.busy = True
        assert versions() == {"paused"}
