"""The request path that both APIs share."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

from longstride.config import Config
from longstride.router.call import Call
from longstride.router.errors import unavailable
from longstride.router.jobs import needs_grammar, prepare
from longstride.router.model_files import ModelFiles
from longstride.router.output import Output
from longstride.router.scheduler_stream import SchedulerStream
from longstride.v1.inference_pb2 import GenerateRequest, Model
from longstride.v1.job_pb2 import Replica

MAX_UNREAD_ROUNDS = 64


class Router:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.scheduler = SchedulerStream(config)
        self.files: ModelFiles | None = None
        self.draining = False
        self.idle = asyncio.Event()  # Set while no call is open.
        self.idle.set()
        self._calls: set[Call] = set()
        # Apart from the threads that tokenise, so that slow grammars delay only each other.
        self._grammar_threads = ThreadPoolExecutor(4, "grammar")

    @property
    def serving(self) -> bool:
        return self.scheduler.replica is not None and not self.draining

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

    @asynccontextmanager
    async def call(
        self,
        requests: Sequence[GenerateRequest],
        choices: int = 1,
        stream: bool = True,
        default_max_tokens: int | None = None,
    ) -> AsyncIterator[Call]:
        """Runs each request `choices` times, or none if one is invalid. Leaving cancels them.

        Without `stream`, each output is one response.
        """
        arrival, (files, replica) = time.monotonic(), self._ready()
        call = Call(self.scheduler)
        self._calls.add(call)
        self.idle.clear()
        try:
            batch = await asyncio.get_running_loop().run_in_executor(
                self._grammar_threads if needs_grammar(requests[0]) else None,
                lambda: [prepare(each, files, replica, default_max_tokens) for each in requests],
            )
            if self.scheduler.replica != replica:
                raise unavailable("the scheduler was lost")
            for prepared in batch:
                for choice in range(choices):
                    output = Output(prepared, MAX_UNREAD_ROUNDS if stream else 1, arrival)
                    call.submit(output, (prepared.job.seed + choice) % 2**64)
            yield call
        finally:
            call.cancel()
            self._calls.remove(call)
            if not self._calls:
                self.idle.set()

    def _ready(self) -> tuple[ModelFiles, Replica]:
        if self.draining:
            raise unavailable("the server is shutting down")
        if self.files is None or self.scheduler.replica is None:
            raise unavailable("the model is not ready: it is loading, or the scheduler is down")
        return self.files, self.scheduler.replica
