"""Run a file in OpenAI's batch format on the server at --host, --port and --grpc-port or, given
MODEL, on one started for it. The same command again resumes. Request options are defaults for the
bodies. The exit status is 0 only if every request has succeeded."""

import argparse
import logging
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from longstride.cli.options import positive_int
from longstride.cli.requests import add_request_options, connect, request_options, ssl_context
from longstride.errors import SetupError

if TYPE_CHECKING:
    from longstride.batch.output_file import OutputFile

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("batch").add_argument
    add("input", type=Path, metavar="IN.jsonl", help="lines with custom_id, method, url and body")
    add("output", type=Path, metavar="OUT.jsonl", help="gets one line for each request")
    add(
        "--concurrency",
        type=positive_int,
        metavar="N",
        help="outputs to keep open (default: twice what the server runs at once)",
    )
    add(
        "--retry-seconds",
        type=float,
        metavar="X",
        help="give up once the server has accepted nothing for this long (default: 120)",
    )
    add("--no-progress", action="store_true", help="draw no progress bar on a terminal")
    add_request_options(parser, {})
    parser.usage = "%(prog)s IN.jsonl OUT.jsonl [MODEL] [options]"


def run(args: argparse.Namespace) -> None:
    from longstride.batch.input_file import MAX_REPORTED_LINES, read_requests
    from longstride.batch.output_file import OutputFile

    # Otherwise the requests would go to the default port, which could be another server's.
    if not args.model and "grpc_port" in args and "port" not in args:
        raise SetupError("--grpc-port needs --port too, because the requests go over HTTP")
    requests = read_requests(args.input, request_options(args, uses_grpc=False))
    if args.output.exists() and args.output.samefile(args.input):
        raise SetupError(f"{args.output} is the input itself: name another output file")
    with closing(OutputFile(args.output, requests)) as output:
        output.read_earlier_lines()
        num_unanswered = len(output.unanswered())
        log.info("%d of %d requests are left to run", num_unanswered, len(requests))
        if num_unanswered:
            _send(args, output)
        output.sort()
        failures = output.failures()
    for request, message in failures[:MAX_REPORTED_LINES]:
        log.error("%s, line %d failed: %r", args.input, request.line_number, message)
    if failures:
        raise SetupError(f"{len(failures)} of {len(requests)} requests failed: see {args.output}")
    log.info("all %d requests have succeeded", len(requests))


def _send(args: argparse.Namespace, output: "OutputFile") -> None:
    import asyncio

    from longstride.batch.sending import send_unanswered
    from longstride.client.window import RETRY_SECONDS, Window, window_size

    with connect(args) as (client, http_address):
        window = Window(
            args.concurrency or window_size(client.model()),
            RETRY_SECONDS if args.retry_seconds is None else args.retry_seconds,
            show_progress=not args.no_progress,
        )
        output.drop_outdated_lines()
        tls = ssl_context(args)
        asyncio.run(send_unanswered(output, window, http_address, client.api_key, tls))
