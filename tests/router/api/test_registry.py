"""An API that the router has never heard of is served once it is in the registry."""

import json

import pytest

from longstride.router.api import registry
from longstride.router.api.base import GetRoute, HttpApi, PostRoute, ResponseWriter, sse_event
from longstride.router.api.json_body import JsonObject, read_fields
from longstride.router.call import CallSpec
from longstride.v1.inference_pb2 import GenerateRequest
from longstride.v1.job_pb2 import FINISH_ERROR, Run
from tests.router.harness import EOS, bare_model, serving

KEY = {"X-Toy-Key": "secret"}


class ToyBody(JsonObject):
    ids: list[int]
    copies: int = 1
    live: bool = False


class ToyApi(HttpApi):
    def routes(self):
        return [GetRoute("/toy/{word}", dict), PostRoute("/toy", self.parse)]

    def parse(self, data):
        body = ToyBody.from_fields(read_fields(data))
        request = GenerateRequest(token_ids=body.ids)
        return CallSpec(request, num_choices=body.copies, stream=body.live), ToyWriter()

    def authorization(self, headers):
        return f"Bearer {headers.get('X-Toy-Key', '')}"

    def error_body(self, error):
        return {"oops": error.http_status}


class ToyWriter(ResponseWriter):
    async def start(self, request_id, prompts):
        self.prompt_len = len(prompts[0].prompt)

    def opening_events(self):
        return event("begin", prompt_len=self.prompt_len)

    def events(self, index, response):
        return b"".join(event("token", id=token) for token in response.token_ids)

    def closing_events(self):
        return event("end")

    def error_events(self, error):
        return event("oops", why=str(error))

    def whole(self, outputs):
        ids = [[token for part in output for token in part.token_ids] for output in outputs]
        yield json.dumps({"prompt_len": self.prompt_len, "ids": ids}).encode()


def event(name, **data):
    return f"event: {name}\n".encode() + sse_event(data)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    (folder / "keys").write_text("secret")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "HTTP_APIS", [*registry.HTTP_APIS, ToyApi])
        with serving(**bare_model(folder), api_key_file=str(folder / "keys")) as server:
            yield server


def ask(server, path, body=None, headers=KEY):
    status, text = server.http(path, body, headers)
    return status, json.loads(text)


def test_routes_and_whole_responses(server):
    server.scheduler.runs = [[5], [6, EOS]]
    assert ask(server, "/toy/hello") == (200, {"word": "hello"})
    for copies in 2, 0:  # With no choices, a route only counts the prompt's tokens.
        expected = {"prompt_len": 2, "ids": [[5, 6, EOS]] * copies}
        assert ask(server, "/toy", {"ids": [1, 1], "copies": copies}) == (200, expected)


def test_named_events(server):
    server.scheduler.runs = [[5, EOS]]
    assert server.http("/toy", {"ids": [1], "live": True}, KEY)[1] == (
        'event: begin\ndata: {"prompt_len":1}\n\n'
        'event: token\ndata: {"id":5}\n\n'
        'event: token\ndata: {"id":2}\n\n'
        "event: end\ndata: {}\n\n"
    )


def test_errors_have_the_config_of_the_routes_api(server):
    assert ask(server, "/toy", {"ids": "a"}) == (400, {"oops": 400})
    assert ask(server, "/toy", {"ids": [-1]}) == (400, {"oops": 400})
    openai_key = {"Authorization": "Bearer secret"}
    assert ask(server, "/toy", {"ids": [1]}, openai_key) == (401, {"oops": 401})
    assert ask(server, "/v1/models")[1]["error"]["code"] == "invalid_api_key"
    status, unknown = ask(server, "/nowhere", None, openai_key)
    assert (status, unknown["error"]["type"]) == (404, "invalid_request_error")


def test_an_error_in_mid_stream_is_the_apis_own_event(server):
    server.scheduler.runs = [[5]]
    with server.open("/toy", {"ids": [1], "live": True}, KEY) as stream:
        server.scheduler.send(server.scheduler.ids[-1], Run(finish=FINISH_ERROR, error="NaN"))
        assert stream.read().endswith(b'{"id":5}\n\nevent: oops\ndata: {"why":"NaN"}\n\n')
