"""Tool calls, reasoning and grammars work through the official OpenAI client."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import openai
import pydantic
import pytest
from transformers import AutoTokenizer

from longstride.hub import locate
from longstride.router.structured.compiler import Compiler
from longstride.rpc.metrics import REGISTRY
from tests.router.formats.scripted_model import TOOLS, ScriptedModel, tool_calls
from tests.router.harness import HI, MODEL, cuts, serving, smol_tokenizer, wait_for
from tests.support.paths import TEMPLATES

STRICT_TOOLS = [{"type": "function", "function": {**TOOLS[0]["function"], "strict": True}}]
WEATHER = '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich 🏔"}}\n</tool_call>'
CLOCK = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
WRONG_KEY = WEATHER.replace("city", "town")
REFERENCE_CHAIN = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(5000)} | {"5000": {}}
LLAMA_WEATHER = '{"name": "weather", "parameters": {"city": "Oslo"}}'


@pytest.fixture(scope="module", params=["markers are text", "markers are tokens"])
def hermes(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    shutil.copy(locate(MODEL, None) / "config.json", folder)
    tokenizer = AutoTokenizer.from_pretrained(locate(MODEL, None))
    if request.param == "markers are tokens":
        tokenizer.add_tokens(["<think>", "</think>"])
        tokenizer.add_tokens(["<tool_call>", "</tool_call>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    with serving(folder, chat_template=str(TEMPLATES / "hermes.jinja")) as server:
        yield ScriptedModel(server, tokenizer)


@pytest.fixture(scope="module")
def llama():
    with serving(chat_template=str(TEMPLATES / "llama.jinja")) as server:
        yield ScriptedModel(server, smol_tokenizer())


def test_reasoning_and_parallel_calls_stream_alike_at_every_cut(hermes):
    server = hermes.server
    ids = hermes.ids(f"<think>\nBoth.\n</think>\n\nSure.\n{WEATHER}\n{CLOCK}")
    for server.scheduler.runs in cuts(ids):
        with server.openai.chat.completions.stream(
            model="smol", messages=HI, tools=TOOLS
        ) as stream:
            choice = stream.get_final_completion().choices[0]
        assert (choice.message.reasoning_content, choice.message.content) == ("Both.", "Sure.")
        assert tool_calls(choice.message) == [("weather", {"city": "Zürich 🏔"}), ("clock", {})]
        assert choice.finish_reason == "tool_calls"
        assert len({call.id for call in choice.message.tool_calls}) == 2


def test_arguments_stream_before_the_call_ends(hermes):
    hermes.server.scheduler.runs = cuts(hermes.ids(WEATHER))[1]
    chunks = hermes.server.chat(tools=TOOLS, stream=True)
    parts = [part for chunk in chunks for part in chunk.choices[0].delta.tool_calls or ()]
    assert len(parts) > 4
    assert [part.function.name for part in parts if part.id] == ["weather"]


def test_a_tool_loop_only_extends_the_prompt(hermes):
    messages, known = [*HI], []
    for reply in (WEATHER, f"{CLOCK}\n{WEATHER}", "Sunny."):
        message = hermes.chat(reply, messages=messages, tools=TOOLS).message
        assert hermes.server.job.prompt[: len(known)] == known
        assert not hermes.server.job.grammar
        known = [*hermes.server.job.prompt, *hermes.ids(reply)]
        messages.append(message)
        for call in message.tool_calls or ():
            assert message.content is None
            messages.append({"role": "tool", "tool_call_id": call.id, "content": "fine"})
    assert (message.content, message.tool_calls) == ("Sunny.", None)


def test_the_python_client_runs_a_tool_loop(hermes):
    server = hermes.server
    server.scheduler.runs = cuts(hermes.ids(f"<think>Hm</think>{WEATHER}"))[1]
    result = server.client.generate(HI, tools=TOOLS)
    assert (result.reasoning_content, result.text, result.finish_reason) == ("Hm", "", "tool_calls")
    server.client.generate([*HI, {"role": "assistant", "tool_calls": result.tool_calls}])
    assert WEATHER in hermes.prompt()


def test_a_call_cut_by_the_length_limit_says_so(hermes):
    choice = hermes.chat(WEATHER, tools=TOOLS, max_tokens=len(hermes.ids(WEATHER)) - 10)
    assert choice.finish_reason == "length"


@pytest.mark.parametrize(
    ("options", "allowed", "refused"),
    [
        (
            {"tools": TOOLS, "tool_choice": "required"},
            [WEATHER, f"{CLOCK}\n{WEATHER}", f"<think>\nA < b\n</think>\n\n{CLOCK}"],
            ["", "Hello", WRONG_KEY, "<think>A</think>Hello", CLOCK.replace("{}", '{"a": 1}')],
        ),
        (
            {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "clock"}}},
            [CLOCK],
            [WEATHER, f"{CLOCK}\n{CLOCK}"],
        ),
        (
            {"tools": TOOLS, "parallel_tool_calls": False},
            ["Hello <b>", WEATHER, f"Sure.\n{CLOCK}", f"<think>A</think>\n\n{CLOCK}"],
            [f"{CLOCK}\n{CLOCK}", f"<think>A</think>\n\n{CLOCK}\n{CLOCK}"],
        ),
        (
            {"tools": STRICT_TOOLS},
            ["Hello", f"Sure.\n{WEATHER}\n{WEATHER}"],
            [WRONG_KEY, f"Sure. {CLOCK}"],
        ),
        (
            {"tools": TOOLS, "response_format": {"type": "json_object"}},
            [WEATHER, '{"a": 1}'],
            ["Hello"],
        ),
        (
            {"response_format": {"type": "json_object"}},
            ['{"a":[1,2]}', json.dumps({"a": {"b": [1]}}, indent=4), "<think>A</think>\n\n{}"],
            ["[]", "{" + " " * 40 + "}", "{" + "\n" * 40 + "}", "{}\n\n\n", "<think>A"],
        ),
        (
            {"extra_body": {"regex": r"a/\d{2}", "chat_template_kwargs": {"thinking": "off"}}},
            ["a/12"],
            ["a/1", "<think>A</think>a/12", "\na/12"],
        ),
        (
            {"extra_body": {"regex": "yes|no", "chat_template_kwargs": {"thinking": "begun"}}},
            ["Any\nthing\n</think>\n\nyes", "</think>no"],
            ["A</think>maybe"],
        ),
        ({"extra_body": {"grammar": 'start: "a"+ B\nB: /[0-9]/'}}, ["aaa1"], ["1"]),
        ({"extra_body": {"grammar": 'root ::= "a" [0-9]+'}}, ["a12"], ["a"]),
    ],
    ids=range(10),
)
def test_what_a_grammar_allows(hermes, options, allowed, refused):
    hermes.chat("", **options)
    may_think = "<think>" in hermes.tokenizer.get_added_vocab() or hermes.allows("Hello <b>")
    expected = [text for text in allowed if may_think or not text.startswith("<think>")]
    assert [text for text in allowed + refused if hermes.allows(text)] == expected


def test_a_grammar_starts_where_reasoning_that_the_prompt_opened_ends(hermes):
    class Answer(pydantic.BaseModel):
        value: int

    hermes.server.scheduler.runs = [hermes.ids('Easy.\n</think>\n\n{"value": 4}')]
    completion = hermes.server.openai.chat.completions.parse(
        model="smol",
        messages=HI,
        response_format=Answer,
        extra_body={"chat_template_kwargs": {"thinking": "begun"}},
    )
    message = completion.choices[0].message
    assert (message.reasoning_content, message.parsed) == ("Easy.", Answer(value=4))
    end = hermes.tokenizer.get_added_vocab().get("</think>", 0)
    assert hermes.server.job.grammar_start_token == end
    assert hermes.allows('A</think>{"value": 4}')
    assert not hermes.allows('A</think>{"value": "4"}')


def test_tool_choice_none_hides_the_tools(hermes):
    assert hermes.chat("No.", tools=TOOLS, tool_choice="none").message.content == "No."
    assert "weather" not in hermes.prompt()


def test_llama_calls(llama):
    choice = llama.chat(f"{LLAMA_WEATHER}; {LLAMA_WEATHER}", tools=TOOLS, tool_choice="required")
    assert tool_calls(choice.message) == [("weather", {"city": "Oslo"})] * 2
    assert llama.allows(f"{LLAMA_WEATHER}; {LLAMA_WEATHER}")
    assert not llama.allows("Hello")
    llama.chat("Sunny.", messages=[*HI, choice.message], tools=STRICT_TOOLS)
    assert llama.prompt().count(LLAMA_WEATHER) == 2
    assert llama.allows("Hello") and llama.allows(LLAMA_WEATHER)
    assert not llama.allows(LLAMA_WEATHER.replace("city", "town"))


def test_a_schema_keeps_its_references_and_cannot_unbound_whitespace(llama):
    schema = {
        "$defs": {"n": {"type": "integer"}},
        "type": "array",
        "items": {"$ref": "#/$defs/n"},
        "x-guidance": {"whitespace_pattern": " *"},
    }
    llama.chat("", **json_schema(schema))
    assert llama.allows("[1, 2]")
    assert not llama.allows('["1"]') and not llama.allows("[1,     2]")


@pytest.mark.parametrize("number", ["1234567890123456789", "0.12345678901234567890123"])
def test_a_number_reaches_the_grammar_with_all_its_digits(llama, number):
    body = json.dumps({"messages": HI, **json_schema({"enum": ["N"]})}).replace('"N"', number)
    llama.server.say("")
    assert llama.server.http("/v1/chat/completions", body.encode())[0] == 200
    assert llama.allows(number)
    assert not llama.allows(str(type(json.loads(number))(float(number))))


def json_schema(schema):
    form = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    return {"response_format": form}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (json_schema({"type": "colour"}), "json_schema cannot be compiled"),
        (json_schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (json_schema({"$ref": "#/nowhere"}), "nowhere"),
        (json_schema({"type": "integer", "minimum": 2, "maximum": 1}), "cannot be compiled"),
        (json_schema({"enum": list(range(99_999))}), "json_schema may have at most"),
        (json_schema(json.loads('{"items":' * 150 + "{}" + "}" * 150)), "recursion"),
        (json_schema({"$ref": "#/$defs/0", "$defs": REFERENCE_CHAIN}), "too deeply nested"),
        ({"extra_body": {"regex": "a?" * 30_000}}, "too complex"),
        ({"extra_body": {"regex": "("}}, "regex cannot be compiled"),
        ({"extra_body": {"regex": "(" * 9999 + ")" * 9999}}, "regex cannot be compiled"),
        ({"extra_body": {"grammar": "start: missing"}}, "grammar cannot be compiled"),
        ({"extra_body": {"grammar": "start: " + "(" * 9999}}, "grammar cannot be compiled"),
        ({"extra_body": {"grammar": ""}}, "grammar "),
        ({"extra_body": {"grammar": "root ::= ("}}, "grammar is not valid"),
        ({"extra_body": {"regex": "a"}, **json_schema({})}, "one of"),
        ({"extra_body": {"regex": "a", "min_tokens": 5}}, "min_tokens"),
        ({"tools": TOOLS * 2}, "twice"),
        ({"tools": [{"type": "function", "function": {"name": 'a"b'}}]}, "need names"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "'x'"),
    ],
    ids=range(20),
)
def test_bad_formats_and_tools_are_refused(llama, options, message):
    with pytest.raises(openai.BadRequestError, match=message):
        llama.chat("", **options)


def test_slow_grammars_delay_no_other_request(llama, monkeypatch):
    release, ask = Event(), Compiler._compile_in_fork
    monkeypatch.setattr(Compiler, "_compile_in_fork", lambda *args: release.wait(60) and ask(*args))
    llama.server.say("a")
    with ThreadPoolExecutor(40) as pool:
        slow = [pool.submit(llama.server.client.generate, "a", regex=f"a|{n}") for n in range(40)]
        try:
            wait_for(lambda: REGISTRY.get_sample_value("longstride_open_requests") == 40)
            assert llama.server.client.generate("a", timeout=30).text == "a"
        finally:
            release.set()
        assert {future.result().text for future in slow} == {"a"}
