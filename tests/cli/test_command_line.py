import subprocess
import sys
from dataclasses import fields, make_dataclass, replace
from typing import Literal, get_args, get_origin

import pytest

from longstride import Config
from longstride.cli import options
from longstride.cli.main import COMMANDS, build_parser, main
from longstride.config import command_line, option


def parse(*args):
    return options.given_settings(build_parser().parse_args(["serve", *args]))


def non_default_value(spec):
    if get_origin(spec.type) is Literal:
        return get_args(spec.type)[-1]
    if spec.type is bool:
        return not spec.default
    within = spec.metadata.get("within")
    return within[1] if within else "-a b=%c"


def test_every_field_round_trips_through_the_command_line():
    base = Config("-model", random_weights=True)
    for spec in fields(Config):
        config = replace(base, **{spec.name: non_default_value(spec)})
        assert Config(**parse(*command_line(config))) == config


def test_only_given_options_are_settings():
    assert parse("--port", "8000", "m") == {"model": "m", "port": 8000}
    assert parse("--model-path", "m") == {"model": "m"}


def test_new_fields_and_their_aliases_become_options(monkeypatch):
    width = option(None, "100% wide", "new")
    width.metadata = {**width.metadata, "aliases": ("--breadth",)}
    shiny = option(True, "shines", "new")
    new = make_dataclass("New", [("width", int | None, width), ("shiny", bool, shiny)])
    monkeypatch.setattr(options, "OPTIONS", fields(new))
    assert parse("m", "--breadth=3", "--no-shiny") == {"model": "m", "width": 3, "shiny": False}


@pytest.mark.parametrize("command", COMMANDS)
def test_help_describes_the_options(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"usage: longstride {command}" in capsys.readouterr().out


def test_the_package_and_its_parser_import_nothing_heavy():
    script = "import sys, longstride.cli.main as m; m.build_parser(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "transformers", "grpc", "aiohttp", "rich", "numpy"} & set(modules)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["serve"], "give a MODEL"),
        (["scheduler", "m", "--page-size=0"], "--page-size must be from 1"),
        (["chat", "--draft=d"], "--draft needs MODEL"),
        (["chat", "m", '--options={"colour": 1}'], "unknown options: colour"),
        (["bench", "m", '--options={"top_k": "many"}'], "bad request options"),
        (["bench", "m", "--metrics-port=9"], "--metrics-port is for a service run alone"),
        (["bench", "m", "--prompts=missing.jsonl"], "cannot read missing.jsonl"),
        (["bench", "m", "--json=missing/out.json"], "no such folder"),
        (["bench", "--api=http", "--port=9"], "both --port and --grpc-port"),
        (["bench", "m", "--api=http", '--options={"n": 2}'], "use --concurrency"),
    ],
)
def test_a_mistake_gives_a_one_line_error(args, cause, capsys):
    assert main(args) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
