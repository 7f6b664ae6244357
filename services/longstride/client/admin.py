"""A Python client for a replica's admin API."""

import os
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self

import grpc

from longstride.client.inference import managed_call
from longstride.config import Config
from longstride.rpc.auth import bearer
from longstride.rpc.channels import CHANNEL_OPTIONS
from longstride.v1.admin_pb2 import (
    PAUSE_MODE_ABORT,
    PAUSE_MODE_KEEP,
    PAUSE_MODE_WAIT,
    AbortRequest,
    FlushCacheRequest,
    GetStatusRequest,
    PauseRequest,
    ReplicaStatus,
    ResumeRequest,
    UpdateWeightsRequest,
)
from longstride.v1.admin_pb2_grpc import AdminStub
from longstride.v1.worker_pb2 import Done

if TYPE_CHECKING:
    from torch import Tensor

_PAUSE_MODES = {"keep": PAUSE_MODE_KEEP, "wait": PAUSE_MODE_WAIT, "abort": PAUSE_MODE_ABORT}


class UpdateResult(int):
    """The number of tensors that an update replaced."""

    weights_version: str  # of the target afterwards, as its outputs report it


class AdminClient:
    """Updates the weights of a running replica, pauses it, and aborts its requests.

    `address` is the scheduler's. `serve` logs it, and `launch` provides it as `admin_address`.
    """

    def __init__(self, address: str = Config.scheduler_address, secret: str | None = None) -> None:
        self._metadata = bearer(secret)
        self._channel = grpc.insecure_channel(address, CHANNEL_OPTIONS)
        self._stub = AdminStub(self._channel)

    def update_weights(
        self,
        weights: "str | os.PathLike[str] | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]",
        *,
        drafter: bool = False,
        abort: bool = False,
        timeout: float | None = None,
    ) -> UpdateResult:
        """Replace weights from a folder that the worker can read, or from named tensors.

        Tensors have the names and shapes that they have in a checkpoint. Return how many were
        replaced, once they are in use. Raise RequestError if the server rejects the update.
        Requests that have started finish on the old weights first, unless `abort` ends them.
        """
        make_request = partial(UpdateWeightsRequest, drafter=drafter, abort=abort)
        failures: list[Exception] = []

        def requests() -> Iterator[UpdateWeightsRequest]:
            if isinstance(weights, str | os.PathLike):
                folder = os.path.abspath(os.path.expanduser(weights))
                yield make_request(folder=folder)
                return
            from longstride.rpc.tensors import tensor_parts

            try:
                for name, tensor in weights.items() if isinstance(weights, Mapping) else weights:
                    for part in tensor_parts(name, tensor.detach()):
                        yield make_request(tensor=part)
            except Exception as error:  # gRPC iterates on its own thread and would swallow this.
                failures.append(error)
            else:
                yield make_request(end=Done())

        with managed_call(
            self._stub.UpdateWeights.future(requests(), timeout, self._metadata)
        ) as call:
            if call.exception() and failures:
                raise failures[0]
            response = call.result()
        result = UpdateResult(response.tensors)
        result.weights_version = response.weights_version
        return result

    def pause(
        self, mode: Literal["keep", "wait", "abort"] = "keep", *, timeout: float | None = None
    ) -> ReplicaStatus:
        """Make new requests wait until `resume`, and return once nothing is being generated.

        Requests that have started stand still ("keep"), finish first ("wait") or end ("abort").
        """
        if mode not in _PAUSE_MODES:
            raise ValueError(f"mode must be 'keep', 'wait' or 'abort', not {mode!r}")
        return self._call(self._stub.Pause, PauseRequest(mode=_PAUSE_MODES[mode]), timeout)

    def resume(self, *, timeout: float | None = None) -> ReplicaStatus:
        return self._call(self._stub.Resume, ResumeRequest(), timeout)

    def abort(
        self, request_ids: str | Iterable[str] | None = None, *, timeout: float | None = None
    ) -> int:
        """End the requests with these ids, or all that run or wait. Return how many outputs ended.

        Their callers keep the tokens so far, with the finish reason "abort".
        """
        ids = [request_ids] if isinstance(request_ids, str) else request_ids
        request = AbortRequest(all=ids is None, request_ids=ids)
        return self._call(self._stub.Abort, request, timeout).aborted

    def flush_cache(self, *, timeout: float | None = None) -> ReplicaStatus:
        """Empty the prefix cache, without disturbing the running requests."""
        return self._call(self._stub.FlushCache, FlushCacheRequest(), timeout)

    def status(self, *, timeout: float | None = None) -> ReplicaStatus:
        return self._call(self._stub.GetStatus, GetStatusRequest(), timeout)

    def _call(self, method: Any, request: object, timeout: float | None) -> Any:
        with managed_call(method.future(request, timeout, self._metadata)) as call:
            return call.result()

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
