"""The response header that lists the unknown fields of a request's body."""

import re
from collections.abc import Iterable
from urllib.parse import quote

IGNORED_FIELDS_HEADER = "x-longstride-ignored-fields"
MAX_FIELDS, MAX_PATH_CHARS = 32, 64
MAX_BYTES = 1024  # By default, nginx has 4 KB for all of a response's headers.
_MORE = "..."
_LIST_INDEX = re.compile(r"\.[0-9]+(?=\.)")


def ignored_fields_header(paths: Iterable[str]) -> dict[str, str]:
    """Return the header for these paths, if there are any. `messages.3.x` becomes `messages.*.x`.

    The paths are the caller's text, so they are percent-encoded. A list that is cut ends in `...`.
    """
    listed: dict[str, str] = {}
    for path in paths:
        path = _LIST_INDEX.sub(".*", path[: 2 * MAX_PATH_CHARS])[:MAX_PATH_CHARS]
        if path in listed:
            continue
        encoded = quote(path, safe="*", errors="replace")
        if len(listed) == MAX_FIELDS or len(_join(*listed.values(), encoded, _MORE)) > MAX_BYTES:
            return {IGNORED_FIELDS_HEADER: _join(*listed.values(), _MORE)}
        listed[path] = encoded
    return {IGNORED_FIELDS_HEADER: _join(*listed.values())} if listed else {}


def _join(*entries: str) -> str:
    return ", ".join(entries)
