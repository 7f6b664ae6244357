"""What the JSON bodies of all routes that run a call share: sampling options, and how to parse."""

import re
from abc import abstractmethod
from collections.abc import Collection
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field

from longstride.router.api.json_body import Int32, JsonObject, Number, read_fields
from longstride.router.api.peer_fields import Choices, StructuredOutputs, adopt_peer_fields
from longstride.router.call import CallSpec
from longstride.router.errors import refused
from longstride.router.jobs import RawPrompt
from longstride.rpc.conversation import FieldError
from longstride.rpc.messages import build_request
from longstride.v1.inference_pb2 import GenerateRequest

MAX_UNKNOWN_FIELDS = 4096  # No more are kept for the response to list.
_OUTPUT_FORMATS = ("json_object", "json_schema", "regex", "grammar", "choice")
_LARGE_FIELDS = {"chat_template_kwargs", "structured_outputs", "json_schema", "choice"}
_NO_STRUCTURE = StructuredOutputs.from_fields({})


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class _GenerateOptions(JsonObject):
    """The fields that GenerateRequest has under the same names. The router checks their ranges."""

    max_tokens: Int32 | None = None
    temperature: Number[float] | None = None
    top_k: Int32 | None = None
    top_p: Number[float] | None = None
    min_p: Number[float] | None = None
    seed: Number[Annotated[int, Field(ge=-(2**63), lt=2**63)]] | None = None
    stop: Annotated[list[str], BeforeValidator(_as_list)] = Field(default_factory=list)
    stop_token_ids: list[Int32] = Field(default_factory=list)
    ignore_eos: bool = False
    min_tokens: Int32 = 0
    speculation: bool = True
    frequency_penalty: Number[float] = 0
    presence_penalty: Number[float] = 0
    repetition_penalty: Number[float] | None = None
    logit_bias: dict[Int32, Number[float]] = Field(default_factory=dict)
    regex: str | None = None
    grammar: str | None = None
    cache_salt: str | None = None
    priority: Int32 = 0
    chat_template_kwargs: dict[str, Any] | None = None
    add_special_tokens: bool | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool = False


class GenerateBody(_GenerateOptions):
    """A request's body. A subclass declares its API's fields, and translates them."""

    # These are dropped once they are in the GenerateRequest. As Python objects, they would take
    # many times the body's size for as long as the call runs.
    large_fields: ClassVar[Collection[str]] = ()

    model: str = Field("", max_length=1024)
    stream: bool = False
    request_id: str = Field("", max_length=1024)
    json_schema: Any = None  # An object, or its JSON.
    choice: Choices | None = Field(None, alias="guided_choice")
    structured_outputs: StructuredOutputs | None = None
    _request: GenerateRequest
    _unknown: list[str]  # The paths of the unknown fields. `_translate` adds those that it finds.

    @classmethod
    def parse(cls, data: bytes) -> Self:
        """Validate a body and translate it. Afterwards its large fields are only in `request()`."""
        body = cls.from_fields(adopt_peer_fields(read_fields(data)))
        body._unknown = list(body.take_unknown_fields())
        try:
            body._request = body._translate()
        except FieldError as error:
            raise refused(error.path, error.rule) from None
        for name in body.model_fields_set & _LARGE_FIELDS.union(cls.large_fields):
            setattr(body, name, None)
        return body

    def request(self) -> GenerateRequest:
        return self._request

    def call_spec(self, **settings: Any) -> CallSpec:
        """Return what the router is to run. `settings` are further fields of CallSpec."""
        unknown, self._unknown = self._unknown[:MAX_UNKNOWN_FIELDS], []
        spec = CallSpec(self._request, stream=self.stream, request_id=self.request_id)
        return replace(spec, ignored_fields=unknown, **settings)

    @abstractmethod
    def _translate(self) -> GenerateRequest:
        """Pass the prompt and the subclass's own fields to `_build_request`."""

    def _build_request(self, prompt: RawPrompt, **options: Any) -> GenerateRequest:
        """Make a GenerateRequest from `prompt`, the shared fields and `options`, which win."""
        shared = {name: getattr(self, name) for name in _GenerateOptions.model_fields}
        output_format = self._output_format(options)
        options = {
            name: value for name, value in (shared | options).items() if name not in _OUTPUT_FORMATS
        }
        return build_request(prompt, options | output_format)

    def _output_format(self, options: dict[str, Any]) -> dict[str, Any]:
        """Return the one option that constrains the output, if any, from wherever it was given."""
        sources = (options, vars(self), vars(self.structured_outputs or _NO_STRUCTURE))
        given = [
            (name, value)
            for source in sources
            for name in _OUTPUT_FORMATS
            if (value := source.get(name)) is not None and value is not False
        ]
        if len(given) > 1:
            names = " and ".join(name for name, _ in given)
            raise refused("response_format", f"conflicts with another field: set one of {names}")
        if not given:
            return {}
        name, value = given[0]
        return {"regex": "|".join(map(re.escape, value))} if name == "choice" else {name: value}
