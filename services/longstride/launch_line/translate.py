"""Applies the table to the options of a command line, a --config file or a call of `launch`."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import fields
from difflib import get_close_matches
from typing import Any

from longstride.config import OPTIONS, Config, check_option, flag
from longstride.errors import SetupError
from longstride.launch_line.rules import (
    Chain,
    Followed,
    Keys,
    Merged,
    Noted,
    Refused,
    Rule,
    Sets,
)
from longstride.launch_line.table import PEER_FLAGS
from longstride.launch_line.values import json_or_text, read_bool, read_field, read_int, read_text
from longstride.settings_file import merge, parse_object

log = logging.getLogger(__name__)

CONFIG_FILE = "--config"
_FIELDS = {spec.name: spec for spec in fields(Config)}
RULES = {
    flag(spec.name): Rule(Followed(spec.name), nargs=0 if spec.type is bool else None)
    for spec in OPTIONS
} | PEER_FLAGS


def with_dashes(name: str) -> str:
    """Spell `--max_model_len` with dashes. What follows a dot is a JSON key, and stays as it is."""
    base, dot, keys = name.partition(".")
    return base.replace("_", "-") + dot + keys


def find_rule(name: str) -> Rule | None:
    """Return the rule for a flag, for its `--no-FLAG` if it is a switch, or for its `FLAG.KEY`."""
    base, dot, _ = name.partition(".")
    if dot:
        return Rule(RULES[base].outcome) if base in RULES else None
    return RULES.get(_negated_switch(name) or name)


def _negated_switch(name: str) -> str | None:
    base = "--" + name.removeprefix("--no-")
    return base if name not in RULES and base in RULES and RULES[base].is_switch else None


def unknown(kind: str, name: str, known: Iterable[str]) -> SetupError:
    nearest = get_close_matches(name, list(known), n=1, cutoff=0.7)
    hint = f"did you mean {nearest[0]}?" if nearest else "see --help for the options"
    return SetupError(f"unknown {kind} {name!r}; {hint}")


class LaunchLine:
    """The `settings` that some options stand for: fields of Config, and perhaps `api_key`.

    `options` are flags and their values. A later flag overrules an earlier one, any flag overrules
    a key of --speculative-config, and the line overrules its --config file. A SetupError lists
    every refused flag.
    """

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.settings: dict[str, Any] = {}
        self._notes: dict[str, list[str]] = defaultdict(list)  # the flags, by reason
        self._refusals: list[str] = []
        options = {name: value for name, value in options.items() if value is not None}
        if (file := options.pop(CONFIG_FILE, None)) is not None:
            from longstride.launch_line.config_file import read_config_file  # YAML is slow to load.

            saved = _as_flags(read_config_file(read_text(CONFIG_FILE, file)))
            self._apply_all({name: value for name, value in saved.items() if name not in options})
        self._apply_all(options)
        if self._refusals:
            raise SetupError(". ".join(self._refusals))

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "LaunchLine":
        return cls(_as_flags(keywords))

    def log_notes(self) -> None:
        for reason, names in self._notes.items():
            log.warning("%s: not needed, as %s", ", ".join(names), reason)

    def _apply_all(self, options: Mapping[str, Any]) -> None:
        given = [_plain(name, value) for name, value in options.items() if value is not None]
        for name, value in sorted(given, key=lambda o: not isinstance(RULES[o[0]].outcome, Keys)):
            self._apply(name, RULES[name], value)

    def _apply(self, name: str, rule: Rule, value: Any) -> None:
        if rule.is_switch:
            value = read_bool(name, value)
        match rule.cases.get(str(value).lower(), rule.outcome):
            case Followed(field, read):
                self.settings[field] = read(name, value) if read else _read(field, name, value)
            case Sets(settings):
                self.settings |= settings
            case Merged(field, key):
                update = {key: json_or_text(value)} if key else _json_object(name, value)
                self._merge(name, field, update)
            case Chain():
                steps = _read("speculative_num_steps", name, read_int(name, value))
                self.settings["speculative_num_steps"] = steps
                self.settings["speculative_eagle_topk"] = 1
                self.settings["speculative_num_draft_tokens"] = steps + 1
            case Keys(rules):
                for key, item in _json_object(name, value).items():
                    if key not in rules:
                        raise unknown(f"{name} key", str(key), rules)
                    if item is not None:
                        self._apply(f"{name}.{key}", rules[key], item)
            case Noted(reason):
                if (shown := _shown(name, rule, value)) not in self._notes[reason]:
                    self._notes[reason].append(shown)
            case Refused(advice):
                self._refusals.append(f"{_shown(name, rule, value)} is refused: {advice}")

    def _merge(self, name: str, field: str, update: dict[str, Any]) -> None:
        earlier = json.loads(self.settings.get(field, "{}"))
        try:
            self.settings[field] = json.dumps(merge(earlier, update))
        except (TypeError, ValueError, RecursionError) as error:
            raise SetupError(f"{name} must hold only JSON's values: {error}") from error


def _as_flags(keywords: Mapping[str, Any]) -> dict[str, Any]:
    return {with_dashes(f"--{key.lstrip('-')}"): value for key, value in keywords.items()}


def _plain(name: str, value: Any) -> tuple[str, Any]:
    """Rewrite `--no-FLAG` and `--FLAG.KEY VALUE` as a value of `--FLAG`."""
    if not find_rule(name):
        raise unknown("option", name.partition(".")[0], RULES)
    if base := _negated_switch(name):
        return base, not read_bool(name, value)
    base, *keys = name.removesuffix("+").split(".")
    if keys:  # vLLM's `--FLAG.KEY+ a,b` gives a list.
        value = read_text(name, value).split(",") if name.endswith("+") else json_or_text(value)
    for key in reversed(keys):
        value = {key: value}
    return base, value


def _read(field: str, name: str, value: Any) -> Any:
    value = read_field(_FIELDS[field], name, value)
    check_option(_FIELDS[field], name, value)
    return value


def _json_object(name: str, value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else parse_object(str(value) or "{}", name)


def _shown(name: str, rule: Rule, value: Any) -> str:
    """Spell a flag for a message. Its value, which might be a secret, shows only if it matters."""
    if rule.is_switch:
        return name if value else name.replace("--", "--no-", 1)
    return f"{name} {value!s:.80}" if rule.cases else name
