"""The building blocks from which a reply format makes the grammar of its tool calls."""

from collections.abc import Callable

from longstride.router.structured.json_grammar import ANY_OBJECT, arguments_rule
from longstride.router.structured.lark import Rules
from longstride.router.structured.schemas import Schema, parse_schema
from longstride.router.structured.spec import TOO_COMPLEX, CallsSpec, GrammarError, ToolSpec

# Takes a schema, the rules, `strict` and `closed`, as `json_grammar.arguments_rule` does.
ArgumentsRule = Callable[[Schema, Rules, bool, bool], str]


class CallGrammar:
    """The rules that are being written, and what the request asks of its calls."""

    def __init__(self, rules: Rules, calls: CallsSpec, has_output_format: bool) -> None:
        self.rules, self.calls = rules, calls
        # Whether the answer may hold any text around its calls, or in place of them.
        self.allows_free_text = not (calls.required or has_output_format)
        self._any_arguments: dict[ArgumentsRule, str] = {}

    def json_arguments(self, tool: ToolSpec) -> str:
        """Return the symbol for a tool's arguments as a JSON object."""
        return self.arguments(tool, arguments_rule)

    def arguments(self, tool: ToolSpec, write: ArgumentsRule) -> str:
        """Return the symbol for a tool's arguments, whose rules `write` defines.

        If the request has a grammar only because another tool is strict, any are allowed.
        """
        if tool.strict or not (self.allows_free_text and self.calls.parallel):
            closed = tool.strict or self.calls.required
            try:
                return write(parse_schema(tool.schema), self.rules, tool.strict, closed)
            except (GrammarError, RecursionError) as error:
                if tool.strict:
                    problem = error.problem if isinstance(error, GrammarError) else TOO_COMPLEX
                    raise GrammarError(f"in {tool.name}, {problem}", "tools") from None
        if write not in self._any_arguments:
            self._any_arguments[write] = write(ANY_OBJECT, self.rules, True, False)
        return self._any_arguments[write]
