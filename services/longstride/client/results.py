"""What the Python clients return: dataclasses of builtins, which pickle and hold no protobuf."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Generic, TypeVar

import grpc

from longstride.client.errors import RequestError
from longstride.rpc.messages import Prompt
from longstride.v1 import inference_pb2 as pb


@dataclass(frozen=True, slots=True)
class Speculation:
    """Speculative decoding counts. For one output, completion_tokens = 1 + rounds + accepted."""

    rounds: int = 0
    drafted: int = 0
    accepted: int = 0


@dataclass(frozen=True, slots=True)
class Usage:
    """Token counts, as in inference.proto."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0
    speculation: Speculation = Speculation()


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call of a tool or, in a chunk, the next part of one. Only its first part has the name."""

    index: int
    id: str
    name: str
    arguments: str  # Concatenated over a call's parts, this is a JSON object.


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log-probability under the model, before penalties, temperature and filters."""

    token_id: int
    token: bytes  # UTF-8, which may begin or end inside a character.
    logprob: float
    top: list["Logprob"]  # The likeliest tokens at this position, best first.


_Usage = TypeVar("_Usage", Usage, Usage | None)


@dataclass(frozen=True)
class Output(Generic[_Usage]):
    """One of a request's `n` outputs: a round's part of it in a Chunk, or all of it in a Choice."""

    index: int
    text: str
    token_ids: list[int]
    reasoning_content: str
    tool_calls: list[ToolCall]
    logprobs: list[Logprob]
    # Of an output's chunks, only the last has these four.
    finish_reason: str | None
    stop_string: str | None
    weights_version: str
    usage: _Usage


@dataclass(frozen=True)
class Chunk(Output[Usage | None]):
    """What one round added to one output. Only an output's first chunk has the fields below."""

    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprob]
    request_id: str = field(compare=False)


Choice = Output[Usage]


@dataclass(frozen=True)
class Failure:
    """Why one prompt of a batch has no output."""

    index: int  # The prompt's position in the batch.
    prompt: Prompt
    code: str  # The name of a gRPC status, such as "INVALID_ARGUMENT".
    message: str

    def __str__(self) -> str:
        return f"prompt {self.index} ({self.prompt!r:.80}) failed: {self.message}"


@dataclass(frozen=True)
class Result:
    """All the outputs of one prompt. The properties read the first, or raise if there is none."""

    choices: list[Choice] = field(default_factory=list)
    usage: Usage = Usage()  # Summed over the choices, with the prompt counted once.
    prompt_token_ids: list[int] = field(default_factory=list, compare=False)
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    request_id: str = field(default="", compare=False)
    error: Failure | None = None  # Set only in a batch, where a failure is not raised.

    def to_dict(self) -> dict[str, Any]:
        """Return the result as JSON values. In a token, part of a character becomes `\\xNN`."""
        return asdict(self, dict_factory=_json_object)

    @property
    def text(self) -> str:
        return self._first_choice().text

    @property
    def token_ids(self) -> list[int]:
        return self._first_choice().token_ids

    @property
    def reasoning_content(self) -> str:
        return self._first_choice().reasoning_content

    @property
    def tool_calls(self) -> list[ToolCall]:
        return self._first_choice().tool_calls

    @property
    def logprobs(self) -> list[Logprob]:
        return self._first_choice().logprobs

    @property
    def finish_reason(self) -> str | None:
        return self._first_choice().finish_reason

    @property
    def stop_string(self) -> str | None:
        return self._first_choice().stop_string

    @property
    def weights_version(self) -> str:
        return self._first_choice().weights_version

    def _first_choice(self) -> Choice:
        if self.error:
            raise RequestError(grpc.StatusCode[self.error.code], str(self.error), self.request_id)
        return self.choices[0]


def read_chunk(response: pb.GenerateResponse) -> Chunk:
    # This runs for every round of every request. Slicing is the quick way to list a repeated field.
    finish_reason = response.finish_reason or None
    return Chunk(
        index=response.index,
        text=response.text,
        token_ids=response.token_ids[:],
        reasoning_content=response.reasoning_content,
        tool_calls=[
            ToolCall(part.index, part.id, part.name, part.arguments)
            for part in response.tool_calls[:]
        ],
        logprobs=_read_logprobs(response.logprobs[:]),
        finish_reason=finish_reason,
        stop_string=response.stop_string or None,
        weights_version=response.weights_version,
        usage=_read_usage(response.usage) if finish_reason else None,
        prompt_token_ids=response.prompt_token_ids[:],
        prompt_logprobs=_read_logprobs(response.prompt_logprobs[:]),
        request_id=response.request_id,
    )


def join_chunks(chunks: Sequence[Chunk]) -> Result:
    """Concatenate the chunks of a finished stream into one result."""
    choices = [_join_choice(parts) for parts in _group_by_index(chunks)]
    return Result(
        choices=choices,
        usage=_total_usage([choice.usage for choice in choices]),
        prompt_token_ids=chunks[0].prompt_token_ids,
        prompt_logprobs=chunks[0].prompt_logprobs,
        request_id=chunks[0].request_id,
    )


def _read_logprobs(entries: list[pb.Logprob]) -> list[Logprob]:
    return [
        Logprob(entry.token_id, entry.token, entry.logprob, _read_logprobs(entry.top[:]))
        for entry in entries
    ]


def _read_usage(usage: pb.Usage) -> Usage:
    speculation = usage.speculation
    return Usage(
        prompt_tokens=usage.prompt_tokens,
        completion_tokens=usage.completion_tokens,
        cached_tokens=usage.cached_tokens,
        reasoning_tokens=usage.reasoning_tokens,
        accepted_prediction_tokens=usage.accepted_prediction_tokens,
        rejected_prediction_tokens=usage.rejected_prediction_tokens,
        speculation=Speculation(speculation.rounds, speculation.drafted, speculation.accepted),
    )


def _join_choice(chunks: list[Chunk]) -> Choice:
    calls = _group_by_index(part for chunk in chunks for part in chunk.tool_calls)
    last = chunks[-1]
    return Output(
        index=last.index,
        text="".join(chunk.text for chunk in chunks),
        token_ids=[token for chunk in chunks for token in chunk.token_ids],
        reasoning_content="".join(chunk.reasoning_content for chunk in chunks),
        tool_calls=[
            replace(parts[0], arguments="".join(part.arguments for part in parts))
            for parts in calls
        ],
        logprobs=[logprob for chunk in chunks for logprob in chunk.logprobs],
        finish_reason=last.finish_reason,
        stop_string=last.stop_string,
        weights_version=last.weights_version,
        usage=last.usage or Usage(),
    )


_Part = TypeVar("_Part", Chunk, ToolCall)


def _group_by_index(parts: Iterable[_Part]) -> list[list[_Part]]:
    groups: dict[int, list[_Part]] = {}
    for part in parts:
        groups.setdefault(part.index, []).append(part)
    return [groups[index] for index in sorted(groups)]


def _total_usage(usages: list[Usage]) -> Usage:
    return replace(
        usages[0],
        completion_tokens=sum(usage.completion_tokens for usage in usages),
        reasoning_tokens=sum(usage.reasoning_tokens for usage in usages),
        accepted_prediction_tokens=sum(usage.accepted_prediction_tokens for usage in usages),
        rejected_prediction_tokens=sum(usage.rejected_prediction_tokens for usage in usages),
        speculation=Speculation(
            rounds=sum(usage.speculation.rounds for usage in usages),
            drafted=sum(usage.speculation.drafted for usage in usages),
            accepted=sum(usage.speculation.accepted for usage in usages),
        ),
    )


def _json_object(items: list[tuple[str, Any]]) -> dict[str, Any]:
    return {
        name: value.decode(errors="backslashreplace") if isinstance(value, bytes) else value
        for name, value in items
    }
