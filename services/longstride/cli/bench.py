"""Measure the server at --host and --grpc-port (and --port, for HTTP) or, given MODEL, one started
for the benchmark. Reports tokens/s, time to first token, tokens a round and ms a round."""

import argparse
import json
import ssl
from pathlib import Path
from typing import Any

from longstride.cli.requests import add_request_options, connect, count, request_options
from longstride.errors import SetupError


def counts(text: str) -> list[int]:
    return [count(part) for part in text.split(",")]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("benchmark")
    add, source = group.add_argument, group.add_mutually_exclusive_group().add_argument
    source("--prompts", type=Path, metavar="FILE", help="JSON or text (default: built in)")
    source("--input-tokens", type=count, metavar="N", help="use prompts of N random token ids")
    add("--concurrency", type=counts, default=[1], metavar="N,N", help="users at once (default: 1)")
    add("--requests", type=count, metavar="N", help="default: every prompt, and at least 4 a user")
    add("--warm-up", type=int, default=1, metavar="N", help="untimed requests a user (default: 1)")
    add("--ignore-eos", action="store_true", help="always emit --max-tokens, as random prompts do")
    add("--api", choices=["grpc", "http"], default="grpc", help="the API to use (default: grpc)")
    add("--json", metavar="FILE", help="also write the results as JSON; - prints only the JSON")
    add_request_options(parser, {"max_tokens": 256, "temperature": 0.0})


def run(args: argparse.Namespace) -> None:
    from longstride.bench.report import print_report

    _check(args)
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


def _check(args: argparse.Namespace) -> None:
    if args.json and not Path(args.json).parent.is_dir():
        raise SetupError(f"cannot write {args.json}: no such folder")
    if args.json and Path(args.json).is_dir():
        raise SetupError(f"cannot write {args.json}: it is a folder")
    if args.options.get("n", 1) != 1:
        raise SetupError("each request must have one answer; use --concurrency in place of n")
    # The report describes the server on the gRPC port, so a default port could be another server's.
    running = not (args.model or args.model_path)
    if running and args.api == "http" and ("port" in args) != ("grpc_port" in args):
        raise SetupError("--api http needs both --port and --grpc-port, or neither")


def _https(args: argparse.Namespace) -> ssl.SSLContext | None:
    own = vars(args).get("tls_cert_file")  # Of a server started here, whatever host it names.
    if not (trusted := own or args.tls):
        return None
    roots = None if trusted is True else Path(trusted).expanduser()
    context = ssl.create_default_context(cafile=roots)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.check_hostname = not own
    return context


def _benchmark(args: argparse.Namespace) -> dict[str, Any]:
    import asyncio

    from longstride.bench.timing import grpc_sender, http_sender
    from longstride.bench.workload import Workload
    from longstride.prompts.reading import read_prompts

    chats = [] if args.input_tokens else read_prompts(args.prompts)
    options = request_options(args, grpc=args.api == "grpc")
    if args.ignore_eos or args.input_tokens:
        options.setdefault("ignore_eos", True)
    with connect(args) as (client, http_address):
        model = client.model()
        workload = Workload(
            chats, args.input_tokens, model.vocab_size, args.requests, args.warm_up, options
        )
        if args.api == "http":
            sender = http_sender(http_address, model.name, client.api_key, _https(args))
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
