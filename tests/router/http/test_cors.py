"""Which web pages may call the HTTP API, by the headers and in a real browser."""

import json
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import sync_playwright

from longstride.errors import SetupError
from longstride.router.http.cors import Cors
from tests.deploy.manifests import find_program
from tests.router.harness import HI, encode, serving
from tests.router.http.test_headers import CHAT, send

ALLOW_ORIGIN = "Access-Control-Allow-Origin"
APP = {"Origin": "https://app.example"}
OTHER = {"Origin": "https://other.example"}
PREFLIGHT = {"Access-Control-Request-Method": "POST"}
KEY = {"Authorization": "Bearer key"}
JSON = {"Content-Type": "application/json"}
BODY = {"messages": HI, "stream": True, "chat_id": 1}
# What the browser builds of OpenAI's and Anthropic's SDKs send, besides JSON.
SDK_HEADERS = {
    "x-stainless-lang": "js",
    "x-stainless-retry-count": "0",
    "x-api-key": "key",
    "anthropic-version": "2023-06-01",
    "anthropic-dangerous-direct-browser-access": "true",
}
# Returns what a page can see of a response, and leaves the body's reader in `window.reader`.
FETCH = """async ([url, options]) => {
    try {
        const signal = AbortSignal.timeout(30000);
        const response = await fetch(url, {method: "POST", signal, ...options});
        window.reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
        return {status: response.status, ...Object.fromEntries(response.headers)};
    } catch (error) {
        return error.name;
    }
}"""
READ_UNTIL = """async (wanted) => {
    let text = "";
    while (!text.includes(wanted)) {
        const {value, done} = await window.reader.read();
        if (done) break;
        text += value;
    }
    return text;
}"""


@contextmanager
def web_site(folder):
    """Serve a folder's listing as a page, and yield its origin."""
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{site.server_port}"
        site.shutdown()


@pytest.fixture(scope="module")
def origins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    with web_site(folder) as allowed, web_site(folder) as other:
        yield allowed, other


@pytest.fixture(scope="module")
def server(origins, tmp_path_factory):
    """A server with a key, and open to two origins."""
    keys = tmp_path_factory.mktemp("keys") / "keys"
    keys.write_text("key")
    allowed = f"HTTPS://App.Example:443/, {origins[0]},"
    with serving(allowed_origins=allowed, api_key_file=str(keys)) as server:
        server.say("Hello")
        yield server


@pytest.fixture(scope="module")
def closed():
    """A server with the default settings."""
    with serving() as server:
        server.say("Hello")
        yield server


@pytest.fixture(scope="module")
def page():
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    program = find_program("chromium-headless-shell")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=quiet)
        yield browser.new_page()
        browser.close()


def fetch(page, server, **options):
    return page.evaluate(FETCH, [server.url + CHAT, {"body": json.dumps(BODY), **options}])


def test_a_preflight_needs_an_allowed_origin_and_no_key(server, closed, log_lines):
    status, headers, _ = send(server, "OPTIONS", CHAT, APP | PREFLIGHT)
    assert (status, headers[ALLOW_ORIGIN], headers["Vary"]) == (204, APP["Origin"], "Origin")
    assert not log_lines()
    for refusing, origin in (server, OTHER), (server, {"Origin": "null"}), (closed, APP):
        status, headers, text = send(refusing, "OPTIONS", CHAT, origin | PREFLIGHT)
        assert (status, headers[ALLOW_ORIGIN]) == (403, None) and "--allowed-origins" in text
    assert [line["outcome"] for line in log_lines()] == ["unauthorized"] * 3
    assert "example" not in str(log_lines())


def test_streams_and_errors_have_the_headers(server, monkeypatch):
    def status_of(method, path, key):
        status, headers, _ = send(server, method, path, APP | key, BODY)
        assert (headers[ALLOW_ORIGIN], headers["Vary"]) == (APP["Origin"], "Origin")
        assert "x-request-id" in headers["Access-Control-Expose-Headers"]
        return status

    requests = [("POST", CHAT, KEY), ("POST", CHAT, {}), ("POST", "/no", KEY), ("PUT", CHAT, KEY)]
    assert [status_of(*request) for request in requests] == [200, 401, 404, 405]
    monkeypatch.setattr(server.scheduler, "busy", True)
    assert status_of("POST", CHAT, KEY) == 429
    for origin in OTHER, {}:
        headers = send(server, "GET", "/v1/models", origin | KEY)[1]
        assert (headers[ALLOW_ORIGIN], headers["Vary"]) == (None, "Origin")


def test_a_star_allows_every_origin(no_tokenizer):
    with serving(**no_tokenizer, allowed_origins="*") as server:
        status, headers, _ = send(server, "OPTIONS", CHAT, OTHER | PREFLIGHT)
        assert (status, headers[ALLOW_ORIGIN]) == (204, "*")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        (OTHER, 403),
        (OTHER | {"Content-Type": "text/plain; application/json"}, 403),
        (OTHER | {"Content-Type": "application/x-www-form-urlencoded"}, 403),
        ({"Origin": "null"}, 403),
        (APP | {"Host": "app.example", "Sec-Fetch-Site": "cross-site"}, 403),  # Another scheme.
        ({"Content-Type": "application/x-www-form-urlencoded"}, 200),  # curl
        ({"Origin": "app://desktop"} | JSON, 200),  # An application that is not a browser.
        # Pages behind the server's own proxy, which may keep or change Host.
        (APP | {"Host": "app.example"}, 200),
        (APP | {"Sec-Fetch-Site": "same-origin"}, 200),
        (APP | JSON, 200),
    ],
)
def test_a_closed_server_runs_nothing_that_could_skip_a_preflight(closed, headers, status):
    closed.scheduler.jobs.clear()
    answer, response_headers, _ = send(closed, "POST", CHAT, headers, BODY)
    assert (answer, response_headers[ALLOW_ORIGIN]) == (status, None)
    assert len(closed.scheduler.jobs) == (status == 200)


@pytest.mark.parametrize(
    "entry",
    ["localhost:3000", "https://a.example/app", "https://*.example", "null", "http://a:99999"],
)
def test_a_malformed_origin_is_named(entry):
    with pytest.raises(SetupError, match="--allowed-origins takes") as caught:
        Cors(f"https://app.example,{entry}")
    assert str(caught.value).endswith(f"not {entry!r}")


def test_a_page_streams_from_an_allowed_origin(server, origins, page, monkeypatch):
    page.goto(origins[0])
    assert fetch(page, server, headers=JSON)["status"] == 401
    seen = fetch(page, server, headers=KEY | JSON | SDK_HEADERS)
    assert (seen["status"], seen["x-longstride-ignored-fields"]) == (200, "chat_id")
    assert seen["x-request-id"] == server.job.request_id
    assert '"Hello"' in page.evaluate(READ_UNTIL, "[DONE]")

    # Without its last token the job stays open, so the page reads a stream that is still running.
    monkeypatch.setattr(server.scheduler, "runs", [encode("Hello")])
    fetch(page, server, headers=KEY | JSON)
    assert '"Hello"' in page.evaluate(READ_UNTIL, "Hello")


def test_a_page_of_another_origin_runs_nothing(server, closed, origins, page, log_lines):
    page.goto(origins[1])
    for refusing in server, closed:
        refusing.scheduler.jobs.clear()
        assert fetch(page, refusing, headers=KEY | JSON) == "TypeError"
        assert fetch(page, refusing, mode="no-cors") == {"status": 0}  # Sent without a preflight.
        assert not refusing.scheduler.jobs
    assert [line["status"] for line in log_lines()].count(403) == 4


def test_a_page_of_the_servers_own_origin_needs_no_option(closed, page):
    page.goto(f"{closed.url}/live")
    assert fetch(page, closed)["status"] == 200
    assert '"Hello"' in page.evaluate(READ_UNTIL, "[DONE]")
