"""What the grammar of a JSON schema lets a model write."""

import json
import random
from decimal import Decimal
from itertools import permutations
from pathlib import Path
from typing import Annotated, Literal
from unittest.mock import Mock

import pydantic
import pytest

from longstride.router.errors import ApiError
from longstride.router.structured import validation
from longstride.router.structured.containers import json_rules
from longstride.router.structured.json_grammar import answer_rule
from tests.router.structured.grammar_probe import (
    Probe,
    as_json,
    call,
    check_answer_schema,
    check_tool_schema,
    object_schema,
    tool,
)

INT, TEXT = {"type": "integer"}, {"type": "string"}
SPAN = object_schema({"end": INT, "start": INT})
BIG = 1234567890123456789


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("required", [[], ["start"], ["end", "start"]])
def test_no_argument_is_lost_to_the_order_of_keys(strict, required):
    refused = ['{"start":21,"start":35}', '{"start":21,"end":"35"}', *(["{}"] if required else [])]
    allowed = ['{"start":21,"end":35}', '{"end":35,"start":21}']
    check_tool_schema(SPAN | {"required": required}, allowed, refused, strict)


@pytest.mark.parametrize(
    "inner",
    [
        SPAN,
        {"$ref": "#/$defs/a~1span"},
        {"$ref": "#anchor"},
        {"anyOf": [{"type": "null"}, {"$ref": "#/$defs/a~1span"}]},
        {"allOf": [object_schema({"end": INT}), object_schema({"start": INT})]},
    ],
)
def test_nested_keys_come_in_any_order(inner):
    spans = {"type": "array", "items": inner}
    schema = object_schema({"spans": spans}, **{"$defs": {"a/span": SPAN | {"$anchor": "anchor"}}})
    allowed = [{"spans": [{"start": 21, "end": 35}, {"end": 1, "start": 2}]}]
    for check in check_tool_schema, check_answer_schema:
        check(schema, allowed, [{"spans": [{"start": 21, "end": None}]}])


def test_every_subset_and_order_of_keys_fits_exactly_when_the_schema_says():
    limits = {"required": ["b"], "minProperties": 2, "maxProperties": 3}
    probe = Probe(json_schema=as_json(object_schema(dict.fromkeys("abcd", INT), **limits)))
    for count in range(5):
        for keys in permutations("abcd", count):
            fits = "b" in keys and 2 <= count <= 3
            assert probe.allows(json.dumps(dict.fromkeys(keys, 1))) == fits, keys


def test_a_response_format_leads_the_model_through_a_schema_that_it_has_not_seen():
    schema = object_schema({"steps": TEXT, "answer": INT}, required=["steps", "answer"])
    refused = [{"answer": 1, "steps": ""}, {"note": 1, "steps": "", "answer": 1}]
    check_answer_schema(schema, [{"steps": "", "answer": 1, "note": 1}], refused)
    check_tool_schema(schema, refused)


def test_an_object_may_have_thousands_of_properties():
    names = [f"p{index}" for index in range(3000)]
    schema = object_schema(
        dict.fromkeys(names, INT), required=names[:100], additionalProperties=False
    )
    whole = dict.fromkeys([names[2999], *names[49::-1], names[500], *names[50:100]], 1)
    short = [{key: 1 for key in whole if key != missing} for missing in ("p0", "p99")]
    check_tool_schema(
        schema, [whole], [*short, whole | {"p200": "1"}, whole | {"q": 1}], strict=True
    )


@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        ({"enum": [BIG]}, [BIG], [BIG - 21, BIG + 1]),
        ({"const": {"id": [-BIG]}}, [{"id": [-BIG]}], [{"id": [21 - BIG]}, {"id": []}]),
        ({"enum": [1, 2**70, 2.5, True], "type": "integer", "minimum": 2}, [2**70], [1, 2.5, True]),
        (
            '{"const": 0.12345678901234567890123}',
            ["0.12345678901234567890123"],
            [0.12345678901234568],
        ),
        (INT | {"minimum": BIG, "exclusiveMaximum": BIG + 2}, [BIG, BIG + 1], [BIG - 1, BIG + 2]),
        (INT | {"minimum": -(2**63), "maximum": 2**63 - 1}, [-(2**63), 2**63 - 1], [2**63]),
        (INT | {"minimum": 1 - 2**53, "maximum": 2**53 - 1}, [1 - 2**53, 0], [2**53, -(2**53)]),
        (INT | {"minimum": 0, "maximum": 2**63 - 1, "multipleOf": 7}, [2**63 - 1], [2**63 + 6, 8]),
        ({"multipleOf": 10**20}, [3 * 10**20, 0], [10**19]),
        ({"multipleOf": 0.01, "exclusiveMinimum": 0}, ["19.9", "19.990", 3], [0, "0.001"]),
        ({"maximum": 1.7976931348623157e308, "minimum": 5e-324}, ["1e308", "5e-324"], ["2e308", 0]),
        ({"minimum": 0, "exclusiveMinimum": True, "maximum": 1}, ["1e-5", "1.0"], [0, "1e1"]),
        ({"multipleOf": 0.25, "maximum": 2}, [1.5, "1.50", "-0.75", "2.0", 1], [1.2, 1.251, 2.25]),
    ],
    ids=range(13),
)
def test_numbers_are_exact(schema, allowed, refused):
    check_answer_schema(schema, allowed, refused)


def test_a_range_holds_exactly_its_numbers():
    rng = random.Random(0)

    def number():
        digits = "".join(rng.choices("0019", k=rng.choice([1, 2, 3, 21])))
        return Decimal(f"{rng.choice('+-')}{digits}e{rng.choice([-22, -3, -1, 0, 0, 2])}")

    for _ in range(25):
        low, high = sorted([number() - 1, number() + 1])
        closed = rng.random() < 0.5
        keys = ("minimum", "maximum") if closed else ("exclusiveMinimum", "exclusiveMaximum")
        schema = f'{{"properties": {{"x": {{"{keys[0]}": {low}, "{keys[1]}": {high}}}}}}}'
        probe = Probe(tools=[tool(schema, strict=True)])
        near = [
            step(end) for end in (low, high) for step in (Decimal.next_plus, Decimal.next_minus)
        ]
        for value in [low, high, *near, *(number() for _ in range(6))]:
            fits = low < value < high or (closed and value in (low, high))
            for text in (f"{value:f}", f"{value:e}") if abs(value) > 1e-99 else ():
                assert probe.allows(call(f'{{"x": {text}}}')) == fits, (schema, text)


@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        (TEXT | {"maxLength": 3}, [r'"\u00fc\/\ud83c\udfd4"', '"ü\\n"'], ['"abcd"', r'"\ud83c"']),
        ({"enum": ["Zürich", "<think>"]}, ['"Zürich"', r'"Z\u00fcrich"'], ['"Zurich"']),
        ({"enum": ["ab", "b"], "pattern": "^a"}, ['"ab"'], ['"b"', '"a"']),
        (TEXT | {"format": "cuid", "pattern": "^c.$"}, ['"c1"'], ['"d1"']),
        (object_schema({"a": INT}), [r'{"\u00fc": "x"}'], [r'{"\u0061": "x"}']),
        (
            {"$schema": "http://json-schema.org/draft-07/schema#", "prefixItems": [INT, TEXT]},
            [[], [1], [1, "a", None]],
            [["a"], [1, 2]],
        ),
        ({"items": [INT], "additionalItems": TEXT, "minItems": 2}, [[1, "a"]], [[1], [1, 2]]),
        ({"propertyNames": {"enum": ["a", "b"]}}, [{"b": 1, "a": 2}], [{"c": 1}]),
        ({"propertyNames": {"maxLength": 1}, "additionalProperties": INT}, [{"a": 1}], [{"ab": 1}]),
        (
            {"patternProperties": {"^x-": INT}, "additionalProperties": TEXT},
            [{"x-a": 1, "a": "", "x-b": 2}],
            [{"x-a": ""}, {"a": 1}],
        ),
        ({"oneOf": [{"const": index} for index in range(2000)]}, [1999], [2000]),
        ({"anyOf": [{"not": {}}, INT], "uniqueItems": False}, [1], ['"a"']),
        (object_schema({"next": {"$ref": "#"}}), [{"next": {"next": {}}}], [{"next": 1}]),
        (
            object_schema({"a": INT | {"required": True}, "b": {"required": False}}),
            [{"a": 1}],
            [{"b": 1}],
        ),
    ],
    ids=range(14),
)
def test_keywords_are_enforced(schema, allowed, refused):
    check_answer_schema(schema, allowed, refused)


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = pydantic.Field(9, le=2**63 - 1)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


class Home(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    rooms: dict[Literal["up", "down"], int] = {}


class Order(pydantic.BaseModel, regex_engine="python-re"):
    price: Decimal
    code: str = pydantic.Field(pattern=r"^(?=.*\d)\w+\b")
    receipt: Path
    tags: set[str]
    size: str = pydantic.Field(pattern="^[SML]$")


def test_pydantic_schemas_are_served():
    home = {"rooms": {"down": 2}, "pet": {"lives": 7, "kind": "cat"}}
    check_answer_schema(Home.model_json_schema(), [home], [{"pet": {"kind": "fish"}}, {"pet": {}}])
    order = {"size": "M", "tags": ["a"], "receipt": "a/b", "code": "x1", "price": "1.50"}
    check_tool_schema(
        Order.model_json_schema(), [order], [order | {"size": "XL"}, order | {"code": 1}]
    )


def test_a_repeated_format_is_tried_once(monkeypatch):
    tried = Mock(wraps=validation.LLMatcher)
    monkeypatch.setattr(validation, "LLMatcher", tried)
    validation.grammar_problem.cache_clear()
    schema = object_schema({f"day{index}": TEXT | {"format": "date"} for index in range(50)})
    answer_rule(schema, json_rules())
    assert tried.call_count == 1


UNENFORCEABLE = [
    (TEXT | {"pattern": "^(?!a).$"}, '"b"', "look-arounds"),
    (TEXT | {"pattern": r"\bx\b"}, '"x"', "word boundaries"),
    (TEXT | {"format": "jwt"}, '"x"', "jwt"),
    ({"multipleOf": BIG}, BIG, str(BIG)),
    ({"multipleOf": 3, "minimum": BIG}, 3 * BIG, str(BIG)),
    ({"type": "dict"}, {"a": 1}, "dict"),
    ({"$ref": "#/nowhere"}, 1, "nowhere"),
    ({"not": INT}, 1.5, '"not"'),
    ({"dependencies": {"a": ["b"]}}, {"a": 1, "b": 1}, "dependencies"),
    ({"oneOf": [object_schema({"a": INT}), object_schema({"b": INT})]}, {"a": 1, "b": ""}, "oneOf"),
    ({"patternProperties": {"(?=a)": INT}, "additionalProperties": False}, {"a": 1}, "look-"),
    (TEXT | {"enum": [1, 2]}, 1, "no text can match"),
]


@pytest.mark.parametrize(("inner", "value", "cause"), UNENFORCEABLE, ids=range(len(UNENFORCEABLE)))
def test_what_cannot_be_enforced_is_skipped_or_else_named(inner, value, cause):
    schema = object_schema({"x": inner, "n": INT}, required=["x"])
    check_tool_schema(
        schema, [f'{{"n": 1, "x": {as_json(value)}}}'], [f'{{"x": {as_json(value)}, "n": ""}}']
    )
    for fields in {"tools": [tool(schema, strict=True)]}, {"json_schema": as_json(schema)}:
        with pytest.raises(ApiError, match=cause) as caught:
            Probe(**fields)
        assert (caught.value.http_status, caught.value.param) == (400, *fields)


@pytest.mark.parametrize(
    "schema",
    [
        {"allOf": [{"anyOf": [{"minLength": i}, {"maxLength": i}]} for i in range(40)]},
        {"$ref": "#"},
        object_schema({"a": {"$ref": "#"}}, required=["a"]),
        object_schema({"a": TEXT | {"pattern": "a?" * 30_000}}),
    ],
    ids=["unions", "cycle", "endless", "pattern"],
)
def test_an_uncompilable_schema_fails_a_request_only_if_it_is_strict(schema):
    other = tool(SPAN, strict=True, name="g")
    probe = Probe(tools=[tool(schema), other], tool_choice="required")
    probe.check([call({"a": "b"}), call({"end": 1}, "g")], [call({"end": ""}, "g")])
    with pytest.raises(ApiError, match=r"too complex|too deeply nested|no text can match"):
        Probe(json_schema=as_json(schema))
