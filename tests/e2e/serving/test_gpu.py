"""The four services on a GPU. Each test has one launch, so that tests can run in parallel."""

import json
import re

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import longstride
from tests.support.engine_reference import prompt as random_prompt
from tests.support.hybrid_models import write_hybrid
from tests.support.serving_probes import (
    BFLOAT16_NEAR_TIE,
    FLOAT32_NEAR_TIE,
    GREEDY,
    SMOL,
    at_once,
    chat_prompt,
    kill_in_mid_stream,
    metrics,
    shortfalls,
    tokens_per_round,
)
from tests.support.tiny_models import write_tokenizer
from tests.support.updatable_pair import TREES

pytestmark = pytest.mark.gpu

SMALL = {"device": "cuda", "kv_tokens": 8192, "max_running_requests": 16, "max_batch_tokens": 256}
CODE = "def mean(values):\n    total = sum(values)\n    return total / len(values)\n"
QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that reverses a linked list.",
    f"Rename `values` to `numbers`:\n\n{CODE}",
    "Tell me a story about a lighthouse keeper.",
    "List the planets, with one fact about each.",
    "Sum this up:\n" + " ".join(f"On day {day} we walked {3 * day} miles." for day in range(40)),
]
SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "blue"]}, "sure": {"type": "boolean"}},
    "required": ["colour", "sure"],
    "additionalProperties": False,
}


def test_real_weights_in_bfloat16_through_cuda_ipc():
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    prompts = [chat_prompt(tokenizer, question) for question in QUESTIONS]
    greedy = [(p, GREEDY | {"max_tokens": 64 + 7 * i}) for i, p in enumerate(prompts)]
    greedy += [
        (prompts[0], GREEDY | {"max_tokens": 40, "speculation": False}),
        (prompts[1], GREEDY | {"max_tokens": 40, "logprobs": 3, "prompt_logprobs": 1}),
        (prompts[2], GREEDY | {"max_tokens": 40, "prediction": CODE}),
    ]
    sampling = {"temperature": 0.8, "seed": 1, "max_tokens": 48, "ignore_eos": True}
    others = [
        (prompts[3], sampling),
        (prompts[4], sampling | {"top_k": 40, "top_p": 0.9, "frequency_penalty": 0.5}),
        (prompts[0], {"temperature": 0, "max_tokens": 100, "json_schema": SCHEMA}),
    ]
    settings = SMALL | {"dtype": "bfloat16", "link": "cuda-ipc", "max_model_len": 2048}
    settings |= {"speculative_num_draft_tokens": 32}
    with longstride.launch(SMOL, draft=SMOL, **settings) as client:
        alone = [at_once(client, [request])[0] for request in [*greedy[:3], others[0]]]
        *batched, sampled, filtered, structured = at_once(client, greedy + others)
        before = metrics(client)
        interrupted = kill_in_mid_stream(
            client, "draft-worker", prompts[3], max_tokens=400, **GREEDY
        )
        (later,) = at_once(client, greedy[:1])

    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).to(SMALL["device"])
    asked = [prompt for prompt, _ in greedy + greedy[:3]] + [prompts[3], prompts[0]]
    answered = zip(asked, [*batched, *alone[:3], interrupted, later], strict=True)
    gaps = torch.cat([shortfalls(model, prompt, result.token_ids) for prompt, result in answered])
    print(f"{len(gaps)} tokens, {(gaps > 0).sum()} not the top choice, by at most {gaps.max():.3f}")
    print("tokens a round:", [round(tokens_per_round(result), 2) for result in alone + batched])
    assert gaps.max() < BFLOAT16_NEAR_TIE
    assert (gaps == 0).float().mean() > 0.95

    for (_, options), result in zip(greedy + others, [*batched, sampled, filtered], strict=False):
        assert len(result.token_ids) == options["max_tokens"]
    assert json.loads(structured.text).keys() == SCHEMA["properties"].keys()
    assert [score.token_id for score in batched[7].logprobs] == batched[7].token_ids
    assert len(batched[7].prompt_logprobs) == len(prompts[1]) - 1

    # The model drafts for itself, four steps deep.
    assert tokens_per_round(*alone[:3]) > 3.5
    assert tokens_per_round(alone[3]) > 3.5
    assert tokens_per_round(*batched[:6]) > 2.5
    assert (before["link cuda-ipc"], before["draft_faults_total"]) == (1, 0)

    assert len(interrupted.token_ids) == 400 and tokens_per_round(interrupted) < 3


def test_a_draft_head_through_the_grpc_link(tiny_checkpoints):
    folder, model = tiny_checkpoints
    prompts = [list(range(3 + i, 20 + 9 * i)) for i in range(5)]
    settings = {"device": SMALL["device"], "dtype": "float32", "link": "grpc", "kv_tokens": 1024}
    settings |= {"max_running_requests": 8, "max_batch_tokens": 64}
    settings |= {"speculative_num_draft_tokens": 16}
    with longstride.launch(folder / "target", draft=str(folder / "dflash"), **settings) as client:
        results = at_once(client, [(prompt, GREEDY | {"max_tokens": 40}) for prompt in prompts])
        options = GREEDY | {"max_tokens": 40, "prediction": results[0].text}
        (predicted,) = at_once(client, [(prompts[0], options)])
        exported = metrics(client)
    for prompt, result in zip([*prompts, prompts[0]], [*results, predicted], strict=True):
        assert shortfalls(model, prompt, result.token_ids).max() < FLOAT32_NEAR_TIE
        assert result.usage.speculation.drafted > 0
    assert tokens_per_round(predicted) > 2
    assert (exported["link grpc"], exported["draft_faults_total"]) == (1, 0)


def test_default_settings_through_cuda_ipc(tiny_checkpoints):
    """The scheduler varies the draft depth, and skips the drafter in streaks of plain rounds."""
    folder, model = tiny_checkpoints
    prompts = [list(range(3 + i, 20 + 9 * i)) for i in range(3)]
    settings = SMALL | {"dtype": "float32", "link": "cuda-ipc", "draft": str(folder / "dflash")}
    options = GREEDY | {"max_tokens": 300}
    with longstride.launch(folder / "target", **settings) as client:
        results = at_once(client, [(prompt, options) for prompt in prompts])
        (plain,) = at_once(client, [(prompts[0], options | {"speculation": False})])
        (predicted,) = at_once(client, [(prompts[0], options | {"prediction": plain.text})])
        exported = metrics(client)
    for prompt, result in zip(prompts + prompts[:1] * 2, [*results, plain, predicted], strict=True):
        assert shortfalls(model, prompt, result.token_ids).max() < FLOAT32_NEAR_TIE
    assert tokens_per_round(predicted) > 2
    assert (exported["link cuda-ipc"], exported["draft_faults_total"]) == (1, 0)


def test_a_hybrid_in_bfloat16_with_its_own_head_through_cuda_ipc(tmp_path):
    """Rounding changes a few of a random model's choices. A wrong state would change most."""
    model = write_hybrid(tmp_path, mtp=True)
    write_tokenizer(tmp_path)
    prompts, options = (
        [random_prompt(seed, 75 + 9 * seed) for seed in range(4)],
        GREEDY | {"max_tokens": 150},
    )
    settings = {"device": "cuda", "dtype": "bfloat16", "link": "cuda-ipc", "kv_tokens": 2048}
    settings |= {"max_running_requests": 8, "max_batch_tokens": 64}
    with longstride.launch(tmp_path, **TREES | settings) as client:
        firsts = at_once(client, [(tokens, options) for tokens in prompts])
        turns = [[*p, *first.token_ids, 5, 6] for p, first in zip(prompts, firsts, strict=True)]
        seconds = at_once(client, [(tokens, options) for tokens in turns])
        (plain,) = at_once(client, [(prompts[0], options | {"speculation": False})])
        (shaped,) = at_once(client, [(prompts[1], {"regex": "[H-W]{30}", "max_tokens": 40})])
        exported = metrics(client)

    answered = zip([*prompts, *turns, prompts[0]], [*firsts, *seconds, plain], strict=True)
    gaps = torch.cat([shortfalls(model, tokens, reply.token_ids) for tokens, reply in answered])
    assert gaps.mean() < 0.05 and (gaps == 0).float().mean() > 0.8
    for tokens, second in zip(prompts, seconds, strict=True):
        assert second.usage.cached_tokens > len(tokens)
    assert min(tokens_per_round(*firsts), tokens_per_round(*seconds)) > 1.08
    assert plain.usage.cached_tokens == 64 and re.fullmatch("[H-W]{30}", shaped.text)
    assert (exported["link cuda-ipc"], exported["draft_faults_total"]) == (1, 0)
