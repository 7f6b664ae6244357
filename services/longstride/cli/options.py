"""Turns Config's fields into command-line options, and back."""

import argparse
from dataclasses import Field
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from longstride.config import OPTIONS, flag
from longstride.errors import SetupError

_PLACEHOLDERS = {int: "N", float: "X"}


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
    titles = dict.fromkeys(spec.metadata["group"] for spec in OPTIONS)
    groups = {title: parser.add_argument_group(title) for title in titles}
    for spec in OPTIONS:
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
    return {spec.name: getattr(args, spec.name) for spec in OPTIONS if spec.name in args}


def given_settings(args: argparse.Namespace) -> dict[str, Any]:
    """The fields of Config that the user gave, which must include the model."""
    model = args.model or args.model_path
    if not model:
        raise SetupError("give a MODEL: a Hugging Face name or a folder")
    return {"model": model, **given_options(args)}
