"""Defines a command-line option for each field of Config, and reads what the user gave."""

import argparse
from dataclasses import Field
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from longstride.cli.speculative_config import read_speculative_config
from longstride.config import OPTIONS, flag
from longstride.errors import SetupError

_METAVARS = {int: "N", float: "X"}


def positive_int(text: str) -> int:
    """Parse an argument that must be at least 1."""
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def _argparse_keywords(spec: Field[Any]) -> dict[str, Any]:
    """Return the keywords of `add_argument` that parse a field's type."""
    kind: Any = spec.type
    if get_origin(kind) in (Union, UnionType):
        (kind,) = set(get_args(kind)) - {NoneType}
    if kind is bool:
        return {"action": "store_true" if spec.default is False else argparse.BooleanOptionalAction}
    if get_origin(kind) is Literal:
        # No `choices`: Config checks the value, and its error is one line without the usage.
        return {"type": type(get_args(kind)[0]), "metavar": "|".join(map(str, get_args(kind)))}
    return {"type": kind, "metavar": _METAVARS.get(kind, spec.name.split("_")[-1].upper())}


def add_config_options(parser: argparse.ArgumentParser) -> None:
    """Add MODEL and every field of Config. Options that are not given stay out of the result."""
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
            **_argparse_keywords(spec),
        )
    parser.add_argument(
        "--speculative-config",
        default="{}",
        metavar="JSON",
        help="vLLM's way to give the speculation options; a flag overrules its key",
    )


def given_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the fields of Config that the user gave, without the model."""
    flags = {spec.name: getattr(args, spec.name) for spec in OPTIONS if spec.name in args}
    return read_speculative_config(args.speculative_config) | flags


def given_settings(args: argparse.Namespace) -> dict[str, Any]:
    """Return the fields of Config that the user gave, with the model, which is required."""
    model = args.model or args.model_path
    if not model:
        raise SetupError("give a MODEL: a Hugging Face name or a folder")
    return {"model": model, **given_options(args)}
