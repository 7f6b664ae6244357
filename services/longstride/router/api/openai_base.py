"""What OpenAI's chat and text completions share."""

import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Protocol

from pydantic import Field
from pydantic_core import to_json

from longstride.config import MAX_LOGPROBS
from longstride.router.api.base import (
    HttpApi,
    Json,
    ResponseWriter,
    merge_responses,
    sse_event,
)
from longstride.router.api.generate_body import GenerateBody
from longstride.router.api.json_body import Int32, JsonObject, Number
from longstride.router.errors import ApiError, refused
from longstride.router.jobs import PreparedPrompt, RawPrompt
from longstride.rpc.conversation import read_content
from longstride.v1.inference_pb2 import GenerateRequest, GenerateResponse, Logprob, Usage

LogprobLists = dict[str, list[Any]]  # A choice's `logprobs`: each list has an item for each token.

OPENAI_FIELDS_WITHOUT_EFFECT = (
    *("user", "metadata", "store", "service_tier", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
)


class OpenAiApi(HttpApi):
    """Gives an API OpenAI's key header and error shape."""

    def authorization(self, headers: Mapping[str, str]) -> str:
        return headers.get("Authorization", "")

    def error_body(self, error: ApiError) -> Json:
        return _error_body(error)


class _Schema(JsonObject):
    fields_without_effect = ("name", "description", "strict")

    schema_: dict[str, Any] = Field(alias="schema")


class _ResponseFormat(JsonObject):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class _Prediction(JsonObject):
    type: Literal["content"] = "content"
    content: Any


class _StreamOptions(JsonObject):
    fields_without_effect = ("include_obfuscation",)

    include_usage: bool = False


class OpenAiBody(GenerateBody):
    """The fields that the request bodies of chat and text completions share."""

    fields_without_effect = OPENAI_FIELDS_WITHOUT_EFFECT
    neutral_values: ClassVar = {
        "suffix": ("",),
        "functions": ([],),
        "modalities": (["text"],),
        "function_call": ("none", "auto"),
        "audio": (),
        "web_search_options": (),
        "moderation": (),
    }
    large_fields = ("prompt", "messages", "tools", "tool_choice", "response_format", "prediction")

    n: Number[int] = Field(1, ge=1, le=128)
    echo: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    max_completion_tokens: Int32 | None = None
    response_format: _ResponseFormat | None = None
    prediction: _Prediction | None = None
    prompt_logprobs: Number[Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]] | None = None
    return_token_ids: bool = False

    def _build_request(self, prompt: RawPrompt, **options: Any) -> GenerateRequest:
        if self.prompt_logprobs is not None:
            if self.stream:
                raise refused("prompt_logprobs", "cannot be streamed")
            options["prompt_logprobs"] = max(
                self.prompt_logprobs, options.get("prompt_logprobs") or 0
            )
        if self.max_completion_tokens is not None:
            options["max_tokens"] = self.max_completion_tokens
        if self.prediction:
            texts, _ = read_content(self.prediction.content, "prediction.content", self._unknown)
            options["prediction"] = "".join(texts)
        if wanted := self.response_format:
            options["json_object"] = wanted.type == "json_object"
            if wanted.type == "json_schema":
                if wanted.json_schema is None:
                    raise refused("response_format", "needs json_schema.schema")
                options["json_schema"] = wanted.json_schema.schema_
        return super()._build_request(prompt, **options)


class Choice(Protocol):
    """Writes one entry of `choices`. Each method sees each part of the output once, in order."""

    def content(self, response: GenerateResponse) -> Json:
        """Return the field that holds the output: `message`, `delta` or `text`."""

    def logprobs(self, response: GenerateResponse) -> LogprobLists | None:
        """Return the `logprobs` field, or None if the request did not ask for it."""


class OpenAiWriter(ResponseWriter):
    """Writes what surrounds the choices, in one whole object or in chunks that share an id."""

    # Whether `prompt_token_ids` and `prompt_logprobs` are fields of each choice or of the response.
    prompt_in_choices: ClassVar[bool]

    def __init__(self, body: OpenAiBody, model_name: str, id_prefix: str, object_name: str) -> None:
        self._num_choices, self._include_usage = body.n, body.stream_options.include_usage
        self._model_name, self._id_prefix, self._object_name = model_name, id_prefix, object_name
        self._returns_ids, self._num_prompt_logprobs = body.return_token_ids, body.prompt_logprobs
        self._unsent_prompts: dict[int, PreparedPrompt] = {}  # By the output that describes each.
        self._header: Json = {}  # The fields that every chunk repeats.
        self._choices: Sequence[Choice] = ()
        self._usages: dict[int, Usage] = {}  # Finished outputs only, by index.

    @abstractmethod
    async def make_choices(self, prompts: Sequence[PreparedPrompt]) -> Sequence[Choice]:
        """Return `n` choices for each prompt."""

    async def start(self, request_id: str, prompts: Sequence[PreparedPrompt]) -> None:
        self._choices = await self.make_choices(prompts)
        num_described = len(self._choices) if self.prompt_in_choices else 1
        self._unsent_prompts = {i: prompts[i // self._num_choices] for i in range(num_described)}
        self._header = {
            "id": f"{self._id_prefix}-{request_id}",
            "object": self._object_name,
            "created": int(time.time()),
            "model": self._model_name,
        }

    def opening_events(self) -> bytes:
        return b""

    def events(self, index: int, response: GenerateResponse) -> bytes:
        choice = self._choice_fields(index, response)
        choice["logprobs"] = self._choices[index].logprobs(response)
        chunk = {**self._header, "choices": [choice]}
        if self._returns_ids and (prepared := self._unsent_prompts.pop(index, None)):
            holder = choice if self.prompt_in_choices else chunk
            holder["prompt_token_ids"] = prepared.prompt.tolist()
        return sse_event(chunk)

    def closing_events(self) -> bytes:
        done = b"data: [DONE]\n\n"
        if not self._include_usage:
            return done
        return sse_event({**self._header, "choices": [], "usage": self._usage()}) + done

    def error_events(self, error: ApiError) -> bytes:
        return sse_event(_error_body(error))

    def whole(self, outputs: Iterable[Iterable[GenerateResponse]]) -> Iterator[bytes]:
        yield _unclosed_json(self._header) + b',"choices":['
        response_fields: list[bytes] = []
        for index, responses in enumerate(outputs):
            if index:
                yield b","
            parts: list[GenerateResponse] = []
            yield from self._unclosed_choice(index, responses, parts)
            for piece in self._prompt_fields(index, parts):
                if not self.prompt_in_choices:
                    response_fields.append(piece)
                yield piece if self.prompt_in_choices else b""
            yield b"}"
        yield b"]"
        yield from response_fields
        yield b',"usage":%b}' % to_json(self._usage())

    def _unclosed_choice(
        self, index: int, responses: Iterable[GenerateResponse], seen: list[GenerateResponse]
    ) -> Iterator[bytes]:
        """Yield a choice's JSON in pieces, since log-probabilities can be huge, and fill `seen`."""
        # For each list in `logprobs`, the pieces of JSON that go between its brackets.
        lists: dict[str, list[bytes]] = defaultdict(list)
        for response in responses:
            seen.append(response)
            for name, items in (self._choices[index].logprobs(response) or {}).items():
                pieces = lists[name]
                if items:
                    pieces.append((b"," if pieces else b"") + to_json(items)[1:-1])
            yield b""  # There is nothing to send yet, but other calls may run.
        yield _unclosed_json(self._choice_fields(index, merge_responses(seen))) + b',"logprobs":'
        for number, (name, pieces) in enumerate(lists.items()):
            yield b"%b%b:[" % (b"," if number else b"{", to_json(name))
            yield from pieces
            yield b"]"
        yield b"}" if lists else b"null"

    def _prompt_fields(self, index: int, parts: Sequence[GenerateResponse]) -> Iterator[bytes]:
        """Yield the JSON of the fields that describe an output's prompt, each after a comma."""
        if not (prepared := self._unsent_prompts.pop(index, None)):
            return
        if self._returns_ids:
            yield b',"prompt_token_ids":%b' % to_json(prepared.prompt.tolist())
        if (num_top := self._num_prompt_logprobs) is not None:
            yield b',"prompt_logprobs":[null'  # Nothing predicts a prompt's first token.
            for part in parts:
                entries = (_logprobs_by_id(entry, num_top) for entry in part.prompt_logprobs)
                yield b"".join(b"," + to_json(entry) for entry in entries)
            yield b"]"

    def _choice_fields(self, index: int, response: GenerateResponse) -> Json:
        """Return every field of a choice but `logprobs`, and keep its usage if it has finished."""
        choice = self._choices[index].content(response)
        choice["index"], choice["finish_reason"] = index, response.finish_reason or None
        if self._returns_ids:
            choice["token_ids"] = response.token_ids[:]
        if response.finish_reason:
            self._usages[index] = response.usage
        return choice

    def _usage(self) -> Json:
        """Sum the usage of all outputs. A prompt counts once, however many choices it has."""
        usages = self._usages.values()
        prompts = [usage for index, usage in self._usages.items() if index % self._num_choices == 0]
        prompt_tokens = sum(usage.prompt_tokens for usage in prompts)
        completion_tokens = sum(usage.completion_tokens for usage in usages)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": _sum_fields(prompts, "cached_tokens"),
            "completion_tokens_details": _sum_fields(
                usages,
                "reasoning_tokens",
                "accepted_prediction_tokens",
                "rejected_prediction_tokens",
            ),
            "speculation": _sum_fields(
                [usage.speculation for usage in usages], "rounds", "drafted", "accepted"
            ),
        }


def token_text(entry: Logprob) -> str:
    """Return a token as text, or as OpenAI's `bytes:` escapes if it is not whole UTF-8."""
    try:
        return entry.token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry.token)


def _logprobs_by_id(entry: Logprob, num_top: int) -> dict[int, Json]:
    """Write a prompt token and the likeliest at its place. A rank is known only for the latter."""
    ranks = {top.token_id: rank for rank, top in enumerate(entry.top, 1)}
    return {
        each.token_id: {
            "logprob": each.logprob,
            "rank": ranks.get(each.token_id),
            "decoded_token": token_text(each),
        }
        for each in (entry, *entry.top[:num_top])
    }


def _error_body(error: ApiError) -> Json:
    kind = "invalid_request_error" if error.http_status < 500 else "server_error"
    details = {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    return {"error": details}


def _unclosed_json(fields: Json) -> bytes:
    """Encode an object without its closing brace, so that more fields can follow."""
    return to_json(fields)[:-1]


def _sum_fields(messages: Collection[object], *names: str) -> Json:
    return {name: sum(getattr(message, name) for message in messages) for name in names}
