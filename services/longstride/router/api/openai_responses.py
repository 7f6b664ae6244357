"""Writes GenerateResponses in OpenAI's shapes."""

import codecs
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

from pydantic_core import to_json

from longstride.router.api.openai_requests import Body, ChatBody, CompletionBody
from longstride.router.jobs import Prepared
from longstride.v1.inference_pb2 import GenerateResponse, Logprob, ToolCall, Usage

Json = dict[str, Any]
Columns = dict[str, list[Any]]  # Lists that have an item for each token.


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
        return {"delta" if self._body.stream else "message": message}

    def logprobs(self, response: GenerateResponse) -> Columns | None:
        if not self._body.logprobs:
            return None
        return {"content": [_chat_logprob(entry) for entry in response.logprobs]}

    def _call(self, call: ToolCall) -> Json:
        part: Json = {"index": call.index} if self._body.stream else {}
        part["function"] = {"arguments": call.arguments}
        if call.id:
            part |= {"id": call.id, "type": "function"}
            part["function"]["name"] = call.name
        return part


class Echo:
    """A prompt as its choices repeat it. This takes long, so make it in a thread."""

    def __init__(self, prepared: Prepared) -> None:
        self.text, self.offset = prepared.text, 0
        self.first_token: Logprob | None = None
        if vocabulary := prepared.vocabulary:
            ids = prepared.prompt.tolist()
            # Unlike `decode`, this releases the GIL.
            self.text = self.text or vocabulary.backend.decode_batch([ids], False)[0]
            if prepared.job.HasField("prompt_logprobs"):
                spellings = list(map(vocabulary.token_bytes, ids))
                self.first_token = Logprob(token=spellings[0])
                # The tokenizer may have put a token before the caller's text.
                self.offset = len(self.text) - len(b"".join(spellings).decode(errors="replace"))


class TextChoice:
    """One choice of a text completion."""

    def __init__(self, body: CompletionBody, echo: Echo | None) -> None:
        self._scored = body.logprobs is not None
        # These two are kept until they have been written.
        self._prompt = echo.text if echo else ""
        self._first_token = echo.first_token if echo else None
        self._offset = echo.offset if echo else 0
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def write(self, response: GenerateResponse) -> Json:
        prompt, self._prompt = self._prompt, ""
        return {"text": prompt + response.text}

    def logprobs(self, response: GenerateResponse) -> Columns | None:
        if not self._scored:
            return None
        first, self._first_token = self._first_token, None
        entries = [*([first] if first else []), *response.prompt_logprobs, *response.logprobs]
        offsets = []
        for entry in entries:
            offsets.append(max(0, self._offset))
            self._offset += len(self._utf8.decode(entry.token))
        columns: Columns = {
            "tokens": [_token_text(entry) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [_by_text([*entry.top, entry]) for entry in entries],
            "text_offset": offsets,
        }
        if first:  # Nothing predicts it.
            columns["token_logprobs"][0] = columns["top_logprobs"][0] = None
        return columns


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
            echoes = [Echo(prepared) if body.echo else None for prepared in jobs[:: body.n]]
            self._choices += [TextChoice(body, echo) for echo in echoes for _ in range(body.n)]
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
        choice = self._choice(index, response)
        choice["logprobs"] = self._choices[index].logprobs(response)
        return {**self._head, "choices": [choice]}

    def usage_chunk(self) -> Json:
        return {**self._head, "choices": [], "usage": self._usage()}

    def whole(self, outputs: Iterable[Iterable[GenerateResponse]]) -> Iterator[bytes]:
        """The JSON of a reply that is not streamed, in parts that are each quick to make."""
        yield _unclosed(self._head) + b',"choices":['
        for index, responses in enumerate(outputs):
            if index:
                yield b","
            yield from self._whole_choice(index, responses)
        yield b'],"usage":%b}' % to_json(self._usage())

    def _whole_choice(self, index: int, responses: Iterable[GenerateResponse]) -> Iterator[bytes]:
        read = []
        columns: dict[str, list[bytes]] = defaultdict(list)  # The JSON between each's brackets.
        for response in responses:
            read.append(response)
            for name, items in (self._choices[index].logprobs(response) or {}).items():
                parts = columns[name]
                if items:
                    parts.append((b"," if parts else b"") + to_json(items)[1:-1])
            yield b""  # There is nothing to send yet, but other calls may take a turn.
        yield _unclosed(self._choice(index, _joined(read))) + b',"logprobs":'
        for number, (name, parts) in enumerate(columns.items()):
            yield b"%b%b:[" % (b"," if number else b"{", to_json(name))
            yield from parts
            yield b"]"
        yield b"}}" if columns else b"null}"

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


def _unclosed(fields: Json) -> bytes:
    """An object's JSON without its last brace, for more fields to follow."""
    return to_json(fields)[:-1]


def _joined(responses: Sequence[GenerateResponse]) -> GenerateResponse:
    """What a choice writes of a finished output, other than its log-probabilities."""
    joined = GenerateResponse(
        text="".join(response.text for response in responses),
        reasoning_content="".join(response.reasoning_content for response in responses),
        finish_reason=responses[-1].finish_reason,
        usage=responses[-1].usage,
    )
    parts = (part for response in responses for part in response.tool_calls)
    for index, group in groupby(parts, lambda part: part.index):
        call = list(group)
        arguments = "".join(part.arguments for part in call)
        joined.tool_calls.add(index=index, id=call[0].id, name=call[0].name, arguments=arguments)
    return joined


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
