"""Measure the server at --host and --grpc-port (and --port, for HTTP) or, given MODEL, one started
for the benchmark. Reports tokens/s, time to first token, tokens per round and ms per round."""

import argparse
import json
from pathlib import Path
from typing import Any

from longstride.cli.options import positive_int
from longstride.cli.requests import add_request_options, connect, request_options, ssl_context
from longstride.errors import SetupError


def _positive_ints(text: str) -> list[int]:
    return [positive_int(part) for part in text.split(",")]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("benchmark")
    add, source = group.add_argument, group.add_mutually_exclusive_group().add_argument
    source("--prompts", type=Path, metavar="FILE", help="JSON or text (default: built in)")
    source(
        "--input-tokens", type=positive_int, metavar="N", help="use prompts of N random token ids"
    )
    add(
        "--concurrency",
        type=_positive_ints,
        default=[1],
        metavar="N,N",
        help="concurrent users (default: 1)",
    )
    add(
        "--requests",
        type=positive_int,
        metavar="N",
        help="default: every prompt, and at least 4 per user",
    )
    add(
        "--warm-up", type=int, default=1, metavar="N", help="untimed requests per user (default: 1)"
    )
    add("--ignore-eos", action="store_true", help="always emit --max-tokens, as random prompts do")
    add("--api", choices=["grpc", "http"], default="grpc", help="the API to use (default: grpc)")
    add("--json", metavar="FILE", help="also write the results as JSON; - prints only the JSON")
    add_request_options(parser, {"max_tokens": 256, "temperature": 0.0})


def run(args: argparse.Namespace) -> None:
    from longstride.bench.report import print_report

    _check_arguments(args)
    report = _benchmark(args)
    if args.json == "-":
        print(json.dumps(report, indent=2))
        return
    try:
        print_report(report)
    finally:  # If either output fails, the other still has the results.
        if args.json:
            _write_json(args.json, report)


def _write_json(file: str, report: dict[str, Any]) -> None:
    try:
        Path(file).write_text(json.dumps(report, indent=2) + "\n")
    except OSError as error:
        raise SetupError(f"cannot write {file}: {error.strerror}") from error


def _check_arguments(args: argparse.Namespace) -> None:
    if args.json and not Path(args.json).parent.is_dir():
        raise SetupError(f"cannot write {args.json}: no such folder")
    if args.json and Path(args.json).is_dir():
        raise SetupError(f"cannot write {args.json}: it is a folder")
    if args.options.get("n", 1) != 1:
        raise SetupError("each request must have one answer; use --concurrency in place of n")
    # The report describes the server on the gRPC port, so a default port could be another server's.
    if not args.model and args.api == "http" and ("port" in args) != ("grpc_port" in args):
        raise SetupError("--api http needs both --port and --grpc-port, or neither")


def _benchmark(args: argparse.Namespace) -> dict[str, Any]:
    import asyncio

    from longstride.bench.timing import grpc_sender, http_sender
    from longstride.bench.workload import Workload
    from longstride.prompts.reading import read_prompts

    chats = [] if args.input_tokens else read_prompts(args.prompts)
    options = request_options(args, uses_grpc=args.api == "grpc")
    if args.ignore_eos or args.input_tokens:
        options.setdefault("ignore_eos", True)
    with connect(args) as (client, http_address):
        model = client.model()
        workload = Workload(
            chats, args.input_tokens, model.vocab_size, args.requests, args.warm_up, options
        )
        if args.api == "http":
            sender = http_sender(http_address, model.name, client.api_key, ssl_context(args))
        else:
            sender = grpc_sender(client.address, client.api_key, client.tls)
        results = asyncio.run(workload.run(sender, args.concurrency))
    source = str(args.prompts or "built in") if chats else f"{args.input_tokens} random tokens"
    return {
        "model": model.name,
        "device": model.device_name,
        "dtype": model.dtype,
        "drafter": model.drafter,
        "simulated": model.random_weights,
        "simulated_accept_length": model.simulated_accept_length or None,
        "api": args.api,
        "prompts": source,
        "options": options,
        "results": results,
    }
