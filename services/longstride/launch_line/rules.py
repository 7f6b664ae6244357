"""The kinds of entry in table.py."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Followed:
    """The value goes to a field of Config, through `read` if it is written in another form."""

    field: str
    read: Callable[[str, Any], Any] | None = None  # It takes the flag's name and the value.


@dataclass(frozen=True)
class Sets:
    """The flag, or this value of it, stands for fixed settings."""

    settings: Mapping[str, Any]


@dataclass(frozen=True)
class Merged:
    """The value joins the JSON object in a field, under `key` if one is given."""

    field: str
    key: str | None = None


@dataclass(frozen=True)
class Chain:
    """The value is the length of a chain of draft tokens, which is what vLLM drafts."""


@dataclass(frozen=True)
class Keys:
    """The value is a JSON object, and each of its keys has a rule."""

    rules: Mapping[str, "Rule"]


@dataclass(frozen=True)
class Noted:
    """The flag is not needed. Never for one that would change the output or the security."""

    reason: str


@dataclass(frozen=True)
class Refused:
    advice: str


Outcome = Followed | Sets | Merged | Chain | Keys | Noted | Refused


@dataclass(frozen=True)
class Rule:
    """A flag's outcome. `cases` has those of particular values, in lower case."""

    outcome: Outcome
    cases: Mapping[str, Outcome] = field(default_factory=dict)
    nargs: Literal[0, "+"] | None = None  # as in argparse

    @property
    def is_switch(self) -> bool:
        return self.nargs == 0


DEFAULT = Noted("that is the default")


def sets(**settings: Any) -> Sets:
    return Sets(settings)


def switch(on: Outcome, off: Outcome = DEFAULT) -> Rule:
    """A flag without a value. `off` is the outcome of `--no-FLAG`, or of false in a file."""
    return Rule(on, {"false": off}, nargs=0)


def by_name(rules: Mapping[str, Any]) -> dict[str, Any]:
    """Give each of the names in a key, which spaces separate, an entry of its own."""
    return {name: rule for names, rule in rules.items() for name in names.split()}
