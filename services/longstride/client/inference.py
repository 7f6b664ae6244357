"""Python clients for the gRPC API, one blocking and one for asyncio."""

import asyncio
import os
from collections.abc import AsyncGenerator, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Self, TypeVar, Unpack

import grpc

from longstride.rpc.channels import CHANNEL_OPTIONS
from longstride.rpc.messages import Options, Prompt, build_request
from longstride.rpc.secret import bearer
from longstride.v1 import inference_pb2 as pb
from longstride.v1.inference_pb2_grpc import InferenceStub

DEFAULT_ADDRESS = "127.0.0.1:50051"
_CANCELLING_SECONDS = 0.1

# No TLS, TLS under gRPC's default roots, or TLS under the certificates in a PEM file.
Trust = bool | str | os.PathLike[str]
_Usage = TypeVar("_Usage", pb.Usage, pb.Usage | None)


@dataclass(frozen=True)
class Output(Generic[_Usage]):
    """One round's output or, from `generate`, all of it."""

    text: str
    token_ids: list[int]
    finish_reason: str | None
    usage: _Usage
    reasoning_content: str
    tool_calls: list[pb.ToolCall]
    logprobs: list[pb.Logprob]
    prompt_logprobs: list[pb.Logprob]
    request_id: str = field(default="", compare=False)  # In a stream, only the first chunk's.


Chunk = Output[pb.Usage | None]  # Only a stream's last chunk has a finish reason and usage.
Result = Output[pb.Usage]


class RequestError(grpc.RpcError):
    """A call failed. Its text is the server's message."""

    def __init__(self, code: grpc.StatusCode, details: str, request_id: str = "") -> None:
        super().__init__(code, details)
        self.request_id = request_id

    def __str__(self) -> str:
        return self.details()

    def code(self) -> grpc.StatusCode:
        return self.args[0]

    def details(self) -> str:
        return self.args[1]


class _Connection:
    """What both clients share. `_grpc` is the module that makes the channel."""

    _grpc: Any

    def __init__(
        self, address: str = DEFAULT_ADDRESS, *, api_key: str | None = None, tls: Trust = False
    ) -> None:
        self.address, self.api_key, self.tls = address, api_key and api_key.strip(), tls
        if tls:
            roots = None if tls is True else Path(tls).expanduser().read_text("utf-8-sig").encode()
            credentials = grpc.ssl_channel_credentials(roots)
            self._channel = self._grpc.secure_channel(address, credentials, CHANNEL_OPTIONS)
        else:
            self._channel = self._grpc.insecure_channel(address, CHANNEL_OPTIONS)
        self._stub = InferenceStub(self._channel)
        self._metadata = bearer(self.api_key)

    def _generate(self, prompt: Prompt, options: Options) -> Any:
        metadata = self._metadata
        if request_id := options.get("request_id"):
            metadata += (("x-request-id", request_id),)
        request = build_request(prompt, options)
        return self._stub.Generate(request, timeout=options.get("timeout"), metadata=metadata)


class Client(_Connection):
    """A blocking client, which threads may share."""

    _grpc = grpc

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Generator[Chunk, None, None]:
        """Yields a chunk for each round. Leaving early cancels the request."""
        with finishing(self._generate(prompt, options)) as call:
            yield from map(_chunk, call)

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Result:
        return join(list(self.stream(prompt, **options)))

    def model(self, timeout: float | None = None) -> pb.Model:
        call = self._stub.GetModel.future(pb.GetModelRequest(), timeout, self._metadata)
        with finishing(call):
            return call.result()

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Connection):
    """`Client` for asyncio. Create it in the event loop that uses it."""

    _grpc = grpc.aio
    _unfinished = 0  # streams that were opened and not read to their end

    async def stream(
        self, prompt: Prompt, **options: Unpack[Options]
    ) -> AsyncGenerator[Chunk, None]:
        """Yields a chunk for each round. Leaving early cancels the request."""
        with finishing(self._generate(prompt, options)) as call:
            self._unfinished += 1
            async for response in call:
                yield _chunk(response)
            self._unfinished -= 1

    async def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Result:
        return join([chunk async for chunk in self.stream(prompt, **options)])

    async def model(self, timeout: float | None = None) -> pb.Model:
        call = self._stub.GetModel(pb.GetModelRequest(), timeout=timeout, metadata=self._metadata)
        with finishing(call):
            return await call

    async def close(self) -> None:
        await self._channel.close()
        if self._unfinished:
            # gRPC reports a cancelled call to its loop a moment later, and offers nothing to await.
            # If that loop has closed by then, the next one prints "Event loop is closed".
            await asyncio.sleep(_CANCELLING_SECONDS)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def join(chunks: Sequence[Chunk]) -> Result:
    """The whole output of a finished stream."""
    parts: dict[int, list[pb.ToolCall]] = {}
    for part in (part for chunk in chunks for part in chunk.tool_calls):
        parts.setdefault(part.index, []).append(part)
    calls = [
        pb.ToolCall(
            index=index,
            id=each[0].id,
            name=each[0].name,
            arguments="".join(part.arguments for part in each),
        )
        for index, each in parts.items()
    ]
    return Output(
        text="".join(chunk.text for chunk in chunks),
        token_ids=[token for chunk in chunks for token in chunk.token_ids],
        finish_reason=chunks[-1].finish_reason,
        usage=chunks[-1].usage or pb.Usage(),
        reasoning_content="".join(chunk.reasoning_content for chunk in chunks),
        tool_calls=calls,
        logprobs=[logprob for chunk in chunks for logprob in chunk.logprobs],
        prompt_logprobs=chunks[0].prompt_logprobs,
        request_id=chunks[0].request_id,
    )


def _chunk(response: pb.GenerateResponse) -> Chunk:
    return Chunk(
        text=response.text,
        token_ids=list(response.token_ids),
        finish_reason=response.finish_reason or None,
        usage=response.usage if response.finish_reason else None,
        reasoning_content=response.reasoning_content,
        tool_calls=list(response.tool_calls),
        logprobs=list(response.logprobs),
        prompt_logprobs=list(response.prompt_logprobs),
        request_id=response.request_id,
    )


@contextmanager
def finishing(call: Any) -> Iterator[Any]:
    """Cancels `call` on the way out, and turns its failure into a RequestError."""
    try:
        yield call
    except grpc.RpcError as error:
        request_id = dict(tuple(error.trailing_metadata() or ())).get("x-request-id", "")
        raise RequestError(error.code(), error.details() or error.code().name, request_id) from None
    finally:
        call.cancel()
