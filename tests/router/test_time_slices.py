"""A long response is right, and is made in short slices between which other calls run."""

import asyncio
import json
from collections import Counter

import pytest

from longstride.router import time_slices
from longstride.router.http import responses
from longstride.router.output import MAX_MERGED_SCORES
from longstride.router.text.vocabulary import Vocabulary
from tests.router.harness import HI, run_in_loop, serving, smol_tokenizer

PROMPT, OUTPUT = list(range(1000, 1700)), list(range(2000, 2600))


@pytest.fixture(scope="module")
def server():
    with serving() as server:
        server.scheduler.runs = [OUTPUT[start : start + 4] for start in range(0, len(OUTPUT), 4)]
        yield server


@pytest.fixture
def tokens_per_iteration(monkeypatch):
    """Count the tokens that get Logprobs in each event loop iteration, with slices of one item."""
    counts, iteration, logprobs = Counter(), [0], Vocabulary.logprobs

    def counting(vocabulary, token_ids, scores):
        if not counts[iteration[0]]:
            asyncio.get_running_loop().call_soon(iteration.__setitem__, 0, iteration[0] + 1)
        counts[iteration[0]] += len(token_ids)
        return logprobs(vocabulary, token_ids, scores)

    monkeypatch.setattr(Vocabulary, "logprobs", counting)
    monkeypatch.setattr(time_slices, "SLICE_SECONDS", 0)
    return counts


def chunks_by_choice(text, stream):
    """Return the chunks of a response, grouped by choice."""
    events = [line[6:] for line in text.split("\n\n")[:-2]] if stream else [text]
    found = {}
    for event in events:
        for choice in json.loads(event)["choices"]:
            found.setdefault(choice["index"], []).append(choice)
    return found.values()


@pytest.mark.parametrize("stream", [False, True])
def test_an_echo_with_scores(server, tokens_per_iteration, stream):
    body = {"prompt": PROMPT, "max_tokens": len(OUTPUT), "echo": True, "logprobs": 2, "n": 3}
    found = chunks_by_choice(server.http("/v1/completions", body | {"stream": stream})[1], stream)
    ids = PROMPT + OUTPUT
    assert len(found) == 3
    for chunks in found:
        text = "".join(chunk["text"] for chunk in chunks)
        tokens, scores, offsets = (
            [item for chunk in chunks for item in chunk["logprobs"][name]]
            for name in ("tokens", "token_logprobs", "text_offset")
        )
        assert text == smol_tokenizer().decode(ids) and chunks[-1]["finish_reason"] == "length"
        assert scores == [None, *(pytest.approx(-token / 1000) for token in ids[1:])]
        whole = [(t, at) for t, at in zip(tokens, offsets, strict=True) if t[:6] != "bytes:"]
        assert all(text.startswith(*each) for each in whole)
    assert max(tokens_per_iteration.values()) <= 2 * MAX_MERGED_SCORES


def test_a_long_chat_response_is_sent_while_it_is_made(server, tokens_per_iteration):
    body = {"messages": HI, "max_tokens": len(OUTPUT), "logprobs": True, "top_logprobs": 20}
    _, text = server.http("/v1/chat/completions", body | {"n": 2})
    assert len(text) > responses.MAX_BUFFERED_BYTES and "Content-Length" not in server.headers
    assert json.loads(text)["usage"]["completion_tokens"] == 2 * len(OUTPUT)
    for (choice,) in chunks_by_choice(text, stream=False):
        assert choice["message"]["content"] == smol_tokenizer().decode(OUTPUT)
        scores = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        assert scores == pytest.approx([-token / 1000 for token in OUTPUT])
    assert max(tokens_per_iteration.values()) <= 2 * MAX_MERGED_SCORES
    _, text = server.http("/v1/chat/completions", body | {"max_tokens": 2})
    assert int(server.headers["Content-Length"]) == len(text.encode())


def test_grpc_has_all_prompt_scores_in_its_first_response(server, tokens_per_iteration):
    first, *rest = server.client.stream(PROMPT, max_tokens=8, prompt_logprobs=20)
    assert [entry.token_id for entry in first.prompt_logprobs] == PROMPT[1:]
    assert first.token_ids == OUTPUT[:4] and not any(chunk.prompt_logprobs for chunk in rest)
    assert max(tokens_per_iteration.values()) <= 2 * MAX_MERGED_SCORES


def test_long_work_of_many_calls_takes_one_slice_an_iteration(monkeypatch):
    async def work(name):
        async for _ in time_slices.in_slices(iter(range(3))):
            order.append(name)

    async def mark_iterations():
        tasks = [asyncio.create_task(work("long")) for _ in range(10)]
        while not all(task.done() for task in tasks):
            await asyncio.sleep(0)
            order.append("|")

    order = []
    monkeypatch.setattr(time_slices, "SLICE_SECONDS", 0)
    run_in_loop(mark_iterations()).result(30)
    first, *later = (iteration.count("long") for iteration in "".join(order).split("|"))
    assert (first, sum(later), max(later)) == (10, 20, 1)
