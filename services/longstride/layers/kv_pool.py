"""The caches of one model's attention layers. Layers with equal specs share one allocation."""

import abc
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from longstride.layers.rotary import RopeTables
from longstride_kernels.tables import Accepted, Batch, Requests


@dataclass(frozen=True)
class PoolSize:
    paged_slots: int  # pages * page_size
    scratch_slots: int  # for one round's draft tokens; they follow the paged slots
    max_positions: int
    num_requests: int  # future indices
    num_snapshots: int  # of recurrent state; they follow the requests' states


class Cache(abc.ABC):
    """What a group of layers keeps between rounds."""

    @abc.abstractmethod
    def commit(
        self, requests: Requests, batch: Batch, accepted: Accepted, paths: Tensor, max_entries: int
    ) -> None:
        """Make what a round accepted part of each request's state. `forward` leaves drafts out.

        `paths` [B, MAX_RUN] holds each entry's accepted nodes, root first. Only the first
        `max_entries` entries can have drafts. It runs inside a CUDA graph, so it may not wait.
        A recurrent state must also be copied where `batch.snapshot_positions` asks.
        """

    def restore(self, future_index: int, source: int | None) -> None:  # noqa: B027
        """Start a request's recurrent state, if there is one, as the state `source` or afresh."""


class CacheSpec(abc.ABC):
    """What one layer keeps. The memory plan and the scheduler know nothing else about a layer.

    A subclass is a frozen dataclass, so that equal specs can be grouped.
    """

    window: int  # the most positions that a token attends to, or 0 for all

    @property
    @abc.abstractmethod
    def bytes_per_token(self) -> int:
        """Bytes in pages, for each committed token."""

    @property
    def bytes_per_draft_token(self) -> int:
        """Bytes of scratch, for each token that a round may or may not accept."""
        return self.bytes_per_token

    @property
    def bytes_per_request(self) -> int:
        """Bytes of recurrent state, for each future index and for each snapshot."""
        return 0

    @abc.abstractmethod
    def allocate(self, num_layers: int, size: PoolSize, requests: Requests) -> Cache:
        """Allocate the cache of `num_layers` such layers, on the device of `requests`."""


class KVPool:
    def __init__(self, specs: Sequence[CacheSpec], size: PoolSize, requests: Requests) -> None:
        """`specs` has one spec for each layer."""
        self.requests, self.scratch_start = requests, size.paged_slots
        self.rope_tables = RopeTables(size.max_positions, requests.num_computed_tokens.device)
        by_spec = {spec: spec.allocate(n, size, requests) for spec, n in Counter(specs).items()}
        self.caches = list(by_spec.values())
        self.is_recurrent = any(spec.bytes_per_request for spec in by_spec)
        # For each layer: its group's cache, and its own index in that group.
        self.layers = [(by_spec[spec], specs[:i].count(spec)) for i, spec in enumerate(specs)]

    def commit(self, batch: Batch, accepted: Accepted, paths: Tensor, max_entries: int) -> None:
        """Call `Cache.commit` on every group."""
        for cache in self.caches:
            cache.commit(self.requests, batch, accepted, paths, max_entries)

    def restore(self, future_index: int, source: int | None) -> None:
        """Call `Cache.restore` on every group."""
        for cache in self.caches:
            cache.restore(future_index, source)
