"""Serves weight updates. A call's thread stages them, and the main thread copies them in."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack

import grpc

from longstride.errors import SetupError
from longstride.rpc.tensors import tensor_parts
from longstride.v1 import worker_pb2_grpc
from longstride.v1.worker_pb2 import WeightReply, WeightStep
from longstride.worker.device import StreamEvent
from longstride.worker.updates.staging import Staging
from longstride.worker.updates.weights import UpdatableWeights

log = logging.getLogger(__name__)


class Updater(worker_pb2_grpc.WeightsServicer):
    weights: UpdatableWeights | None = None  # set once there is a model

    def __init__(
        self, between_rounds: Callable[[Callable[[], None], Callable[[], bool]], None]
    ) -> None:
        """`between_rounds(action, is_wanted)` runs the action on the main thread, if wanted."""
        self._between_rounds = between_rounds

    def Replace(
        self, steps: Iterator[WeightStep], context: grpc.ServicerContext
    ) -> Iterator[WeightReply]:
        try:
            if self.weights is None:
                raise SetupError("this worker has no model")
            with ExitStack() as cleanup:
                yield from self._replace(self.weights, steps, context, cleanup)
        except SetupError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:1000])

    def _replace(
        self,
        weights: UpdatableWeights,
        steps: Iterator[WeightStep],
        context: grpc.ServicerContext,
        cleanup: ExitStack,
    ) -> Iterator[WeightReply]:
        own, target_tables, folder = weights.staging(), Staging(weights.target_tables), None
        record: Callable[[], object] | None = None  # None if only the target's tables change

        def commit() -> None:
            weights.commit(own)
            target_tables.commit()
            weights.refresh()
            StreamEvent(next(weights.model.parameters()).device).wait()
            if record:
                record()  # If this fails the worker ends, and restarts on the weights before.

        for step in steps:
            match step.WhichOneof("kind"):
                case "folder":
                    if not os.path.isdir(step.folder):
                        raise SetupError(f"the worker sees no folder {step.folder!r}")
                    folder = os.path.realpath(step.folder)  # A link such as `latest` can move.
                    for name, tensor in weights.read(folder):
                        own.add(name, tensor)
                case "tensor":
                    own.add_part(step.tensor)
                case "target_table":
                    target_tables.add_part(step.target_table)
                case "end":
                    own.check_complete()
                    weights.check(own)
                    record = cleanup.enter_context(weights.recording(own, folder))
                    if not weights.config.state_dir:  # A supervisor always gives one.
                        log.warning("give this worker a --state-dir, or its update ends with it")
                    for name, tensor in weights.copied_by_drafter(own).items():
                        yield from (
                            WeightReply(target_table=part) for part in tensor_parts(name, tensor)
                        )
                case "commit":
                    self._between_rounds(commit, context.is_active)
            yield WeightReply(tensors=len(own), weights_fingerprint=weights.fingerprint())
