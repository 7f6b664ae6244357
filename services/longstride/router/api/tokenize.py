"""vLLM's `POST /tokenize` and `POST /detokenize`, with the tokens that a call would have."""

from typing import Any

from pydantic import Field

from longstride.router.api.base import Json, PostRoute, PromptWriter
from longstride.router.api.generate_body import GenerateBody
from longstride.router.api.openai_base import OpenAiApi
from longstride.router.api.openai_chat import ChatBody
from longstride.router.api.openai_completions import read_prompt
from longstride.router.call import CallSpec
from longstride.router.errors import refused
from longstride.router.jobs import PreparedPrompt, require_vocabulary
from longstride.v1.inference_pb2 import GenerateRequest


class TokenizeApi(OpenAiApi):
    def routes(self) -> list[PostRoute]:
        return [PostRoute("/tokenize", self._tokenize), PostRoute("/detokenize", self._detokenize)]

    def _tokenize(self, data: bytes) -> tuple[CallSpec, PromptWriter]:
        body = _TokenizeBody.parse(data)
        return self._spec(body), _TokensWriter(body.return_token_strs)

    def _detokenize(self, data: bytes) -> tuple[CallSpec, PromptWriter]:
        return self._spec(_DetokenizeBody.parse(data)), _TextWriter()

    def _spec(self, body: GenerateBody) -> CallSpec:
        self.check_model(body.model)
        return body.call_spec(num_choices=0, stream=False)


class _TokenizeBody(ChatBody):
    """A chat request, or text in `prompt`."""

    prompt: str | None = None
    messages: list[Any] = Field(default_factory=list)
    return_token_strs: bool = False

    def _translate(self) -> GenerateRequest:
        if (self.prompt is None) != bool(self.messages):
            raise refused("prompt", "or messages must be given, and not both")
        return super()._translate() if self.prompt is None else self._build_request(self.prompt)


class _DetokenizeBody(GenerateBody):
    large_fields = ("tokens",)

    tokens: list[Any]

    def _translate(self) -> GenerateRequest:
        return self._build_request(read_prompt("tokens", self.tokens), add_special_tokens=False)


class _TokensWriter(PromptWriter):
    def __init__(self, returns_strings: bool) -> None:
        self._returns_strings = returns_strings

    def describe(self, prompt: PreparedPrompt) -> Json:
        ids, backend = prompt.prompt.tolist(), require_vocabulary(prompt, "prompt").backend
        return {
            "count": len(ids),
            "max_model_len": prompt.max_model_len,
            "tokens": ids,
            "token_strs": list(map(backend.id_to_token, ids)) if self._returns_strings else None,
        }


class _TextWriter(PromptWriter):
    def describe(self, prompt: PreparedPrompt) -> Json:
        return {"prompt": require_vocabulary(prompt, "tokens").decode(prompt.prompt.tolist())}
