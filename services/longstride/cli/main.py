"""Parses the command line and runs a command."""

import argparse
import errno
import logging
import os
import signal
import sys

from longstride.cli import admin, batch, bench, chat, check, serve, service, train, update_weights
from longstride.cli.options import CommandParser
from longstride.errors import SetupError, print_error

# A command's module has `add_arguments(parser)` and `run(args)`, and imports heavy packages only
# inside `run`. The module's docstring is the command's description in --help.
COMMANDS = {
    "serve": (serve, "start all the services for a model"),
    "replica": (serve, "start a scheduler and its workers, for routers that run elsewhere"),
    "chat": (chat, "chat in the terminal"),
    "batch": (batch, "run a file of requests in OpenAI's batch format"),
    "bench": (bench, "measure a server's speed"),
    "train": (train, "distil a drafter from a model"),
    "check": (check, "tell whether a drafter works with a model"),
    "update-weights": (update_weights, "replace a running server's weights"),
    "admin": (admin, "pause or resume a running server, abort requests, or flush its cache"),
    "router": (service, "run only the router: the gRPC and HTTP APIs"),
    "scheduler": (service, "run only the scheduler: batching, KV pages and the prefix cache"),
    "draft-worker": (service, "run only the draft worker, which proposes tokens"),
    "target-worker": (service, "run only the target worker, which verifies them"),
}


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from longstride.version import package_version  # Reading it is slow.

        print("longstride", package_version())
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="longstride",
        description="Serve language models with speculative decoding.",
        epilog="Start with: longstride serve HuggingFaceTB/SmolLM2-360M-Instruct",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(
        dest="command", metavar="COMMAND", required=True, parser_class=CommandParser
    )
    for name, (module, summary) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=module.__doc__)
        command.allow_abbrev = False
        command.add_argument("--version", action=_Version, nargs=0, help=argparse.SUPPRESS)
        module.add_arguments(command)
    return parser


def main(argv: list[str] | None = None) -> int:
    """Run a command and return its exit status. An expected failure prints one line."""
    try:
        args = build_parser().parse_args(argv)
        _set_up_process(args)
        module, _ = COMMANDS[args.command]
        try:
            module.run(args)
        finally:
            _flush_output()
    except SetupError as error:
        print_error(str(error))
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # The reader of standard output, such as `head`, has exited.
        return 128 + signal.SIGPIPE
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        print_error(f"a write failed: {error}")
        return 1
    return 0


def _set_up_process(args: argparse.Namespace) -> None:
    """Apply the options that hold for a whole process, and log the notes on the others."""
    logging.basicConfig(format=f"%(asctime)s {args.command}: %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("longstride").setLevel(vars(args).get("log_level", "info").upper())
    if folder := vars(args).get("download_dir"):
        os.environ["HF_HUB_CACHE"] = folder  # huggingface_hub reads it when it is imported.
    if "launch_line" in args:
        args.launch_line.log_notes()


def _flush_output() -> None:
    """Flush standard output. On failure, discard the rest so that exiting does not fail again."""
    try:
        print(end="", flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            raise
        raise SetupError(f"cannot write to standard output: {error.strerror}") from error
