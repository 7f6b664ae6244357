"""OpenAI's text completions: `POST /v1/completions`."""

import asyncio
import codecs
from array import array
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator

from longstride.router.api.base import Json, PostRoute
from longstride.router.api.json_body import Int32
from longstride.router.api.openai_base import (
    LogprobLists,
    OpenAiApi,
    OpenAiBody,
    OpenAiWriter,
    token_text,
)
from longstride.router.call import CallSpec
from longstride.router.errors import refused
from longstride.router.jobs import PreparedPrompt, RawPrompt
from longstride.router.limits import MAX_BATCH_TEXT_BYTES, MAX_CHOICES
from longstride.v1.inference_pb2 import GenerateRequest, GenerateResponse, Logprob

DEFAULT_MAX_TOKENS = 16  # OpenAI's default for this route.


class CompletionsApi(OpenAiApi):
    def routes(self) -> list[PostRoute]:
        return [PostRoute("/v1/completions", self._parse)]

    def _parse(self, data: bytes) -> tuple[CallSpec, "CompletionWriter"]:
        body = CompletionBody.parse(data)
        self.check_model(body.model)
        spec = body.call_spec(
            extra_prompts=body.extra_prompts(),
            num_choices=body.n,
            default_max_tokens=DEFAULT_MAX_TOKENS,
            echo=body.echo or body.return_token_ids,
        )
        return spec, CompletionWriter(body, self.model_name)


def _false_as_absent(value: Any) -> Any:
    return None if value is False else value


class CompletionBody(OpenAiBody):
    prompt: Any  # Text, token ids, or a batch: a list of either.
    logprobs: Annotated[Int32 | None, BeforeValidator(_false_as_absent)] = None
    _extra_prompts: Sequence[RawPrompt] = ()

    def extra_prompts(self) -> Sequence[RawPrompt]:
        """Return a batch's prompts after the first, which is in the GenerateRequest."""
        return self._extra_prompts

    def _translate(self) -> GenerateRequest:
        given = self.prompt
        is_batch = isinstance(given, list) and given and isinstance(given[0], str | list)
        batch = given if is_batch else [given]
        if (num_outputs := len(batch) * self.n) > MAX_CHOICES:
            raise refused("prompt", f"and n may ask for {MAX_CHOICES} choices", num_outputs)
        first, *self._extra_prompts = (read_prompt("prompt", each) for each in batch)
        texts = (text for text in batch if isinstance(text, str))
        if len(batch) > 1 and sum(len(text.encode()) for text in texts) > MAX_BATCH_TEXT_BYTES:
            raise refused(
                "prompt", f"may have at most {MAX_BATCH_TEXT_BYTES} bytes of text in a batch"
            )
        prompt_logprobs = self.logprobs if self.echo else None
        return self._build_request(first, logprobs=self.logprobs, prompt_logprobs=prompt_logprobs)


class CompletionWriter(OpenAiWriter):
    prompt_in_choices = True

    def __init__(self, body: CompletionBody, model_name: str) -> None:
        super().__init__(body, model_name, "cmpl", "text_completion")
        self._body = body

    async def make_choices(self, prompts: Sequence[PreparedPrompt]) -> list["TextChoice"]:
        body = self._body
        echoes: Sequence[EchoedPrompt | None] = [None] * len(prompts)
        if body.echo:
            echoes = await asyncio.to_thread(lambda: [EchoedPrompt(each) for each in prompts])
        return [TextChoice(body, echo) for echo in echoes for _ in range(body.n)]


class EchoedPrompt:
    """A prompt as `echo` repeats it. Decoding a long prompt is slow, so make this in a thread."""

    def __init__(self, prepared: PreparedPrompt) -> None:
        self.text = prepared.text
        self.first_token: Logprob | None = None  # Set if the prompt gets log-probabilities.
        self.offset = 0  # Where the first token starts in `text`.
        if vocabulary := prepared.vocabulary:
            ids = prepared.prompt.tolist()
            self.text = self.text or vocabulary.decode(ids)
            if prepared.job.HasField("prompt_logprobs"):
                tokens = list(map(vocabulary.token_bytes, ids))
                self.first_token = Logprob(token=tokens[0])
                # This is negative if the tokenizer has put a token before the caller's text.
                self.offset = len(self.text) - len(b"".join(tokens).decode(errors="replace"))


class TextChoice:
    """Writes one choice of a text completion."""

    def __init__(self, body: CompletionBody, echo: EchoedPrompt | None) -> None:
        self._num_top, self._echoes = body.logprobs, echo is not None
        # These two are kept only until they have been written.
        self._prompt = echo.text if echo else ""
        self._first_token = echo.first_token if echo else None
        self._offset = echo.offset if echo else 0  # The next token's `text_offset`.
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def content(self, response: GenerateResponse) -> Json:
        prompt, self._prompt = self._prompt, ""
        return {"text": prompt + response.text}

    def logprobs(self, response: GenerateResponse) -> LogprobLists | None:
        if self._num_top is None:
            return None
        first, self._first_token = self._first_token, None
        echoed = response.prompt_logprobs if self._echoes else ()
        entries = [*([first] if first else []), *echoed, *response.logprobs]
        offsets = []
        for entry in entries:
            offsets.append(max(0, self._offset))
            self._offset += len(self._utf8.decode(entry.token))
        lists: LogprobLists = {
            "tokens": [token_text(entry) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [
                _logprobs_by_text([*entry.top[: self._num_top], entry]) for entry in entries
            ],
            "text_offset": offsets,
        }
        if first:  # Nothing predicts a prompt's first token.
            lists["token_logprobs"][0] = lists["top_logprobs"][0] = None
        return lists


def read_prompt(param: str, given: Any) -> RawPrompt:
    """Read text or a list of token ids."""
    if isinstance(given, str):
        return given
    if not isinstance(given, list) or not set(map(type, given)) <= {int}:
        raise refused(param, "must be text, token ids, or a list of either")
    try:
        return array("i", given)
    except OverflowError:
        raise refused(param, "has a token id outside the vocabulary") from None


def _logprobs_by_text(entries: Sequence[Logprob]) -> dict[str, float]:
    """Key log-probabilities by token text. If two tokens share a text, the earlier one stays."""
    logprobs: dict[str, float] = {}
    for entry in entries:
        logprobs.setdefault(token_text(entry), entry.logprob)
    return logprobs
