"""The headers of a response: ignored fields, the request's id, and `Allow`."""

import http.client
import json

import pytest

from longstride.router.http.ignored_fields import (
    IGNORED_FIELDS_HEADER,
    MAX_BYTES,
    MAX_FIELDS,
    ignored_fields_header,
)
from tests.router.harness import HI, serving

CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def server():
    with serving() as server:
        server.say("Hello")
        yield server


def send(server, method, path, headers=None, body=None):
    """Send a request with any method, and return the response's status, headers and text."""
    connection = http.client.HTTPConnection("127.0.0.1", server.config.port, timeout=60)
    try:
        connection.request(method, path, body and json.dumps(body), headers or {})
        response = connection.getresponse()
        return response.status, response.headers, response.read().decode()
    finally:
        connection.close()


def listed(paths):
    return ignored_fields_header(paths)[IGNORED_FIELDS_HEADER]


@pytest.mark.parametrize(
    ("fields", "status"), [({}, 200), ({"stream": True}, 200), ({"max_tokens": 10**6}, 400)]
)
def test_unknown_fields_are_listed_and_not_logged(server, log_lines, caplog, fields, status):
    body = {"messages": HI, "hush": 1, "a\r\nSet-Cookie: é,": 2, **fields}
    assert server.http(CHAT, body)[0] == status
    assert server.headers[IGNORED_FIELDS_HEADER] == "hush, a%0D%0ASet-Cookie%3A%20%C3%A9%2C"
    assert server.http(CHAT, {"messages": HI, **fields})[0] == status
    assert IGNORED_FIELDS_HEADER not in server.headers
    assert log_lines() and "hush" not in caplog.text


def test_the_entries_of_a_list_are_listed_once():
    paths = [f"messages.{index}.content.0.note" for index in range(1000)]
    assert listed([*paths, "7", "a.7"]) == "messages.*.content.*.note, 7, a.7"


def test_the_list_is_cut_without_reading_the_rest():
    paths = (f"key{index}" for index in range(100_000))
    assert listed(paths).split(", ") == [*(f"key{index}" for index in range(MAX_FIELDS)), "..."]
    assert next(paths) == f"key{MAX_FIELDS + 1}"
    long = listed(f"{index}{'🙂' * 10_000}\ud83c" for index in range(5))
    assert long.isascii() and len(long) <= MAX_BYTES and long.endswith("%82, ...")
    assert listed(["\ud83c"]) == "%3F"


@pytest.mark.parametrize(("in_body", "used"), [("body-1", "body-1"), ("a b\n", "header-1")])
@pytest.mark.parametrize("fields", [{}, {"max_tokens": 10**6}])
def test_a_well_formed_id_in_the_body_replaces_the_headers(
    server, log_lines, in_body, used, fields
):
    body = {"messages": HI, "request_id": in_body, **fields}
    server.http(CHAT, body, {"X-Request-Id": "header-1"})
    assert server.headers["x-request-id"] == used
    assert fields or server.job.request_id == used
    server.http("/live")  # The request before it has been logged by now.
    assert log_lines()[-1]["request_id"] == used


def test_a_wrong_method_is_told_the_right_ones(server):
    for method, path, allowed in ("GET", CHAT, "POST"), ("POST", "/v1/models", "GET,HEAD"):
        status, headers, text = send(server, method, path)
        assert (status, headers["Allow"]) == (405, allowed)
        assert json.loads(text)["error"]["message"] == f"Method Not Allowed: {method} {path}"


def test_an_unknown_path_gets_the_error_of_the_api_above_it(server):
    status, _, text = send(server, "POST", "/v1/messages/batches")
    assert (status, json.loads(text)["error"]["type"]) == (404, "not_found_error")
    status, _, text = send(server, "GET", "/v1/messages")
    assert (status, json.loads(text)["type"]) == (405, "error")
    status, _, text = send(server, "POST", "/v1/messages2")
    assert (status, list(json.loads(text))) == (404, ["error"])
