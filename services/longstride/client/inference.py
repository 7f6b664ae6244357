"""Python clients for the gRPC API, one blocking and one for asyncio."""

import asyncio
import os
from collections.abc import AsyncGenerator, Awaitable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self, TypeVar, Unpack

import grpc

from longstride.client.batch import Batch
from longstride.client.errors import RequestError as RequestError
from longstride.client.errors import managed_call
from longstride.client.prompts import check_prompt, plain_prompt
from longstride.client.results import Chunk, Result, join_chunks, read_chunk
from longstride.client.window import RETRY_SECONDS, Window, window_size
from longstride.rpc.auth import bearer
from longstride.rpc.channels import CHANNEL_OPTIONS
from longstride.rpc.messages import Options, Prompt, build_request
from longstride.rpc.tasks import first_completed
from longstride.v1 import inference_pb2 as pb
from longstride.v1.inference_pb2_grpc import InferenceStub

DEFAULT_ADDRESS = "127.0.0.1:50051"
_CANCEL_GRACE_SECONDS = 0.1

# False for no TLS, True to trust gRPC's default roots, or a PEM file of certificates to trust.
TlsRoots = bool | str | os.PathLike[str]
_Value = TypeVar("_Value")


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
        check_prompt(prompt := plain_prompt(prompt))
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
            yield from map(read_chunk, call)

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Result:
        """Wait for the whole output of one request."""
        options.setdefault("return_prompt_token_ids", True)
        return join_chunks(list(self.stream(prompt, **options)))

    def generate_batch(
        self,
        prompts: Iterable[Prompt],
        *,
        per_prompt: Sequence[Options] | None = None,
        concurrency: int | None = None,
        retry_seconds: float = RETRY_SECONDS,
        progress: bool = True,
        **options: Unpack[Options],
    ) -> list[Result]:
        """Return a result for each prompt, in order. A prompt that fails has an `error`.

        `per_prompt[i]` overrides `options` for prompt `i`. `concurrency` is the number of outputs
        to keep open, by default enough to keep the server full. If the server is full or away, the
        batch backs off, and gives up once nothing has been accepted for `retry_seconds`.
        """

        async def run() -> list[Result]:  # Blocking calls would each need a thread.
            async with AsyncClient(self.address, api_key=self.api_key, tls=self.tls) as client:
                return await client.generate_batch(
                    prompts,
                    per_prompt=per_prompt,
                    concurrency=concurrency,
                    retry_seconds=retry_seconds,
                    progress=progress,
                    **options,
                )

        return _run_in_new_loop(run())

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
                yield read_chunk(response)
            self._num_unfinished_streams -= 1

    async def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Result:
        """Wait for the whole output of one request."""
        options.setdefault("return_prompt_token_ids", True)
        return join_chunks([chunk async for chunk in self.stream(prompt, **options)])

    async def generate_batch(
        self,
        prompts: Iterable[Prompt],
        *,
        per_prompt: Sequence[Options] | None = None,
        concurrency: int | None = None,
        retry_seconds: float = RETRY_SECONDS,
        progress: bool = True,
        **options: Unpack[Options],
    ) -> list[Result]:
        """Return a result for each prompt, in order, as `Client.generate_batch` does."""
        batch = Batch(prompts, options, per_prompt)
        model = await self.model(options.get("timeout"))  # A wrong address or key fails here.
        size = window_size(model) if concurrency is None else concurrency
        return await batch.run(self.stream, Window(size, retry_seconds, progress))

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


def _run_in_new_loop(work: Awaitable[_Value]) -> _Value:
    """Block until `work` is done. Ctrl-C cancels it, and waits for it to clean up.

    The loop has its own thread, because the caller's may already run one, as a notebook's does.
    """
    interrupt: Future[Any] = Future()

    async def run() -> _Value:
        return await first_completed(work, asyncio.wrap_future(interrupt))

    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(asyncio.run, run()).result()
        finally:
            interrupt.cancel()
