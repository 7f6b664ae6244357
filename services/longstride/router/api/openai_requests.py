"""OpenAI's request bodies, and their translation into GenerateRequests."""

from array import array
from collections.abc import Sequence
from decimal import Decimal
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, model_validator

from longstride.config import MAX_LOGPROBS
from longstride.router.errors import ApiError, invalid, json_object, refused
from longstride.router.limits import COUNTS, MAX_BATCH_TEXT_BYTES, MAX_CHOICES, check_count
from longstride.rpc.conversation import FieldError, read_content, read_messages, read_tool
from longstride.rpc.messages import build_request
from longstride.v1.inference_pb2 import GenerateRequest

# Fields that cannot change the output, and fields that do not at these values.
_IGNORED = {
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
}
_NEUTRAL = {
    "best_of": 1,
    "suffix": "",
    "functions": [],
    "modalities": ["text"],
    "verbosity": "medium",
}
# As Python objects, these would take many times the body's size for as long as the call runs.
_MOVED = {
    "prompt",
    "messages",
    "tools",
    "tool_choice",
    "chat_template_kwargs",
    "response_format",
    "prediction",
}


class _Object(BaseModel):
    """A null field counts as absent."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {name: value for name, value in data.items() if value is not None}


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number, not true or false")
    return float(value) if isinstance(value, Decimal) else value  # 1e999999 is costly as an int.


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _false_as_absent(value: Any) -> Any:
    return None if value is False else value


_T = TypeVar("_T")
Number = Annotated[_T, BeforeValidator(_number)]
Int32 = Number[Annotated[int, Field(ge=-(2**31), lt=2**31)]]


class _Schema(_Object):
    schema_: dict[str, Any] = Field(alias="schema")


class _ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class _Prediction(_Object):
    type: Literal["content"] = "content"
    content: Any


class _StreamOptions(_Object):
    include_usage: bool = False


class _Options(_Object):
    """The fields that GenerateRequest has under the same names. The router checks their ranges."""

    max_tokens: Int32 | None = None
    temperature: Number[float] | None = None
    top_k: Int32 | None = None
    top_p: Number[float] | None = None
    min_p: Number[float] | None = None
    seed: Number[Annotated[int, Field(ge=-(2**63), lt=2**63)]] | None = None
    stop: Annotated[list[str], BeforeValidator(_as_list)] = []
    stop_token_ids: list[Int32] = []
    ignore_eos: bool = False
    min_tokens: Int32 = 0
    speculation: bool = True
    frequency_penalty: Number[float] = 0
    presence_penalty: Number[float] = 0
    repetition_penalty: Number[float] | None = None
    logit_bias: dict[Int32, Number[float]] = {}
    regex: str | None = None
    grammar: str | None = None
    cache_salt: str | None = None


class Body(_Options):
    """What both endpoints take."""

    model: str = Field("", max_length=1024)
    n: Number[int] = Field(1, ge=1, le=128)
    stream: bool = False
    echo: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    max_completion_tokens: Int32 | None = None
    response_format: _ResponseFormat | None = None
    prediction: _Prediction | None = None
    _request: GenerateRequest
    _more_prompts: Sequence[str | Sequence[int]] = ()

    @classmethod
    def parse(cls, data: bytes) -> Self:
        """Moves all that is large into `request()` and `more_prompts()`, which are compact."""
        fields = json_object("body", data, long_number=Decimal)
        for name, most in COUNTS.items():  # First, since pydantic reports every bad entry.
            if isinstance(fields.get(name), list | dict):
                check_count(name, len(fields[name]), most)
        for name, value in fields.items():
            known = name in cls.__pydantic_fields__ or name in _IGNORED
            if not known and value not in (None, _NEUTRAL.get(name)):
                raise _unsupported(name)
        try:
            body = cls.model_validate(fields)
            body._request = body._translate()
        except ValidationError as errors:
            error = errors.errors(include_input=False)[0]
            param = ".".join(f"{key!s:.100}" for key in error["loc"])
            problem = f"is not valid: {error['msg'].removeprefix('Value error, ')}"
            raise invalid(param, problem, reason=f"is not valid: {error['type']}") from None
        except FieldError as error:
            raise refused(error.path, error.rule) from None
        for name in _MOVED & body.model_fields_set:
            setattr(body, name, None)
        return body

    def request(self) -> GenerateRequest:
        return self._request

    def more_prompts(self) -> Sequence[str | Sequence[int]]:
        """A batch's prompts after the first, which is the request's own."""
        return self._more_prompts

    def _translate(self) -> GenerateRequest:
        raise NotImplementedError

    def _build(self, prompt: str | Sequence[int], **options: Any) -> GenerateRequest:
        options |= {name: getattr(self, name) for name in _Options.model_fields}
        if self.max_completion_tokens is not None:
            options["max_tokens"] = self.max_completion_tokens
        if self.prediction:
            texts, _ = read_content(self.prediction.content, "prediction.content")
            options["prediction"] = "".join(texts)
        if wanted := self.response_format:
            options["json_object"] = wanted.type == "json_object"
            if wanted.type == "json_schema":
                if wanted.json_schema is None:
                    raise refused("response_format", "needs json_schema.schema")
                options["json_schema"] = wanted.json_schema.schema_
        try:
            return build_request(prompt, options)
        except FieldError:
            raise
        except ValueError as error:
            raise invalid("response_format", f"conflicts with another field: {error}") from None


class ChatBody(Body):
    messages: list[Any] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: Number[int] = Field(0, ge=0, le=MAX_LOGPROBS)
    tools: list[Any] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}

    def _translate(self) -> GenerateRequest:
        if self.top_logprobs and not self.logprobs:
            raise refused("top_logprobs", "needs logprobs to be true")
        if self.echo:
            raise _unsupported("echo")
        choice = self.tool_choice
        request = self._build(
            "",
            logprobs=self.top_logprobs if self.logprobs else None,
            tools=self.tools,
            tool_choice=choice if isinstance(choice, str) else None,
            required_tool=None
            if isinstance(choice, str)
            else read_tool(choice, "tool_choice").name,
            parallel_tool_calls=self.parallel_tool_calls,
            chat_template_kwargs=self.chat_template_kwargs or None,
        )
        request.messages.extend(read_messages(self.messages))
        return request


class CompletionBody(Body):
    prompt: Any
    logprobs: Annotated[Int32 | None, BeforeValidator(_false_as_absent)] = None

    def _translate(self) -> GenerateRequest:
        given = self.prompt
        single = not isinstance(given, list) or not given or not isinstance(given[0], str | list)
        batch = [given] if single else given
        if (count := len(batch) * self.n) > MAX_CHOICES:
            raise refused("prompt", f"and n may ask for {MAX_CHOICES} choices", count)
        first, *self._more_prompts = map(_prompt, batch)
        texts = (text for text in batch if isinstance(text, str))
        if len(batch) > 1 and sum(len(text.encode()) for text in texts) > MAX_BATCH_TEXT_BYTES:
            raise refused(
                "prompt", f"may have at most {MAX_BATCH_TEXT_BYTES} bytes of text in a batch"
            )
        scored = self.logprobs if self.echo else None
        return self._build(first, logprobs=self.logprobs, prompt_logprobs=scored)


def _unsupported(name: str) -> ApiError:
    return invalid(name, "is not supported", "unsupported_parameter", reason="is not supported")


def _prompt(given: Any) -> str | Sequence[int]:
    if isinstance(given, str):
        return given
    if not isinstance(given, list) or not set(map(type, given)) <= {int}:
        raise refused("prompt", "must be text, token ids, or a list of either")
    try:
        return array("i", given)
    except OverflowError:
        raise refused("prompt", "has a token id outside the vocabulary") from None
