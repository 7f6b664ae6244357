"""Qwen's XML calls become valid, typed JSON, however they are cut and whatever they lack."""

import json
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longstride.router.formats.parser import ReplyParser
from longstride.v1.inference_pb2 import GenerateResponse
from tests.router.formats.qwen_calls import layout, parameter, parsed_arguments, xml_call
from tests.router.formats.test_parser import parse
from tests.router.harness import cuts

STRING, INTEGER, NULL = ({"type": name} for name in ("string", "integer", "null"))
SCHEMA = {"properties": {"s": STRING, "n": INTEGER, "any": {}}}
LAYOUT = layout(SCHEMA)
CALL, PARSED = xml_call({"s": "a", "n": 1}), ("f", '{"s": "a", "n": 1}')
BARE = CALL.removeprefix("<tool_call>\n")
OTHER = xml_call({"n": 1}, "other")


def without(*tags):
    text = CALL
    for tag in tags:
        text = text.replace(f"\n{tag}", "")
    return text


def assert_parses(layout, output, expected):
    for pieces in cuts(output):
        assert parse(layout, pieces) == expected
    assert parse(layout, [*output, ""]) == expected


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (f"<think>\nA\n</think>\n\nB\n\n{CALL}\n{CALL}\nC", ("A", "BC", [PARSED] * 2)),
        (xml_call({}), ("", "", [("f", "{}")])),
        (CALL.replace("\n", ""), ("", "", [PARSED])),
        (CALL.replace("\n</parameter>", "</parameter>"), ("", "", [PARSED])),
        (CALL.replace(">\n<", ">\n\n  <"), ("", "", [PARSED])),
        (OTHER, ("", "", [("other", '{"n": "1"}')])),
        (xml_call([("n", 1), ("n", 2)]), ("", "", [("f", '{"n": 1, "n": 2}')])),
        (xml_call({'é"': 1}), ("", "", [("f", r'{"é\"": "1"}')])),
        # Tags that are missing
        (without("</parameter>") + f"\n{CALL}", ("", "", [PARSED] * 2)),
        (without("</function>"), ("", "", [PARSED])),
        (without("</tool_call>") + f"\n{CALL}", ("", "", [PARSED] * 2)),
        (without("</parameter>", "</function>"), ("", "", [PARSED])),
        (without("</function>", "</tool_call>") + f"\n{CALL}", ("", "", [PARSED] * 2)),
        (without("</parameter>", "</function>", "</tool_call>"), ("", "", [PARSED])),
        (CALL.replace("a\n</parameter>\n", ""), ("", "", [("f", '{"s": "", "n": 1}')])),
        (without("</tool_call>") + f"\n{BARE}", ("", "", [PARSED] * 2)),
        (f"Let me see.\n\n{BARE}", ("", "Let me see.", [PARSED])),
        (without("</tool_call>") + "\nDone.", ("", "Done.", [PARSED])),
        (without("</tool_call>").replace("\n", "") + "Done.", ("", "Done.", [PARSED])),
        # In the reasoning
        (f"<think>A\n{CALL}", ("A", "", [PARSED])),
        (f"<think>A\n{CALL}\n</think>\n\n{CALL}", ("A", "", [PARSED])),
        (f"<think>A\n{without('</parameter>')}\n</think>B", ("A", "B", [PARSED])),
        (f"<think>A</think>{CALL}", ("A", "", [PARSED])),
        (f"<think>{OTHER}</think>B", (OTHER, "B", [])),
        (f"<think>{BARE}</think>B", (BARE, "B", [])),
        # Replies that are cut short
        (CALL[: CALL.index("a\n")] + "ab", ("", "", [("f", '{"s": "ab"}')])),
        (CALL[: CALL.index("meter>\n<p")], ("", "", [("f", '{"s": "a"}')])),
        (CALL[: CALL.index("=n")], ("", "<parameter", [("f", '{"s": "a"}')])),
        (CALL[:-5], ("", "", [PARSED])),
    ],
)
def test_what_models_write_parses_alike_at_every_cut(output, expected):
    assert_parses(LAYOUT, output, expected)


@pytest.mark.parametrize(
    "text",
    [
        "Use\n<tool_call> and\n<function=f> tags.",
        OTHER.removeprefix("<tool_call>"),
        '<tool_call>\n<function=f>\n{"n": 1}\n</function>\n</tool_call>',
        '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>',
        "<tool_call>\n<function=f>\n<parame",
        xml_call({}, name=" "),
    ],
)
def test_what_is_no_call_stays_text(text):
    assert_parses(LAYOUT, text, ("", text, []))


def test_under_a_grammar_a_call_needs_its_marker():
    assert_parses(layout(SCHEMA, has_grammar=True), BARE, ("", BARE, []))


@pytest.mark.parametrize("has_grammar", [False, True])
@pytest.mark.parametrize(
    "text",
    [
        *("", "\n", "  a\n\n\tb \n", "007", "1.10", "null", "True", '"a"', "[1]", '\\n "\x00 🦊'),
        *("a </parameter> b", "</parameter> b", "<parameter=n>1</parameter></function> b"),
        *("a\n<parameter=x>\nb", "a\n</function>\n</tool_call>\nb", "<think></think><tool_call>"),
    ],
)
def test_a_string_stays_exact(text, has_grammar):
    arguments = json.dumps({"s": text, "n": 1}, ensure_ascii=False)
    output = xml_call({"s": text, "n": 1})
    assert_parses(layout(SCHEMA, has_grammar=has_grammar), output, ("", "", [("f", arguments)]))


@pytest.mark.parametrize(
    "text",
    [
        "<all>\n  <function>\n    <parameter>a</parameter>\n  </function>\n</all>\n",
        "<function>\n<parameter>\na\n</parameter>\n</function>\n<function>",
        "<function>\n<parameter>a</parameter>\n</function>",
        'XML = """<function><parameter>a</parameter>\n</function>"""',
    ],
)
def test_an_xml_file_with_the_same_closing_tags_stays_exact(text):
    expected = [("f", json.dumps({"s": text, "n": 1}))]
    assert_parses(LAYOUT, xml_call({"s": text, "n": 1}), ("", "", expected))


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        (INTEGER, {" -12 ": "-12", "1.5": "1.5", "None": "null", "007": '"007"', "": '""'}),
        ({"type": "number"}, {"0.12345678901234567890": "0.12345678901234567890", "NaN": '"NaN"'}),
        ({"type": "boolean"}, {"True": "true", "false": "false", "yes": '"yes"'}),
        ({"type": "array"}, {"[1.10,\n 2]": "[1.10,\n 2]", "[1,": '"[1,"', "[NaN]": '"[NaN]"'}),
        ({"type": "array"}, {"['a": '"[\'a"', '["a\nb"]': r'["a\nb"]'}),
        ({"type": "object"}, {"{'a': [True, None, 'None']}": '{"a": [true, null, "None"]}'}),
        (
            {"type": "array"},
            {r"""['\'"\x00\\x41\U000e0001']""": r"""["'\"\u0000\\x41\udb40\udc01"]"""},
        ),
        ({"type": ["string", "null"]}, {"None": "null", "Nonesuch": '"Nonesuch"', "1": '"1"'}),
        (STRING | {"nullable": True}, {"null": "null", " null": '" null"'}),
        ({"anyOf": [STRING, INTEGER]}, {"12": "12", "1.10": '"1.10"', "true": '"true"'}),
        ({"oneOf": [STRING, {"type": "array"}]}, {"[1]": "[1]", "[a]": '"[a]"', "{}": '"{}"'}),
        ({"enum": ["1", 2, None]}, {"1": '"1"', "2": "2", "None": "null"}),
        ({"anyOf": [{"const": "None"}, NULL]}, {"None": '"None"', "null": "null"}),
        ({"allOf": [{"$ref": "#/$defs/zip~1code"}, {"title": "Zip"}]}, {"12": '"12"'}),
        ({"anyOf": [{"$ref": "#/properties/v"}, INTEGER]}, {"12": "12"}),
        ({"type": "STRING"}, {"1.10": '"1.10"'}),
        ({"$ref": "#/nowhere"}, {"12": "12", "a": '"a"'}),
        ({"type": "int", "enum": 5, "anyOf": "a"}, {"12": "12", '"a"': r'"\"a\""'}),
    ],
)
def test_a_value_gets_the_type_in_its_schema(schema, values):
    root = {"properties": {"v": schema}, "$defs": {"zip/code": STRING}}
    for text, value in values.items():
        assert_parses(layout(root), xml_call({"v": text}), ("", "", [("f", f'{{"v": {value}}}')]))


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"properties": {}}, "1"),
        ({"additionalProperties": INTEGER}, 1),
        ({"patternProperties": {"^v": INTEGER}}, 1),
        ({"$ref": "#/$defs/a", "$defs": {"a": {"properties": {"v": INTEGER}}}}, 1),
        ({"properties": {"v": STRING}, "oneOf": [{"properties": {"v": {"title": "V"}}}]}, "1"),
    ],
)
def test_a_property_is_found_wherever_the_schema_describes_it(schema, value):
    assert parsed_arguments(schema, xml_call({"v": 1})) == {"v": value}


@pytest.mark.parametrize("schema", [STRING, {"anyOf": [STRING, NULL]}, {}])
def test_a_string_is_sent_as_it_arrives(schema):
    parser, sent = ReplyParser(layout({"properties": {"v": schema}})), []
    for piece in "<tool_call>\n<function=f>\n<parameter=v>\nnot yet", " done\n", "at all":
        parser.parse(piece, False, response := GenerateResponse())
        sent.append(response.tool_calls[0].arguments)
    assert sent == ['{"v": "not yet', " done", r"\nat all"]


FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<function=f>", "</function>"),
    *("<parameter=s>", "<parameter=any>", "<parameter=", "</parameter>", "</para", "None", CALL),
    *("<tool_call>\n<function=f>\n<parameter=any>\n", parameter("n", 1), *"\n\n\n []'\"\\<>1a"),
]


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.booleans(), st.lists(st.sampled_from(FRAGMENTS), max_size=16))
def test_any_text_gives_valid_json_and_parses_alike_by_character(has_grammar, fragments):
    output, each = "".join(fragments), layout(SCHEMA, has_grammar=has_grammar)
    reasoning, text, calls = whole = parse(each, [output])
    assert parse(each, [*output, ""]) == whole == parse(each, [*fragments, ""])
    assert all(isinstance(json.loads(arguments), dict) for _, arguments in calls)
    if not calls and not output.lstrip().startswith("<think>"):
        assert (reasoning, text) == ("", output)


def test_a_call_that_is_cut_anywhere_loses_no_part_of_a_value():
    output = xml_call({"s": "7\n7", "any": "[7, 7]", "n": 77})
    for end in range(len(output)):
        _, text, calls = parse(LAYOUT, [output[:end]])
        values = [json.loads(arguments) for _, arguments in calls]
        assert f"{text}{values}".count("7") == output[:end].count("7")


@pytest.mark.parametrize(
    ("start", "repeated"),
    [
        *(("<parameter=s>\n", text) for text in ("word ", "\n", "</parameter>\n", "\n<parameter=")),
        *(("<parameter=any>\n[", text) for text in ("[", '\\"', "'a', ")),
        ("<parameter=any>\n", "1"),
        ("", "<function="),
        ("", " "),
    ],
)
def test_the_time_is_linear_in_the_length_of_a_reply(start, repeated):
    def seconds(count):
        parser, before = ReplyParser(LAYOUT), time.thread_time()
        for piece in f"<tool_call>\n<function=f>\n{start}", *[repeated * 8] * count, "":
            parser.parse(piece, not piece, GenerateResponse())
        return time.thread_time() - before

    assert seconds(1600) < 24 * seconds(200) + 0.02


def test_a_hostile_schema_is_read_quickly():
    levels = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 8} for n in range(2000)}
    schema = {
        "$ref": "#/$defs/0",
        "$defs": levels | {"enum": {"enum": list(map(str, range(10_000)))}},
        "properties": {str(n): {"$ref": f"#/$defs/{'enum' if n else 0}"} for n in range(5000)},
        "patternProperties": {"^(a+)+$": INTEGER},
    }
    before = time.thread_time()
    assert parsed_arguments(schema, xml_call({"1": 1, "a" * 64 + "b": 1}))["1"] == "1"
    assert time.thread_time() - before < 2
