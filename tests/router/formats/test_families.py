"""Each served family's real templates: their calls parse back, and the grammars allow them."""

import json
import re
from dataclasses import replace
from functools import cache

import pytest
from transformers.utils.chat_template_utils import _compile_jinja_template

from longstride.router.formats.registry import all_markers, detect_tool_format
from longstride.router.text.shipped_templates import SHIPPED_TEMPLATES
from longstride.rpc.messages import build_request
from tests.router.formats.test_parser import parse
from tests.router.harness import cuts
from tests.router.structured import grammar_probe
from tests.router.text.chat_models import call, chat, template_folder, tool, turn

# By the format that they write. "mistral-common" generates the template of a tokenizer's version.
FAMILIES = {
    "Hermes": [
        *("qwen2_5", "qwen2_5_v2", "qwen3", "qwen3_v2", "qwen3_instruct_2507"),
        *("qwen3_thinking_2507", "chatml_tools"),
    ],
    "Qwen XML": ["qwen3_5_think", "qwen3_6", "qwen3_8", "qwen3_coder", "qwen3_coder_next"],
    "Llama 3": ["llama3_1", "llama3_2", "llama3_tools"],
    "Mistral list": ["mistral_7b_v0_3", "mistral_nemo", "mistral-common v3", "mistral-common v7"],
    "Mistral": ["mistral-common v11", "mistral-common v13", "mistral_medium_3_5"],
    "DeepSeek V3": ["deepseek_r1_distill", "deepseek_r1_distill_v2", "deepseekv3", "deepseekv3_v2"],
    "DeepSeek V3.1": ["deepseekv3_v5", "deepseekv3_v6"],
}
FORMAT_OF = {name: kind for kind, names in FAMILIES.items() for name in names}
# One template of each way of writing calls.
DISTINCT = [names[0] for names in FAMILIES.values()] + ["mistral_nemo", "mistral-common v13"]
END_OF_TURN = re.compile(r"<\|im_end\|>|<\|eot_id\|>|</s>|<.end▁of▁sentence.>")

HI = turn("user", "Hi")
ARGUMENTS = {"code": 'if a:\n    print("<b>é</b>]}", `x`)', "count": -3, "tags": ["[", {"a": None}]}
TYPES = {"code": {"type": "string"}, "count": {"type": "integer"}, "tags": {"type": "array"}}
SCHEMA = {"type": "object", "properties": TYPES, "required": ["code"]}
# One name starts with the other.
FIRST, SECOND = ("fs/run", ARGUMENTS), ("fs/run.it-2", {"city": "Oslo"})
TOOLS = [tool(name=FIRST[0], parameters=SCHEMA), tool(name=SECOND[0])]
STRICT = [tool(name=FIRST[0], parameters=SCHEMA, strict=True), TOOLS[1]]


@cache
def source(name):
    if name in SHIPPED_TEMPLATES:
        return SHIPPED_TEMPLATES[name].read_text()
    if not name.startswith("mistral-common"):
        return (template_folder() / f"{name}.jinja").read_text()
    generator = pytest.importorskip("mistral_common.integrations.chat_templates.template_generator")
    version = generator.TokenizerVersion(name.split()[1])
    config = generator.TemplateConfig(version=version, thinking_support=version.value == "v13")
    return generator.build_chat_template(config)


def as_written(name, *calls):
    """Return the reply in which the template makes `calls`."""
    kind, content = FORMAT_OF[name], None if "distill" in name else ""
    if kind.startswith("DeepSeek"):
        calls = [(each, json.dumps(arguments)) for each, arguments in calls]
    elif kind == "Llama 3" and len(calls) > 1:  # Its templates take one call a turn.
        return "; ".join(as_written(name, each) for each in calls)
    calls = [call(f"abcdefgh{number}", *each) for number, each in enumerate(calls)]
    messages = [HI, turn("assistant", content, tool_calls=calls)]
    template = _compile_jinja_template(source(name))
    text = template.render(messages=messages, bos_token="<s>", eos_token="</s>")
    reply = text[text.index(detect_tool_format(source(name)).call_start or '{"name') :]
    return END_OF_TURN.split(reply)[0]


def render(name, messages, **options):
    return chat(source(name)).template.render(build_request(messages, options))


def probe(name, has_markers, **options):
    """Return the grammar for a model whose markers are single tokens, or are spelled out."""
    request = build_request([HI], options)
    layout = render(name, [HI], **options)[1]
    return grammar_probe.Probe(
        layout.tool_format,
        layout.reasoning,
        layout.starts_in_reasoning,
        markers=tuple(dict.fromkeys(all_markers())) if has_markers else (),
        **{field.name: value for field, value in request.ListFields()},
    ), ("Hm." + layout.reasoning.end if layout.starts_in_reasoning else "")


@pytest.mark.parametrize("name", FORMAT_OF)
def test_calls_parse_back_at_every_cut_and_the_grammar_allows_them(name):
    layout = render(name, [HI], tools=TOOLS)[1]
    assert layout.tool_format.name == FORMAT_OF[name]
    reply, thought = as_written(name, FIRST, SECOND), ""
    if markers := layout.reasoning:
        reply = f"{markers.start * (not layout.starts_in_reasoning)}Hm.{markers.end}{reply}"
        thought = "Hm."
    for pieces in cuts(reply):
        reasoning, text, calls = parse(layout, pieces)
        assert (reasoning, text) == (thought, "")
        assert [(each, json.loads(arguments)) for each, arguments in calls] == [FIRST, SECOND]
    assert probe(name, True, tools=TOOLS, tool_choice="required")[0].allows(reply)


@pytest.mark.parametrize("name", [*FORMAT_OF, "smollm3"])
def test_the_prompt_shows_the_tools_and_every_round_of_a_loop(name):
    messages = [turn("system", "Be brief."), HI]
    for number in range(3):
        made = call(f"toolu_{number}", SECOND[0], {"city": f"Town{number}"})
        result = turn("tool", f"Result{number}", tool_call_id=made["id"])
        text = "" if name == "mistral-common v3" else "Wait." * number  # That refuses any text.
        messages += [turn("assistant", text, tool_calls=[made]), result]
    text, layout = render(name, messages, tools=TOOLS)
    assert re.findall(r"(?:Town|Result)(\d)", text) == list("001122")
    assert "count" in text and "toolu_" not in text
    if start := layout.tool_format.call_start:
        assert text.rpartition("Hi")[2].count(start) == 3


@pytest.mark.parametrize("has_markers", [True, False])
@pytest.mark.parametrize("name", DISTINCT)
def test_grammars_enforce_the_choice_of_tools(name, has_markers):
    both, wrong = as_written(name, FIRST, SECOND), as_written(name, (FIRST[0], {"count": "x"}))
    first, second = as_written(name, FIRST), as_written(name, SECOND)
    if name == "deepseek_r1_distill":  # Its template closes only two calls or more.
        end = both[both.rindex("<") :]
        first, second, wrong = first + end, second + end, wrong + end
    for options, allowed, refused in [
        ({"tool_choice": "required"}, [first, second, both], ["Hello", wrong]),
        ({"required_tool": FIRST[0]}, [first], ["Hello", second, both]),
        ({"tools": STRICT}, ["Hello", first, both], [wrong]),
        ({"parallel_tool_calls": False}, ["Hello", second], [both]),
        ({"allowed_tools": [FIRST[0]], "tool_choice": "required"}, [first], [second, both]),
    ]:
        grammar, reasoning = probe(name, has_markers, **{"tools": TOOLS} | options)
        grammar.check(allowed, refused, reasoning.__add__)


@pytest.mark.parametrize("has_markers", [True, False])
@pytest.mark.parametrize("name", DISTINCT)
def test_a_tool_that_is_not_allowed_is_never_called(name, has_markers):
    options, reply = {"tools": TOOLS, "allowed_tools": [FIRST[0]]}, as_written(name, SECOND)
    (grammar, reasoning), layout = (
        probe(name, has_markers, **options),
        render(name, [HI], **options)[1],
    )
    assert grammar.allows(reasoning + "Hello")
    # Llama's grammar lets the model write it, as an answer in JSON.
    assert grammar.allows(reasoning + reply) == (FORMAT_OF[name] == "Llama 3")
    assert not parse(replace(layout, has_grammar=True), [reasoning + reply])[2]


@pytest.mark.parametrize("name", ["deepseekv3", "deepseekv3_v2", "deepseekv3_v5"])
def test_deepseeks_calls_go_into_the_content_as_its_template_writes_them(name):
    calls = [call("a", FIRST[0], json.dumps(FIRST[1])), call("b", SECOND[0], json.dumps(SECOND[1]))]
    text, _ = render(name, [HI, turn("assistant", tool_calls=calls)])
    assert as_written(name, FIRST, SECOND) in text


@pytest.mark.parametrize(
    "name", ["smollm2", "llama3", "llama3_1_v2", "qwen2", "mistral", "mistral_v2"]
)
def test_the_families_templates_without_tools_have_no_format(name):
    assert detect_tool_format(source(name)) is None
