"""Writes grammars in llguidance's dialect of Lark.

A symbol is the name of a rule or of a terminal, and terminals' names are in upper case. The lexer
reads the longest terminal that it can and never backs up, so two alternatives that begin with the
same text must cut it into the same terminals.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

ANY_TEXT = "/(?s:.*)/"
MAX_FORCED_CHARS = 2**20


class Rules:
    """A grammar that is being written, one rule or terminal a line."""

    def __init__(self, added_ids: Mapping[str, int] | None = None) -> None:
        self.added_ids = added_ids or {}  # the tokenizer's added tokens, by text
        # Forcing makes the model write text in which it has no choice with that text's usual
        # tokens. llguidance reads to the end of such text in one step, with no limit on its time
        # or memory.
        self.allows_forcing = True
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}  # by kind and body
        self._num_names = 0

    def new_name(self, prefix: str) -> str:
        self._num_names += 1
        return f"{prefix}{self._num_names}"

    def define(self, name: str, *alternatives: str) -> None:
        self._lines.append(f"{name}: {' | '.join(alternatives)}")

    def rule(self, *alternatives: str, lazy: bool = False) -> str:
        """Return the name of a rule, defined only once. A `lazy` one ends at its first match."""
        return self._define_once("r", " | ".join(alternatives), "[lazy]" if lazy else "")

    def terminal(self, *alternatives: str) -> str:
        """Return the name of a terminal, defined only once."""
        return self._define_once("T", " | ".join(alternatives))

    def marker(self, text: str) -> str:
        """Return the symbol for a marker. llguidance matches an added token only by its id."""
        return f"<[{self.added_ids[text]}]>" if text in self.added_ids else literal(text)

    def text_until(self, marker: str) -> str:
        """Return the rule for any text up to and including the first `marker`."""
        return self.rule(f"{ANY_TEXT} {self.marker(marker)}", lazy=marker not in self.added_ids)

    def limit_forcing(self, regex: str) -> None:
        """Turn forcing off if the counted repeats in a caller's regex could force a long text."""
        counts = (max(float(count), 1) for count in re.findall(r"\{\s*([0-9]+)", regex))
        if len(regex) * math.prod(counts) > MAX_FORCED_CHARS:
            self.allows_forcing = False

    def to_lark(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def _define_once(self, prefix: str, body: str, options: str = "") -> str:
        if (key := (prefix + options, body)) not in self._names:
            self._names[key] = self.new_name(prefix)
            self.define(self._names[key] + options, body)
        return self._names[key]


def literal(text: str) -> str:
    """Return the Lark terminal that matches exactly `text`."""
    return json.dumps(text)


def productive_rules(rules: Mapping[str, Iterable[Sequence[str]]]) -> set[str]:
    """Return the rules that match some finite text, given the symbols each alternative needs.

    A symbol that is not in `rules` counts as a terminal. The time is linear in the grammar's size.
    """
    waiting: dict[str, list[tuple[str, set[str]]]] = defaultdict(list)
    ready, productive = [], set()
    for name, alternatives in rules.items():
        for symbols in alternatives:
            missing = {symbol for symbol in symbols if symbol in rules}
            for symbol in missing:
                waiting[symbol].append((name, missing))
            if not missing:
                ready.append(name)
    while ready:
        productive.add(symbol := ready.pop())
        for name, missing in waiting.pop(symbol, ()):
            missing.remove(symbol)
            if not missing:
                ready.append(name)
    return productive
