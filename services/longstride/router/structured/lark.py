"""Writes grammars in llguidance's dialect of Lark.

Names in upper case are terminals. The lexer reads the longest terminal that it can and never
backs up, so two alternatives that begin with the same text must cut it into the same terminals.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

ANY_TEXT = "/(?s:.*)/"
MAX_FORCED_CHARS = 2**20


class Rules:
    """The lines of a grammar.

    With `forcing`, text that the grammar leaves no choice in gets its usual tokens. llguidance
    then reads to the end of such text in one step, with no limit on its time or memory.
    """

    def __init__(self) -> None:
        self.forcing = True
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0

    def new_name(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def define(self, name: str, *alternatives: str) -> None:
        self._lines.append(f"{name}: {' | '.join(alternatives)}")

    def rule(self, *alternatives: str, lazy: bool = False) -> str:
        """The name of a rule, the same each time. A `lazy` one ends at its first match."""
        return self._shared("r", " | ".join(alternatives), "[lazy]" if lazy else "")

    def terminal(self, *alternatives: str) -> str:
        return self._shared("T", " | ".join(alternatives))

    def note_regex(self, regex: str) -> None:
        """Turns forcing off if a caller's counted repeats could spell out a very long text."""
        counts = (max(float(count), 1) for count in re.findall(r"\{\s*([0-9]+)", regex))
        if len(regex) * math.prod(counts) > MAX_FORCED_CHARS:
            self.forcing = False

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def _shared(self, prefix: str, body: str, options: str = "") -> str:
        if (key := (prefix + options, body)) not in self._names:
            self._names[key] = self.new_name(prefix)
            self.define(self._names[key] + options, body)
        return self._names[key]


def literal(text: str) -> str:
    return json.dumps(text)


def productive(rules: Mapping[str, Iterable[Sequence[str]]]) -> set[str]:
    """The rules that can end, given the symbols that each of their alternatives needs.

    A symbol that is no rule counts as a terminal. The time is linear in the grammar's size.
    """
    waiting: dict[str, list[tuple[str, set[str]]]] = defaultdict(list)
    ready, found = [], set()
    for name, alternatives in rules.items():
        for symbols in alternatives:
            missing = {symbol for symbol in symbols if symbol in rules}
            for symbol in missing:
                waiting[symbol].append((name, missing))
            if not missing:
                ready.append(name)
    while ready:
        found.add(symbol := ready.pop())
        for name, missing in waiting.pop(symbol, ()):
            missing.remove(symbol)
            if not missing:
                ready.append(name)
    return found
