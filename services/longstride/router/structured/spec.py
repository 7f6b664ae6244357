"""What the router asks of the grammar compiler, and the error that it may get back."""

from dataclasses import dataclass, replace

TOO_COMPLEX = "it is too complex or too deeply nested"


class GrammarError(Exception):
    """The caller's schema or grammar cannot be used. `field` is the request's field at fault."""

    def __init__(self, problem: str, field: str = "", verdict: str = "cannot be compiled") -> None:
        super().__init__(problem, field, verdict)
        self.problem, self.field, self.verdict = problem, field, verdict


@dataclass(frozen=True)
class ToolSpec:
    name: str
    schema: str
    strict: bool


@dataclass(frozen=True)
class CallsSpec:
    """A call is `opener`, then {"name": ..., arguments_key: {...}}, then `closer`."""

    tools: tuple[ToolSpec, ...]
    opener: str
    closer: str
    arguments_key: str
    required: bool
    parallel: bool


@dataclass(frozen=True)
class ReasoningSpec:
    """The reply may reason between the two markers, or from its start if the prompt `begun`."""

    opener: str
    closer: str
    begun: bool


@dataclass(frozen=True)
class ReplySpec:
    """`text` is the schema, regex or grammar in the request's field `text_format`, if any."""

    text_format: str | None
    text: str
    calls: CallsSpec | None
    reasoning: ReasoningSpec | None
    added_ids: dict[str, int]
    scope: bytes = b""  # of the cache, whose hits would tell one API key of another's schemas

    def relaxed(self) -> "ReplySpec":
        """The same reply, but the tools that are not strict take any arguments."""
        if not self.calls:
            return self
        tools = (tool if tool.strict else replace(tool, schema="{}") for tool in self.calls.tools)
        return replace(self, calls=replace(self.calls, tools=tuple(tools)))


@dataclass(frozen=True)
class Grammar:
    """`text` applies from the token after `start_token`, or from the first if there is none."""

    text: str
    start_token: int | None
