"""OpenAI's request bodies, and their translation into GenerateRequests."""

from codecs import BOM_UTF8
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from longstride.client import Prompt, build_request
from longstride.config import MAX_LOGPROBS
from longstride.router.errors import invalid, json_object
from longstride.router.limits import MAX_CHOICES
from longstride.v1.inference_pb2 import GenerateRequest

Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]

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
    "echo": False,
    "functions": [],
    "modalities": ["text"],
    "verbosity": "medium",
}


class _Object(BaseModel):
    """A null field counts as absent."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {name: value for name, value in data.items() if value is not None}


def _join_parts(content: Any, separator: str = "\n") -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        if not isinstance(part, dict) or not isinstance(part.get("text"), str):
            kind = part.get("type") if isinstance(part, dict) else part
            raise ValueError(f"only text parts are supported, not {kind!r}")
    return separator.join(part["text"] for part in content)


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _refuse(_: Any) -> None:
    raise ValueError("it is not supported")


Content = Annotated[str, BeforeValidator(_join_parts)]
Unsupported = Annotated[None, BeforeValidator(_refuse), Field(exclude=True)]


class _FunctionCall(_Object):
    name: str
    arguments: str | dict[str, Any] = ""


class _ToolCall(_Object):
    id: str = ""
    function: _FunctionCall


class _Message(_Object):
    role: str
    content: Content = ""
    name: str = ""
    tool_calls: list[_ToolCall] = []
    tool_call_id: str = ""
    reasoning_content: str = ""
    function_call: Unsupported = None
    audio: Unsupported = None


class _Function(_Object):
    name: str
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False


class _Tool(_Object):
    function: _Function
    type: Literal["function"] = "function"  # Last, since the last error is the one reported.


class _Schema(_Object):
    schema_: dict[str, Any] = Field(alias="schema")


class _ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class _Prediction(_Object):
    type: Literal["content"] = "content"
    content: Annotated[str, BeforeValidator(partial(_join_parts, separator=""))]


class _StreamOptions(_Object):
    include_usage: bool = False


class _Options(_Object):
    """The fields that GenerateRequest has under the same names. The router checks their ranges."""

    max_tokens: Int32 | None = None
    temperature: float | None = None
    top_k: Int32 | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    stop: Annotated[list[str], BeforeValidator(_as_list)] = []
    stop_token_ids: list[Int32] = []
    ignore_eos: bool = False
    min_tokens: Int32 = 0
    speculation: bool = True
    frequency_penalty: float = 0
    presence_penalty: float = 0
    repetition_penalty: float | None = None
    logit_bias: dict[Int32, float] = {}
    regex: str | None = None
    grammar: str | None = None
    cache_salt: str | None = None


class Body(_Options):
    """What both endpoints take."""

    model_config = ConfigDict(extra="allow")

    model: str = ""
    n: int = Field(1, ge=1, le=128)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    max_completion_tokens: Int32 | None = None
    response_format: _ResponseFormat = _ResponseFormat(type="text")
    prediction: _Prediction | None = None

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            body = cls.model_validate(json_object("body", data.removeprefix(BOM_UTF8)))
        except ValidationError as errors:
            error = errors.errors()[-1]
            param = ".".join(str(key) for key in error["loc"] if key != _Tool.__name__)
            raise invalid(param, f"is not valid: {error['msg']}") from None
        for name, value in (body.model_extra or {}).items():
            if name not in _IGNORED and _NEUTRAL.get(name) != value:
                raise invalid(name, "is not supported", "unsupported_parameter")
        return body

    def request(self) -> GenerateRequest:
        raise NotImplementedError

    def more_prompts(self) -> list[str | list[int]]:
        """A batch's prompts after the first, which is the request's own."""
        return []

    def _request(self, prompt: Prompt, **options: Any) -> GenerateRequest:
        options |= {name: getattr(self, name) for name in _Options.model_fields}
        if self.max_completion_tokens is not None:
            options["max_tokens"] = self.max_completion_tokens
        if self.prediction:
            options["prediction"] = self.prediction.content
        options["json_object"] = self.response_format.type == "json_object"
        if self.response_format.type == "json_schema":
            if self.response_format.json_schema is None:
                raise invalid("response_format", "needs json_schema.schema")
            options["json_schema"] = self.response_format.json_schema.schema_
        try:
            return build_request(prompt, options)
        except ValueError as error:
            raise invalid("response_format", f"conflicts with another field: {error}") from None


class ChatBody(Body):
    messages: list[_Message] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    tools: list[_Tool] = []
    tool_choice: str | _Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}

    def request(self) -> GenerateRequest:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "needs logprobs to be true")
        choice = self.tool_choice
        return self._request(
            [message.model_dump() for message in self.messages],
            logprobs=self.top_logprobs if self.logprobs else None,
            tools=[tool.function.model_dump() for tool in self.tools],
            tool_choice=choice if isinstance(choice, str) else None,
            required_tool=None if isinstance(choice, str) else choice.function.name,
            parallel_tool_calls=self.parallel_tool_calls,
            chat_template_kwargs=self.chat_template_kwargs,
        )


def _as_batch(prompt: Any) -> Any:
    single = not isinstance(prompt, list) or not prompt or isinstance(prompt[0], int)
    return [prompt] if single else prompt


class CompletionBody(Body):
    prompt: Annotated[list[str | list[Int32]], BeforeValidator(_as_batch)]
    logprobs: Int32 | None = None
    echo: bool = False

    def request(self) -> GenerateRequest:
        if (count := len(self.prompt) * self.n) > MAX_CHOICES:
            raise invalid("prompt", f"and n may ask for {MAX_CHOICES} choices, not {count}")
        scored = self.logprobs if self.echo else None
        return self._request(self.prompt[0], logprobs=self.logprobs, prompt_logprobs=scored)

    def more_prompts(self) -> list[str | list[int]]:
        return self.prompt[1:]
