"""Builds the llguidance grammar that holds a reply to its format and its tools."""

import json
from typing import Any

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import any_to_lark

from longstride.router.chat import END_THINK, THINK, Reply, Thinking, ToolFormat, parameters
from longstride.router.errors import invalid, json_object
from longstride.router.grammar_check import grammar_problem
from longstride.router.limits import MAX_GRAMMAR_CHARS, MAX_SCHEMA_CHARS
from longstride.router.vocabulary import Vocabulary
from longstride.v1.inference_pb2 import GenerateRequest, Tool

# Room to indent, but not to write whitespace until max_tokens.
JSON_WHITESPACE = r" |\n[ \t]{0,32}"
ANY_TEXT = r"/(?s:.*)/"


def output_format(request: GenerateRequest) -> str | None:
    """The name of the field that restricts the text, if one does."""
    name = request.WhichOneof("format")
    return None if name == "json_object" and not request.json_object else name


def restricts_calls(request: GenerateRequest) -> bool:
    if not request.tools or request.tool_choice == "none":
        return False
    return _must_call(request) or _one_call(request) or any(tool.strict for tool in request.tools)


def build_grammar(
    request: GenerateRequest, reply: Reply, vocabulary: Vocabulary
) -> tuple[str, int | None]:
    """A grammar that is known to compile, and the token after which it applies, if any."""
    text_format = None if _must_call(request) else output_format(request)
    _check_size(request, reply)
    if request.min_tokens:
        raise invalid("min_tokens", "cannot be used with a grammar, which may have to end sooner")
    builder = _Builder(vocabulary)
    answers = []
    if text_format:
        answers.append(builder.include(text_format, _text_grammar(request, text_format)))
    if reply.tool_format:
        answers.append(builder.calls(request, reply.tool_format, text_allowed=not text_format))
    start = vocabulary.added_ids.get(END_THINK) if reply.thinking is Thinking.BEGUN else None
    reasoning = "gap" if start is not None else builder.reasoning(reply.thinking)
    grammar = builder.finish(f"{reasoning} ({' | '.join(answers)})")
    if problem := grammar_problem(grammar):
        raise invalid(text_format or "tools", f"cannot be compiled: {problem}")
    return grammar, start


class _Builder:
    """A Lark grammar that refers to the caller's schemas and grammars by name."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._rules = [r'gap: ("\n" | "\n\n")?']
        self._included: list[dict[str, Any]] = []

    def include(self, name: str, grammar: dict[str, Any]) -> str:
        self._included.append(grammar | {"name": name})
        return f"@{name}"

    def reasoning(self, thinking: Thinking) -> str:
        """Free text up to </think>. A start token would leave a model that never thinks free."""
        # Where <think> is no token of its own, any model could stray into it by way of "<".
        untrained = thinking is Thinking.MAYBE and THINK not in self._vocabulary.added_ids
        if thinking is Thinking.NEVER or untrained:
            return ""
        rest = f"{self._text_until('reasoning', END_THINK)} gap"
        return rest if thinking is Thinking.BEGUN else f"({self._literal(THINK)} {rest})?"

    def calls(self, request: GenerateRequest, form: ToolFormat, text_allowed: bool) -> str:
        tools = [tool for tool in request.tools if request.required_tool in ("", tool.name)]
        choices = " | ".join(self._call(index, tool, form) for index, tool in enumerate(tools))
        opener = self._literal(form.opener)
        if form.opener:
            self._rules.append(rf'call: "\n" ({choices}) "\n" {self._literal(form.closer)}')
        else:
            self._rules.append(f"call: {choices}")
        separator = r'"\n"' if form.opener else '"; "'
        calls = "call" if _one_call(request) else f"call ({separator} {opener} call)*"
        if _must_call(request) or not text_allowed:
            return f"{opener} {calls}"
        if form.opener:
            return f"{ANY_TEXT} | {self._text_until('preface', form.opener)} {calls}"
        python_tag = self._vocabulary.added_ids.get("<|python_tag|>")
        return r"/\s*[^{\s](?s:.*)/ | " + (f"<[{python_tag}]>? {calls}" if python_tag else calls)

    def finish(self, start: str) -> str:
        rules = [f"start: {start}", *self._rules]
        # llguidance would force text such as "<think>" as its added token, and then refuse that.
        included = json.dumps(self._included, ensure_ascii=False).replace("\\", "")
        if any(token in included for token in self._vocabulary.added_ids):
            rules.insert(0, '%llguidance {"no_forcing": true}')
        lark = "\n".join(rules)
        return json.dumps({"grammars": [{"lark_grammar": lark}, *self._included]})

    def _call(self, index: int, tool: Tool, form: ToolFormat) -> str:
        schema = {"type": "object"} | parameters(tool)
        if schema.get("properties") is not None:
            schema.setdefault("additionalProperties", False)
        arguments = self.include(f"tool{index}", _json_grammar(schema, lenient=not tool.strict))
        head = f'{{"name": "{tool.name}", "{form.arguments_key}": '
        return f'{self._literal(head)} {arguments} "}}"'

    def _literal(self, text: str) -> str:
        """llguidance matches an added token only by its id, never as text."""
        if (token_id := self._vocabulary.added_ids.get(text)) is not None:
            return f"<[{token_id}]>"
        return json.dumps(text, ensure_ascii=False) if text else ""

    def _text_until(self, rule: str, marker: str) -> str:
        lazy = "" if marker in self._vocabulary.added_ids else "[lazy]"
        self._rules.append(f"{rule}{lazy}: {ANY_TEXT} {self._literal(marker)}")
        return rule


def _must_call(request: GenerateRequest) -> bool:
    return request.tool_choice == "required" or bool(request.required_tool)


def _one_call(request: GenerateRequest) -> bool:
    serial = request.HasField("parallel_tool_calls") and not request.parallel_tool_calls
    return serial or bool(request.required_tool)


def _text_grammar(request: GenerateRequest, name: str) -> dict[str, Any]:
    if name == "json_object":
        return _json_grammar({"type": "object"})
    if name == "json_schema":
        return _json_grammar(json_object(name, request.json_schema))
    if name == "regex":
        return json.loads(LLMatcher.grammar_from_regex(request.regex))["grammars"][0]
    try:
        return {"lark_grammar": any_to_lark(request.grammar.removeprefix("\ufeff"))}
    except Exception as error:  # The GBNF converter has no error type of its own.
        raise invalid(name, f"is not valid: {error}") from None


def _json_grammar(schema: dict[str, Any], lenient: bool = False) -> dict[str, Any]:
    """`lenient` skips the keywords that llguidance cannot enforce, instead of refusing them."""
    options = {"whitespace_pattern": JSON_WHITESPACE, "lenient": lenient}
    return {"json_schema": schema | {"x-guidance": options}}


def _check_size(request: GenerateRequest, reply: Reply) -> None:
    sizes = {name: len(getattr(request, name)) for name in ("json_schema", "regex", "grammar")}
    sizes["tools"] = sum(len(tool.parameters) for tool in request.tools if reply.tool_format)
    for name, size in sizes.items():
        most = MAX_GRAMMAR_CHARS if name in ("regex", "grammar") else MAX_SCHEMA_CHARS
        if size > most:
            raise invalid(name, f"may have at most {most} characters, not {size}")
