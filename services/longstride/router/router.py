"""The request path that both APIs share."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import TypeVar

from grpc import StatusCode

from longstride.config import Config
from longstride.router import limits, metrics
from longstride.router.call import Call
from longstride.router.errors import ApiError, overloaded, unavailable
from longstride.router.intake import Intake
from longstride.router.jobs import Prepared, RawPrompt, add_grammar, needs_grammar, prepare
from longstride.router.output import Output
from longstride.router.record import Record
from longstride.router.replicas import Replicas
from longstride.router.structured.grammars import start_compiler
from longstride.router.text.model_files import ModelFiles
from longstride.v1.inference_pb2 import GenerateRequest, Model
from longstride.v1.job_pb2 import Replica

MAX_UNREAD_ROUNDS = 64
# Up to this many bytes are parsed on the loop, which is quicker than a visit to a thread.
INLINE_BYTES = 4096

_Parsed = TypeVar("_Parsed")


class Router:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.replicas = Replicas(config)
        self.files: ModelFiles | None = None
        self.draining = False
        self.idle = asyncio.Event()  # Set while no request is open.
        self.idle.set()
        self._open: set[Record] = set()
        self._intake = Intake()
        start_compiler()

    @property
    def serving(self) -> bool:
        return bool(self.replicas.ready) and not self.draining

    def model(self) -> Model:
        config, (_, replica) = self.config, self._ready()
        suffix = "suffix" if config.speculates and not config.no_suffix else ""
        return Model(
            name=config.model_name,
            max_model_len=replica.max_model_len,
            vocab_size=replica.vocab_size,
            device_name=replica.device_name,
            dtype=replica.dtype,
            drafter="+".join(filter(None, (replica.drafter, suffix))),
            random_weights=config.random_weights,
            simulated_accept_length=config.simulate_accept_length,
        )

    @contextmanager
    def admit(self, record: Record) -> Iterator[None]:
        """Holds one of the places for open requests, and reports how the request ends."""
        with record.tracking(), metrics.OPEN_REQUESTS.track_inprogress():
            if len(self._open) >= self.config.max_open_requests:
                raise overloaded(f"the router has {len(self._open)} requests open, its limit")
            self._open.add(record)
            self.idle.clear()
            try:
                yield
            finally:
                self._intake.release(record)
                self._open.remove(record)
                if not self._open:
                    self.idle.set()

    def hold(self, record: Record, size: int) -> None:
        """Counts the bytes that have come of an admitted request, until it ends."""
        self._intake.hold(record, size)

    async def parse(self, record: Record, read: Callable[[bytes], _Parsed], data: bytes) -> _Parsed:
        self.hold(record, len(data))
        if len(data) <= INLINE_BYTES:
            return read(data)
        return await self._intake.run(record, lambda: read(data))

    @asynccontextmanager
    async def call(
        self,
        record: Record,
        key: bytes,
        request: GenerateRequest,
        more_prompts: Sequence[RawPrompt] = (),
        choices: int = 1,
        stream: bool = True,
        default_max_tokens: int | None = None,
        echo: bool = False,
    ) -> AsyncIterator[Call]:
        """Runs each prompt `choices` times, or none if one is invalid. Leaving cancels them.

        `key` identifies the caller's API key. Without `stream`, each output is one response.
        With `echo`, the caller's reply repeats the prompt in each choice.
        """
        loop, (files, replica) = asyncio.get_running_loop(), self._ready()
        scope = b"" if self.config.share_prefix_cache else key
        steps = prepare(
            request, more_prompts, files, replica, default_max_tokens, scope, choices, echo
        )
        ready: dict[int, Prepared] = {}
        while len(ready) <= len(more_prompts):  # One at a time, so that calls take turns.
            index, prepared = await self._intake.run(record, steps.__next__)
            if not ready and needs_grammar(request):  # Early, since it may be refused.
                await add_grammar(prepared, files)
            ready[index] = prepared
        batch = [ready[index] for index in range(len(ready))]
        batch[0].job.request_id = record.id
        reading, unread = asyncio.timeout(None), MAX_UNREAD_ROUNDS if stream else 1
        call = record.call = Call(
            self.replicas,
            self.config.failover_seconds,
            lambda: reading.reschedule(loop.time() + limits.READ_SECONDS),
        )
        try:
            async with reading:
                for prepared in batch:
                    for choice in range(choices):
                        call.submit(Output(prepared, choice, unread, record.arrival))
                yield call
        except TimeoutError:
            message = f"the output was left unread for {limits.READ_SECONDS:g} s"
            raise ApiError(StatusCode.DEADLINE_EXCEEDED, message) from None
        finally:
            call.cancel()

    def fail_calls(self, error: ApiError) -> None:
        for record in self._open:
            if record.call:
                record.call.fail(error)

    def _ready(self) -> tuple[ModelFiles, Replica]:
        """With the shortest context that a replica has, so that any of them can take a job."""
        if self.draining:
            raise unavailable("the server is shutting down")
        if self.files is None or not self.replicas.ready:
            raise unavailable("the model is not ready: it is loading, or no replica is up")
        replicas = (stream.replica for stream in self.replicas.ready)
        return self.files, min(replicas, key=lambda replica: replica.max_model_len)
