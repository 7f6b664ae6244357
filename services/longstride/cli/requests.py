"""What `chat` and `bench` share: the options of a request, and the connection to a server."""

import argparse
import json
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from longstride.cli.options import add_config_options, given_options, given_settings, positive_int
from longstride.config import Config, flag
from longstride.errors import SetupError

if TYPE_CHECKING:
    from longstride.client.inference import Client

_SAMPLING_OPTIONS = ("max_tokens", "temperature", "top_p", "top_k", "min_p", "seed")
_CLIENT_SETTINGS = {"host", "port", "grpc_port", "api_key", "api_key_file", "log_level"}


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise argparse.ArgumentTypeError(f"not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("not a JSON object")
    return value


def add_request_options(parser: argparse.ArgumentParser, defaults: dict[str, Any]) -> None:
    """Add the options of a request, and those of a server in case the command starts one."""
    parser.usage = "%(prog)s [MODEL] [options]"
    defaults_text = ", ".join(f"{flag(name)} {value}" for name, value in defaults.items())
    add = parser.add_argument_group(
        "requests", f"defaults: {defaults_text or 'from the model'}"
    ).add_argument
    add("--max-tokens", type=positive_int, metavar="N", help="maximum number of tokens to generate")
    add("--temperature", type=float, metavar="X", help="0 is greedy")
    add(
        "--top-p",
        type=float,
        metavar="X",
        help="keep the top tokens up to this cumulative probability",
    )
    add("--top-k", type=int, metavar="N", help="keep this many of the most probable tokens")
    add(
        "--min-p",
        type=float,
        metavar="X",
        help="keep tokens at least X times as probable as the top one",
    )
    add("--seed", type=int, metavar="N", help="fixes the sampling noise")
    add(
        "--options",
        type=_json_object,
        default={},
        metavar="JSON",
        help="other request fields, such as '{\"speculation\": false}'",
    )
    add(
        "--tls",
        nargs="?",
        const=True,
        default=False,
        metavar="CA_FILE",
        help="connect to a running server over TLS; the API key is the first in --api-key-file",
    )
    parser.set_defaults(**defaults)
    add_config_options(parser)


def request_options(args: argparse.Namespace, uses_grpc: bool = True) -> dict[str, Any]:
    """Return the options to send with each request, checked before any server starts.

    The HTTP API has fields that gRPC lacks, so for HTTP only the sampling options are checked.
    """
    from longstride.rpc.messages import build_request

    options = {name: getattr(args, name) for name in _SAMPLING_OPTIONS} | args.options
    options = {name: value for name, value in options.items() if value is not None}
    sampling = {name: options.get(name) for name in _SAMPLING_OPTIONS}
    try:
        build_request("", options if uses_grpc else sampling)
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        raise SetupError(f"bad request options {json.dumps(options)}: {error}") from error
    return options


def ssl_context(args: argparse.Namespace) -> ssl.SSLContext | None:
    """Return the TLS settings for the HTTP API, or None for plain HTTP."""
    # The certificate of a server that this command starts is trusted whatever host it names.
    own_certificate = vars(args).get("tls_cert_file")
    if not (trusted := own_certificate or args.tls):
        return None
    roots = None if trusted is True else Path(trusted).expanduser()
    context = ssl.create_default_context(cafile=roots)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.check_hostname = not own_certificate
    return context


@contextmanager
def connect(args: argparse.Namespace) -> Iterator[tuple["Client", str]]:
    """Yield a client and the HTTP address of a server: a new one given MODEL, or a running one."""
    from longstride.client.inference import RequestError
    from longstride.supervisor.launch import launch

    try:
        if args.model:
            if args.tls:
                raise SetupError("--tls is for a running server; with MODEL, use --tls-cert-file")
            with launch(**given_settings(args)) as client:
                yield client, client.http_address
        else:
            running, http_address = _connect_to_running(given_options(args), args.tls)
            with running:
                yield running, http_address
    except RequestError as error:
        raise SetupError(f"a request failed: {error}") from error
    except UnicodeError as error:
        raise SetupError(f"text must be UTF-8: {error}") from error


def _connect_to_running(settings: dict[str, Any], tls: bool | str) -> tuple["Client", str]:
    from grpc import StatusCode

    from longstride.client.inference import Client, RequestError
    from longstride.rpc.auth import first_key
    from longstride.supervisor.api_keys import with_key_file
    from longstride.supervisor.supervisor import public_addresses

    if others := sorted(settings.keys() - _CLIENT_SETTINGS):
        raise SetupError(f"{flag(others[0])} needs MODEL: it cannot change a running server")
    with with_key_file(settings) as keyed:
        config = Config("", **keyed)
        key = first_key("--api-key-file", config.api_key_file)
    grpc_address, http_address = public_addresses(config)
    try:
        client = Client(grpc_address, api_key=key, tls=tls)
    except OSError as error:
        raise SetupError(f"cannot read --tls {tls}: {error.strerror}") from error
    try:
        client.model(timeout=10)
    except RequestError as error:
        client.close()
        if error.code() == StatusCode.UNAUTHENTICATED:
            raise SetupError(f"{grpc_address} needs a valid key in --api-key-file") from error
        raise SetupError(
            f"no server is ready at {grpc_address}; run `longstride serve`, give MODEL, "
            f"or check --tls ({error})"
        ) from error
    return client, http_address
