"""What the grammar of a whole reply allows, and what callers' own grammars mean."""

import json

import pytest

from longstride.router.errors import ApiError
from longstride.router.formats.hermes import Hermes
from longstride.router.formats.llama3 import Llama3
from longstride.router.structured.spec import TOO_COMPLEX
from tests.router.structured.grammar_probe import (
    MARKERS,
    Probe,
    call,
    object_schema,
    tokenizers,
    tool,
)

SPAN = object_schema({"end": {"type": "integer"}, "start": {"type": "integer"}})
VALID_CALL, WRONG_TYPE, EXTRA_KEY = (
    call({"end": 1}),
    call({"end": "1"}),
    call({"step": 2, "end": 1}),
)
markers_as_tokens_and_text = pytest.mark.parametrize(
    "markers", [MARKERS, ()], ids=["tokens", "text"]
)


def test_only_strict_and_forced_calls_are_held_to_the_listed_properties():
    Probe(tools=[tool(SPAN)], parallel_tool_calls=False).check(
        [VALID_CALL, EXTRA_KEY], [WRONG_TYPE]
    )
    Probe(tools=[tool(SPAN)], tool_choice="required").check([VALID_CALL], [WRONG_TYPE, EXTRA_KEY])
    Probe(tools=[tool(SPAN, strict=True)]).check([VALID_CALL], [WRONG_TYPE, EXTRA_KEY])
    listed_apart = SPAN | {"allOf": [object_schema({"step": {}})]}
    Probe(tools=[tool(listed_apart, strict=True)]).check([EXTRA_KEY], [call({"other": 1})])


def test_a_strict_tool_does_not_bind_the_others():
    probe = Probe(tools=[tool(SPAN), tool(SPAN, strict=True, name="g")])
    probe.check([VALID_CALL, WRONG_TYPE, EXTRA_KEY], [call({"end": "1"}, "g")])


@markers_as_tokens_and_text
def test_text_may_surround_calls(markers):
    allowed = [f"First:\n{VALID_CALL}\nThen:\n{VALID_CALL}\nDone.", f"{VALID_CALL}\n\n{VALID_CALL}"]
    Probe(tools=[tool(SPAN, strict=True)], markers=markers).check(
        allowed, [f"{VALID_CALL}\nThen {WRONG_TYPE}"]
    )


@markers_as_tokens_and_text
@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("starts_in_reasoning", [True, False])
def test_a_call_inside_reasoning_is_kept_and_checked(markers, choice, starts_in_reasoning):
    prefix = "<think>" if markers and not starts_in_reasoning else ""
    tools = [tool(SPAN, strict=True)]
    probe = Probe(
        Hermes(), Hermes.reasoning, starts_in_reasoning, markers, tools=tools, tool_choice=choice
    )
    if not (markers or starts_in_reasoning):  # Such a model is not let into a think block.
        return probe.check([VALID_CALL], [WRONG_TYPE])
    allowed = [
        f"Hm.\n{VALID_CALL}",
        f"Hm.\n{VALID_CALL}\n</think>\n\n{VALID_CALL}",
        f"<think>Hm.</think>\n\n{VALID_CALL}",
        f"I use <tool_call> tags.\n</think>\n\n{VALID_CALL}",
    ]
    probe.check(
        allowed, [f"Hm.\n{WRONG_TYPE}", f"Hm.</think>{WRONG_TYPE}"], lambda text: prefix + text
    )


def test_llama_may_answer_in_json_beside_its_tools():
    tools = [tool(SPAN, strict=True)]
    good, bad = (f'{{"name":"f", "parameters": {{"end": {end}}}}}' for end in ("1", "[]"))
    allowed = [good, f"{good}; {good}", '{"answer": 4}', '{"name": "Ada"}']
    Probe(Llama3(), tools=tools).check([*allowed, "Hello"], [bad])
    Probe(Llama3(), tools=tools, json_object=True).check(allowed, ["Hello"])


@pytest.mark.parametrize(
    ("grammar", "allowed", "refused"),
    [
        ('root ::= word "s"\nword ::= [a-z]+', ["cats", "asks"], ["cat"]),
        ('root ::= "<" .+', ["<a\nb"], ["<"]),
        ('root ::= "(" root ")" | "x"', ["((x))"], ["(x"]),
        ('start: a\na: "x" a? // a\n  | [a] "y" -> a\nunused: "x" unused', ["xxy"], ["z"]),
        ('start: "%json " %json {"const": 9007199254740993}', ["%json 9007199254740993"], []),
        ('start: "a" <think> "<b>" /<c>/', ["a<think><b><c>"], ["a<b><c>"]),
    ],
    ids=range(6),
)
def test_a_callers_grammar_keeps_its_meaning(grammar, allowed, refused):
    Probe(grammar=grammar).check(allowed, refused)


@pytest.mark.parametrize("token", ["<think>", "<\uff5cUser\uff5c>"])
def test_a_constant_may_spell_an_added_token(token):
    probe = Probe(json_schema=json.dumps({"const": token}), markers=(token,))
    _, ll_tokenizer = tokenizers((token,))
    written = []
    while not probe.matcher.is_stopped():
        written.append(probe.matcher.compute_logit_bias().rindex(200))
        probe.matcher.consume_token(written[-1])
    assert json.loads(ll_tokenizer.decode_str(written)) == token


@pytest.mark.parametrize(
    ("fields", "prefix", "forced"),
    [
        ({"grammar": '%llguidance {"no_forcing": false}\nstart: /[xy]/ /a{99}/'}, "y", False),
        ({"regex": "[xy](a{400}){400}"}, "y", False),
        ({"json_schema": '{"pattern": "^[xy]a{160000}$"}'}, '"y', False),
        ({"regex": "[xy]a{99}"}, "y", True),
    ],
    ids=range(4),
)
def test_text_that_may_be_endless_is_not_read_ahead(fields, prefix, forced):
    """Having read to the end of the only possible text, llguidance allows just one token."""
    probe = Probe(**fields)
    assert probe.matcher.consume_tokens(probe.backend.encode(prefix).ids)
    assert (probe.matcher.compute_logit_bias().count(200) == 1) == forced


def test_an_ambiguous_regex_runs_to_its_end():
    Probe(regex=r"(\w+ ?){1,300}").check(["internationalization of the words " * 20], ["a  b"])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"grammar": 'root ::= "a" root'}, "its first rule can never end"),
        ({"grammar": 'root ::= "x" | loop\nloop ::= ([ab] loop)+'}, "the rule loop can never end"),
        ({"grammar": 'start: "x" a\na: b "y"\n | a\nb: a{1,2}'}, "can never end"),
        ({"regex": r"[^\s\S]"}, "no text can match it"),
        ({"regex": r"a\b"}, "word boundaries are not supported"),
        ({"regex": "(a{1000}){1000}{1000}"}, TOO_COMPLEX),
        ({"grammar": 'start: %json {"const": 9007199254740993, "x-guidance": {}}'}, "0993 would"),
        ({"grammar": 'start: "a" <|nope|>'}, r"the model has no token <\|nope\|>$"),
        ({"grammar": 'start: /a+/ "a"'}, TOO_COMPLEX),
    ],
    ids=range(9),
)
def test_grammars_that_cannot_finish_are_refused_in_plain_words(fields, message):
    with pytest.raises(ApiError, match=message) as caught:
        Probe(**fields)
    assert (caught.value.http_status, caught.value.param) == (400, *fields)
    assert "verbose" not in str(caught.value)
