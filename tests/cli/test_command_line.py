import re
import subprocess
import sys
from dataclasses import fields, replace
from importlib import metadata
from typing import Literal, get_args, get_origin

import pytest

from longstride import Config
from longstride.cli import options
from longstride.cli.main import COMMANDS, build_parser, main
from longstride.config import command_line, flag


def parse(*args):
    return options.given_settings(build_parser().parse_args(["serve", *args]))


def non_default_value(spec):
    if get_origin(spec.type) is Literal:
        return get_args(spec.type)[-1]
    if spec.type is bool:
        return not spec.default
    within = spec.metadata.get("within")
    if spec.name in ("hf_overrides", "chat_template_kwargs"):
        return '{"a": "-b c=%d"}'
    return within[1] if within else "-a b=%c"


def test_every_field_round_trips_through_the_command_line():
    base = Config("-model", random_weights=True)
    for spec in fields(Config):
        config = replace(base, **{spec.name: non_default_value(spec)})
        assert Config(**parse(*command_line(config))) == config


def test_only_given_options_are_settings():
    assert parse("--port", "8000", "m") == {"model": "m", "port": 8000}
    assert parse("--model-path", "m") == {"model": "m"}


def test_help_shows_every_field_and_not_the_peers_flags(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["serve", "--enforce-eager", "--help"])
    shown = set(re.findall(r"^  (--[a-z-]+)", capsys.readouterr().out, re.MULTILINE))
    others = {"--config", "--speculative-config", "--api-key"}
    assert shown == {flag(spec.name) for spec in fields(Config)} | others


@pytest.mark.parametrize("args", [["--version"], ["serve", "--version"]])
def test_version(args, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(args)
    assert capsys.readouterr().out == f"longstride {metadata.version('longstride')}\n"


@pytest.mark.parametrize("command", COMMANDS)
def test_help_describes_the_options(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"usage: longstride {command}" in capsys.readouterr().out


def test_the_package_and_its_parser_import_nothing_heavy():
    script = "import sys, longstride.cli.main as m; m.build_parser(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "transformers", "grpc", "aiohttp", "rich", "numpy", "yaml"} & set(modules)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["serve"], "give a MODEL"),
        (["scheduler", "m", "--page-size=0"], "--page-size must be from 1"),
        (["serve", "m", "--port"], "--port: expected one argument"),
        (["train", "m"], "required: --method, --output"),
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
