"""The rules for JSON arrays, objects and unions, given the symbols for what they hold."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

from longstride.router.structured.lark import Rules

# Room to indent, but not to write whitespace until max_tokens.
_SPACE = r"( |\n[ \t]{0,32})?"
COMMA, COLON, OPEN_OBJECT, CLOSE_OBJECT = "COMMA", "COLON", "OPEN_OBJECT", "CLOSE_OBJECT"
OPEN_ARRAY, CLOSE_ARRAY = "OPEN_ARRAY", "CLOSE_ARRAY"
_PUNCTUATION = {
    COMMA: f"/{_SPACE},{_SPACE}/",
    COLON: f"/{_SPACE}:{_SPACE}/",
    OPEN_OBJECT: rf"/\{{{_SPACE}/",
    CLOSE_OBJECT: rf"/{_SPACE}\}}/",
    OPEN_ARRAY: rf"/\[{_SPACE}/",
    CLOSE_ARRAY: rf"/{_SPACE}\]/",
}
PARAMETER_BITS = 64
_TRUE = "true"

# Whether any value fits a symbol. The rules leave out those that none does.
Possible = Callable[[str], bool]


def json_rules() -> Rules:
    """A grammar that has only JSON's punctuation so far."""
    rules = Rules()
    for name, pattern in _PUNCTUATION.items():
        rules.define(name, pattern)
    return rules


@dataclass
class Union:
    options: list[str]

    def needs(self) -> list[list[str]]:
        return [[option] for option in self.options]

    def write(self, name: str, rules: Rules, possible: Possible) -> None:
        rules.define(name, *filter(possible, self.options))


@dataclass
class Array:
    prefix: list[str]
    item: str
    least: int
    most: int | None

    def needs(self) -> list[list[str]]:
        return [[*self.prefix, self.item][: self.least]]

    def write(self, name: str, rules: Rules, possible: Possible) -> None:
        items, most = [*self.prefix, self.item], self.most
        for index, item in enumerate(items):
            if not possible(item) and (most is None or index < most):
                most = index
        options = [] if self.least else ['"]"']
        if most != 0:
            # The items that have a place of their own, and then the repeated one.
            placed = self.prefix[:most] or [self.item]
            rest = CLOSE_ARRAY
            if most is None or most > len(placed):
                counts = max(self.least - len(placed), 0), most - len(placed) if most else ""
                rest = f"({COMMA} {self.item}){{{counts[0]},{counts[1]}}} {rest}"
            for index in range(len(placed) - 1, 0, -1):
                rest = f"{COMMA} {placed[index]} {rest}"
                if index >= self.least:
                    rest = rules.rule(rest, CLOSE_ARRAY)
            options.append(f"{placed[0]} {rest}")
        rules.define(name, f"{OPEN_ARRAY} ({' | '.join(options)})")


class Member(NamedTuple):
    key: str
    value: str


@dataclass
class Object:
    """An object whose members may come in any order, each named one at most once.

    `unnamed` members have keys that stand for many names. `least` and `most` count the members
    that are not required. An object that `leads` takes unnamed members only after the required
    ones, and keeps those in order if it has no optional ones.
    """

    required: list[Member] = field(default_factory=list)
    optional: list[Member] = field(default_factory=list)
    unnamed: list[Member] = field(default_factory=list)
    least: int = 0
    most: int | None = None
    leads: bool = False

    def needs(self) -> list[list[str]]:
        if self.most is not None and self.most < self.least:
            return []
        values = [member.value for member in self.required]
        if self.least <= len(self.optional):
            return [values]
        return [[*values, *member] for member in self.unnamed]

    def write(self, name: str, rules: Rules, possible: Possible) -> None:
        optional = [member for member in self.optional if possible(member.value)]
        unnamed = [member for member in self.unnamed if all(map(possible, member))]
        if self.most == 0:
            optional, unnamed = [], []
        options = [] if self.required or self.least else ['"}"']
        if self.required or optional or unnamed:
            options.append(_Members(self, optional, unnamed).write(name, rules))
        rules.define(name, f"{OPEN_OBJECT} ({' | '.join(options)})")


class _Members:
    """Writes rules for an object's members and closing brace, with a parameter as their state.

    From its lowest bit, the parameter has a flag for each tracked member, required ones first;
    the number of `ordered` members written; and the number written that are not required. Where
    the flags run out, required members keep their order and optional ones may repeat.
    """

    def __init__(self, shape: Object, optional: list[Member], unnamed: list[Member]) -> None:
        required, self._unnamed = shape.required, unnamed
        count_bits = max(shape.least, shape.most or 0).bit_length() if optional or unnamed else 0
        flags = PARAMETER_BITS - count_bits
        if len(required) > flags:
            flags -= len(required).bit_length()
        if shape.leads and not optional:
            flags = 0
        self._required, self._ordered = required[:flags], required[flags:]
        spare = flags - len(self._required)
        self._optional, self._untracked = optional[:spare], optional[spare:]
        flags = len(self._required) + len(self._optional)
        count_start = flags + len(self._ordered).bit_length()
        self._order = f"[{flags}:{count_start}]"
        self._count = f"[{count_start}:{count_start + count_bits}]" if count_bits else None

        # Conditions on the parameter.
        self._complete = _all(
            f"is_ones([0:{len(self._required)}])" if self._required else _TRUE,
            f"eq({self._order}, {len(self._ordered)})" if self._ordered else _TRUE,
        )
        self._room = f"lt({self._count}, {shape.most})" if self._count and shape.most else _TRUE
        enough = f"ge({self._count}, {shape.least})" if self._count and shape.least else _TRUE
        self._may_close = _all(self._complete, enough)
        self._takes_unnamed = self._complete if shape.leads else _TRUE
        self._optional_left = (
            f"not(is_ones([{len(self._required)}:{flags}]))" if self._optional else "not(true)"
        )

    def write(self, name: str, rules: Rules) -> str:
        """Returns the symbols to start with."""
        untracked = _grouped(self._untracked, rules)
        everything = untracked + [_pair(member) for member in self._unnamed]
        if not (self._required or self._ordered or self._optional or self._count):
            return f"{_run(everything, rules)} {CLOSE_OBJECT}"
        repeatable = [(everything, self._takes_unnamed)] if everything else []
        if untracked and self._takes_unnamed != _TRUE:
            repeatable.append((untracked, f"not({self._takes_unnamed})"))

        # `single` is a member that changes the parameter, and `after` is what may follow one.
        single, after = f"{name}s", f"{name}a"
        tally = f"{name}t" if self._count else after
        singles = self._tracked(after, tally)
        left = self._optional_left
        if self._count:
            # Without a condition, llguidance would take the rule for an alias and lose the count.
            always = f"ge({self._count}, 0)"
            rules.define(f"{tally}::_", _when(f"{after}::incr({self._count})", always))
            for pairs, when in repeatable:
                singles.append(_when(f"{rules.rule(*pairs)} {tally}::_", self._room, when))
            left, repeatable = _TRUE if repeatable else left, []
        rules.define(f"{single}::_", *singles)
        more = f"or(not({self._complete}), {_all(self._room, left)})"
        close = _when(CLOSE_OBJECT, self._may_close)
        single_or_close = _when(f"{COMMA} {single}::_", more), close
        if not repeatable:
            rules.define(f"{after}::_", *single_or_close)
            return f"{single}::0"

        # The parser's work grows with the depth of a right recursion, so repeats form flat runs.
        member, after_run = f"{name}m", f"{name}r"
        runs = [_when(f"{_run(pairs, rules)} {after_run}::_", when) for pairs, when in repeatable]
        rules.define(f"{member}::_", f"{single}::_", *runs)
        rules.define(f"{after_run}::_", *single_or_close)
        rules.define(f"{after}::_", f"{COMMA} {member}::_", close)
        return f"{member}::0"

    def _tracked(self, after: str, tally: str) -> list[str]:
        required = [
            _when(f"{_pair(member)} {after}::set_bit({bit})", f"bit_clear({bit})")
            for bit, member in enumerate(self._required)
        ]
        ordered = [
            _when(f"{_pair(member)} {after}::incr({self._order})", f"eq({self._order}, {index})")
            for index, member in enumerate(self._ordered)
        ]
        optional = [
            _when(f"{_pair(member)} {tally}::set_bit({bit})", f"bit_clear({bit})", self._room)
            for bit, member in enumerate(self._optional, len(self._required))
        ]
        return required + ordered + optional


def _pair(member: Member) -> str:
    return f"{member.key} {COLON} {member.value}"


def _grouped(members: list[Member], rules: Rules) -> list[str]:
    """Keys that take the same values become one terminal, which is one item for the parser."""
    keys = defaultdict(list)
    for member in members:
        keys[member.value].append(member.key)
    return [_pair(Member(rules.terminal(*group), value)) for value, group in keys.items()]


def _run(pairs: list[str], rules: Rules) -> str:
    pair = rules.rule(*pairs)
    return f"{pair} ({COMMA} {pair})*"


def _all(*conditions: str) -> str:
    real = [condition for condition in conditions if condition != _TRUE]
    return reduce(lambda left, right: f"and({left}, {right})", real) if real else _TRUE


def _when(symbols: str, *conditions: str) -> str:
    return f"{symbols} %if {_all(*conditions)}"
