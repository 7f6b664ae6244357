"""Runs a Jinja chat template as transformers does, within a budget and with its tokens marked."""

import json
import math
import time
from collections.abc import Callable, Iterable, Sized
from typing import Any

from jinja2 import Undefined, nodes, pass_context
from jinja2.runtime import Context
from jinja2.visitor import NodeTransformer

from longstride.router.text.control_tokens import MARK, ControlTokens

MAX_RENDER_SECONDS = 0.6  # of CPU time
_BUDGET_VARIABLE = "_longstride_budget"


class RenderTooSlow(Exception):
    """The template has used up its time."""


class RenderTooLarge(Exception):
    """The template has written more characters than it may."""


class AbsentText(str):
    """An empty string for a template that uses it, and undefined for one that asks."""


class RenderBudget:
    """The CPU time and the characters that all the renderings for one request may use together.

    `_Instrumenter` puts calls of these methods into the template.
    """

    def __init__(self, max_chars: float = math.inf) -> None:
        self._max_chars, self._num_written = max_chars, 0
        self._cpu_deadline = time.thread_time() + MAX_RENDER_SECONDS
        self._next_check = time.monotonic() + MAX_RENDER_SECONDS

    def check_time(self) -> None:
        if time.monotonic() > self._next_check:  # The CPU clock is slower to read.
            if (seconds_left := self._cpu_deadline - time.thread_time()) <= 0:
                raise RenderTooSlow
            self._next_check = time.monotonic() + seconds_left

    def check_size(self, num_chars: int) -> None:
        if num_chars > self._max_chars:
            raise RenderTooLarge

    def count_output(self, value: Any) -> Any:
        if isinstance(value, str):
            self._num_written += len(value)
            self.check_size(self._num_written)
        return value

    def check_assignment(self, value: Any) -> Any:
        if isinstance(value, str):
            self.check_size(len(value))
        return value

    def checked_multiply(self, left: Any, right: Any) -> Any:
        for repeated, times in (left, right), (right, left):
            if isinstance(repeated, Sized) and isinstance(times, int):
                self.check_size(len(repeated) * times)
        return left * right


class Template:
    """A compiled template whose output has a mark before each special token of its own."""

    def __init__(
        self, source: str, control: ControlTokens, joined_tokens: Iterable[str] = ()
    ) -> None:
        """`joined_tokens` are the special tokens that the template joins from pieces of its own."""
        # Slow to import. This has the extensions, globals and sandbox that templates expect.
        from transformers.utils.chat_template_utils import _compile_jinja_template

        environment = _compile_jinja_template("").environment.overlay()
        checks = (
            RenderBudget.check_time,
            RenderBudget.count_output,
            RenderBudget.check_assignment,
            RenderBudget.checked_multiply,
        )
        filters = {method.__name__: method for method in checks} | {"tojson": _tojson}
        environment.filters = environment.filters | filters
        environment.tests = environment.tests | {
            "defined": lambda value: not isinstance(value, Undefined | AbsentText),
            "undefined": lambda value: isinstance(value, Undefined | AbsentText),
        }
        prefixes = {token[:end] for token in joined_tokens for end in range(1, len(token))}

        def mark(text: str) -> str:
            """Mark whole tokens, and the first piece of a joined token at the text's end."""
            prefix = max(filter(text.endswith, prefixes), key=len, default="")
            return control.mark(text.removesuffix(prefix)) + (prefix and MARK + prefix)

        tree = _Instrumenter(mark).visit(environment.parse(source))
        self._template = environment.from_string(tree.set_environment(environment))

    def render(self, variables: dict[str, Any], budget: RenderBudget) -> str:
        return self._template.render(variables | {_BUDGET_VARIABLE: budget})


class _Instrumenter(NodeTransformer):
    """Marks the special tokens in a template's literal text, and inserts the budget's checks."""

    def __init__(self, mark: Callable[[str], str]) -> None:
        self._mark = mark

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        match node := super().generic_visit(node):
            case nodes.Const(value=str()):
                node.value = self._mark(node.value)
            case nodes.TemplateData():
                node.data = self._mark(node.data)
            case nodes.For() | nodes.Macro():
                check = _budget_call(RenderBudget.check_time, node)
                node.body.insert(0, nodes.ExprStmt(check, lineno=node.lineno))
            case nodes.Output():
                node.nodes = [
                    _budget_call(RenderBudget.count_output, node, child) for child in node.nodes
                ]
            case nodes.Assign():
                node.node = _budget_call(RenderBudget.check_assignment, node, node.node)
            case nodes.Mul():
                return _budget_call(RenderBudget.checked_multiply, node, node.left, node.right)
        return node


def _budget_call(
    method: Callable[..., Any], origin: nodes.Node, *values: nodes.Node
) -> nodes.Filter:
    """Call a method of the budget as a filter, which skips the sandbox's slow checks."""
    budget = nodes.Name(_BUDGET_VARIABLE, "load")
    return nodes.Filter(budget, method.__name__, list(values), [], None, None, lineno=origin.lineno)


@pass_context
def _tojson(
    context: Context,
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Act as transformers' filter, but within the budget: indents can make JSON far longer."""
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    if indent is None:
        return encoder.encode(value)
    budget, pieces, length = context[_BUDGET_VARIABLE], [], 0
    budget.check_size(indent if isinstance(indent, int) else 0)
    for piece in encoder.iterencode(value):
        pieces.append(piece)
        budget.check_size(length := length + len(piece))
        budget.check_time()
    return "".join(pieces)
