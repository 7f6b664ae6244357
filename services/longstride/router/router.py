"""The request path that every API shares. A request takes these steps, in order:

1. `http/server.py` or `api/grpc_api.py` checks the API key.
2. `Router.admit` counts the request as open, and `body_budget.py` bounds the memory of its body.
3. `Router.parse` has the API's file, such as `api/openai_chat.py`, turn the body into a
   GenerateRequest. With a few more settings, that is the CallSpec of `call.py`.
4. `Router.call` has `jobs.py` validate the request (`limits.py`), apply the chat template and
   tokenize (`text/`), and build any grammar (`structured/`).
5. The Call of `call.py` starts one job for each choice of each prompt. `replicas/placement.py`
   picks a replica for it, and `replicas/scheduler_stream.py` sends it to that replica's scheduler.
   The path goes on in `longstride/scheduler/`.
6. Each round's accepted tokens come back on the same stream. The placement passes them to
   `output.py`, which detokenizes them and looks for stop strings. If the replica is lost, the
   placement resumes the job on another.
7. `Call.stream` reads each output as GenerateResponses, in which `formats/` has separated reasoning
   and tool calls from the text. gRPC sends them as they are. For HTTP, the API's ResponseWriter
   encodes them and `http/responses.py` sends the bytes.
8. `request_log.py` counts and logs how the request ended, and `tracing.py` may send its spans.
"""

import asyncio
import random
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import TypeVar

from grpc import StatusCode

from longstride.config import Config
from longstride.router import limits, metrics
from longstride.router.body_budget import BodyBudget
from longstride.router.call import Call, CallSpec
from longstride.router.errors import ApiError, overloaded, unavailable
from longstride.router.jobs import PreparedPrompt, add_grammar, needs_grammar, prepare_prompts
from longstride.router.output import Output
from longstride.router.replicas.pool import ReplicaPool
from longstride.router.request_log import RequestRecord
from longstride.router.structured.grammars import start_compiler
from longstride.router.text.model_files import ModelFiles
from longstride.v1.inference_pb2 import Model
from longstride.v1.job_pb2 import Replica

# If a streaming caller falls further behind than this, later rounds share a response.
MAX_UNREAD_ROUNDS = 64
# A body of up to this size is parsed on the event loop, which is quicker than using a thread.
MAX_INLINE_PARSE_BYTES = 4096

_Parsed = TypeVar("_Parsed")


class Router:
    """Serves requests for any API, which calls `admit`, `parse` and `call` in that order."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.replicas = ReplicaPool(config)
        self.files: ModelFiles | None = None  # None until the tokenizer has loaded.
        self.trace: Callable[[RequestRecord], None] = lambda _: None  # Gets each ended request.
        self.draining = False
        self.idle = asyncio.Event()  # Set while no request is open.
        self.idle.set()
        self._open_requests: set[RequestRecord] = set()
        self._body_budget = BodyBudget()
        self._seeds = random.Random(config.random_seed)  # For requests that have no seed.
        start_compiler()

    @property
    def serving(self) -> bool:
        return bool(self.replicas.ready) and not self.draining

    def model(self) -> Model:
        """Describe the served model, or raise the reason why no request can be served."""
        config, (_, replica) = self.config, self._require_ready()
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
            max_running_requests=sum(
                stream.replica.max_running_requests for stream in self.replicas.ready
            ),
        )

    @contextmanager
    def admit(self, record: RequestRecord) -> Iterator[None]:
        """Count a request as open during the block, or refuse it, and log how it ends."""
        with record.tracking(self.trace), metrics.OPEN_REQUESTS.track_inprogress():
            if (num_open := len(self._open_requests)) >= self.config.max_open_requests:
                raise overloaded(f"the router has {num_open} requests open, its limit")
            self._open_requests.add(record)
            self.idle.clear()
            try:
                yield
            finally:
                self._body_budget.release(record)
                self._open_requests.remove(record)
                if not self._open_requests:
                    self.idle.set()

    def reserve_bytes(self, record: RequestRecord, num_bytes: int) -> None:
        """Count the bytes received so far of an admitted request until it ends, or refuse them."""
        self._body_budget.reserve(record, num_bytes)

    async def parse(
        self, record: RequestRecord, parser: Callable[[bytes], _Parsed], data: bytes
    ) -> _Parsed:
        """Run an API's parser on an admitted request's body, in a thread unless that is small."""
        self.reserve_bytes(record, len(data))
        if len(data) <= MAX_INLINE_PARSE_BYTES:
            return parser(data)
        return await self._body_budget.run_in_thread(record, lambda: parser(data))

    @asynccontextmanager
    async def call(
        self, record: RequestRecord, key_digest: bytes, spec: CallSpec
    ) -> AsyncIterator[Call]:
        """Start the jobs of `spec`, or none if any prompt is invalid. Leaving cancels them.

        `key_digest` identifies the caller's API key, which has its own part of the prefix cache.
        """
        prompts = await self._prepare_prompts(record, key_digest, spec)
        job = prompts[0].job  # All prompts share this message.
        job.request_id, job.tenant = record.id, key_digest
        loop, read_timeout = asyncio.get_running_loop(), asyncio.timeout(None)
        max_unread = MAX_UNREAD_ROUNDS if spec.stream else 1
        call = record.call = Call(
            prompts,
            self.replicas,
            self.config.failover_seconds,
            on_jobs_ended=lambda: read_timeout.reschedule(loop.time() + limits.READ_SECONDS),
        )
        try:
            async with read_timeout:
                for prepared in prompts:
                    for choice in range(spec.num_choices):
                        call.submit(Output(prepared, choice, max_unread, record.arrival_time))
                yield call
        except TimeoutError:
            message = f"the output was left unread for {limits.READ_SECONDS:g} s"
            raise ApiError(StatusCode.DEADLINE_EXCEEDED, message) from None
        finally:
            call.cancel()

    def fail_calls(self, error: ApiError) -> None:
        """End every running call with `error`."""
        for record in self._open_requests:
            if record.call:
                record.call.fail(error)

    async def _prepare_prompts(
        self, record: RequestRecord, key_digest: bytes, spec: CallSpec
    ) -> list[PreparedPrompt]:
        """Validate and tokenize the prompts in a thread, and return them in the caller's order."""
        files, replica = self._require_ready()
        cache_scope = b"" if self.config.share_prefix_cache else key_digest
        steps = prepare_prompts(
            spec.request,
            spec.extra_prompts,
            files,
            replica,
            spec.default_max_tokens,
            cache_scope,
            self._seeds,
            spec.num_choices,
            spec.echo,
        )
        prompts: dict[int, PreparedPrompt] = {}
        # One prompt at a time, so that a large batch shares the threads with other calls.
        for _ in range(1 + len(spec.extra_prompts)):
            index, prepared = await self._body_budget.run_in_thread(record, steps.__next__)
            if not prompts and needs_grammar(spec.request):  # Early, since it may be refused.
                await add_grammar(prepared, files)
            prompts[index] = prepared
        return [prompts[index] for index in range(len(prompts))]

    def _require_ready(self) -> tuple[ModelFiles, Replica]:
        """Return the model's files and the replica with the shortest context, or raise if none.

        A job that fits that replica can run on any of them.
        """
        if self.draining:
            raise unavailable("the server is shutting down")
        if self.files is None or not self.replicas.ready:
            raise unavailable("the model is not ready: it is loading, or no replica is up")
        replicas = (stream.replica for stream in self.replicas.ready)
        return self.files, min(replicas, key=lambda replica: replica.max_model_len)
