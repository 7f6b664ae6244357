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
    # From rank 0 of the target worker: a rank, rank 0's process id, and two file descriptors.
    parser.add_argument("--rank", type=int, nargs=4, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> None:
    from longstride.rpc.child import die_with, supervised
    from longstride.rpc.metrics import introduce
    from longstride.worker.allocator import choose_shareable_allocator

    if args.rank:
        rank, parent, *files = args.rank
        die_with(parent)
        from longstride.target_worker.parallel import follower

        return follower.run(Config(**given_settings(args)), rank, *files)
    name, folder = args.command, args.supervisor_folder
    with supervised(name, folder) if folder else nullcontext():
        config = Config(**given_settings(args))
        introduce(name, config)
        if name.endswith("-worker"):
            choose_shareable_allocator()
        import_module(f"longstride.{name.replace('-', '_')}.service").run(config)
