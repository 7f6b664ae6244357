"""Posts a batch's requests to the HTTP API, and writes down the answers."""

import json
import logging
import ssl
from http import HTTPStatus
from typing import Any

import aiohttp

from longstride.batch.input_file import MAX_REPORTED_LINES, BatchRequest
from longstride.batch.output_file import Answer, OutputFile
from longstride.client.http import json_session
from longstride.client.window import TryLater, Window
from longstride.errors import SetupError
from longstride.router.http.ignored_fields import IGNORED_FIELDS_HEADER

log = logging.getLogger(__name__)

_BUSY_STATUSES = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)


async def send_unanswered(
    output: OutputFile,
    window: Window,
    address: str,
    api_key: str | None,
    tls: ssl.SSLContext | None,
) -> None:
    """Run each request that has no line in `output` yet."""
    requests, reported = output.unanswered(), set[str]()

    def record(index: int, answer: Answer) -> bool:
        output.append(requests[index], answer)
        for name in answer.ignored_fields:
            if name not in reported and len(reported) < MAX_REPORTED_LINES:
                reported.add(name)
                number = requests[index].line_number
                log.warning("the server ignores the unknown field %r, as in line %d", name, number)
        return answer.error is None

    async with json_session(address, api_key, tls) as session:
        num_outputs = [request.num_outputs for request in requests]
        try:
            await window.run(num_outputs, lambda index: _post(session, requests[index]), record)
        except TryLater as refusal:
            raise SetupError(
                f"{address} accepted nothing within --retry-seconds ({refusal}); "
                f"run the same command again for the remaining {len(output.unanswered())} requests"
            ) from refusal


async def _post(session: aiohttp.ClientSession, request: BatchRequest) -> Answer:
    try:
        async with session.post(request.url, data=request.body, allow_redirects=False) as response:
            data = await response.read()
    except aiohttp.ClientSSLError as error:
        raise SetupError(f"a request failed: {error}") from error
    except aiohttp.ClientError as error:
        raise TryLater(str(error)) from error
    try:
        body = json.loads(data)
    except ValueError:
        body = None
    status, request_id = response.status, response.headers.get("X-Request-Id", "")
    if status == HTTPStatus.OK:
        if not isinstance(body, dict):
            raise SetupError(f"{response.url} answered with something other than a JSON object")
        if any(choice.get("finish_reason") == "abort" for choice in body.get("choices", ())):
            raise TryLater("the server's operator aborted the request")
        ignored = response.headers.get(IGNORED_FIELDS_HEADER, "").replace(",", " ").split()
        return Answer(status, request_id, body, None, ignored)
    failure = _read_error(status, body)
    if status in _BUSY_STATUSES:
        raise TryLater(failure["message"])
    return Answer(status, request_id, body, failure)


def _read_error(status: int, body: Any) -> dict[str, str]:
    try:
        error = body["error"]
        return {"code": error["code"] or error["type"], "message": error["message"]}
    except (LookupError, TypeError):  # A proxy's error page.
        return {"code": "server_error", "message": f"the response has the status {status}"}
