"""The scheduler's calls to a worker in a weight update, and the updates of the model's own head."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import grpc

from longstride.config import MTP_PREFIX
from longstride.v1.worker_pb2 import Done, TensorPart, WeightReply, WeightStep
from longstride.v1.worker_pb2_grpc import WeightsStub

log = logging.getLogger(__name__)

CATCH_UP_SECONDS = 300


async def send_step(call: Any, step: WeightStep) -> WeightReply:
    """Send one step of an update to a worker, and return its first reply."""
    with suppress(asyncio.InvalidStateError):  # The call has ended, and reading says why.
        await call.write(step)
    return await call.read()


@dataclass
class OwnHead:
    """The MTP head in the target's own checkpoint, which the target's updates replace too."""

    is_served: bool = False
    missed_folder: str = ""  # of the latest update, if that found no draft worker running

    def holds(self, part: TensorPart) -> bool:
        """Whether a tensor that was streamed to the target belongs to the served head."""
        return self.is_served and part.name.removeprefix("model.").startswith(MTP_PREFIX)

    async def catch_up(self, drafter: WeightsStub) -> None:
        """Have a draft worker that is about to join read the folder that it missed."""
        if not self.missed_folder:
            return
        call = drafter.Replace(timeout=CATCH_UP_SECONDS)
        try:
            await send_step(call, WeightStep(folder=self.missed_folder))
            await send_step(call, WeightStep(end=Done()))
            await send_step(call, WeightStep(commit=Done()))
        except grpc.aio.AioRpcError as error:  # An older head still drafts better than none.
            log.warning("the MTP head missed a weight update: %s", error.details())
            if error.code() == grpc.StatusCode.UNAVAILABLE:
                return  # The worker has died, and the next one tries again.
        finally:
            call.cancel()
        self.missed_folder = ""
