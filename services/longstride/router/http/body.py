"""Reads an HTTP request's body within the limits on its size and time."""

import asyncio
import zlib
from collections.abc import Callable
from contextlib import suppress

from aiohttp import web
from grpc import StatusCode

from longstride.router import limits
from longstride.router.errors import ApiError, refused

_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


async def read_body(request: web.Request, reserve_bytes: Callable[[int], None]) -> bytes:
    """Read and decompress a body. `reserve_bytes` gets the size as it grows, and may refuse it."""
    _check_size(request.content_length or 0)
    data = bytearray()
    try:
        # Not `wait_for`, which in Python 3.11 loses a cancellation that comes with the result.
        async with asyncio.timeout(limits.SEND_SECONDS):
            async for chunk in request.content.iter_any():
                data += chunk
                _check_size(len(data))
                reserve_bytes(len(data))
    except TimeoutError:
        message = f"the body must arrive within {limits.SEND_SECONDS:g} s"
        raise ApiError(StatusCode.DEADLINE_EXCEEDED, message, reason=message) from None
    except web.RequestPayloadError:
        raise refused("body", "has malformed chunks") from None
    # Other values are ignored, since some clients name their character set here.
    encoding = request.headers.get("Content-Encoding", "").lower()
    if encoding in ("br", "zstd", "compress"):
        raise refused("body", "may have the Content-Encoding gzip or deflate", encoding)
    if encoding in ("gzip", "deflate"):
        return await asyncio.to_thread(_inflate, data)
    return bytes(data)


def _inflate(compressed: bytearray) -> bytes:
    """Decompress a body. aiohttp would do that on the event loop, and go on after a refusal."""
    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
    with suppress(zlib.error):
        data = inflater.decompress(compressed, limits.MAX_REQUEST_BYTES + 1)
        _check_size(len(data))
        if inflater.eof and not inflater.unused_data:
            return data
    raise refused("body", "must be one whole gzip or zlib stream, as Content-Encoding says")


def _check_size(size: int) -> None:
    if size > limits.MAX_REQUEST_BYTES:
        message = f"the body may have at most {limits.MAX_REQUEST_BYTES} bytes"
        raise ApiError(StatusCode.RESOURCE_EXHAUSTED, message, reason=message)
