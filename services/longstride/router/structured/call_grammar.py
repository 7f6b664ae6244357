"""The building blocks from which a reply format makes the grammar of its tool calls."""

from longstride.router.structured.json_grammar import ANY_OBJECT, arguments_rule
from longstride.router.structured.lark import Rules
from longstride.router.structured.schemas import parse_schema
from longstride.router.structured.spec import TOO_COMPLEX, CallsSpec, GrammarError, ToolSpec


class CallGrammar:
    """The rules that are being written, and what the request asks of its calls."""

    def __init__(self, rules: Rules, calls: CallsSpec, has_output_format: bool) -> None:
        self.rules, self.calls = rules, calls
        # Whether the answer may hold any text around its calls, or in place of them.
        self.allows_free_text = not (calls.required or has_output_format)
        self._any_arguments = arguments_rule(ANY_OBJECT, rules, strict=True, closed=False)

    def json_arguments(self, tool: ToolSpec) -> str:
        """Return the symbol for a tool's arguments as a JSON object.

        If the request has a grammar only because another tool is strict, any object is allowed.
        """
        if tool.strict or not (self.allows_free_text and self.calls.parallel):
            closed = tool.strict or self.calls.required
            try:
                return arguments_rule(parse_schema(tool.schema), self.rules, tool.strict, closed)
            except (GrammarError, RecursionError) as error:
                if tool.strict:
                    problem = error.problem if isinstance(error, GrammarError) else TOO_COMPLEX
                    raise GrammarError(f"in {tool.name}, {problem}", "tools") from None
        return self._any_arguments
