"""Checks the Lark or GBNF grammar that a caller wrote, and translates it for llguidance."""

import json
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from itertools import starmap
from typing import Any

from llguidance import gbnf_to_lark

from longstride.router.structured.lark import productive_rules
from longstride.router.structured.scalars import is_exact_as_float
from longstride.router.structured.schemas import Schema, parse_schema
from longstride.router.structured.spec import GrammarError

_TOKEN = re.compile(
    r"""(?P<blank>(?:\#|//)[^\n]*|[ \t\r]+)
    | (?P<directive>%(?:json|regex|llguidance))\s*(?=\{)
    | "(?:\\.|[^"\\])*"i? | /(?:\\.|[^/\\])+/[imslux]*
    | <\[[^<>\s]+> | (?P<added><[^<>\s]+>)
    | \{[\d\s,]*\} | ~\s*\d+(?:\s*\.\.\s*\d+)? | :: | -> | [%@]?[\w-]+ | .""",
    re.VERBOSE | re.DOTALL,
)
_OPTIONAL_SUFFIX = re.compile(r"[?*]|\{\s*(0+\s*[,}]|,).*|~\s*0+\b.*", re.DOTALL)


def to_lark(text: str, added_ids: dict[str, int], include_schema: Callable[[Schema], str]) -> str:
    """Return the grammar as Lark. `include_schema` gives the symbol for each `%json` schema."""
    text = text.removeprefix("\ufeff")
    if not gbnf_to_lark.is_lark_syntax(text):
        text = _from_gbnf(text)
    tokens = list(_lex(text))
    _check_rules_end([token for token, kind in tokens if kind != "blank"])

    def translate(token: str, kind: str | None) -> str:
        if kind == "added":  # By its id, since the tokenizer that validates it has only bytes.
            if token not in added_ids:
                raise GrammarError(f"the model has no token {token}")
            return f"<[{added_ids[token]}]>"
        if kind == "directive" and token.startswith("%json"):
            return _translate_json_directive(token, include_schema)
        return token

    return "".join(starmap(translate, tokens))


def _from_gbnf(text: str) -> str:
    try:
        rules = gbnf_to_lark.GrammarParser().parse(text)
        gbnf_to_lark.resolve(rules)
    except (RecursionError, MemoryError):
        raise
    except Exception as error:  # The converter has no error type of its own.
        raise GrammarError(str(error), summary="is not valid") from None
    lines = list(map(str, rules.values()))
    # GBNF has no lexer. As one terminal, `word "s"` can end; as two, `word` takes every "s".
    if (root := rules["start"]).alternatives.is_terminal():
        lines = [str(rule) for rule in rules.values() if rule is not root]
        lines += ["start: START", f"START: {root.alternatives.top_str()}"]
    # GBNF's dot matches a newline too.
    tokens = _lex("\n".join(lines))
    return "".join("/(?s:.)/" if token == "/./" else token for token, _ in tokens)


def _lex(text: str) -> Iterator[tuple[str, str | None]]:
    """Yield each token of Lark source with its kind. A directive's token includes its JSON."""
    position, decoder = 0, json.JSONDecoder()
    while match := _TOKEN.match(text, position):
        end = match.end()
        if match.lastgroup == "directive":
            try:
                end = decoder.raw_decode(text, end)[1]
            except ValueError as error:
                raise GrammarError(
                    f"{match['directive']} is not followed by JSON: {error}"
                ) from None
        yield text[position:end], match.lastgroup
        position = end


def _translate_json_directive(directive: str, include_schema: Callable[[Schema], str]) -> str:
    schema = parse_schema(directive.removeprefix("%json"))
    if "x-guidance" not in schema:
        return include_schema(schema)
    _check_floats(schema)  # These options are for llguidance's own compiler.
    return directive


def _check_floats(value: Any) -> None:
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            _check_floats(child)
    elif isinstance(value, int | Decimal) and not is_exact_as_float(value):
        raise GrammarError(f"{value} would be rounded in a schema that has x-guidance")


def _check_rules_end(tokens: list[str]) -> None:
    """Refuse a rule such as `a: "x" a`, which would make the model write until max_tokens."""
    if "::" in tokens or "%lark" in tokens:  # Conditions and nested scopes are not followed.
        return
    rules: dict[str, list[list[str]]] = {}
    uses: dict[str, list[str]] = {}
    for statement in _split_statements(tokens):
        if ":" in statement and not statement[0].startswith("%"):
            name = next(token for token in statement if token not in "!?")
            uses[name] = statement[statement.index(":") + 1 :]
            _add_rule(name, iter(uses[name]), rules)
    productive, reached = productive_rules(rules), ["start"]
    for name in reached:
        reached += uses.pop(name, ())
    # The last is the cause, where the ones before it only lead there.
    if endless := [name for name in reached if name in rules and name not in productive]:
        rule = "its first rule" if endless[-1] == "start" else f"the rule {endless[-1]}"
        raise GrammarError(f"{rule} can never end, since every alternative recurses")


def _split_statements(tokens: list[str]) -> list[list[str]]:
    statements: list[list[str]] = [[]]
    for previous, token in zip(["", *tokens], tokens, strict=False):
        if token != "\n":
            if previous == "\n" and token != "|":
                statements.append([])
            statements[-1].append(token)
    return statements


def _add_rule(name: str, tokens: Iterator[str], rules: dict[str, list[list[str]]]) -> None:
    """Record the symbols that each alternative needs, up to a closing bracket. Groups are rules."""
    alternatives = rules[name] = [[]]
    for token in tokens:
        if token in (")", "]"):
            return
        if token == "|":
            alternatives.append([])
        elif token in ("(", "["):
            _add_rule(group := f"group {len(rules)}", tokens, rules)
            alternatives[-1].append(group if token == "(" else "")
        elif token == "->":
            next(tokens, None)  # An alias is no symbol.
        elif _OPTIONAL_SUFFIX.fullmatch(token):
            del alternatives[-1][-1:]
        else:
            alternatives[-1].append(token)
