"""Decides which web pages may call the HTTP API, and tells their browsers (CORS)."""

import re

from aiohttp import web
from grpc import StatusCode

from longstride.errors import SetupError
from longstride.router.errors import ApiError
from longstride.router.http.ignored_fields import IGNORED_FIELDS_HEADER
from longstride.router.request_log import ID_HEADER

_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9_.-]+|\[[0-9a-f:]+\])(?::([0-9]{1,5}))?/?")
_DEFAULT_PORTS = {"http": "80", "https": "443"}
_PREFLIGHT_HEADERS = {
    "Access-Control-Allow-Methods": "GET, POST",
    "Access-Control-Allow-Headers": "Authorization, *",  # The wildcard omits Authorization.
    "Access-Control-Max-Age": "600",
}
_EXPOSED_HEADERS = f"{ID_HEADER}, {IGNORED_FIELDS_HEADER}, Retry-After, WWW-Authenticate, Allow"


class Cors:
    """Admits pages from the server's own origin, and from those in `--allowed-origins`."""

    def __init__(self, allowed_origins: str | None) -> None:
        entries = (entry.strip() for entry in (allowed_origins or "").split(","))
        self._origins = {_parse_origin(entry) for entry in entries if entry}

    def answer_preflight(self, request: web.Request) -> web.Response | None:
        """Answer or refuse a browser that asks leave to send a request. Return None for others."""
        if request.method != "OPTIONS" or "Access-Control-Request-Method" not in request.headers:
            return None
        if not self._allowed_origin(request):
            raise _forbidden()
        return web.Response(status=204, headers=_PREFLIGHT_HEADERS)

    def check_simple_request(self, request: web.Request) -> None:
        """Refuse a POST that a page of another origin could send without a preflight.

        The browser would hide the response from that page, but the generation would have run.
        """
        origin = request.headers.get("Origin")
        if origin is None or request.method != "POST" or self._allowed_origin(request):
            return
        if request.content_type == "application/json":  # Crosses origins only after a preflight.
            return
        # A proxy may change Host. Browsers send Sec-Fetch-Site only to HTTPS and to loopback.
        if site := request.headers.get("Sec-Fetch-Site"):
            is_same_origin = site == "same-origin"
        else:
            is_same_origin = origin.partition("://")[2] == request.headers.get("Host")
        if not is_same_origin:
            raise _forbidden()

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        """Let an allowed page read a response. aiohttp calls this for streams and errors too."""
        if self._origins:
            response.headers["Vary"] = "Origin"
        if origin := self._allowed_origin(request):
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = _EXPOSED_HEADERS

    def _allowed_origin(self, request: web.Request) -> str | None:
        """Return the entry of `--allowed-origins` that admits the request, if there is one."""
        if "*" in self._origins:
            return "*"
        origin = request.headers.get("Origin")
        return origin if origin in self._origins else None


def _parse_origin(entry: str) -> str:
    """Spell an entry as browsers do: in lower case, without a default port or a final slash."""
    if entry == "*":
        return entry
    match = _ORIGIN.fullmatch(entry.lower())
    if not match or int(match[3] or 0) >= 2**16:
        raise SetupError(
            "--allowed-origins takes * or origins such as https://app.example.com and "
            f"http://localhost:3000, separated by commas, not {entry!r}"
        )
    scheme, host, port = match.groups()
    suffix = "" if port in (None, _DEFAULT_PORTS.get(scheme)) else f":{port}"
    return f"{scheme}://{host}{suffix}"


def _forbidden() -> ApiError:
    reason = "the page's origin is not allowed"
    message = f"{reason}: start the server with --allowed-origins ORIGIN"
    return ApiError(StatusCode.PERMISSION_DENIED, message, reason=reason)
