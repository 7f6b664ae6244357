"""Writes the grammar of a whole reply: its reasoning, its answer and its tool calls."""

import json

from llguidance import LLMatcher

from longstride.router.structured.call_grammar import CallGrammar
from longstride.router.structured.caller_grammar import to_lark
from longstride.router.structured.containers import json_rules
from longstride.router.structured.json_grammar import ANY_OBJECT, answer_rule
from longstride.router.structured.schemas import Schema, parse_schema
from longstride.router.structured.spec import Grammar, GrammarError, ReplySpec
from longstride.router.structured.validation import grammar_problem

_NEWLINES = r'("\n" | "\n\n")?'  # Templates write these around the end of the reasoning.


def compile_reply(spec: ReplySpec) -> Grammar:
    """Return a grammar that llguidance is known to accept, or raise GrammarError."""
    return _ReplyGrammarBuilder(spec).build()


class _ReplyGrammarBuilder:
    def __init__(self, spec: ReplySpec) -> None:
        self._spec = spec
        self._rules = json_rules(spec.added_ids)
        self._subgrammars: list[dict[str, str]] = []

    def build(self) -> Grammar:
        spec, rules = self._spec, self._rules
        answers, calls = [], ""
        if spec.output_format:
            answers.append(self._output_format_rule())
        if spec.calls:
            grammar = CallGrammar(rules, spec.calls, has_output_format=bool(spec.output_format))
            calls = spec.calls.tool_format.calls_rule(grammar)
            answers += spec.calls.tool_format.answer_alternatives(grammar, calls)
        start, start_token = self._add_reasoning(rules.rule(*answers), calls)
        grammars = [{"lark_grammar": rules.to_lark(start)}, *self._subgrammars]
        text = json.dumps({"grammars": grammars})
        if problem := grammar_problem(text, with_position=spec.output_format == "grammar"):
            raise GrammarError(problem)
        # llguidance would force the text of an added token as that token, and then refuse it.
        source = _without_escapes("".join(each["lark_grammar"] for each in grammars))
        spells_added_token = any(_without_escapes(token) in source for token in spec.added_ids)
        if spells_added_token or not rules.allows_forcing:
            grammars[0]["lark_grammar"] += '\n%llguidance {"no_forcing": true}'
        return Grammar(json.dumps({"grammars": grammars}), start_token)

    def _output_format_rule(self) -> str:
        """Return the symbol for an answer that fits the caller's regex, grammar or schema."""
        kind, source = self._spec.output_format, self._spec.output_source
        if kind == "regex":
            self._rules.limit_forcing(source)
            (regex,) = json.loads(LLMatcher.grammar_from_regex(source))["grammars"]
            return self._add_subgrammar(regex["lark_grammar"])
        if kind == "grammar":
            self._rules.allows_forcing = False  # `/a+/ "a"` would force "a" for ever.
            return self._add_subgrammar(to_lark(source, self._spec.added_ids, self._add_schema))
        schema = ANY_OBJECT if kind == "json_object" else parse_schema(source)
        return answer_rule(schema, self._rules)

    def _add_subgrammar(self, lark: str) -> str:
        """Return a symbol for `lark`, whose rules stay apart from ours whatever their names."""
        name = f"included{len(self._subgrammars)}"
        self._subgrammars.append({"name": name, "lark_grammar": lark})
        return f"@{name}"

    def _add_schema(self, schema: Schema) -> str:
        rules = json_rules()
        return self._add_subgrammar(rules.to_lark(answer_rule(schema, rules)))

    def _add_reasoning(self, answer: str, calls: str) -> tuple[str, int | None]:
        """Return the symbols for the whole reply, and the token after which they apply, if any."""
        spec, rules, markers = self._spec, self._rules, self._spec.reasoning
        # A start marker that is not one token would let any model stray into reasoning, by way of
        # the marker's first character.
        if not markers or not (spec.starts_in_reasoning or markers.start in spec.added_ids):
            return answer, None
        call_start = spec.calls.tool_format.call_start if spec.calls else ""
        if spec.starts_in_reasoning and markers.end in spec.added_ids and not call_start:
            return f"{_NEWLINES} {answer}", spec.added_ids[markers.end]
        # Reasoning may repeat its start marker or mention a call's, and may end with a call.
        mentions, endings = [], [f"{rules.text_until(markers.end)} {_NEWLINES} {answer}"]
        if markers.start in spec.added_ids:
            mentions.append(rules.text_until(markers.start))
        if spec.calls and call_start:
            until_call = rules.text_until(call_start)
            mentions.append(f"{until_call} /{spec.calls.tool_format.non_call_regex}/")
            late_end = f"({_NEWLINES} {rules.marker(markers.end)} {_NEWLINES} {answer}?)?"
            endings.append(f"{until_call} {calls} {late_end if spec.calls.parallel else ''}")
        after_start = f"({' | '.join(mentions)})* " if mentions else ""
        after_start += rules.rule(*endings)
        if spec.starts_in_reasoning:
            return after_start, None
        return f"{rules.marker(markers.start)} {after_start} | {answer}", None


def _without_escapes(text: str) -> str:
    """Return a form of `text` that is the same however often it was quoted as JSON or a regex."""
    return json.dumps(text)[1:-1].replace("\\", "")
