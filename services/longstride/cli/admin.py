"""Pause or resume a running server, abort its requests, or flush its prefix cache.
Each action prints the replica's status as JSON."""

import argparse
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from longstride.config import Config
from longstride.errors import SetupError

if TYPE_CHECKING:
    from longstride.client.admin import AdminClient

_ACTIONS = {
    "status": "change nothing",
    "pause": "make new requests wait, and stop generating",
    "resume": "end a pause",
    "abort": "end requests, whose callers keep the tokens so far",
    "flush-cache": "empty the prefix cache",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    actions = {name: subparsers.add_parser(name, help=text) for name, text in _ACTIONS.items()}
    actions["pause"].add_argument(
        "--mode",
        choices=["keep", "wait", "abort"],
        default="keep",
        help="whether started requests stand still, finish first or end (default: %(default)s)",
    )
    which = actions["abort"].add_mutually_exclusive_group(required=True)
    which.add_argument("--request-id", nargs="+", metavar="ID", help="the requests to end")
    which.add_argument("--all", action="store_true", help="end all that run or wait")
    for action in actions.values():
        add_connection_arguments(action)


def run(args: argparse.Namespace) -> None:
    from google.protobuf.json_format import MessageToDict

    report = {}
    with connect(args, "the call") as admin:
        match args.action:
            case "pause":
                admin.pause(args.mode)
            case "resume":
                admin.resume()
            case "abort":
                report["aborted"] = admin.abort(args.request_id)
            case "flush-cache":
                admin.flush_cache()
        report |= MessageToDict(
            admin.status(),
            always_print_fields_with_no_presence=True,
            preserving_proto_field_name=True,
        )
    print(json.dumps(report, sort_keys=True))


def add_connection_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--address",
        default=Config.scheduler_address,
        help="the admin address that `serve` logs, which is the scheduler's (default: %(default)s)",
    )
    add("--service-secret-file", metavar="FILE", help="the server's secret, if it has one")


@contextmanager
def connect(args: argparse.Namespace, subject: str) -> Iterator["AdminClient"]:
    """Yield a client of the admin API, and raise its failures as SetupErrors about `subject`."""
    from grpc import StatusCode

    from longstride.client.admin import AdminClient
    from longstride.client.inference import RequestError
    from longstride.rpc.auth import first_key

    secret = first_key("--service-secret-file", args.service_secret_file)
    try:
        with AdminClient(args.address, secret) as admin:
            yield admin
    except RequestError as error:
        if error.code() in (StatusCode.INVALID_ARGUMENT, StatusCode.FAILED_PRECONDITION):
            raise SetupError(f"nothing was changed: {error}") from error
        raise SetupError(
            f"{subject} failed at {args.address}, which should be the admin address that `serve` "
            f"logs: {error}"
        ) from error
