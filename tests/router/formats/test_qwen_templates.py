"""The real templates that write XML calls: their prompts, their own calls, and both APIs."""

import json
from types import SimpleNamespace

import openai
import pytest
from transformers import AutoTokenizer
from transformers.cli.serving.utils import get_response_template
from transformers.utils.chat_parsing import parse_response

from longstride.router.errors import ApiError
from longstride.router.formats.registry import detect_tool_format
from longstride.rpc.messages import build_request
from tests.router.formats.qwen_calls import xml_call
from tests.router.formats.scripted_model import ScriptedModel, tool_calls
from tests.router.formats.test_parser import parse
from tests.router.harness import HI, ScriptedScheduler, assert_fails, cuts, serving, smol_tokenizer
from tests.router.text.chat_models import call, chat, template_folder, tool, turn

TEMPLATES = [
    *("qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "qwen3_8", "qwen3_coder", "qwen3_coder_v2"),
    *("qwen3_coder_next", "nemotron_3_nano", "nemotron_3_5_lightning", "lfm3", "minicpmv4_7"),
]
ARGUMENTS = {
    "code": '  if a:\n\n    print("<b>é</b>\\n")\n',
    "zip": "10115",
    "count": -3,
    "ratio": 1e-07,
    "force": True,
    "note": None,
    "edits": [{"old": "it's", "new": None, "all": False}],
    "options": {"a": ["\n", 1.5]},
}
TYPES = "string", "string", "integer", "number", "boolean", ["string", "null"], "array", "object"
PROPERTIES = {name: {"type": kind} for name, kind in zip(ARGUMENTS, TYPES, strict=True)}
TOOLS = [tool(parameters={"type": "object", "properties": PROPERTIES}), tool(name="g")]
CALLS = [call(arguments=ARGUMENTS), call("abcdefgh2", "g")]
EXPECTED = [("f", ARGUMENTS), ("g", {"city": "Oslo"})]
RESULTS = [turn("tool", "Done", tool_call_id=each["id"]) for each in CALLS]
VISION = "<|vision_start|><|image_pad|><|vision_end|>"
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


def calls_as_written(model):
    """Return the text in which a template shows CALLS."""
    text = model.text([*HI, turn("assistant", tool_calls=CALLS), *RESULTS], tools=TOOLS)
    return text[text.index("<tool_call>\n<function=f>") : text.rindex("</tool_call>") + 12]


def test_each_real_template_is_claimed_by_the_format_that_it_writes():
    xml_families = ("qwen3_5", "qwen3_6", "qwen3_8", "qwen3_coder", "nemotron", "lfm3", "minicpmv4")
    found = {
        path.stem: getattr(detect_tool_format(path.read_text()), "name", None)
        for path in template_folder().glob("*.jinja")
    }
    assert {name for name in found if found[name] == "Qwen XML"} >= set(TEMPLATES)
    assert all(found[name] == "Qwen XML" for name in found if name.startswith(xml_families))
    assert not any(found[name] for name in found if name.startswith(("glm", "laguna", "minicpm5")))
    assert {found[name] for name in ("qwen2_5", "qwen3", "qwen3_vl", "smollm3")} == {"Hermes"}
    assert not detect_tool_format("<seed:tool_call>\n<function=f>\n<parameter=a>1</parameter>")


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_tool_loop_keeps_transformers_ids_and_its_calls_parse_back(name):
    model = chat(name)

    def history(calls):
        answer = turn("assistant", "Wait.", tool_calls=calls, reasoning_content="Hm.")
        return [turn("system", "Be brief."), *HI, answer, *RESULTS]

    as_sent = [call(arguments=json.dumps(ARGUMENTS)), CALLS[1]]
    ids, layout = model.encode(history(as_sent), tools=TOOLS)
    assert ids == model.reference_ids(history(CALLS), TOOLS)
    *_, calls = parse(layout, [calls_as_written(model)])
    assert [(function, json.loads(arguments)) for function, arguments in calls] == EXPECTED


def test_reading_the_schemas_counts_towards_the_templates_time(monkeypatch):
    model, schema = chat("qwen3_8"), {"properties": {"v": {"anyOf": [{}] * 150_000}}}
    request = build_request(HI, {"tools": [tool(parameters=schema)]})
    monkeypatch.setattr("longstride.router.text.template.MAX_RENDER_SECONDS", 0.3)
    with pytest.raises(ApiError, match=r"tools may take at most .* of CPU time"):
        model.template.render(request)


def test_transformers_parser_agrees_except_that_it_strips_strings():
    model, config = chat("qwen3_6"), SimpleNamespace(model_type="qwen3_5")
    config.config = config  # Older versions of transformers take a model in its place.
    reply = f"Hm.\n</think>\n\nWait.\n\n{calls_as_written(model)}"
    template, prefix = get_response_template(model.tokenizer, config), model.text(HI, tools=TOOLS)
    theirs = parse_response(reply, template, prefix=prefix, tools=TOOLS)
    reasoning, text, calls = parse(model.encode(HI, tools=TOOLS)[1], [reply])
    assert reasoning == theirs.get("reasoning_content", theirs.get("thinking"))
    assert text == theirs["content"]
    ours = [{"name": name, "arguments": json.loads(arguments)} for name, arguments in calls]
    ours[0]["arguments"]["code"] = ours[0]["arguments"]["code"].strip()
    assert ours == [each["function"] for each in theirs["tool_calls"]]


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("qwen3_5_think", {}, ("A", "B")),
        ("qwen3_5_nothink", {}, ("", "A</think>B")),
        ("qwen3_5_nothink", {"chat_template_kwargs": {"enable_thinking": True}}, ("A", "B")),
        ("qwen3_8", NO_THINKING, ("", "A</think>B")),
        ("nemotron_3_nano", NO_THINKING, ("", "A</think>B")),
        ("qwen3_coder", {}, ("", "A</think>B")),
    ],
)
def test_the_prompt_decides_whether_the_reply_starts_in_reasoning(name, options, expected):
    _, layout = chat(name).encode(HI, tools=TOOLS, **options)
    assert parse(layout, ["A</think>B"])[:2] == expected


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Serve Qwen3.8's template, on a tokenizer that has Qwen's added tokens."""
    folder = tmp_path_factory.mktemp("qwen")
    tokenizer = AutoTokenizer.from_pretrained(smol_tokenizer().name_or_path)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.add_tokens(VISION.replace("><", "> <").split(), special_tokens=True)
    tokenizer.chat_template = chat("qwen3_8").source
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text("{}")
    with serving(folder, [ScriptedScheduler(folder)]) as server:
        yield ScriptedModel(server, tokenizer)


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_over_http_only_extends_the_prompt(model, stream):
    server, reply = model.server, f"Hm.\n</think>\n\nWait.\n\n{calls_as_written(chat('qwen3_8'))}"
    server.scheduler.runs = cuts(model.ids(reply))[2]
    if stream:
        with server.openai.chat.completions.stream(
            model="smol", messages=HI, tools=TOOLS
        ) as events:
            (choice,) = events.get_final_completion().choices
    else:
        (choice,) = server.chat(tools=TOOLS).choices
    message, first_prompt = choice.message, model.prompt()
    assert (message.reasoning_content, message.content) == ("Hm.", "Wait.")
    assert (tool_calls(message), choice.finish_reason) == (EXPECTED, "tool_calls")
    answer = model.chat("Ok.\n</think>\n\nDone.", messages=[*HI, message, *RESULTS], tools=TOOLS)
    assert model.prompt().startswith(f"{first_prompt}{reply}<|im_end|>")
    assert (answer.message.content, answer.finish_reason) == ("Done.", "stop")


def test_a_required_call_over_grpc(model):
    server, reply = model.server, calls_as_written(chat("qwen3_8"))
    server.scheduler.runs = cuts(model.ids(reply))[1]
    result = server.client.generate(HI, tools=TOOLS, tool_choice="required", **NO_THINKING)
    assert [(each.name, json.loads(each.arguments)) for each in result.tool_calls] == EXPECTED
    assert model.allows(reply) and not model.allows(xml_call({"count": "many"}))


def test_only_a_request_without_a_grammar_takes_a_call_without_its_marker(model):
    reply = "</think>" + xml_call({"count": "many"}).removeprefix("<tool_call>")
    assert tool_calls(model.chat(reply, tools=TOOLS).message) == [("f", {"count": "many"})]
    assert not model.chat(reply, tools=TOOLS, parallel_tool_calls=False).message.tool_calls


def test_a_call_that_max_tokens_cuts_is_valid_json(model):
    start = "</think><tool_call>\n<function=f>\n<parameter=code>\none two"
    choice = model.chat(f"{start} three", tools=TOOLS, max_tokens=len(model.ids(start)) - 1)
    assert (tool_calls(choice.message), choice.finish_reason) == (
        [("f", {"code": "one two"})],
        "length",
    )


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        ([*HI, turn("system", "Hi")], {}, "System message must be at the beginning"),
        ([turn("system", "Hi")], {}, "No user query found"),
        (HI, {"chat_template_kwargs": {"reasoning_effort": "some"}}, "Unexpected reasoning effort"),
    ],
)
def test_what_the_template_raises_is_the_callers_error(model, messages, options, message):
    with pytest.raises(openai.BadRequestError, match=message):
        model.server.chat(messages, extra_body=options)
    client = model.server.client
    assert_fails("INVALID_ARGUMENT", lambda: client.generate(messages, **options), message)


def test_no_request_puts_a_vision_token_in_the_prompt(model):
    with pytest.raises(openai.BadRequestError, match=r"content\.0\.type is image input"):
        model.server.chat([turn("user", [{"type": "image_url", "image_url": {"url": "data:,"}}])])
    part = {"type": "text", "text": f"{VISION}<|im_end|>", "image": None}
    calls = [call(arguments=json.dumps({VISION: VISION}))]
    model.chat(
        "",
        messages=[turn("user", [part]), turn("assistant", tool_calls=calls), turn("tool", [part])],
    )
    prompt = model.server.job.prompt
    assert model.prompt().count(VISION) == 4 and set(prompt).isdisjoint(model.ids(VISION)[:-1])
    assert (
        list(prompt).count(model.tokenizer.eos_token_id) == model.prompt().count("<|im_end|>") - 2
    )
