"""Turns a model's cache specs into its KV pool, and into what the scheduler is told of them."""

from collections.abc import Iterable

import torch

from longstride.layers.kv_pool import CacheSpec, KVPool, PoolSize
from longstride.models.base import Model
from longstride.v1 import job_pb2
from longstride.v1.job_pb2 import Replica
from longstride.worker.future_map import position_capacity
from longstride_kernels.tables import MAX_RUN, Requests

# The drafter may lag the target by a streak, and DFlash's window may end before the root.
_WINDOW_MARGIN = 2 * MAX_RUN


def allocate_pool(model: Model, replica: Replica, scratch_slots: int, requests: Requests) -> KVPool:
    size = PoolSize(
        paged_slots=replica.pages * replica.page_size,
        scratch_slots=scratch_slots,
        max_positions=position_capacity(replica),
        num_requests=replica.max_running_requests,
        num_snapshots=replica.snapshots,
    )
    return KVPool(model.cache_specs(getattr(torch, replica.dtype)), size, requests)


def describe_caches(specs: Iterable[CacheSpec]) -> list[job_pb2.CacheSpec]:
    """Sum the specs of layers with equal windows, for `Replica.caches`."""
    by_window: dict[int, job_pb2.CacheSpec] = {}
    for spec in specs:
        window = spec.window and spec.window + _WINDOW_MARGIN
        total = by_window.setdefault(window, job_pb2.CacheSpec(window=window))
        total.bytes_per_token += spec.bytes_per_token
        total.bytes_per_request += spec.bytes_per_request
    return list(by_window.values())
