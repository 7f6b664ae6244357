"""Reads and checks the requests of a batch file."""

import hashlib
import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from longstride.client.window import count_outputs
from longstride.errors import SetupError
from longstride.rpc import json_text

log = logging.getLogger(__name__)

ID_PREFIX = "batch_req_"
MAX_REPORTED_LINES = 20
# The routes that a line may name, each with its name for `max_tokens`.
_ROUTES = {
    "/v1/chat/completions": "max_tokens",
    "/v1/completions": "max_tokens",
    "/v1/responses": "max_output_tokens",
}
_STREAM_FIELDS = ("stream", "stream_options")


@dataclass(frozen=True, slots=True)
class BatchRequest:
    """One line of the input."""

    line_number: int
    custom_id: str
    url: str
    body: bytes
    num_outputs: int

    @property
    def id(self) -> str:
        """A digest of the request, by which a later run knows the output line that answers it."""
        digest = hashlib.sha256(json.dumps([self.custom_id, self.url]).encode() + self.body)
        return ID_PREFIX + digest.hexdigest()[:32]


def read_requests(path: Path, defaults: Mapping[str, Any]) -> dict[str, BatchRequest]:
    """Return a file's requests by custom_id, in order. `defaults` fill what a body leaves out.

    If any line is bad, log the first few and raise SetupError.
    """
    requests: dict[str, BatchRequest] = {}
    problems: list[str] = []
    try:
        with path.open(encoding="utf-8", errors="surrogateescape") as file:
            for number, line in enumerate(file, 1):
                if not (text := line.lstrip("\ufeff").strip()):  # Each joined file may have a BOM.
                    continue
                try:
                    request = _read_request(number, _parse(text), defaults)
                    if (first := requests.setdefault(request.custom_id, request)) is not request:
                        raise ValueError(f"has the same custom_id as line {first.line_number}")
                except ValueError as error:
                    problems.append(f"{path}, line {number} {error}")
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error
    if problems:
        for problem in problems[:MAX_REPORTED_LINES]:
            log.error("%s", problem)
        raise SetupError(f"nothing was run, because of bad lines in {path}: {len(problems)} in all")
    if not requests:
        raise SetupError(f"{path} has no requests")
    return requests


def _parse(text: str) -> Any:
    try:
        return json_text.loads(text.encode(), long_number=Decimal)
    except UnicodeError:
        raise ValueError("is not UTF-8 text: save the file as JSON Lines in UTF-8") from None
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise ValueError(f"is not one whole JSON object: {problem}") from None
    except json_text.JsonTooLarge:
        raise
    except ValueError as error:
        raise ValueError(f"is not valid JSON: {error}") from None


def _read_request(line_number: int, fields: Any, defaults: Mapping[str, Any]) -> BatchRequest:
    if not isinstance(fields, dict):
        raise ValueError("must be one JSON object with custom_id, method, url and body")
    custom_id, url, body = (fields.get(name) for name in ("custom_id", "url", "body"))
    if not (isinstance(custom_id, str) and custom_id):
        raise ValueError("needs a custom_id that is a string")
    if fields.get("method", "POST") != "POST":
        raise ValueError("needs the method POST")
    if not (isinstance(url, str) and url in _ROUTES):
        raise ValueError(f"needs a url that is one of {', '.join(_ROUTES)}")
    if not isinstance(body, dict):
        raise ValueError("needs a body that is a JSON object")
    for name, value in defaults.items():
        name = _ROUTES[url] if name == "max_tokens" else name
        if body.get(name) is None:
            body[name] = value
    for name in _STREAM_FIELDS:  # An output line holds a whole response.
        body.pop(name, None)
    data = json_text.dumps(body).encode()
    return BatchRequest(line_number, custom_id, url, data, count_outputs(body))
