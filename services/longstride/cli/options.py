"""The options of a server on the command line. launch_line/ gives them their meaning."""

import argparse
from collections.abc import Iterable, Sequence
from dataclasses import Field
from typing import Any, Literal, NoReturn, get_args, get_origin

from longstride.config import OPTIONS, flag
from longstride.errors import SetupError
from longstride.launch_line.translate import (
    CONFIG_FILE,
    RULES,
    LaunchLine,
    find_rule,
    unknown,
    with_dashes,
)
from longstride.launch_line.values import field_type

_METAVARS = {int: "N", float: "X"}
# The options that --help shows besides the fields of Config: the group, the value and the help.
_OTHER_OPTIONS = {
    "--speculative-config": (
        "speculation",
        "JSON",
        "vLLM's way to give the speculation options; a flag overrules its key",
    ),
    "--api-key": (
        "security",
        "KEY",
        "API keys, which other users can see in this command's line; prefer --api-key-file",
    ),
}


def positive_int(text: str) -> int:
    """Parse an argument that must be at least 1."""
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


class _ServerOption(argparse.Action):
    """Records a flag as it was given, in `args.server_options`. The last one given comes last."""

    def __call__(self, parser: Any, args: Any, values: Any, name: str | None = None) -> None:
        others = {key: value for key, value in args.server_options.items() if key != name}
        args.server_options = others | {name: True if self.nargs == 0 else values}


class CommandParser(argparse.ArgumentParser):
    """The parser of one command, whose errors are one line.

    With `add_config_options`, it also takes vLLM's and SGLang's flags. Its result then has a
    `launch_line`, and an attribute for each setting that was given.
    """

    def error(self, message: str) -> NoReturn:
        raise SetupError(message)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = [_with_dashes(word) for word in args]
        has_server_options = self.get_default("server_options") is not None
        if has_server_options:
            self._add_peer_flags(words)
        parsed, extras = super().parse_known_args(words, namespace)
        if extras:
            self._refuse(extras, words, RULES if has_server_options else {})
        if has_server_options:
            parsed.launch_line = LaunchLine(_with_model(parsed.server_options, parsed.model))
            vars(parsed).update(parsed.launch_line.settings)
        return parsed, []

    def _add_peer_flags(self, words: Sequence[str]) -> None:
        """Add only the flags that this line uses, so the table costs no time and no --help."""
        for name in (word.partition("=")[0] for word in words):
            if name not in self._option_string_actions and find_rule(name):
                _add_option(self, name, help=argparse.SUPPRESS)

    def _refuse(self, extras: list[str], words: list[str], peer_flags: Iterable[str]) -> NoReturn:
        """Name the word that has no place, but never a value, which might be a secret."""
        if names := [word.partition("=")[0] for word in extras if word.startswith("-")]:
            raise unknown("option", names[0], [*self._option_string_actions, *peer_flags])
        last = max(index for index, word in enumerate(words) if word == extras[0])
        flags = [word.partition("=")[0] for word in words[:last] if word.startswith("-")]
        self.error(f"too many arguments after {flags[-1] if flags else self.prog}")


def _with_dashes(word: str) -> str:
    name, equals, value = word.partition("=")
    is_flag = name.startswith("--") and " " not in name  # as argparse decides
    return with_dashes(name) + equals + value if is_flag else word


def _with_model(options: dict[str, Any], model: str | None) -> dict[str, Any]:
    """Add the positional MODEL to the options."""
    named = [name for name in ("--model", "--model-path") if name in options]
    if model and named:
        raise SetupError(f"give MODEL or {named[0]}, not both")
    names = options.get("--served-model-name", [])
    if not (model or named or CONFIG_FILE in options) and len(names) > 1:
        *names, model = names  # In `--served-model-name NAME MODEL`, the flag took both.
        options = options | {"--served-model-name": names}
    return options | {"--model": model} if model else options


def _add_option(group: Any, name: str, *other_names: str, **keywords: Any) -> None:
    rule = find_rule(name)
    group.add_argument(
        name,
        *other_names,
        action=_ServerOption,
        nargs=rule.nargs if rule else None,
        default=argparse.SUPPRESS,
        **keywords,
    )


def _metavar(spec: Field[Any]) -> str:
    kind = field_type(spec)
    if get_origin(kind) is Literal:
        return "|".join(get_args(kind))
    return _METAVARS.get(kind, spec.name.split("_")[-1].upper())


def add_config_options(parser: argparse.ArgumentParser) -> None:
    """Add MODEL and every field of Config to a CommandParser."""
    parser.set_defaults(server_options={})
    parser.epilog = "vLLM's and SGLang's flags are also understood: see docs/migrating.md."
    parser.add_argument("model", nargs="?", metavar="MODEL", help="a Hugging Face name or a folder")
    _add_option(parser, "--model", "--model-path", metavar="MODEL", help="other ways to give MODEL")
    _add_option(parser, CONFIG_FILE, metavar="FILE", help="YAML file of `option: value` lines")
    titles = dict.fromkeys(spec.metadata["group"] for spec in OPTIONS)
    groups = {title: parser.add_argument_group(title) for title in titles}
    for spec in OPTIONS:
        text = spec.metadata["help"]
        if spec.default is not None and spec.default is not False:
            text += f" (default: {spec.default})"
        negated = [flag(f"no_{spec.name}")] if spec.default is True else []
        _add_option(
            groups[spec.metadata["group"]],
            flag(spec.name),
            *negated,
            metavar=_metavar(spec),
            help=text.replace("%", "%%"),
        )
    for name, (title, metavar, text) in _OTHER_OPTIONS.items():
        _add_option(groups[title], name, metavar=metavar, help=text)


def given_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the settings that the user gave, without the model."""
    return {name: value for name, value in args.launch_line.settings.items() if name != "model"}


def given_settings(args: argparse.Namespace) -> dict[str, Any]:
    """Return the settings that the user gave, with the model, which is required."""
    if not args.model:
        raise SetupError("give a MODEL before the options: a Hugging Face name or a folder")
    return dict(args.launch_line.settings)
