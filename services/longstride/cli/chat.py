"""Chat with the server at --host and --grpc-port or, given MODEL, with one started for the chat.
Ctrl-C stops an answer, /clear forgets the conversation and Ctrl-D ends it."""

import argparse
import sys
from collections.abc import Callable
from contextlib import closing, suppress

from longstride.cli.requests import add_request_options, connect, request_options

Messages = list[dict[str, str]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("chat").add_argument
    add("-p", "--prompt", metavar="TEXT", help="answer this and exit; - reads standard input")
    add("--system", metavar="TEXT", help="the system message")
    add(
        "--show-rounds",
        action="store_true",
        help="colour the tokens by the round that produced them, and show live tokens/s",
    )
    add_request_options(parser, {})


def run(args: argparse.Namespace) -> None:
    from longstride.cli.terminal import AnswerPrinter

    def answer(messages: Messages) -> str:
        with closing(client.stream(messages, **options)) as stream:
            return AnswerPrinter(stream).show(args.show_rounds).text

    options = request_options(args)
    system_messages = [{"role": "system", "content": args.system}] if args.system else []
    with connect(args) as (client, _):
        if args.prompt is None:
            _chat_loop(answer, system_messages)
        else:
            prompt = sys.stdin.read() if args.prompt == "-" else args.prompt
            answer([*system_messages, {"role": "user", "content": prompt}])


def _chat_loop(answer: Callable[[Messages], str], system_messages: Messages) -> None:
    import readline  # noqa: F401  (gives `input` line editing and history)

    import grpc

    from longstride.client.inference import RequestError

    history = system_messages
    with suppress(EOFError):
        while True:
            line = _read_line().strip()
            if line == "/clear":
                history = system_messages
            elif line:
                messages = [*history, {"role": "user", "content": line}]
                try:
                    history = [*messages, {"role": "assistant", "content": answer(messages)}]
                except KeyboardInterrupt:
                    print("\n[stopped; this turn is forgotten]", file=sys.stderr)
                except RequestError as error:
                    if error.code() == grpc.StatusCode.UNAVAILABLE:
                        raise
                    print(f"[{error}; /clear starts again]", file=sys.stderr)


def _read_line() -> str:
    if not sys.stdin.isatty():
        return input()
    try:
        return input("> ")
    except KeyboardInterrupt:  # As in a shell, this drops the line and keeps the conversation.
        print()
        return ""
