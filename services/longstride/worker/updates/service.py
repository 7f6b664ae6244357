"""Serves weight updates. A call's thread stages them, and the main thread copies them in."""

import abc
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from typing import Any

import grpc
import torch
from torch import Tensor

from longstride.config import Config
from longstride.drafters.head import DraftHead
from longstride.errors import SetupError
from longstride.models.decoder import Decoder
from longstride.rpc.tensors import tensor_parts
from longstride.v1 import worker_pb2_grpc
from longstride.v1.worker_pb2 import WeightReply, WeightStep
from longstride.weights.checkpoint import checkpoint_views, expert_stacks
from longstride.worker.device import Milestone
from longstride.worker.updates.staging import Staging
from longstride_kernels.gemm.fp8 import Matrix

log = logging.getLogger(__name__)

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"


class Weights(abc.ABC):
    """A worker's model, as an update sees it."""

    def __init__(
        self, config: Config, model: Decoder | DraftHead, borrowed: dict[str, Tensor]
    ) -> None:
        self.config = replace(config, random_weights=False, simulate_accept_length=None)
        self.model, self.borrowed = model, borrowed
        self.whole = model  # what an update must fit, of which `model` may be a shard

    @abc.abstractmethod
    def read(self, folder: str) -> Iterator[tuple[str, Matrix]]:
        """A whole checkpoint of the same shape."""

    @abc.abstractmethod
    def recording(
        self, staging: Staging, folder: str | None
    ) -> AbstractContextManager[Callable[[], object]]:
        """Yields the function that, after the commit, makes the update outlast a restart.

        `folder` is the one that was staged, unless the tensors were streamed.
        """

    def lend(self, staged: dict[str, Tensor]) -> dict[str, Tensor]:
        """Those of the staged tensors that the other worker holds a copy of."""
        return {}

    def staging(self) -> Staging:
        places = dict(checkpoint_views(self.whole)) | expert_stacks(self.whole)
        return Staging(places | self.shared())

    def commit(self, staging: Staging) -> None:
        staging.commit()

    def refresh(self) -> None:  # noqa: B027
        """Renews what was derived from the weights."""

    def fingerprint(self) -> str:
        """As of the last commit. Only the target has one."""
        return ""

    def shared(self) -> dict[str, Tensor]:
        """Tensors that a checkpoint may hold, but for which the model uses another."""
        model = self.model
        if isinstance(model, Decoder):
            return {} if model.lm_head else {HEAD: model.head}
        embedding = {} if model.embed_tokens else {EMBEDDING: model.borrowed.embedding}
        return embedding | ({} if model.lm_head else {HEAD: model.borrowed.head})

    def check(self, staged: dict[str, Tensor]) -> None:
        """Takes the shared tensors out of `staged`, provided that they can stay shared."""
        tied = isinstance(self.model, Decoder)
        for name, table in self.shared().items():
            if name not in staged:
                continue
            expected = (staged.get(EMBEDDING, table) if tied else table).cpu()
            if not torch.allclose(staged.pop(name), expected, rtol=0, atol=1e-7):
                other = "the embedding, to which it is tied" if tied else "the target's"
                raise SetupError(f"{name} must stay equal to {other}")


def check_same(served: Any, offered: Any, name: str) -> None:
    """For two Shapes, or two heads' options, which captured graphs have built in."""
    for key, ours in vars(served).items():
        if key not in ("dtype", "max_positions") and (theirs := vars(offered)[key]) != ours:
            values = "" if key in ("frequencies", "quantization") else f" ({theirs}, not {ours})"
            raise SetupError(f"{name} differs from what is served in {key}{values}; restart for it")


class Updater(worker_pb2_grpc.WeightsServicer):
    weights: Weights | None = None  # set once there is a model

    def __init__(
        self, between_rounds: Callable[[Callable[[], None], Callable[[], bool]], None]
    ) -> None:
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
        weights: Weights,
        steps: Iterator[WeightStep],
        context: grpc.ServicerContext,
        cleanup: ExitStack,
    ) -> Iterator[WeightReply]:
        own, lent, folder = weights.staging(), Staging(weights.borrowed), None
        record: Callable[[], object] | None = None  # A drafter that is only lent tensors has none.

        def commit() -> None:
            weights.commit(own)
            lent.commit()
            weights.refresh()
            Milestone(next(weights.model.parameters()).device).wait()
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
                case "lent":
                    lent.add_part(step.lent)
                case "end":
                    own.check_complete()
                    weights.check(own.tensors)
                    record = cleanup.enter_context(weights.recording(own, folder))
                    if not weights.config.state_dir:  # A supervisor always gives one.
                        log.warning("give this worker a --state-dir, or its update ends with it")
                    for name, tensor in weights.lend(own.tensors).items():
                        yield from (WeightReply(lent=part) for part in tensor_parts(name, tensor))
                case "commit":
                    self._between_rounds(commit, context.is_active)
            yield WeightReply(tensors=len(own), weights_fingerprint=weights.fingerprint())
