"""The fields that vLLM and SGLang add to OpenAI's APIs, and those that nobody knows."""

import json
import random
from importlib import metadata

import pytest
from transformers import AutoTokenizer

from longstride.hub import locate
from longstride.router.api.openai_chat import ChatBody
from longstride.router.limits import MAX_COUNTED_TOKENS
from tests.router.formats.scripted_model import CITY, TOOLS, ScriptedModel
from tests.router.harness import CONTEXT, HI, ScriptedScheduler, cuts, serving

MODEL = "HuggingFaceTB/SmolLM3-3B"
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
NO_THINKING = {"reasoning_effort": "none"}


@pytest.fixture(scope="module")
def model():
    tokenizer = AutoTokenizer.from_pretrained(locate(MODEL, None))
    scheduler = ScriptedScheduler(MODEL)
    scheduler.replica.vocab_size = len(tokenizer)
    with serving(MODEL, [scheduler]) as server:
        yield ScriptedModel(server, tokenizer)


def post(model, path, reply="Yes", status=200, **fields):
    """Send a request that gets `reply` a token at a time, and return the body or the chunks."""
    model.server.scheduler.runs = cuts(model.ids(reply))[1]
    prompt = {CHAT: {"messages": HI}, COMPLETIONS: {"prompt": "Hi there"}}.get(path, {})
    answer, text = model.server.http(path, prompt | fields)
    assert answer == status, text
    if text.startswith("data: "):
        return [json.loads(event[6:]) for event in text.split("\n\n")[:-2]]
    return json.loads(text)


def test_unknown_fields_are_listed_at_any_depth_and_known_ones_are_not():
    body = {
        "chat_id": 7,
        "user": "ann",
        "prompt_cache_options": {"ttl": "1h"},
        "use_beam_search": False,
        "bad_words": [],
        "stream_options": {"include_obfuscation": False, "colour": "red"},
        "messages": [{"role": "user", "content": [{"text": "Hi", "font": 1}], "mood": "good"}],
        "tools": [{"type": "function", "function": {"name": "f", "owner": "ann"}}],
    }
    spec = ChatBody.parse(json.dumps(body).encode()).call_spec()
    assert sorted(spec.ignored_fields) == [
        "chat_id",
        "messages.0.content.0.font",
        "messages.0.mood",
        "stream_options.colour",
        "tools.0.function.owner",
    ]
    assert spec.request.messages[0].content == "Hi"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"bad_words": ["no"]}, "bad_words"),
        ({"lora_path": "adapter"}, "lora_path"),
        ({"thinking_token_budget": 0}, "thinking_token_budget"),
        ({"length_penalty": 2}, "length_penalty"),
        ({"chat_template": "x"}, "chat_template"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"moderation": {"model": "any"}}, "moderation"),
        ({"reasoning_effort": "some"}, "reasoning_effort"),
        ({"structured_outputs": {"structural_tag": "x"}}, "structured_outputs.structural_tag"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice"),
        ({"guided_json": 5}, "json_schema"),
        ({"guided_regex": "a", "regex": "b"}, "guided_regex"),
        ({"guided_json": CITY, "structured_outputs": {"json": CITY}}, "response_format"),
        ({"guided_choice": ["a"], "response_format": {"type": "json_object"}}, "response_format"),
        ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
        ({"tool_choice": {"type": "allowed_tools"}}, "tool_choice.allowed_tools"),
        (
            {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"tools": TOOLS}}},
            "tool_choice",
        ),
        ({"messages": [*HI, {"role": "assistant", "prefix": True}]}, "messages.1.prefix"),
    ],
)
def test_a_field_that_cannot_be_followed_is_refused_by_name(model, fields, param):
    assert post(model, CHAT, status=400, **fields)["error"]["param"] == param


@pytest.mark.parametrize(
    ("fields", "good", "bad"),
    [
        ({"guided_json": CITY}, '{"city": "Oslo"}', "{}"),
        ({"json_schema": json.dumps(CITY)}, '{"city": "Oslo"}', "{}"),
        ({"structured_outputs": {"json": CITY}}, '{"city": "Oslo"}', "{}"),
        ({"structured_outputs": {"json_object": True}}, "{}", "[]"),
        ({"guided_regex": "a+"}, "aaa", "ab"),
        ({"structured_outputs": {"regex": "a+"}}, "aaa", "ab"),
        ({"ebnf": 'root ::= "a" | "b"'}, "b", "c"),
        ({"guided_grammar": 'start: "a" | "b"'}, "b", "c"),
        ({"guided_choice": ["a.c", "no"]}, "a.c", "abc"),
        ({"structured_outputs": {"choice": ["x", "<é #&~-\n\t|(\\>"]}}, "<é #&~-\n\t|(\\>", "xx"),
    ],
)
def test_each_spelling_of_structured_output_gives_a_grammar(model, fields, good, bad):
    post(model, COMPLETIONS, **fields)
    assert model.allows(good) and not model.allows(bad)


def test_allowed_tools_are_all_shown_and_only_some_may_be_called(model):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    post(model, CHAT, tools=TOOLS, tool_choice=choice, **NO_THINKING)
    call = '<tool_call>\n{"name": "%s", "arguments": %s}\n</tool_call>'
    assert "weather" in model.prompt() and model.allows(call % ("clock", "{}"))
    assert not model.allows(call % ("weather", '{"city": "Oslo"}'))


def test_token_ids_are_returned_where_vllm_puts_them(model):
    ids = model.ids("One two")
    reply = post(model, CHAT, "One two", return_token_ids=True, n=2)
    assert reply["prompt_token_ids"] == model.server.job.prompt
    assert [choice["token_ids"] for choice in reply["choices"]] == [ids, ids]

    first, *rest = post(model, CHAT, "One two", return_token_ids=True, stream=True)
    assert first["prompt_token_ids"] == model.server.job.prompt
    assert [token for chunk in rest for token in chunk["choices"][0]["token_ids"]] == ids
    assert not any("prompt_token_ids" in chunk for chunk in rest)

    batch = {"prompt": [[5, 6], [7]], "n": 2, "return_token_ids": True}
    choices = post(model, COMPLETIONS, **batch)["choices"]
    assert [choice["prompt_token_ids"] for choice in choices] == [[5, 6], [5, 6], [7], [7]]
    chunks = [chunk["choices"][0] for chunk in post(model, COMPLETIONS, stream=True, **batch)]
    prompts = [
        (each["index"], each["prompt_token_ids"]) for each in chunks if "prompt_token_ids" in each
    ]
    assert sorted(prompts) == [(0, [5, 6]), (1, [5, 6]), (2, [7]), (3, [7])]


def test_prompt_logprobs_are_keyed_by_token_id(model):
    (choice,) = post(model, COMPLETIONS, prompt=[5, 300, 70, 71], prompt_logprobs=1, logprobs=2)[
        "choices"
    ]
    first, best, other, _ = choice["prompt_logprobs"]
    assert first is None and list(best) == ["300"] and best["300"]["rank"] == 1
    assert {token: entry["rank"] for token, entry in other.items()} == {"70": None, "300": 1}
    assert other["70"]["logprob"] == pytest.approx(-0.07)
    assert other["70"]["decoded_token"] == model.tokenizer.decode([70])
    assert choice["logprobs"]["tokens"] == ["Yes", "<|im_end|>"]

    reply = post(model, CHAT, prompt_logprobs=0, n=2)
    scored = [int(token) for entry in reply["prompt_logprobs"][1:] for token in entry]
    assert scored == model.server.job.prompt[1:]


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({}, "a b. c"),
        ({"skip_special_tokens": False}, "a<|im_start|> b. c"),
        ({"include_stop_str_in_output": True}, "a b. c"),
        ({"skip_special_tokens": False, "no_stop_trim": True}, "a<|im_start|> b. c<|im_end|>"),
        ({"stop": ["b."]}, "a "),
        ({"stop": ["b."], "include_stop_str_in_output": True}, "a b."),
    ],
)
def test_special_tokens_and_stop_strings_can_stay_in_the_text(model, fields, text):
    assert post(model, COMPLETIONS, "a<|im_start|> b. c", **fields)["choices"][0]["text"] == text


@pytest.mark.parametrize(
    ("reasoning", "answer"), [("<think>\nHm 🙂.\n</think>\n", "Yes"), ("", "Yes")]
)
def test_reasoning_tokens_do_not_depend_on_the_rounds(model, reasoning, answer):
    server = model.server
    for runs in cuts(model.ids(reasoning + answer)):
        server.scheduler.runs = runs
        *_, last = server.chat(stream=True, stream_options={"include_usage": True})
        details = last.usage.completion_tokens_details
        assert details.reasoning_tokens == len(model.tokenizer.encode(reasoning))


def test_reasoning_can_be_cut_off_left_out_or_left_in_the_text(model):
    text = "<think>\nLet me see.\n</think>\nYes"
    usage = post(model, CHAT, text, max_tokens=4)["usage"]
    assert usage["completion_tokens_details"]["reasoning_tokens"] == 4
    for fields, content in (
        ({"include_reasoning": False}, "Yes"),
        ({"separate_reasoning": False}, text),
    ):
        message = post(model, CHAT, text, **fields)["choices"][0]["message"]
        assert message == {"role": "assistant", "content": content}


def test_the_template_gets_its_options(model):
    post(model, CHAT, **NO_THINKING)
    assert "/no_think" in model.prompt()
    messages = [*HI, {"role": "assistant", "content": "Well"}]
    post(model, CHAT, messages=messages, continue_final_message=True, add_generation_prompt=False)
    assert model.prompt().endswith("Well")
    post(model, CHAT, add_generation_prompt=False)
    assert model.prompt().endswith("Hi<|im_end|>\n")
    body = ChatBody.parse(json.dumps({"messages": HI, "verbosity": "low"}).encode())
    assert json.loads(body.request().chat_template_kwargs) == {"verbosity": "low"}


@pytest.mark.parametrize(
    ("reasoning", "effort"),
    [({"effort": "low"}, "low"), ({"enabled": False}, "none"), ({"enabled": True}, "medium")],
)
def test_a_reasoning_object_gives_the_effort(reasoning, effort):
    body = ChatBody.parse(json.dumps({"messages": HI, "reasoning": reasoning}).encode())
    assert body.request().reasoning_effort == effort


def test_a_servers_seed_fixes_those_of_requests_whatever_else_draws():
    expected = random.Random(5)
    with serving(random_seed=5) as server:
        server.say("Hi")
        for _ in range(2):
            server.chat()
            assert server.job.seed == expected.getrandbits(64)
            random.random()


def test_priority_and_the_request_id_reach_the_scheduler(model):
    reply = post(model, CHAT, priority=-3, request_id="job-7")
    assert (model.server.job.priority, model.server.job.request_id) == (-3, "job-7")
    assert reply["id"] == "chatcmpl-job-7"


def test_tokenize_gives_the_tokens_of_the_same_call_and_runs_nothing(model):
    fields = {"messages": HI, "tools": TOOLS, **NO_THINKING}
    post(model, CHAT, **fields)
    ids, num_jobs = list(model.server.job.prompt), len(model.server.scheduler.jobs)
    assert post(model, "/tokenize", return_token_strs=True, **fields) == {
        "count": len(ids),
        "max_model_len": CONTEXT,
        "tokens": ids,
        "token_strs": model.tokenizer.convert_ids_to_tokens(ids),
    }
    assert post(model, "/detokenize", tokens=ids) == {"prompt": model.prompt()}
    assert len(model.server.scheduler.jobs) == num_jobs


@pytest.mark.parametrize("text", ["", "Grüß 🙂<|im_end|>", " a" * 3 * CONTEXT], ids=range(3))
def test_text_of_any_length_is_tokenized_and_comes_back(model, text):
    tokens = post(model, "/tokenize", prompt=text)["tokens"]
    assert tokens == model.tokenizer.encode(text)
    assert post(model, "/detokenize", tokens=tokens) == {"prompt": text}


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        ("/tokenize", {}, "or messages"),
        ("/tokenize", {"prompt": "a", "messages": HI}, "not both"),
        ("/tokenize", {"prompt": " a" * (MAX_COUNTED_TOKENS + 1)}, f"length is {CONTEXT} tokens"),
        ("/detokenize", {"tokens": ["a"]}, "tokens must"),
        ("/detokenize", {"tokens": [-1]}, "outside the vocabulary"),
    ],
    ids=range(5),
)
def test_bad_tokenizer_requests(model, path, fields, words):
    assert words in post(model, path, status=400, **fields)["error"]["message"]


def test_version(model):
    assert json.loads(model.server.http("/version")[1]) == {
        "version": metadata.version("longstride")
    }
