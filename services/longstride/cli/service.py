"""Run one service. Give every service the same MODEL and options: they find each other at the
addresses under "services". `longstride serve` runs them all."""

import argparse
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path

from longstride.cli import serve
from longstride.cli.options import given_settings
from longstride.config import Config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    serve.add_arguments(parser)
    parser.add_argument("--supervisor-folder", type=Path, help=argparse.SUPPRESS)
    # Rank 0 of the target worker starts each other tensor-parallel rank with this option. Its
    # values are the rank, rank 0's process id, and two inherited file descriptors.
    parser.add_argument("--rank", type=int, nargs=4, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> None:
    from longstride.rpc.child import die_with
    from longstride.rpc.metrics import set_service_info
    from longstride.supervisor.api_keys import with_key_file, without_api_key
    from longstride.supervisor.supervised import supervised
    from longstride.worker.allocator import choose_shareable_allocator

    if args.rank:
        rank, parent_pid, *fds = args.rank
        die_with(parent_pid)
        from longstride.target_worker.parallel import follower

        return follower.run(Config(**given_settings(args)), rank, *fds)
    name, folder = args.command, args.supervisor_folder
    with ExitStack() as stack:
        if folder:
            stack.enter_context(supervised(name, folder))
        settings = given_settings(args)
        if name == "router":
            settings = stack.enter_context(with_key_file(settings))
        config = Config(**without_api_key(settings))
        set_service_info(name, config)
        if name.endswith("-worker"):
            choose_shareable_allocator()
        import_module(f"longstride.{name.replace('-', '_')}.service").run(config)
