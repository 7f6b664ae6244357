"""Writes GenerateResponses in OpenAI's shapes."""

import codecs
import time
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from longstride.router.jobs import Prepared
from longstride.router.openai_requests import Body, ChatBody, CompletionBody
from longstride.v1.inference_pb2 import GenerateResponse, Logprob, ToolCall, Usage

Json = dict[str, Any]


class ChatChoice:
    """One choice of a chat completion, as one message or as a stream of deltas."""

    def __init__(self, body: ChatBody) -> None:
        self._body = body
        self._started = False

    def write(self, response: GenerateResponse) -> Json:
        message: Json = {"content": response.text}
        if not self._started:
            message["role"], self._started = "assistant", True
        if response.reasoning_content:
            message["reasoning_content"] = response.reasoning_content
        if response.tool_calls:
            message["tool_calls"] = [self._call(call) for call in response.tool_calls]
        if not response.text and (response.tool_calls or response.reasoning_content):
            message["content"] = None
        logprobs = None
        if self._body.logprobs:
            logprobs = {"content": [_chat_logprob(entry) for entry in response.logprobs]}
        return {"delta" if self._body.stream else "message": message, "logprobs": logprobs}

    def _call(self, call: ToolCall) -> Json:
        part: Json = {"index": call.index} if self._body.stream else {}
        part["function"] = {"arguments": call.arguments}
        if call.id:
            part |= {"id": call.id, "type": "function"}
            part["function"]["name"] = call.name
        return part


class TextChoice:
    """One choice of a text completion."""

    def __init__(self, body: CompletionBody, prepared: Prepared) -> None:
        self._scored = body.logprobs is not None
        self._echo = prepared if body.echo else None  # Until the prompt has been written.
        self._offset = 0
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def write(self, response: GenerateResponse) -> Json:
        text, entries = response.text, list(response.logprobs)
        echo, self._echo = self._echo, None
        if echo and echo.vocabulary:
            vocabulary, ids = echo.vocabulary, list(echo.prompt)
            prompt = echo.text or vocabulary.backend.decode(ids, False)
            text = prompt + text
            if self._scored:
                first = Logprob(token=vocabulary.token_bytes(ids[0]))
                prefix = [first, *response.prompt_logprobs]
                # The tokenizer may have put a token before the caller's text.
                spelled = b"".join(entry.token for entry in prefix).decode(errors="replace")
                self._offset = len(prompt) - len(spelled)
                entries = prefix + entries
        if not self._scored:
            return {"text": text, "logprobs": None}
        logprobs = self._logprobs(entries)
        if echo:  # Nothing predicts the first token.
            logprobs["token_logprobs"][0] = logprobs["top_logprobs"][0] = None
        return {"text": text, "logprobs": logprobs}

    def _logprobs(self, entries: Sequence[Logprob]) -> Json:
        offsets = []
        for entry in entries:
            offsets.append(max(0, self._offset))
            self._offset += len(self._utf8.decode(entry.token))
        return {
            "tokens": [_token_text(entry) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [_by_text([*entry.top, entry]) for entry in entries],
            "text_offset": offsets,
        }


class Completion:
    """The reply to one HTTP request: a whole object, or chunks that share its id."""

    def __init__(self, body: Body, model: str, jobs: Sequence[Prepared], request_id: str) -> None:
        self._n = body.n
        self._choices: list[ChatChoice | TextChoice] = []
        if isinstance(body, ChatBody):
            prefix, kind = "chatcmpl", "chat.completion" + (".chunk" if body.stream else "")
            self._choices += [ChatChoice(body) for _ in jobs]
        else:
            assert isinstance(body, CompletionBody)
            prefix, kind = "cmpl", "text_completion"
            self._choices += [TextChoice(body, prepared) for prepared in jobs]
        self._usages: dict[int, Usage] = {}
        self._head = {
            "id": f"{prefix}-{request_id}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }

    def opening(self) -> list[Json]:
        """A chat stream's first chunks. OpenAI's client needs choices to open empty, in order."""
        return [
            self.chunk(index, GenerateResponse())
            for index, choice in enumerate(self._choices)
            if isinstance(choice, ChatChoice)
        ]

    def chunk(self, index: int, response: GenerateResponse) -> Json:
        return {**self._head, "choices": [self._choice(index, response)]}

    def whole(self, responses: Iterable[GenerateResponse]) -> Json:
        """With no responses, the chunk that ends a stream with its usage."""
        choices = [self._choice(index, response) for index, response in enumerate(responses)]
        return {**self._head, "choices": choices, "usage": self._usage()}

    def _choice(self, index: int, response: GenerateResponse) -> Json:
        choice = self._choices[index].write(response)
        choice["index"], choice["finish_reason"] = index, response.finish_reason or None
        if response.finish_reason:
            self._usages[index] = response.usage
        return choice

    def _usage(self) -> Json:
        usages = self._usages.values()
        prompts = [usage for index, usage in self._usages.items() if index % self._n == 0]
        prompt_tokens = sum(usage.prompt_tokens for usage in prompts)
        completion_tokens = sum(usage.completion_tokens for usage in usages)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": _sums(prompts, "cached_tokens"),
            "completion_tokens_details": _sums(
                usages, "accepted_prediction_tokens", "rejected_prediction_tokens"
            ),
            "speculation": _sums(
                [usage.speculation for usage in usages], "rounds", "drafted", "accepted"
            ),
        }


def _sums(messages: Collection[object], *names: str) -> Json:
    return {name: sum(getattr(message, name) for message in messages) for name in names}


def _token_text(entry: Logprob) -> str:
    try:
        return entry.token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry.token)


def _by_text(entries: Sequence[Logprob]) -> dict[str, float]:
    """Of two tokens with the same text, the earlier and likelier one stays."""
    logprobs: dict[str, float] = {}
    for entry in entries:
        logprobs.setdefault(_token_text(entry), entry.logprob)
    return logprobs


def _chat_token(entry: Logprob) -> Json:
    return {"token": _token_text(entry), "logprob": entry.logprob, "bytes": list(entry.token)}


def _chat_logprob(entry: Logprob) -> Json:
    return _chat_token(entry) | {"top_logprobs": [_chat_token(top) for top in entry.top]}
