"""Runs a Jinja chat template as transformers does, within a budget and with its tokens marked."""

import json
import math
import time
from collections.abc import Callable, Iterable, Sized
from typing import Any

from jinja2 import nodes, pass_context
from jinja2.runtime import Context
from jinja2.visitor import NodeTransformer

from longstride.router.text.control_tokens import MARK, ControlTokens

RENDER_SECONDS = 0.6  # of CPU time
_BUDGET = "_longstride_budget"


class TooSlow(Exception):
    """The template has used up its time."""


class TooLarge(Exception):
    """The template has written more characters than it may."""


class Budget:
    """What the renderings for one request may use between them."""

    def __init__(self, characters: float = math.inf) -> None:
        self._characters, self._written = characters, 0
        self._deadline = time.thread_time() + RENDER_SECONDS
        self._next_look = time.monotonic() + RENDER_SECONDS

    def tick(self) -> None:
        if time.monotonic() > self._next_look:  # The CPU clock is slower to read.
            if (left := self._deadline - time.thread_time()) <= 0:
                raise TooSlow
            self._next_look = time.monotonic() + left

    def check(self, characters: int) -> None:
        if characters > self._characters:
            raise TooLarge

    def write(self, value: Any) -> Any:
        if isinstance(value, str):
            self._written += len(value)
            self.check(self._written)
        return value

    def keep(self, value: Any) -> Any:
        if isinstance(value, str):
            self.check(len(value))
        return value

    def multiply(self, left: Any, right: Any) -> Any:
        for repeated, times in (left, right), (right, left):
            if isinstance(repeated, Sized) and isinstance(times, int):
                self.check(len(repeated) * times)
        return left * right


class Template:
    def __init__(self, source: str, control: ControlTokens, assembled: Iterable[str] = ()) -> None:
        """`assembled` are the special tokens that the template joins from pieces of its own."""
        # Slow to import. This has the extensions, globals and sandbox that templates expect.
        from transformers.utils.chat_template_utils import _compile_jinja_template

        environment = _compile_jinja_template("").environment.overlay()
        charges = (Budget.tick, Budget.write, Budget.keep, Budget.multiply)
        filters = {call.__name__: call for call in charges} | {"tojson": _tojson}
        environment.filters = environment.filters | filters
        starts = {token[:end] for token in assembled for end in range(1, len(token))}

        def mark(text: str) -> str:
            start = max(filter(text.endswith, starts), key=len, default="")
            return control.mark(text.removesuffix(start)) + (start and MARK + start)

        tree = _Rewriter(mark).visit(environment.parse(source))
        self._template = environment.from_string(tree.set_environment(environment))

    def render(self, variables: dict[str, Any], budget: Budget) -> str:
        return self._template.render(variables | {_BUDGET: budget})


class _Rewriter(NodeTransformer):
    """Marks the template's literal text, and charges its loops and what it writes to the budget."""

    def __init__(self, mark: Callable[[str], str]) -> None:
        self._mark = mark

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        match node := super().generic_visit(node):
            case nodes.Const(value=str()):
                node.value = self._mark(node.value)
            case nodes.TemplateData():
                node.data = self._mark(node.data)
            case nodes.For() | nodes.Macro():
                node.body.insert(0, nodes.ExprStmt(_charged(Budget.tick, node), lineno=node.lineno))
            case nodes.Output():
                node.nodes = [_charged(Budget.write, node, child) for child in node.nodes]
            case nodes.Assign():
                node.node = _charged(Budget.keep, node, node.node)
            case nodes.Mul():
                return _charged(Budget.multiply, node, node.left, node.right)
        return node


def _charged(call: Callable[..., Any], place: nodes.Node, *values: nodes.Node) -> nodes.Filter:
    """A call as a filter, which unlike a function skips the sandbox's slow checks."""
    budget = nodes.Name(_BUDGET, "load")
    return nodes.Filter(budget, call.__name__, list(values), [], None, None, lineno=place.lineno)


@pass_context
def _tojson(
    context: Context,
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """As in transformers, but charged: indents make deep JSON hundreds of times longer."""
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    if indent is None:
        return encoder.encode(value)
    budget, pieces, length = context[_BUDGET], [], 0
    budget.check(indent if isinstance(indent, int) else 0)
    for piece in encoder.iterencode(value):
        pieces.append(piece)
        budget.check(length := length + len(piece))
        budget.tick()
    return "".join(pieces)
