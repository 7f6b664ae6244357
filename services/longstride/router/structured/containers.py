"""Writes the rules for JSON arrays, objects and unions, given the symbols for what they hold.

For each of the three, `required_symbols` lists the symbols that each way of matching needs, and
`write` defines the rule, leaving out the symbols that no value satisfies.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

from longstride.router.structured.lark import Rules

# Enough whitespace to indent, but not so much that a model can write it until max_tokens.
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
PARAMETER_BITS = 64  # The size of the integer that a parametric rule of llguidance carries.
_TRUE = "true"

# Tells whether any value fits a symbol.
IsSatisfiable = Callable[[str], bool]


def json_rules(added_ids: Mapping[str, int] | None = None) -> Rules:
    """Return a new grammar in which only JSON's punctuation is defined."""
    rules = Rules(added_ids)
    for name, pattern in _PUNCTUATION.items():
        rules.define(name, pattern)
    return rules


@dataclass
class UnionRule:
    """One of `options`, and then the terminal `suffix` if there is one."""

    options: list[str]
    suffix: str = ""

    def required_symbols(self) -> list[list[str]]:
        return [[option] for option in self.options]

    def write(self, name: str, rules: Rules, is_satisfiable: IsSatisfiable) -> None:
        options = filter(is_satisfiable, self.options)
        rules.define(name, *(f"{each} {self.suffix}" for each in options))


@dataclass
class ArrayRule:
    """An array whose first items have the symbols in `prefix`, and the others the symbol `item`."""

    prefix: list[str]
    item: str
    min_count: int
    max_count: int | None

    def required_symbols(self) -> list[list[str]]:
        return [[*self.prefix, self.item][: self.min_count]]

    def write(self, name: str, rules: Rules, is_satisfiable: IsSatisfiable) -> None:
        items, max_count = [*self.prefix, self.item], self.max_count
        for index, item in enumerate(items):
            if not is_satisfiable(item) and (max_count is None or index < max_count):
                max_count = index
        options = [] if self.min_count else ['"]"']
        if max_count != 0:
            # The items that have a position of their own come first, and then the repeated one.
            positional = self.prefix[:max_count] or [self.item]
            rest = CLOSE_ARRAY
            if max_count is None or max_count > len(positional):
                low = max(self.min_count - len(positional), 0)
                high = max_count - len(positional) if max_count else ""
                rest = f"({COMMA} {self.item}){{{low},{high}}} {rest}"
            for index in range(len(positional) - 1, 0, -1):
                rest = f"{COMMA} {positional[index]} {rest}"
                if index >= self.min_count:
                    rest = rules.rule(rest, CLOSE_ARRAY)
            options.append(f"{positional[0]} {rest}")
        rules.define(name, f"{OPEN_ARRAY} ({' | '.join(options)})")


class Member(NamedTuple):
    """The symbols for one key of an object and for its value."""

    key: str
    value: str


class Punctuation(NamedTuple):
    """The symbols around and between an object's members. The defaults are JSON's."""

    open: str = OPEN_OBJECT
    colon: str = COLON
    comma: str = COMMA
    close: str = CLOSE_OBJECT
    close_empty: str = '"}"'  # right after `open`

    def pair(self, member: Member) -> str:
        return f"{member.key} {self.colon} {member.value}"


@dataclass
class ObjectRule:
    """An object whose members may come in any order, each listed one at most once.

    The key of an `unlisted` member matches many names, as for additionalProperties. `min_count` and
    `max_count` count the members that are not required. With `required_first`, unlisted members
    come only after the required ones, which also keep their order if there are no optional ones.
    """

    punctuation: Punctuation
    required: list[Member] = field(default_factory=list)
    optional: list[Member] = field(default_factory=list)
    unlisted: list[Member] = field(default_factory=list)
    min_count: int = 0
    max_count: int | None = None
    required_first: bool = False

    def required_symbols(self) -> list[list[str]]:
        if self.max_count is not None and self.max_count < self.min_count:
            return []
        values = [member.value for member in self.required]
        if self.min_count <= len(self.optional):
            return [values]
        return [[*values, *member] for member in self.unlisted]

    def write(self, name: str, rules: Rules, is_satisfiable: IsSatisfiable) -> None:
        optional = [member for member in self.optional if is_satisfiable(member.value)]
        unlisted = [member for member in self.unlisted if all(map(is_satisfiable, member))]
        if self.max_count == 0:
            optional, unlisted = [], []
        options = [] if self.required or self.min_count else [self.punctuation.close_empty]
        if self.required or optional or unlisted:
            options.append(_MemberRules(self, optional, unlisted).write(name, rules))
        rules.define(name, f"{self.punctuation.open} ({' | '.join(options)})")


class _MemberRules:
    """Writes parametric rules for an object's members and its closing brace.

    In llguidance, `name::_` is a rule with an integer parameter, `name::set_bit(3)` passes on a
    changed one, and `%if` allows an alternative only under a condition on it.

    From its lowest bit, the parameter has a flag for each tracked member, required ones first;
    the number of `ordered` members written; and the number written that are not required. Where
    the flags run out, required members keep their order and optional ones may repeat.
    """

    def __init__(self, rule: ObjectRule, optional: list[Member], unlisted: list[Member]) -> None:
        required, self._unlisted, self._punctuation = rule.required, unlisted, rule.punctuation
        min_count, max_count = rule.min_count, rule.max_count
        count_width = max(min_count, max_count or 0).bit_length() if optional or unlisted else 0
        num_flags = PARAMETER_BITS - count_width
        if len(required) > num_flags:
            num_flags -= len(required).bit_length()
        if rule.required_first and not optional:
            num_flags = 0
        self._required, self._ordered = required[:num_flags], required[num_flags:]
        num_spare_flags = num_flags - len(self._required)
        self._optional, self._untracked = optional[:num_spare_flags], optional[num_spare_flags:]
        num_flags = len(self._required) + len(self._optional)
        count_start = num_flags + len(self._ordered).bit_length()
        self._order_bits = f"[{num_flags}:{count_start}]"
        self._count_bits = f"[{count_start}:{count_start + count_width}]" if count_width else None

        # Conditions on the parameter.
        self._has_required = _and(
            f"is_ones([0:{len(self._required)}])" if self._required else _TRUE,
            f"eq({self._order_bits}, {len(self._ordered)})" if self._ordered else _TRUE,
        )
        count = self._count_bits
        self._below_max = f"lt({count}, {max_count})" if count and max_count else _TRUE
        has_min = f"ge({count}, {min_count})" if count and min_count else _TRUE
        self._may_close = _and(self._has_required, has_min)
        self._allows_unlisted = self._has_required if rule.required_first else _TRUE
        self._has_optional_left = (
            f"not(is_ones([{len(self._required)}:{num_flags}]))" if self._optional else "not(true)"
        )

    def write(self, name: str, rules: Rules) -> str:
        """Define the rules, and return the symbols that follow the opening brace."""
        pair, comma, end = self._punctuation.pair, self._punctuation.comma, self._punctuation.close
        untracked = list(map(pair, _group_by_value(self._untracked, rules)))
        all_untracked = untracked + list(map(pair, self._unlisted))
        if not (self._required or self._ordered or self._optional or self._count_bits):
            return f"{_repeat(all_untracked, comma, rules)} {end}"
        repeatable = [(all_untracked, self._allows_unlisted)] if all_untracked else []
        if untracked and self._allows_unlisted != _TRUE:
            repeatable.append((untracked, f"not({self._allows_unlisted})"))

        # `tracked` is a member that changes the parameter, and `after` is what may follow one.
        tracked, after = f"{name}s", f"{name}a"
        count_member = f"{name}t" if self._count_bits else after
        tracked_options = self._tracked_alternatives(after, count_member)
        may_add = self._has_optional_left
        if self._count_bits:
            # Without a condition, llguidance would take the rule for an alias and lose the count.
            always = f"ge({self._count_bits}, 0)"
            rules.define(f"{count_member}::_", _when(f"{after}::incr({self._count_bits})", always))
            for pairs, when in repeatable:
                tracked_options.append(
                    _when(f"{rules.rule(*pairs)} {count_member}::_", self._below_max, when)
                )
            may_add, repeatable = _TRUE if repeatable else may_add, []
        rules.define(f"{tracked}::_", *tracked_options)
        may_continue = f"or(not({self._has_required}), {_and(self._below_max, may_add)})"
        close = _when(end, self._may_close)
        tracked_or_close = _when(f"{comma} {tracked}::_", may_continue), close
        if not repeatable:
            rules.define(f"{after}::_", *tracked_or_close)
            return f"{tracked}::0"

        # The parser's work grows with the depth of a right recursion, so repeats use a flat `*`.
        member, after_repeat = f"{name}m", f"{name}r"
        repeats = [
            _when(f"{_repeat(pairs, comma, rules)} {after_repeat}::_", when)
            for pairs, when in repeatable
        ]
        rules.define(f"{member}::_", f"{tracked}::_", *repeats)
        rules.define(f"{after_repeat}::_", *tracked_or_close)
        rules.define(f"{after}::_", f"{comma} {member}::_", close)
        return f"{member}::0"

    def _tracked_alternatives(self, after: str, count: str) -> list[str]:
        """Return an alternative for each tracked member. Optional ones pass the rule `count`."""
        pair = self._punctuation.pair
        required = [
            _when(f"{pair(member)} {after}::set_bit({bit})", f"bit_clear({bit})")
            for bit, member in enumerate(self._required)
        ]
        order = self._order_bits
        ordered = [
            _when(f"{pair(member)} {after}::incr({order})", f"eq({order}, {index})")
            for index, member in enumerate(self._ordered)
        ]
        optional = [
            _when(f"{pair(member)} {count}::set_bit({bit})", f"bit_clear({bit})", self._below_max)
            for bit, member in enumerate(self._optional, len(self._required))
        ]
        return required + ordered + optional


def _group_by_value(members: list[Member], rules: Rules) -> list[Member]:
    """Merge the keys that take the same values into one terminal, which is one parser item."""
    keys = defaultdict(list)
    for member in members:
        keys[member.value].append(member.key)
    return [Member(rules.terminal(*group), value) for value, group in keys.items()]


def _repeat(pairs: list[str], comma: str, rules: Rules) -> str:
    pair = rules.rule(*pairs)
    return f"{pair} ({comma} {pair})*"


def _and(*conditions: str) -> str:
    real = [condition for condition in conditions if condition != _TRUE]
    return reduce(lambda left, right: f"and({left}, {right})", real) if real else _TRUE


def _when(symbols: str, *conditions: str) -> str:
    return f"{symbols} %if {_and(*conditions)}"
