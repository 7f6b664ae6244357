"""Bearer-token authentication, for the router's API keys and the secret that services share.

A key is checked once, when a call opens, so the messages of a stream pay nothing for it.
"""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import grpc

from longstride.config import Config
from longstride.errors import SetupError

Metadata = tuple[tuple[str, str], ...]
_Stub = TypeVar("_Stub")

_KEY = re.compile(r"[!#-&(-~]{1,1024}")  # Printable ASCII, except spaces and quotes.
_METHODS_WITHOUT_KEY = ("/grpc.health.v1.Health/", "/longstride.v1.Metrics/")
_UNAUTHENTICATED = (
    grpc.StatusCode.UNAUTHENTICATED,
    "the secret is missing or wrong: --service-secret-file",
)


def read_keys(flag: str, path: str | None) -> list[str]:
    """Read a file with one key per line, skipping blank lines and comments.

    `flag` names the file in error messages, which never quote its contents.
    """
    if path is None:
        return []
    try:
        lines = [
            line.strip() for line in Path(path).expanduser().read_text("utf-8-sig").split("\n")
        ]
    except (OSError, UnicodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise SetupError(f"cannot read {flag} {path}: {reason}") from None
    keys = {number: line for number, line in enumerate(lines, 1) if line and line[0] != "#"}
    for number, key in keys.items():
        if not _KEY.fullmatch(key):
            rule = "up to 1,024 ASCII characters, without spaces or quotes"
            raise SetupError(f"{flag} {path}, line {number}: a key is {rule}")
    if not keys:
        raise SetupError(f"{flag} {path} holds no key")
    return list(keys.values())


def bearer(key: str | None) -> Metadata:
    """Return the gRPC metadata, or HTTP headers, that authenticate with `key`."""
    return (("authorization", f"Bearer {key}"),) if key else ()


def first_key(flag: str, path: str | None) -> str | None:
    """Return the key that a client sends. A server accepts all in the file, to allow rotation."""
    return next(iter(read_keys(flag, path)), None)


def is_private(address: str) -> bool:
    """Whether `address` is loopback or a Unix socket, which other machines cannot reach."""
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or address.startswith("unix:")


class Keys:
    """The keys that a server accepts. With no keys, every caller is accepted."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._digests = [_digest(key) for key in keys]

    def accept(self, authorization: str) -> bool:
        """Whether an Authorization header holds a valid key. Compares in constant time."""
        scheme, _, key = authorization.partition(" ")
        given = _digest(key.strip())
        matches = sum(hmac.compare_digest(given, digest) for digest in self._digests)
        return not self._digests or (scheme.lower() == "bearer" and matches > 0)

    def identify(self, authorization: str) -> bytes:
        """Return a digest that identifies an accepted caller's key, or b"" without keys."""
        return _digest(authorization.partition(" ")[2].strip()) if self._digests else b""

    def accept_call(self, call: grpc.HandlerCallDetails) -> bool:
        """Whether a gRPC call may proceed. Health checks and metrics need no key."""
        authorization = dict(call.invocation_metadata).get("authorization", "")
        return call.method.startswith(_METHODS_WITHOUT_KEY) or self.accept(authorization)


def _digest(key: str) -> bytes:
    """Hash a key to a fixed length, so that a comparison does not leak even the key's length."""
    return hashlib.sha256(key.encode(errors="surrogatepass")).digest()


class AuthInterceptor(grpc.ServerInterceptor):
    """Rejects calls to a threaded gRPC server that lack a valid key."""

    def __init__(self, keys: Keys) -> None:
        self._keys = keys
        self._refusal = grpc.stream_stream_rpc_method_handler(
            lambda _, call: call.abort(*_UNAUTHENTICATED)
        )

    def intercept_service(self, proceed: Any, call: grpc.HandlerCallDetails) -> Any:
        return proceed(call) if self._keys.accept_call(call) else self._refusal


async def _refuse(_: object, context: grpc.aio.ServicerContext) -> None:
    await context.abort(*_UNAUTHENTICATED)


class AsyncAuthInterceptor(grpc.aio.ServerInterceptor):
    """Rejects calls to an asyncio gRPC server that lack a valid key.

    `refuse` sends the error. The messages of a rejected call are never read.
    """

    def __init__(self, keys: Keys, refuse: Callable[[Any, Any], Awaitable[None]] = _refuse) -> None:
        self._keys = keys
        self._refusal = grpc.stream_stream_rpc_method_handler(refuse)

    async def intercept_service(self, proceed: Any, call: grpc.HandlerCallDetails) -> Any:
        return await proceed(call) if self._keys.accept_call(call) else self._refusal


def service_keys(config: Config, address: str) -> Keys:
    """Return the secrets that a service on `address` accepts. Beyond loopback it must have one."""
    if config.service_secret_file is None and not is_private(address):
        raise SetupError(f"{address} is beyond loopback, so it needs --service-secret-file")
    return Keys(read_keys("--service-secret-file", config.service_secret_file))


def service_secret(config: Config) -> str | None:
    """Return the secret that this service sends to the others, if there is one."""
    return first_key("--service-secret-file", config.service_secret_file)


def with_service_secret(stub: _Stub, config: Config) -> _Stub:
    """Make every call through `stub` send the service secret, and return the stub.

    A client interceptor would do the same, but it would add a hop to every streamed message.
    """
    metadata = bearer(service_secret(config))
    for name, method in list(vars(stub).items()):
        setattr(stub, name, partial(method, metadata=metadata))
    return stub
