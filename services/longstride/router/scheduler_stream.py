"""The router's one stream to a scheduler."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Protocol

import grpc

from longstride.config import Config
from longstride.router.errors import ApiError, unavailable
from longstride.rpc.channels import CHANNEL_OPTIONS
from longstride.rpc.secret import signed
from longstride.v1.job_pb2 import Job, Replica
from longstride.v1.scheduler_pb2 import Submissions, Update
from longstride.v1.scheduler_pb2_grpc import SchedulerStub

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.2


class Listener(Protocol):
    def update(self, update: Update) -> None: ...

    def fail(self, error: ApiError) -> None: ...


class SchedulerStream:
    def __init__(self, config: Config) -> None:
        self.replica: Replica | None = None  # Set while jobs can be submitted.
        self._config, self._address = config, config.scheduler_address
        self._ids = itertools.count(1)
        self._listeners: dict[int, Listener] = {}
        self._outbox = Submissions()
        self._has_mail = asyncio.Event()

    def submit(self, job: Job, seed: int, listener: Listener) -> int:
        """Jobs submitted before the event loop's next turn share a message."""
        job_id = next(self._ids)
        self._listeners[job_id] = listener
        self._outbox.jobs.add(id=job_id, job=job).job.seed = seed
        self._has_mail.set()
        return job_id

    def cancel(self, job_id: int) -> None:
        """Does nothing for a job that has ended."""
        if self._listeners.pop(job_id, None):
            self._outbox.cancelled.append(job_id)
            self._has_mail.set()

    async def run(self, on_change: Callable[[], Awaitable[None]]) -> None:
        """Keeps the stream open until cancelled. Calls `on_change` when `replica` comes or goes."""
        async with grpc.aio.insecure_channel(self._address, CHANNEL_OPTIONS) as channel:
            while True:
                reason = await self._serve(signed(SchedulerStub(channel), self._config), on_change)
                if self.replica is not None:
                    log.warning("lost the scheduler at %s: %s", self._address, reason)
                    self.drop(unavailable(f"the scheduler was lost: {reason}"))
                    await on_change()
                await asyncio.sleep(RETRY_SECONDS)

    def drop(self, error: ApiError) -> None:
        """Fails every job."""
        listeners, self._listeners = self._listeners, {}
        self.replica, self._outbox = None, Submissions()
        for listener in listeners.values():
            listener.fail(error)

    async def _serve(self, stub: SchedulerStub, on_change: Callable[[], Awaitable[None]]) -> str:
        """Runs one stream, and returns why it ended."""
        call = stub.Serve(wait_for_ready=True)
        sender = asyncio.create_task(self._send(call))
        try:
            while (message := await call.read()) is not grpc.aio.EOF:
                if message.HasField("replica"):
                    self.replica = message.replica
                    await on_change()
                for update in message.updates:
                    find = self._listeners.pop if update.run.finish else self._listeners.get
                    if listener := find(update.id, None):
                        listener.update(update)
            return "it closed the stream"
        except grpc.aio.AioRpcError as error:
            return error.details() or error.code().name
        finally:
            sender.cancel()
            call.cancel()

    async def _send(self, call: grpc.aio.StreamStreamCall) -> None:
        with suppress(grpc.RpcError, asyncio.InvalidStateError):  # The reader learns the cause.
            while await self._has_mail.wait():
                self._has_mail.clear()
                message, self._outbox = self._outbox, Submissions()
                await call.write(message)
