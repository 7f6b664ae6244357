"""Generates load over both APIs, and checks every answer against plain decoding."""

import itertools
import json
import math
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException

import grpc
from heavy_inputs import heavy_inputs, send

from longstride.client.inference import Client, RequestError
from tests.e2e.faults.cluster import CONTEXT
from tests.support.serving_probes import PATIENCE

NUM_CLIENTS = 8
SAMPLING_OPTIONS = [
    {"temperature": 0, "ignore_eos": True},
    {"temperature": 1, "min_tokens": 30},
    {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "ignore_eos": True, "stop": ["ab", "Q"]},
    {"temperature": 1, "regex": "([a-z]{3}[0-9] ){12}"},
    {"temperature": 0, "frequency_penalty": 0.7, "repetition_penalty": 1.2, "ignore_eos": True},
]


class Unavailable(Exception):
    """The router refused with a retryable status, or the connection to it failed."""


@dataclass
class Outage:
    """A period with the router down. A draining router must still finish what it has begun."""

    drains: bool
    began: float
    ended: float = math.inf


class HeavyTraffic:
    """Sends the heavy inputs one by one. Each is served, refused or cancelled after `seconds`."""

    def __init__(self, config, outages, seconds):
        self.outcomes = Counter()
        self._addresses = f"127.0.0.1:{config.port}", f"127.0.0.1:{config.grpc_port}"
        self._outages, self._seconds = outages, seconds

    def run(self, scale, until=None):
        """Send every input once or, given `until`, repeat them until it returns true."""
        inputs = heavy_inputs(CONTEXT, 1, lambda text: 95, scale).items()
        for name, build in itertools.cycle(inputs) if until else inputs:
            requests, began = build(), time.monotonic()
            answers = send(requests, *self._addresses, self._seconds)
            self.outcomes.update(answer.status for answer in answers)
            if failed := {answer.status for answer in answers if not answer.clean}:
                assert failed <= {"broken", "503", "UNAVAILABLE"}, f"{name}: {failed}"
                assert any(began < outage.ended for outage in self._outages), f"{name}: {failed}"
                time.sleep(0.5)
            if until and until():
                return


class Traffic:
    """Sends seeded requests from several threads, and cancels about a tenth of them."""

    def __init__(self, config, cases):
        self.outages = []
        self.outcomes = Counter()
        self.slowest = 0.0
        self._port, self.client = config.port, Client(f"127.0.0.1:{config.grpc_port}")
        rng, self._cases = random.Random(0), []
        for seed in range(cases):
            opening = rng.choice(["", "One opening that several of the prompts share. "])
            prompt = opening + "".join(rng.choices("abcdefgh ", k=rng.randint(1, 40)))
            options = SAMPLING_OPTIONS[seed % len(SAMPLING_OPTIONS)] | {
                "seed": seed,
                "max_tokens": rng.randint(30, 70),
            }
            self._cases.append((prompt, options))
        with ThreadPoolExecutor(NUM_CLIENTS) as pool:
            self._expected = list(pool.map(self._generate_plain, self._cases))

    def _generate_plain(self, case):
        return self.client.generate(case[0], speculation=False, timeout=PATIENCE, **case[1])

    def run(self, count, until=lambda: True):
        """Send at least `count` requests, and go on until `until()` is true."""
        goal = self.outcomes.total() + count

        def call(seed):
            rng = random.Random(f"{goal} {seed}")
            while self.outcomes.total() < goal or not until():
                outcome = self._request(rng)
                self.outcomes[outcome] += 1

        with ThreadPoolExecutor(NUM_CLIENTS) as pool:
            list(pool.map(call, range(NUM_CLIENTS)))

    def _request(self, rng):
        index, began, pieces = rng.randrange(len(self._cases)), time.monotonic(), []
        ask = rng.choice([self._grpc, self._http_stream, self._http])
        hang_up_after = rng.randint(1, 4) if rng.random() < 0.1 else None
        expected = self._expected[index]
        try:
            with closing(ask(*self._cases[index], expected)) as stream:
                for piece in stream:
                    pieces.append(piece)
                    if len(pieces) == hang_up_after:
                        break
            outcome = "hung up" if len(pieces) == hang_up_after else "completed"
        except Unavailable as error:
            overlapping = [o for o in self.outages if began < o.ended and not (o.drains and pieces)]
            assert overlapping, f"a request failed although its router was there: {error}"
            outcome = "lost its router"
            time.sleep(0.5)
        self.slowest = max(self.slowest, time.monotonic() - began)
        text = "".join(pieces)
        assert text == (expected.text if outcome == "completed" else expected.text[: len(text)])
        return outcome

    def _grpc(self, prompt, options, expected):
        tokens = []
        try:
            for chunk in self.client.stream(prompt, timeout=PATIENCE, **options):
                tokens += chunk.token_ids
                yield chunk.text
        except RequestError as error:
            if error.code() == grpc.StatusCode.UNAVAILABLE:
                raise Unavailable(error) from error
            raise
        assert (tokens, chunk.finish_reason) == (expected.token_ids, expected.finish_reason)
        assert chunk.usage.completion_tokens == expected.usage.completion_tokens

    def _http(self, prompt, options, expected):
        (reply,) = map(json.loads, self._post({"prompt": prompt, **options}))
        assert reply["usage"]["completion_tokens"] == expected.usage.completion_tokens
        yield reply["choices"][0]["text"]

    def _http_stream(self, prompt, options, _):
        with closing(self._post({"prompt": prompt, "stream": True, **options})) as lines:
            for line in lines:
                if line.startswith(b"data: [DONE]"):
                    return
                if line.startswith(b"data: "):
                    yield json.loads(line[6:])["choices"][0]["text"]
        raise Unavailable("the stream broke off")

    def _post(self, body):
        with closing(HTTPConnection("127.0.0.1", self._port, PATIENCE)) as connection:
            try:
                headers = {"content-type": "application/json"}
                connection.request("POST", "/v1/completions", json.dumps(body), headers)
                with connection.getresponse() as response:
                    if response.status == 503:
                        raise Unavailable(response.read())
                    assert response.status == 200, response.read()
                    yield from response
            except (ConnectionError, HTTPException) as error:
                raise Unavailable(error) from error
