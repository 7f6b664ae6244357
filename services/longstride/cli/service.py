"""Run one service. Give every service the same MODEL and options: they find each other at the
addresses under "services". `longstride serve` runs them all."""

import argparse
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path

from longstride.cli import serve
from longstride.cli.options import given_settings
from longstride.config import Config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    serve.add_arguments(parser)
    parser.add_argument("--supervisor-folder", type=Path, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> None:
    from longstride.process import supervised

    name, folder = args.command, args.supervisor_folder
    with supervised(name, folder) if folder else nullcontext():
        config = Config(**given_settings(args))
        import_module(f"longstride.{name.replace('-', '_')}.service").run(config)
