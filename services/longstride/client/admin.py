"""A Python client for a replica's admin API."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Self

import grpc

from longstride.client.inference import managed_call
from longstride.config import Config
from longstride.rpc.auth import bearer
from longstride.rpc.channels import CHANNEL_OPTIONS
from longstride.v1.admin_pb2 import UpdateWeightsRequest
from longstride.v1.admin_pb2_grpc import AdminStub
from longstride.v1.worker_pb2 import Done

if TYPE_CHECKING:
    from torch import Tensor


class AdminClient:
    """Updates the weights of a running replica.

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
        timeout: float | None = None,
    ) -> int:
        """Replace weights from a folder that the worker can read, or from named tensors.

        Tensors have the names and shapes that they have in a checkpoint. Return how many were
        replaced, once they are in use. Raise RequestError if the server rejects the update.
        """
        failures: list[Exception] = []

        def requests() -> Iterator[UpdateWeightsRequest]:
            if isinstance(weights, str | os.PathLike):
                folder = os.path.abspath(os.path.expanduser(weights))
                yield UpdateWeightsRequest(drafter=drafter, folder=folder)
                return
            from longstride.rpc.tensors import tensor_parts

            try:
                for name, tensor in weights.items() if isinstance(weights, Mapping) else weights:
                    for part in tensor_parts(name, tensor.detach()):
                        yield UpdateWeightsRequest(drafter=drafter, tensor=part)
            except Exception as error:  # gRPC iterates on its own thread and would swallow this.
                failures.append(error)
            else:
                yield UpdateWeightsRequest(drafter=drafter, end=Done())

        with managed_call(
            self._stub.UpdateWeights.future(requests(), timeout, self._metadata)
        ) as call:
            if call.exception() and failures:
                raise failures[0]
            return call.result().tensors

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
