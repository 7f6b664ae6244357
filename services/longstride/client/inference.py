"""Python clients for the gRPC API, one blocking and one for asyncio."""

import asyncio
import os
from collections.abc import AsyncGenerator, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Self, TypeVar, Unpack

import grpc

from longstride.rpc.auth import bearer
from longstride.rpc.channels import CHANNEL_OPTIONS
from longstride.rpc.messages import Options, Prompt, build_request
from longstride.v1 import inference_pb2 as pb
from longstride.v1.inference_pb2_grpc import InferenceStub

DEFAULT_ADDRESS = "127.0.0.1:50051"
_CANCEL_GRACE_SECONDS = 0.1

# False for no TLS, True to trust gRPC's default roots, or a PEM file of certificates to trust.
TlsRoots = bool | str | os.PathLike[str]
_Usage = TypeVar("_Usage", pb.Usage, pb.Usage | None)


@dataclass(frozen=True)
class Output(Generic[_Usage]):
    """Generated output: one round's when it comes from `stream`, and all of it from `generate`."""

    text: str
    token_ids: list[int]
    finish_reason: str | None
    usage: _Usage
    reasoning_content: str
    tool_calls: list[pb.ToolCall]
    logprobs: list[pb.Logprob]
    prompt_logprobs: list[pb.Logprob]
    request_id: str = field(default="", compare=False)  # In a stream, set on the first chunk.


Chunk = Output[pb.Usage | None]  # Only a stream's last chunk has a finish reason and usage.
Result = Output[pb.Usage]


class RequestError(grpc.RpcError):
    """A call failed. `str(error)` is the server's message, and `code()` is its gRPC status."""

    def __init__(self, code: grpc.StatusCode, details: str, request_id: str = "") -> None:
        super().__init__(code, details)
        self.request_id = request_id

    def __str__(self) -> str:
        return self.details()

    def code(self) -> grpc.StatusCode:
        return self.args[0]

    def details(self) -> str:
        return self.args[1]


class _BaseClient:
    """Opens the channel and starts calls. A subclass sets `_grpc` to `grpc` or `grpc.aio`."""

    _grpc: Any

    def __init__(
        self, address: str = DEFAULT_ADDRESS, *, api_key: str | None = None, tls: TlsRoots = False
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


class Client(_BaseClient):
    """A blocking client, which threads may share."""

    _grpc = grpc

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Generator[Chunk, None, None]:
        """Yield a chunk for each round. Closing the generator early cancels the request."""
        with managed_call(self._generate(prompt, options)) as call:
            yield from map(_to_chunk, call)

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Result:
        """Wait for the whole output of one request."""
        return join_chunks(list(self.stream(prompt, **options)))

    def model(self, timeout: float | None = None) -> pb.Model:
        """Describe the served model."""
        call = self._stub.GetModel.future(pb.GetModelRequest(), timeout, self._metadata)
        with managed_call(call):
            return call.result()

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_BaseClient):
    """A client for asyncio. Create it in the event loop that uses it."""

    _grpc = grpc.aio
    _num_unfinished_streams = 0  # Streams that were opened but not read to their end.

    async def stream(
        self, prompt: Prompt, **options: Unpack[Options]
    ) -> AsyncGenerator[Chunk, None]:
        """Yield a chunk for each round. Closing the generator early cancels the request."""
        with managed_call(self._generate(prompt, options)) as call:
            self._num_unfinished_streams += 1
            async for response in call:
                yield _to_chunk(response)
            self._num_unfinished_streams -= 1

    async def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Result:
        """Wait for the whole output of one request."""
        return join_chunks([chunk async for chunk in self.stream(prompt, **options)])

    async def model(self, timeout: float | None = None) -> pb.Model:
        """Describe the served model."""
        call = self._stub.GetModel(pb.GetModelRequest(), timeout=timeout, metadata=self._metadata)
        with managed_call(call):
            return await call

    async def close(self) -> None:
        await self._channel.close()
        if self._num_unfinished_streams:
            # gRPC reports a cancelled call to its loop a moment later, and offers nothing to await.
            # If that loop has closed by then, the next one prints "Event loop is closed".
            await asyncio.sleep(_CANCEL_GRACE_SECONDS)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def join_chunks(chunks: Sequence[Chunk]) -> Result:
    """Concatenate the chunks of a finished stream into one result."""
    parts: dict[int, list[pb.ToolCall]] = {}
    for part in (part for chunk in chunks for part in chunk.tool_calls):
        parts.setdefault(part.index, []).append(part)
    calls = [
        pb.ToolCall(
            index=index,
            id=fragments[0].id,
            name=fragments[0].name,
            arguments="".join(part.arguments for part in fragments),
        )
        for index, fragments in parts.items()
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


def _to_chunk(response: pb.GenerateResponse) -> Chunk:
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
def managed_call(call: Any) -> Iterator[Any]:
    """Raise a gRPC call's failure as a RequestError, and cancel the call when the block ends."""
    try:
        yield call
    except grpc.RpcError as error:
        request_id = dict(tuple(error.trailing_metadata() or ())).get("x-request-id", "")
        raise RequestError(error.code(), error.details() or error.code().name, request_id) from None
    finally:
        call.cancel()
