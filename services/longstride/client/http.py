"""Connects the commands that send many requests at once to the HTTP API."""

import ssl

import aiohttp

from longstride.rpc.auth import bearer


def base_url(address: str, tls: ssl.SSLContext | None) -> str:
    return f"{'https' if tls else 'http'}://{address}"


def json_session(
    address: str, api_key: str | None, tls: ssl.SSLContext | None
) -> aiohttp.ClientSession:
    """Return a session for posting JSON, with no limit on its connections or on a call's time."""
    return aiohttp.ClientSession(
        base_url(address, tls),
        headers=(("Content-Type", "application/json"), *bearer(api_key)),
        connector=aiohttp.TCPConnector(limit=0, ssl=tls or True),
        timeout=aiohttp.ClientTimeout(total=None),
        read_bufsize=2**22,  # Limits the size of an event, which can hold many logprobs.
    )
