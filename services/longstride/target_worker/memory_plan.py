"""Fixes a replica's limits, and divides its memory between states, snapshots and pages.

It knows a model only by its parameters, its layers' activation sizes and their cache specs.
"""

import logging
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from triton import cdiv

from longstride.config import Config
from longstride.drafters.base import Drafter, draft_depths
from longstride.errors import SetupError
from longstride.layers.kv_pool import CacheSpec
from longstride.models.base import Model
from longstride.models.decoder import Decoder
from longstride.models.loader import checkpoint_views, quantized_weights, size_in_bytes, unsharded
from longstride.rpc.tensors import dtype_name
from longstride.target_worker.buffer_sizes import drafter_buffer_bytes, target_buffer_bytes
from longstride.v1.job_pb2 import Replica
from longstride.v1.rank_pb2 import DeviceMemory
from longstride.worker.caches import describe_caches
from longstride.worker.device import device_name
from longstride.worker.memory import free_host_memory
from longstride_kernels.tables import MAX_RUN

log = logging.getLogger(__name__)

GIB = 2**30
MAX_TREES = 128  # requests that get a tree in one round
_GPU_PROCESS_BYTES = GIB  # CUDA's context, loaded kernels, graphs and cuBLAS's workspace
_NCCL_BYTES = GIB  # its kernels and buffers
_CPU_POOL_BYTES = 4 * GIB
_MIN_CONTEXT = 256  # to which the default may shrink
_FEW_REQUESTS = 8  # The default batch shrinks rather than leave recurrent states for fewer.
# By default the running requests' recurrent states take up to this share of what the buffers
# leave, and snapshots this share of the rest. That leaves half for pages.
_STATE_SHARE, _SNAPSHOT_SHARE = 1 / 4, 1 / 3
# The default gives each running request at most this many snapshots, within these bounds in all.
_SNAPSHOTS_PER_REQUEST, _SNAPSHOT_LIMITS = 4, (32, 256)


def measure_memory(device: torch.device) -> DeviceMemory:
    on_gpu = device.type == "cuda"
    free, total = torch.cuda.mem_get_info(device) if on_gpu else (free_host_memory(), 0)
    return DeviceMemory(
        device=str(device), device_name=device_name(device), free_bytes=free, total_bytes=total
    )


def plan_memory(
    config: Config,
    model: Decoder,
    drafter: Drafter | None,
    device: torch.device,
    dtype: torch.dtype,
    other_ranks: Sequence[tuple[Decoder, DeviceMemory]] = (),
) -> Replica:
    """Size the replica. The models are on the meta device: neither worker has allocated yet."""
    own_names = {None, config.device, str(device), *(() if device.index else ("auto", device.type))}
    local_drafter = drafter if config.draft_device in own_names else None
    first = _DevicePlan(config, measure_memory(device), [model], local_drafter, dtype)
    plans = [first]
    for shard, memory in other_ranks:
        if not first.on_gpu:
            first.shards.append(shard)
        elif memory.device_name == first.memory.device_name:
            plans.append(_DevicePlan(config, memory, [shard], None, dtype))
        else:  # They could round differently, and so choose different experts.
            raise SetupError(
                f"--tp needs GPUs of one kind, but {device} is {first.memory.device_name} "
                f"and {memory.device} is {memory.device_name}"
            )

    replica = _fit_batch(config, plans, partial(_limits, config, model, drafter, device, dtype))
    fitting = min(plan.pool_tokens(replica) for plan in plans)
    tokens = config.kv_tokens or max(fitting, config.max_model_len or _MIN_CONTEXT)
    if first.bytes_per_state:
        replica.snapshots = min(plan.fitting_snapshots(replica, tokens) for plan in plans)
    spare_bytes = min(plan.spare_bytes(replica, tokens) for plan in plans)
    replica.pages = cdiv(tokens, config.page_size)
    context = tokens = replica.pages * config.page_size
    if per_token := first.attention_bytes_per_token(replica):
        context = min(context, _min_context(config, replica) + spare_bytes // per_token)
    if context < replica.max_model_len:
        cause = "the KV pool" if context == tokens else "free memory"
        log.warning("%s limits the context to %d tokens", cause, context)
        replica.max_model_len = context
    models = [model, drafter.model] if drafter else [model]
    replica.caches.extend(describe_caches(s for each in models for s in each.cache_specs(dtype)))
    size = tokens * sum(plan.bytes_per_token for plan in plans) / GIB
    log.info("KV pool: %d tokens in %.1f GiB", tokens, size)
    if state_size := sum(plan.bytes_per_state for plan in plans) / GIB:
        running, snapshots = replica.max_running_requests, replica.snapshots
        log.info(
            "recurrent state: %d running requests in %.1f GiB, and %d snapshots in %.1f GiB",
            running, running * state_size, snapshots, snapshots * state_size,
        )  # fmt: skip
        if not snapshots:
            log.warning("without snapshots of recurrent state, the prefix cache is off")
    return replica


@dataclass(frozen=True)
class _DevicePlan:
    """One device's memory, and the models that use it. Ranks on a CPU share one."""

    config: Config
    memory: DeviceMemory
    shards: list[Decoder]
    drafter: Drafter | None
    dtype: torch.dtype

    @property
    def on_gpu(self) -> bool:
        return self.memory.device != "cpu"

    @property
    def models(self) -> list[Model]:
        return [*self.shards, *([self.drafter.model] if self.drafter else [])]

    @cached_property
    def cache_specs(self) -> list[CacheSpec]:
        return [spec for model in self.models for spec in model.cache_specs(self.dtype)]

    @property
    def bytes_per_token(self) -> int:
        return sum(spec.bytes_per_token for spec in self.cache_specs)

    @property
    def bytes_per_state(self) -> int:
        """The size of a running request's recurrent state, and of a snapshot."""
        return sum(spec.bytes_per_request for spec in self.cache_specs)

    @property
    def usable_bytes(self) -> int:
        free, share = self.memory.free_bytes, self.config.gpu_memory_utilization
        return min(free, int(self.memory.total_bytes * share)) if self.on_gpu else free

    @cached_property
    def bytes_after_weights(self) -> int:
        """What the weights and the processes leave for buffers, states, snapshots and pages."""
        config, first, drafter = self.config, self.shards[0], self.drafter
        itemsize = self.dtype.itemsize
        fp8_copy = [drafter.fp8_lm_head] if drafter and drafter.fp8_lm_head else []
        modules = [*self.models, *fp8_copy]
        used = sum(size_in_bytes(each, self.dtype) for each in modules)
        if drafter and drafter.aux_layers and (config.link == "grpc" or not self.on_gpu):
            tables = 1 if first.config.tie_word_embeddings else 2  # The drafter gets copies.
            used += tables * first.head.numel() * itemsize
        if self.on_gpu:
            used += _GPU_PROCESS_BYTES * (1 + (config.speculates and not first.tp.rank))
        else:  # A CPU keeps a prepacked copy of the weights, in which none is quantized.
            quantized = (weight for each in modules for weight in quantized_weights(each))
            used = 2 * used + sum(
                w.shape.numel() * itemsize - w.tensors["weight"].nbytes for w in quantized
            )
        if config.tp > 1:  # Fingerprints and updates hold whole matrices, two at most.
            largest = max(
                view.shape.numel() for _, view in checkpoint_views(unsharded(first).layers)
            )
            used += 2 * largest * itemsize * len(self.shards) + _NCCL_BYTES * self.on_gpu
        return self.usable_bytes - used

    def attention_bytes_per_token(self, replica: Replica) -> int:
        """For each token of the context: the masks and gathered keys of attention on a CPU."""
        if self.on_gpu:
            return 0
        keys = (
            max(s.bytes_per_token for s in each.cache_specs(self.dtype)) for each in self.shards
        )
        return 12 * replica.max_batch_tokens * len(self.shards) + sum(keys)

    def buffer_bytes(self, replica: Replica) -> int:
        """What a round works in, with the shortest context that would do."""
        total = sum(target_buffer_bytes(replica, each, self.dtype) for each in self.shards)
        if self.drafter:
            total += drafter_buffer_bytes(replica, self.drafter, self.dtype)
        return total + _min_context(self.config, replica) * self.attention_bytes_per_token(replica)

    def cache_bytes(self, replica: Replica) -> int:
        """What the buffers and the running requests' states leave for snapshots and pages."""
        states = replica.max_running_requests * self.bytes_per_state
        return self.bytes_after_weights - self.buffer_bytes(replica) - states

    def states_fit(self, replica: Replica) -> bool:
        """Whether the running requests' recurrent states stay within their default share."""
        config, left = self.config, self.bytes_after_weights - self.buffer_bytes(replica)
        # They also take at most half of what the pages and snapshots that the user asks for leave.
        asked = (config.kv_tokens or config.max_model_len or 0) * self.bytes_per_token
        asked += (config.state_snapshots or 0) * self.bytes_per_state
        states = replica.max_running_requests * self.bytes_per_state
        return states <= min(_STATE_SHARE * left, (left - asked) / 2)

    def pool_tokens(self, replica: Replica) -> int:
        """The tokens that the KV pool holds by default."""
        size = self.cache_bytes(replica)
        if self.bytes_per_state:
            size -= self._snapshots_in(int(_SNAPSHOT_SHARE * size), replica) * self.bytes_per_state
        if not self.on_gpu:
            one_context = (replica.max_model_len + replica.page_size) * self.bytes_per_token
            size = min(size // 2, max(_CPU_POOL_BYTES, one_context))
        return size // self.bytes_per_token

    def fitting_snapshots(self, replica: Replica, tokens: int) -> int:
        """How many snapshots to keep beside a KV pool of `tokens`."""
        size = self.cache_bytes(replica) - tokens * self.bytes_per_token
        return self._snapshots_in(size if self.on_gpu else min(size // 2, _CPU_POOL_BYTES), replica)

    def _snapshots_in(self, size: int, replica: Replica) -> int:
        """Return --state-snapshots, or else as many as are useful and fit in `size` bytes."""
        if self.config.state_snapshots is not None:
            return self.config.state_snapshots
        lowest, highest = _SNAPSHOT_LIMITS
        useful = min(max(_SNAPSHOTS_PER_REQUEST * replica.max_running_requests, lowest), highest)
        return min(max(size, 0) // self.bytes_per_state, useful)

    def spare_bytes(self, replica: Replica, tokens: int) -> int:
        """The bytes left beside a pool of `tokens`. Raises SetupError if that does not fit."""
        pool, snapshots = tokens * self.bytes_per_token, replica.snapshots * self.bytes_per_state
        if (spare := self.cache_bytes(replica) - snapshots - pool) >= 0:
            return spare
        fixed = self.usable_bytes - self.bytes_after_weights + self.buffer_bytes(replica)
        needs = f"weights and buffers need {fixed / GIB:.1f} GiB"
        if states := replica.max_running_requests * self.bytes_per_state:
            needs += (
                f", recurrent states {states / GIB:.1f} GiB (--max-running-requests "
                f"{replica.max_running_requests}), their snapshots {snapshots / GIB:.1f} GiB "
                f"(--state-snapshots {replica.snapshots})"
            )
        usable = f"{self.usable_bytes / GIB:.1f} GiB"
        available = f"{usable} is free"
        if self.on_gpu:
            available = (
                f"{usable} may be used ({self.memory.free_bytes / GIB:.1f} GiB free, "
                f"--gpu-memory-utilization {self.config.gpu_memory_utilization})"
            )
        raise SetupError(
            f"too little memory on {self.memory.device}: {needs} and KV for {tokens} tokens needs "
            f"{pool / GIB:.1f} GiB, but {available}"
        )


def _fit_batch(
    config: Config, plans: list[_DevicePlan], limits: Callable[[int, int], Replica]
) -> Replica:
    """Return the limits of a batch whose buffers leave as much memory again for the caches.

    `limits` takes a divisor for the default sizes, and the number of running requests.
    """
    for divisor in 1, 2, 4, 8:
        wanted = config.max_running_requests or (256 if plans[0].on_gpu else 32) // divisor
        running = wanted
        if plans[0].bytes_per_state and not config.max_running_requests:
            running = _fitting_states(plans, partial(limits, divisor), wanted)
        replica = limits(divisor, running)
        is_roomy = all(plan.buffer_bytes(replica) <= plan.cache_bytes(replica) for plan in plans)
        if is_roomy and running >= min(wanted, _FEW_REQUESTS):
            break
    if divisor > 1:
        sizes = replica.max_running_requests, replica.max_batch_tokens
        log.info("memory is tight: at most %d requests and %d tokens in a round", *sizes)
    return replica


def _fitting_states(plans: list[_DevicePlan], limits: Callable[[int], Replica], wanted: int) -> int:
    """Return how many of `wanted` requests get a recurrent state. The buffers grow with them."""

    def is_too_many(running: int) -> bool:
        return not all(plan.states_fit(limits(running)) for plan in plans)

    counts = [count for count in range(1, wanted + 1) if count < 32 or count % 8 == 0]
    return counts[max(bisect_left(counts, True, key=is_too_many) - 1, 0)]


def _min_context(config: Config, replica: Replica) -> int:
    wanted = config.max_model_len or _MIN_CONTEXT
    return min(wanted, replica.max_model_len, config.kv_tokens or wanted)


def _limits(
    config: Config,
    model: Decoder,
    drafter: Drafter | None,
    device: torch.device,
    dtype: torch.dtype,
    divisor: int,
    running: int,
) -> Replica:
    """Return a replica without pages. `divisor` shrinks the sizes that the user has not set."""
    target = model.config
    context = config.max_model_len or target.max_positions
    if context > target.max_positions:
        raise SetupError(
            f"--max-model-len {context} exceeds the model's {target.max_positions} positions"
        )
    on_gpu = device.type == "cuda"
    default_nodes = 64 if drafter and on_gpu else MAX_RUN  # A suffix match alone is a chain.
    drafts = config.can_draft(drafter is not None)
    nodes = (config.speculative_num_draft_tokens or default_nodes) if drafts else 1
    tokens = max(config.max_batch_tokens or (4096 if on_gpu else 512) // divisor, running, nodes)
    depth = drafter.limits(on_gpu).depth if drafter and config.no_suffix else MAX_RUN - 1
    return Replica(
        max_model_len=context,
        vocab_size=target.vocab_size,
        page_size=config.page_size,
        max_running_requests=running,
        max_batch_tokens=tokens,
        max_logit_rows=min(tokens, running * nodes, max(1024 // divisor, running, nodes)),
        max_nodes=nodes,
        max_run=min(depth + 1, nodes),
        token_shift=drafter.token_shift if drafter else 0,
        device_type=device.type,
        device_name=device_name(device),
        dtype=dtype_name(dtype),
        drafter=drafter.method if drafter else "",
        draft_depths=draft_depths(drafter, on_gpu),
        max_trees=min(running, MAX_TREES),
    )
