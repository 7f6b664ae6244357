"""Under a grammar, every argument of an XML call obeys its schema once it is parsed."""

import random

import jsonschema
import pytest

from longstride.router.errors import ApiError
from tests.router.formats.qwen_calls import QWEN_XML, parsed_arguments, xml_call
from tests.router.structured.grammar_probe import EOS, MARKERS, Probe, object_schema, tool

STRING, INTEGER, NULL = ({"type": name} for name in ("string", "integer", "null"))
PAIR = object_schema({"a": INTEGER}, required=["a"], additionalProperties=False)
CALL = xml_call({"a": 1})


def probe(schema, strict=True, **fields):
    return Probe(QWEN_XML, tools=[tool(schema, strict)], **fields or {"required_tool": "f"})


def check(schema, allowed, refused=(), strict=True):
    probe(schema, strict).check(allowed, refused, xml_call)
    for texts in allowed if strict else ():
        jsonschema.validate(parsed_arguments(schema, xml_call(texts), has_grammar=True), schema)


@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        (STRING, ["", " a\n\n", "12", "[", "a </parameter>\n</function>"], ["a\n</parameter>\nb"]),
        (STRING | {"minLength": 2, "maxLength": 3}, ["é🦊", "a\n", '"\\"'], ["a", "a\nbc"]),
        (STRING | {"pattern": r"^[a-c]\d+$"}, ["a12"], ["a", "d1", "a1\n", '"a1"']),
        (STRING | {"pattern": "/b"}, ["a\n/bc"], ["b"]),
        (STRING | {"pattern": "^[a$]"}, ["ab", "$b"], ["b"]),
        (INTEGER | {"minimum": 3, "maximum": 12}, [3, 12], [2, 13, 3.5, "a", "", " 3"]),
        (INTEGER | {"multipleOf": 7}, [14], [15]),
        ({"type": "boolean"}, ["true", "False"], ["yes", "None"]),
        ({"enum": ["1", "a b", 2, None]}, [1, "a b", 2, "None", "null"], [3, "a", '"a b"']),
        ({"type": "array", "items": STRING, "maxItems": 1}, ['["</parameter>"]'], ["[1]", "['a']"]),
        (PAIR, ['{"a": 1}', '{\n  "a": 1\n}'], ["{}", '{"a": "1"}']),
        ({"type": ["string", "null"]}, ["None", "Nonesuch", "1", "", "a\nnull"], []),
        ({"anyOf": [STRING, INTEGER | {"maximum": 9}]}, [9, "10 m", "1.5"], [10]),
        ({"oneOf": [STRING | {"maxLength": 2}, PAIR]}, ["ab", '{"a": 1}'], ["{}", "abc"]),
        ({"$ref": "#"}, ["{}", '{"v": {}}'], ["a", '{"v": 1}']),
        ({}, ["a", "{a", "1\n2", "[1]"], []),
    ],
)
def test_a_value_obeys_its_schema(schema, allowed, refused):
    allowed, refused = ([{"v": text} for text in texts] for texts in (allowed, refused))
    check(object_schema({"v": schema}), allowed, refused)


@pytest.mark.parametrize(
    ("first", "second", "allowed", "refused"),
    [
        (object_schema({"v": INTEGER}), {"additionalProperties": STRING}, ["1"], ["1.5"]),
        (object_schema({"v": NULL}), object_schema({"v": {"maximum": 2}}), ["None"], ["3"]),
    ],
)
def test_no_option_of_a_union_has_a_value_misread_as_anothers(first, second, allowed, refused):
    allowed, refused = ([{"v": text} for text in texts] for texts in (allowed, refused))
    check({"anyOf": [first, second]}, allowed, refused)


FORMATS = {
    "date": (["2024-02-29", "2000-02-29", "1999-12-31"], ["1900-02-29", "2024-04-31"]),
    "time": (["23:59:01.5+02:00"], ["24:00:00Z", "10:00:00"]),
    "date-time": (["2024-01-02T03:04:05Z"], ["2024-01-02"]),
    "duration": (["P1Y2DT3M", "PT5S", "P2W"], ["P", "P1DT", "P1D2Y"]),
    "email": (["a.b+c@d.org"], ["a", "a..b@c"]),
    "hostname": (["a-b.org"], ["-a.org"]),
    "ipv4": (["10.0.0.255"], ["10.0.0.256"]),
    "ipv6": (["::1", "a:b::c", "1:2:3:4:5:6:7:8"], ["1::2::3", "1:2"]),
    "uuid": (["123e4567-e89b-12d3-a456-426614174000"], ["123e4567"]),
    "uri": (["https://a.org/b?c=%20#d"], ["a.org", "https://a b"]),
}


def test_a_string_obeys_its_format():
    schema = object_schema({name: STRING | {"format": name} for name in FORMATS})
    texts = ([{name: text} for name in FORMATS for text in FORMATS[name][i]] for i in (0, 1))
    check(schema, *texts)


@pytest.mark.parametrize(
    ("keywords", "allowed", "refused"),
    [
        ({"required": ["a"]}, ["a", "ab", "ba"], ["", "b", "aa", "abb", "ac"]),
        ({}, ["", "b", "ba"], ["c"]),
        ({"required": ["a"], "additionalProperties": INTEGER}, ["ca", "acdb"], ["c", "aca"]),
        ({"minProperties": 1, "maxProperties": 1}, ["a", "b"], ["", "ab"]),
        ({"patternProperties": {"^c": INTEGER}, "additionalProperties": False}, ["ac"], ["d"]),
        (
            {"properties": {}, "additionalProperties": {}, "propertyNames": {"pattern": "c"}},
            "c",
            "d",
        ),
        ({"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, ["a", "b"], [""]),
        ({"const": {"a": 1}}, ["a"], ["", "ab"]),
    ],
)
def test_required_and_optional_keys_come_in_any_order(keywords, allowed, refused):
    pairs = ([[(key, 1) for key in keys] for keys in each] for each in (allowed, refused))
    check(object_schema({"a": INTEGER, "b": STRING}) | keywords, *pairs)


@pytest.mark.parametrize(
    ("properties", "message"),
    [
        ({"v": STRING | {"pattern": "(?=a)"}}, "look-arounds"),
        ({"v": STRING | {"format": "colour"}}, '"format": "colour"'),
        ({"v": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"v": {"oneOf": [STRING, {"const": "a"}]}}, "options overlap"),
        ({"v": STRING | {"pattern": "^abc$", "maxLength": 2}}, "no text can match"),
        ({"v": STRING, "a>b": STRING}, "cannot hold the property name 'a>b'"),
    ],
)
def test_what_cannot_be_enforced_is_refused_only_in_a_strict_tool(properties, message):
    schema = object_schema(properties, required=["v"])
    with pytest.raises(ApiError, match=f"in f, .*{message}"):
        probe(schema)
    check(schema, [{"v": "[]"}], strict=False)


@pytest.mark.parametrize("markers", [MARKERS, ()])
@pytest.mark.parametrize(
    ("fields", "allowed", "refused"),
    [
        ({"tool_choice": "required"}, [CALL, CALL * 2, f"{CALL}\n{CALL}\n"], ["Hi", f"{CALL}a"]),
        ({"required_tool": "f"}, [CALL], [f"{CALL}\n{CALL}", xml_call({"a": 1}, "g")]),
        ({"tool_choice": "auto"}, ["Hi", f"Hi\n\n{CALL}\n{CALL}\nHo"], []),
        ({"parallel_tool_calls": False}, ["Hi", f"Hi\n{CALL}"], [f"{CALL}\n{CALL}"]),
        ({"json_object": True}, ["{}", CALL], ["Hi"]),
    ],
)
def test_the_request_decides_which_calls_are_allowed(markers, fields, allowed, refused):
    probe(PAIR, markers=markers, **fields).check(allowed, [*refused, xml_call({"a": "b"})])


def test_reasoning_may_mention_a_call_or_make_one():
    model = probe(
        PAIR, reasoning=QWEN_XML.reasoning, starts_in_reasoning=True, tool_choice="required"
    )
    starts = [
        "Hm.\n</think>\n\n",
        "Use <tool_call> now.</think>",
        "<tool_call>\n<b></think>",
        "Hm.",
    ]
    refused = [f"Hm.{xml_call({'a': 'b'})}</think>{CALL}", "Hm.</think>Hi"]
    model.check([*(start + CALL for start in starts), f"{CALL}\n</think>\n\n"], refused)


def test_a_tool_beside_a_strict_one_takes_any_arguments():
    model = Probe(QWEN_XML, tools=[tool(PAIR, strict=True), tool(PAIR, name="g")])
    model.check([xml_call({"a": "{b", "c": ""}, "g"), xml_call({}, "g")], [xml_call({})])


def test_whatever_the_grammar_allows_is_parsed_to_arguments_that_fit():
    properties = {
        "s": STRING,
        "short": STRING | {"minLength": 1, "maxLength": 4},
        "mixed": {"anyOf": [STRING, INTEGER | {"minimum": 5}, PAIR, NULL]},
        "listed": {"enum": ["1", "None", 2, True]},
        "list": {"type": "array", "items": {"type": ["string", "boolean"]}},
    }
    schema = object_schema(properties, required=["mixed"], additionalProperties={"type": "number"})
    model, rng = probe(schema), random.Random(0)
    pieces = [f"<parameter={key}>\n" for key in [*properties, "other"]]
    pieces += ["</parameter>\n", "\n</parameter>\n", "</function>", "</tool_call>", "\n", "None"]
    pieces += ["<tool_call>\n<function=f>\n", '{"a": 1}', "true", *'1279.e[]{"< ']
    choices = [model.backend.encode(piece).ids for piece in pieces]
    for _ in range(60):
        matcher, ids = model.matcher.deep_copy(), []
        while not matcher.validate_tokens([EOS]):
            fit = [each for each in choices if matcher.validate_tokens(each) == len(each)]
            mask = () if fit else matcher.compute_logit_bias()
            tokens = rng.choice(fit or [[token] for token, allowed in enumerate(mask) if allowed])
            assert matcher.consume_tokens(tokens)
            ids += tokens
        text = model.backend.decode(ids)
        jsonschema.validate(parsed_arguments(schema, text, has_grammar=True), schema)
