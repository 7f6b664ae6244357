"""Turns Config's fields into command-line options, and back."""

import argparse
import sys
from dataclasses import MISSING, Field, fields
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from longstride.config import Config
from longstride.errors import SetupError

_OPTIONS = [spec for spec in fields(Config) if spec.default is not MISSING]
_PLACEHOLDERS = {int: "N", float: "X"}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def show_error(message: str) -> None:
    print("longstride: error:", " ".join(message.splitlines()), file=sys.stderr, flush=True)


def _parsing(spec: Field[Any]) -> dict[str, Any]:
    """How argparse should read a field's type."""
    kind: Any = spec.type
    if get_origin(kind) in (Union, UnionType):
        (kind,) = set(get_args(kind)) - {NoneType}
    if kind is bool:
        return {"action": "store_true" if spec.default is False else argparse.BooleanOptionalAction}
    if get_origin(kind) is Literal:
        # Config checks the value, so a wrong one gets its one-line error.
        return {"type": type(get_args(kind)[0]), "metavar": "|".join(map(str, get_args(kind)))}
    return {"type": kind, "metavar": _PLACEHOLDERS.get(kind, spec.name.split("_")[-1].upper())}


def add_config_options(parser: argparse.ArgumentParser) -> None:
    """Adds MODEL and every field. Only options that the user gives appear in the result."""
    model = parser.add_mutually_exclusive_group()
    model.add_argument("model", nargs="?", metavar="MODEL", help="a Hugging Face name or a folder")
    model.add_argument("--model-path", metavar="MODEL", help="another way to give MODEL")
    titles = dict.fromkeys(spec.metadata["group"] for spec in _OPTIONS)
    groups = {title: parser.add_argument_group(title) for title in titles}
    for spec in _OPTIONS:
        text = spec.metadata["help"]
        if spec.default is not None and spec.default is not False:
            text += f" (default: {spec.default})"
        groups[spec.metadata["group"]].add_argument(
            flag(spec.name),
            *(flag(alias.lstrip("-")) for alias in spec.metadata.get("aliases") or ()),
            dest=spec.name,
            default=argparse.SUPPRESS,
            help=text.replace("%", "%%"),
            **_parsing(spec),
        )


def given_options(args: argparse.Namespace) -> dict[str, Any]:
    return {spec.name: getattr(args, spec.name) for spec in _OPTIONS if spec.name in args}


def given_settings(args: argparse.Namespace) -> dict[str, Any]:
    """The fields of Config that the user gave, which must include the model."""
    model = args.model or args.model_path
    if not model:
        raise SetupError("give a MODEL: a Hugging Face name or a folder")
    return {"model": model, **given_options(args)}


def command_line(config: Config) -> list[str]:
    """The arguments that parse to `config`."""
    words = [f"--model-path={config.model}"]
    for spec in _OPTIONS:
        value = getattr(config, spec.name)
        if value == spec.default:
            continue
        if isinstance(value, bool):
            words.append(flag(spec.name if value else f"no_{spec.name}"))
        else:
            words.append(f"{flag(spec.name)}={value}")
    return words
