"""A real router in this process, in front of a scheduler that follows a script."""

import asyncio
import json
import queue
import ssl
import threading
import time
import urllib.error
import urllib.request
from array import array
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import grpc
import openai
import pytest
import uvloop
from grpc_health.v1 import health, health_pb2_grpc
from transformers import AutoTokenizer

from longstride.client.inference import Client, RequestError
from longstride.config import Config
from longstride.hub import locate, tokenizer_fingerprint
from longstride.router.service import serve
from longstride.rpc.auth import AuthInterceptor, Keys
from longstride.rpc.channels import PROTOCOL_VERSION, SERVER_OPTIONS
from longstride.supervisor.ports import free_port
from longstride.v1 import metrics_pb2_grpc, scheduler_pb2_grpc
from longstride.v1.job_pb2 import FINISH_ERROR, FINISH_LENGTH, FINISH_STOP, Job, Replica, Run, Score
from longstride.v1.metrics_pb2 import ScrapeResponse
from longstride.v1.scheduler_pb2 import Update, Updates

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EOS = 2
CONTEXT = 2048
VOCAB = 49_216  # Padded beyond the tokenizer's 49,152.
HI = [{"role": "user", "content": "Hi"}]


@cache
def smol_tokenizer():
    return AutoTokenizer.from_pretrained(locate(MODEL, None))


def encode(text):
    return smol_tokenizer().encode(text)


def cuts(ids):
    """Return ways to cut `ids` into runs: whole, one by one, in threes, and in two anywhere."""
    edges = [[], range(1, len(ids)), range(1, len(ids), 3), *([i] for i in range(1, len(ids)))]
    return [[ids[a:b] for a, b in pairwise([0, *inner, len(ids)])] for inner in edges]


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)


def score(token, alternatives):
    """Give a token the logprob -token/1000. Its alternatives are the tokens from 300 on."""
    ids = range(300, 300 + alternatives)
    return Score(logprob=-token / 1000, top_token_ids=ids, top_logprobs=[-i / 1e4 for i in ids])


def unpack_jobs(message):
    """Yield each choice in a Submissions message with its complete Job, as a scheduler does."""
    for submission in message.submissions:
        for prompt in submission.prompts:
            for choice in prompt.choices:
                job = Job(prompt=array("i", prompt.token_ids), max_tokens=prompt.max_tokens)
                job.MergeFrom(submission.job)
                job.seed = choice.seed
                if choice.output:
                    job.ClearField("prompt_logprobs")
                fields = {
                    "output": choice.output,
                    "weights_fingerprint": choice.weights_fingerprint,
                }
                yield SimpleNamespace(id=choice.id, job=job, **fields)


class ScriptedScheduler(health_pb2_grpc.HealthServicer):
    """Answers each job with `runs`, one a message, cut as a target worker would cut them.

    A job stays open if `runs` ends before a stop token or max_tokens. A job that is resumed with
    some output gets only the tokens after that. Putting None in `outbox` closes the stream.
    """

    def __init__(self, model=MODEL, secrets=(), **replica):
        self.address = f"127.0.0.1:{free_port()}"
        fields = {
            "max_model_len": CONTEXT,
            "protocol_version": PROTOCOL_VERSION,
            "tokenizer_fingerprint": tokenizer_fingerprint(
                Path(model) if Path(model).is_dir() else locate(model, None)
            ),
            "weights_fingerprint": "first",
        }
        self.replica = Replica(
            vocab_size=VOCAB, dtype="float32", drafter="dflash", **fields | replica
        )
        self.health = health.HealthServicer()
        self.answers_checks = threading.Event()  # Clear this to freeze the health checks.
        self.answers_checks.set()
        self._guard = AuthInterceptor(Keys(secrets))
        self.runs = []
        self.busy = False  # If True, every job is refused as if the queue were full.
        # The rest records what the router has sent.
        self.submissions, self.jobs, self.ids, self.cancelled = [], [], [], []
        self.num_messages = self.received_bytes = 0

    def start(self):
        self.server = grpc.server(ThreadPoolExecutor(8), None, [self._guard], SERVER_OPTIONS)
        health_pb2_grpc.add_HealthServicer_to_server(self, self.server)
        scheduler_pb2_grpc.add_SchedulerServicer_to_server(self, self.server)
        metrics_pb2_grpc.add_MetricsServicer_to_server(self, self.server)
        self.server.add_insecure_port(self.address)
        self.server.start()

    def stop(self):
        self.server.stop(0).wait()

    def Check(self, request, context):
        self.answers_checks.wait(30)
        return self.health.Check(request, context)

    def Scrape(self, request, context):
        return ScrapeResponse(text=b"longstride_scripted 1\n")

    def Serve(self, submissions, context):
        self.outbox = outbox = queue.Queue()
        context.add_callback(lambda: outbox.put(None))
        threading.Thread(target=self._read, args=(submissions,), daemon=True).start()
        yield Updates(replica=self.replica)
        yield from iter(outbox.get, None)

    def send(self, job_id, run, **fields):
        self.outbox.put(Updates(updates=[Update(id=job_id, run=run, **fields)]))

    def refuse(self, job_id):
        self.send(job_id, Run(finish=FINISH_ERROR, error="the queue is full"), busy=True)

    def _read(self, submissions):
        try:
            for message in submissions:
                self.num_messages += 1
                self.received_bytes += message.ByteSize()
                for submission in unpack_jobs(message):
                    self.ids.append(submission.id)
                    self.jobs.append(submission.job)
                    self.submissions.append(submission)
                    if self.busy:
                        self.refuse(submission.id)
                        continue
                    for run in self._play(submission.job, len(submission.output)):
                        self.send(submission.id, run, cached_tokens=1)
                self.cancelled += message.cancelled
        except grpc.RpcError:
            pass

    def _play(self, job, emitted):
        if job.HasField("prompt_logprobs"):
            for chunk in (job.prompt[1:3], job.prompt[3:]):
                yield Run(prompt_scores=[score(token, job.prompt_logprobs) for token in chunk])
        count = 0
        for tokens in self.runs:
            run = Run(drafted=7 if count else 0)
            for token in tokens:
                count += 1
                if count <= emitted:
                    continue
                run.token_ids.append(token)
                if job.HasField("logprobs"):
                    run.scores.append(score(token, job.logprobs))
                if token in job.stop_token_ids or count == job.max_tokens:
                    run.finish = FINISH_STOP if token in job.stop_token_ids else FINISH_LENGTH
                    yield run
                    return
            if count > emitted or not emitted:
                yield run


@cache
def event_loop():
    """Return the loop that all routers share, since grpc.aio wants one loop a process.

    The loop is uvloop's, as in production. asyncio's own leaves a connection open and unanswered if
    it comes just as the server closes.
    """
    loop = uvloop.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def run_in_loop(coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, event_loop())


class Server:
    """A router on free ports, with its scripted schedulers and a client for each API."""

    def __init__(self, model, settings, schedulers=None):
        self.schedulers = schedulers or [ScriptedScheduler(model)]
        self.scheduler = self.schedulers[0]
        if schedulers:
            settings = {"replicas": ",".join(each.address for each in schedulers)} | settings
        host = settings.get("host", "127.0.0.1")
        self.config = Config(
            str(model),
            **{"port": free_port(host), "grpc_port": free_port(host), **settings},
            served_model_name="smol",
            scheduler_address=self.scheduler.address,
            target_address=self.scheduler.address,
            draft_address=f"127.0.0.1:{free_port()}",
        )
        host = f"[{host}]" if ":" in host else host
        self.url = f"{'https' if self.config.tls_cert_file else 'http'}://{host}:{self.config.port}"
        self._trust = self.config.tls_cert_file and ssl.create_default_context(
            cafile=self.config.tls_cert_file
        )
        self.client = Client(f"{host}:{self.config.grpc_port}")
        self.openai = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=30
        )
        self._drain, self._stop = asyncio.Event(), asyncio.Event()
        self.task = run_in_loop(serve(self.config, self._drain, self._stop))

    @property
    def job(self):
        """The last job that the first scheduler received."""
        return self.scheduler.jobs[-1]

    def say(self, text):
        """Make `text` and an EOS the reply, in runs of three."""
        self.scheduler.runs = cuts([*encode(text), EOS])[2]

    def chat(self, messages=HI, **options):
        return self.openai.chat.completions.create(model="smol", messages=messages, **options)

    def complete(self, prompt="Hi", **options):
        return self.openai.completions.create(model="smol", prompt=prompt, **options)

    def open(self, path, body=None, headers=None):
        """GET `path`, or POST `body` to it, and return the response before its body is read."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, headers or {})
        return urllib.request.urlopen(request, timeout=60, context=self._trust)

    def http(self, path, body=None, headers=None):
        """Return a response's status and text, and keep its headers. None means no connection."""
        try:
            with self.open(path, body, headers) as reply:
                self.headers = reply.headers
                return reply.status, reply.read().decode()
        except urllib.error.HTTPError as error:
            self.headers = error.headers
            return error.code, error.read().decode()
        except (urllib.error.URLError, ConnectionError):
            return None, ""

    def wait_until_serving(self):
        wait_for(lambda: self.task.done() or self.http("/health")[0] == 200, 120)
        if self.task.done():
            self.task.result()

    def metric(self, name):
        return float(self.http("/metrics")[1].split(f"\nlongstride_{name} ")[1].split()[0])

    def wait_for_replicas(self, state, count):
        wait_for(lambda: self.metric(f'replicas{{state="{state}"}}') == count)

    def drain(self):
        event_loop().call_soon_threadsafe(self._drain.set)

    def stop(self):
        event_loop().call_soon_threadsafe(self._stop.set)


def bare_model(folder):
    """Write a model that is only a config.json, and return the settings that serve it."""
    (folder / "config.json").write_text(json.dumps({"eos_token_id": EOS}))
    return {"model": folder, "random_weights": True}


def assert_fails(code, call, match=None):
    """Assert that `call` raises a RequestError with this gRPC status, and return the error."""
    with pytest.raises(RequestError, match=match) as caught:
        call()
    assert caught.value.code().name == code
    return caught.value


@contextmanager
def serving(model=MODEL, schedulers=None, **settings):
    """Run a Server during the block. `settings` are fields of Config."""
    smol_tokenizer()  # Imports transformers here, not in two threads at once.
    server = Server(model, settings, schedulers)
    for scheduler in server.schedulers:
        scheduler.start()
    try:
        server.wait_until_serving()
        yield server
    finally:
        server.client.close()
        server.openai.close()
        server.stop()
        server.task.exception(60)
        for scheduler in server.schedulers:
            scheduler.stop()
