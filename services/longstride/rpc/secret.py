"""Bearer keys: the secret that services share, and the router's API keys.

A key is checked when a call opens, so it costs nothing a message.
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

_KEY = re.compile(r"[!#-&(-~]{1,1024}")  # What a header can carry, less quotes.
_OPEN = ("/grpc.health.v1.Health/", "/longstride.v1.Metrics/")
_REFUSAL = grpc.StatusCode.UNAUTHENTICATED, "the secret is missing or wrong: --service-secret-file"


def read_keys(flag: str, path: str | None) -> list[str]:
    """One key a line, without blank lines and comments. No error quotes the file."""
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
    """The gRPC metadata, or HTTP headers, that present `key`."""
    return (("authorization", f"Bearer {key}"),) if key else ()


def first_key(flag: str, path: str | None) -> str | None:
    """The one that a caller presents. A server accepts them all, so keys can be rotated."""
    return next(iter(read_keys(flag, path)), None)


def is_private(address: str) -> bool:
    """Whether HOST:PORT or unix:PATH is out of other machines' reach."""
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or address.startswith("unix:")


class Keys:
    """Accepts everyone if there are no keys."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._digests = [_digest(key) for key in keys]

    def accept(self, authorization: str) -> bool:
        scheme, _, key = authorization.partition(" ")
        given = _digest(key.strip())
        matches = sum(hmac.compare_digest(given, digest) for digest in self._digests)
        return not self._digests or (scheme.lower() == "bearer" and matches > 0)

    def identify(self, authorization: str) -> bytes:
        """A digest that tells an accepted key from the others. Empty if there are no keys."""
        return _digest(authorization.partition(" ")[2].strip()) if self._digests else b""

    def accept_call(self, call: grpc.HandlerCallDetails) -> bool:
        authorization = dict(call.invocation_metadata).get("authorization", "")
        return call.method.startswith(_OPEN) or self.accept(authorization)


def _digest(key: str) -> bytes:
    """Digests have one length, so comparing them does not even tell a key's."""
    return hashlib.sha256(key.encode(errors="surrogatepass")).digest()


class Guard(grpc.ServerInterceptor):
    def __init__(self, keys: Keys) -> None:
        self._keys = keys
        self._refusal = grpc.stream_stream_rpc_method_handler(lambda _, call: call.abort(*_REFUSAL))

    def intercept_service(self, proceed: Any, call: grpc.HandlerCallDetails) -> Any:
        return proceed(call) if self._keys.accept_call(call) else self._refusal


async def _refuse(_: object, context: grpc.aio.ServicerContext) -> None:
    await context.abort(*_REFUSAL)


class AsyncGuard(grpc.aio.ServerInterceptor):
    """`refuse` handles a call without a key, whose messages are never read."""

    def __init__(self, keys: Keys, refuse: Callable[[Any, Any], Awaitable[None]] = _refuse) -> None:
        self._keys = keys
        self._refusal = grpc.stream_stream_rpc_method_handler(refuse)

    async def intercept_service(self, proceed: Any, call: grpc.HandlerCallDetails) -> Any:
        return await proceed(call) if self._keys.accept_call(call) else self._refusal


def service_keys(config: Config, address: str) -> Keys:
    """For the Guard of a service that is about to listen on `address`."""
    if config.service_secret_file is None and not is_private(address):
        raise SetupError(f"{address} is beyond loopback, so it needs --service-secret-file")
    return Keys(read_keys("--service-secret-file", config.service_secret_file))


def service_secret(config: Config) -> str | None:
    return first_key("--service-secret-file", config.service_secret_file)


def signed(stub: _Stub, config: Config) -> _Stub:
    """Has every call of `stub` present the secret. An interceptor would relay each message."""
    metadata = bearer(service_secret(config))
    for name, method in list(vars(stub).items()):
        setattr(stub, name, partial(method, metadata=metadata))
    return stub
