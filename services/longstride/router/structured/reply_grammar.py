"""Lays out a whole reply as a grammar: its reasoning, its text and its tool calls."""

import json

from llguidance import LLMatcher

from longstride.router.structured.caller_grammar import to_lark
from longstride.router.structured.containers import (
    CLOSE_OBJECT,
    COLON,
    COMMA,
    OPEN_OBJECT,
    json_rules,
)
from longstride.router.structured.json_grammar import ANY_OBJECT, arguments_rule, text_rule
from longstride.router.structured.lark import ANY_TEXT, literal
from longstride.router.structured.scalars import ANY_STRING, quoted
from longstride.router.structured.schemas import Schema, parse
from longstride.router.structured.spec import (
    TOO_COMPLEX,
    CallsSpec,
    Grammar,
    GrammarError,
    ReplySpec,
    ToolSpec,
)
from longstride.router.structured.trial import grammar_problem

_GAP = r'("\n" | "\n\n")?'
_NOT_AN_OBJECT = r"\s*[^{\s]"


def compile_reply(spec: ReplySpec) -> Grammar:
    return _Builder(spec).build()


def _unescaped(text: str) -> str:
    """The same for a text however often it has been quoted, as JSON or as a regex."""
    return json.dumps(text)[1:-1].replace("\\", "")


class _Builder:
    def __init__(self, spec: ReplySpec) -> None:
        self._spec, self._added_ids = spec, spec.added_ids
        self._rules = json_rules()
        self._included: list[dict[str, str]] = []
        self._any_arguments = arguments_rule(ANY_OBJECT, self._rules, strict=True, closed=False)

    def build(self) -> Grammar:
        spec = self._spec
        answers = [self._text()] if spec.text_format else []
        calls = None
        if spec.calls:
            call = self._call(spec.calls)
            calls = self._calls(spec.calls, call)
            answers += self._answers_with_calls(spec.calls, calls)
        start, start_token = self._with_reasoning(self._rules.rule(*answers), calls)
        grammars = [{"lark_grammar": self._rules.text(start)}, *self._included]
        text = json.dumps({"grammars": grammars})
        if problem := grammar_problem(text, with_position=spec.text_format == "grammar"):
            raise GrammarError(problem)
        # llguidance would force text such as "<think>" as its added token, and then refuse that.
        source = _unescaped("".join(each["lark_grammar"] for each in grammars))
        if not self._rules.forcing or any(_unescaped(token) in source for token in self._added_ids):
            grammars[0]["lark_grammar"] += '\n%llguidance {"no_forcing": true}'
        return Grammar(json.dumps({"grammars": grammars}), start_token)

    def _text(self) -> str:
        name, text = self._spec.text_format, self._spec.text
        if name == "regex":
            self._rules.note_regex(text)
            (regex,) = json.loads(LLMatcher.grammar_from_regex(text))["grammars"]
            return self._include(regex["lark_grammar"])
        if name == "grammar":
            self._rules.forcing = False  # `/a+/ "a"` would force "a" for ever.
            return self._include(to_lark(text, self._added_ids, self._include_schema))
        return text_rule(ANY_OBJECT if name == "json_object" else parse(text), self._rules)

    def _include(self, lark: str) -> str:
        """The caller's rules stay apart from ours, whatever their names."""
        name = f"included{len(self._included)}"
        self._included.append({"name": name, "lark_grammar": lark})
        return f"@{name}"

    def _include_schema(self, schema: Schema) -> str:
        rules = json_rules()
        return self._include(rules.text(text_rule(schema, rules)))

    def _with_reasoning(self, answer: str, calls: str | None) -> tuple[str, int | None]:
        """The whole reply, and the token after which it applies, if any."""
        reasoning, form = self._spec.reasoning, self._spec.calls
        opener = form.opener if form else ""
        # Where <think> is no token of its own, any model could stray into it by way of "<".
        if not reasoning or not (reasoning.begun or reasoning.opener in self._added_ids):
            return answer, None
        if reasoning.begun and reasoning.closer in self._added_ids and not opener:
            return f"{_GAP} {answer}", self._added_ids[reasoning.closer]
        # Reasoning may open again, name the call's tag, or end with a call instead of its own tag.
        asides, endings = [], [f"{self._text_until(reasoning.closer)} {_GAP} {answer}"]
        if reasoning.opener in self._added_ids:
            asides.append(self._text_until(reasoning.opener))
        if form and opener:
            asides.append(f"{self._text_until(opener)} /{_NOT_AN_OBJECT}/")
            more = f"({_GAP} {self._marker(reasoning.closer)} {_GAP} {answer}?)?"
            endings.append(f"{self._text_until(opener)} {calls} {more if form.parallel else ''}")
        thought = f"({' | '.join(asides)})* " if asides else ""
        thought += self._rules.rule(*endings)
        if reasoning.begun:
            return thought, None
        return f"{self._marker(reasoning.opener)} {thought} | {answer}", None

    def _call(self, form: CallsSpec) -> str:
        """One call, from after its opener."""
        choices = []
        for tool in form.tools:
            arguments = self._arguments(tool, form)
            if form.opener or form.required:  # As the chat template will write it in the history.
                head = literal(f'{{"name": "{tool.name}", "{form.arguments_key}": ')
                choices.append(f'{head} {arguments} "}}"')
            else:  # In the same terminals as an answer in JSON, which starts alike.
                name = f"{quoted('name')} {COLON} {quoted(tool.name)}"
                rest = f"{quoted(form.arguments_key)} {COLON} {arguments}"
                choices.append(f"{OPEN_OBJECT} {name} {COMMA} {rest} {CLOSE_OBJECT}")
        call = self._rules.rule(*choices)
        if not form.opener:
            return call
        return self._rules.rule(rf'"\n" {call} "\n" {self._marker(form.closer)}')

    def _arguments(self, tool: ToolSpec, form: CallsSpec) -> str:
        """One tool's `strict` has no effect on another."""
        if tool.strict or form.required or not form.parallel or self._spec.text_format:
            closed = tool.strict or form.required
            try:
                return arguments_rule(parse(tool.schema), self._rules, tool.strict, closed)
            except (GrammarError, RecursionError) as error:
                if tool.strict:
                    problem = error.problem if isinstance(error, GrammarError) else TOO_COMPLEX
                    raise GrammarError(f"in {tool.name}, {problem}", "tools") from None
        return self._any_arguments

    def _calls(self, form: CallsSpec, call: str) -> str:
        """All of a reply's calls, from after the first opener."""
        if not form.parallel:
            return call
        if not form.opener:
            return self._rules.rule(f'{call} ("; " {call})*')
        if form.required or self._spec.text_format:
            return self._rules.rule(rf'{call} ("\n" {self._marker(form.opener)} {call})*')
        return self._rules.rule(f"{call} ({self._text_until(form.opener)} {call})* {ANY_TEXT}")

    def _answers_with_calls(self, form: CallsSpec, calls: str) -> list[str]:
        free_text = not (form.required or self._spec.text_format)
        if form.opener and free_text:
            return [ANY_TEXT, f"{self._text_until(form.opener)} {calls}"]
        if form.opener:
            return [f"{self._marker(form.opener)} {calls}"]
        if "<|python_tag|>" in self._added_ids:
            calls = f"{self._marker('<|python_tag|>')}? {calls}"
        return [*self._answers_without_marker(form), calls] if free_text else [calls]

    def _answers_without_marker(self, form: CallsSpec) -> list[str]:
        """Where no marker opens a call: text, or JSON that does not start as a call does."""

        def other_than(*texts: str) -> str:
            return self._rules.terminal(f"{ANY_STRING} & ~({' | '.join(map(quoted, texts))})")

        other_key = other_than("name", "parameters", "arguments")
        other_name = f"{quoted('name')} {COLON} {other_than(*(tool.name for tool in form.tools))}"
        json_answer = f'{OPEN_OBJECT} ("}}" | {other_key} | {other_name}) {ANY_TEXT}'
        return [f"/{_NOT_AN_OBJECT}(?s:.*)/", json_answer]

    def _marker(self, text: str) -> str:
        """llguidance matches an added token only by its id, never as text."""
        return f"<[{self._added_ids[text]}]>" if text in self._added_ids else literal(text)

    def _text_until(self, marker: str) -> str:
        return self._rules.rule(
            f"{ANY_TEXT} {self._marker(marker)}", lazy=marker not in self._added_ids
        )
