"""Fixes a replica's limits, and gives the KV pool the memory that is left.

It knows a model only by its parameters, its layers' activation sizes and their cache specs.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from triton import cdiv

from longstride.config import Config
from longstride.drafters.base import Drafter, draft_depths
from longstride.errors import SetupError
from longstride.layers.kv_pool import CacheSpec
from longstride.models.base import Model
from longstride.models.config import ModelConfig
from longstride.models.decoder import Decoder
from longstride.models.loader import checkpoint_views, quantized_weights, size_in_bytes, unsharded
from longstride.rpc.tensors import dtype_name
from longstride.v1.job_pb2 import Replica
from longstride.v1.rank_pb2 import DeviceMemory
from longstride.worker.caches import describe_caches
from longstride.worker.device import device_name
from longstride.worker.future_map import entry_capacity, position_capacity, request_capacity
from longstride.worker.memory import free_host_memory
from longstride_kernels.tables import MAX_RUN

log = logging.getLogger(__name__)

GIB = 2**30
MAX_TREES = 128  # requests that get a tree in one round
_GPU_PROCESS_BYTES = GIB  # CUDA's context, loaded kernels, graphs and cuBLAS's workspace
_NCCL_BYTES = GIB  # its kernels and buffers
_CPU_POOL_BYTES = 4 * GIB
_MIN_CONTEXT = 256  # to which the default may shrink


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

    # Where memory is tight the default batch shrinks, until the buffers leave half of it for KV.
    for divisor in 1, 2, 4, 8:
        replica = _limits(config, model.config, drafter, device, dtype, divisor)
        if all(2 * plan.buffer_bytes(replica) <= plan.bytes_after_weights for plan in plans):
            break
    fitting = min(plan.pool_tokens(replica) for plan in plans)
    tokens = config.kv_tokens or max(fitting, config.max_model_len or _MIN_CONTEXT)
    spare_bytes = min(plan.spare_bytes(replica, tokens) for plan in plans)
    if divisor > 1:
        limits = replica.max_running_requests, replica.max_batch_tokens
        log.info("memory is tight: at most %d requests and %d tokens in a round", *limits)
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
    def usable_bytes(self) -> int:
        free, share = self.memory.free_bytes, self.config.gpu_memory_utilization
        return min(free, int(self.memory.total_bytes * share)) if self.on_gpu else free

    @cached_property
    def bytes_after_weights(self) -> int:
        """What the weights and the processes leave for buffers and the KV pool."""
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
        """Everything but weights and pages, with the shortest context that would do."""
        total = sum(_target_buffer_bytes(replica, each, self.dtype) for each in self.shards)
        if self.drafter:
            total += _drafter_buffer_bytes(replica, self.drafter, self.dtype)
        total += request_capacity(replica) * sum(
            spec.bytes_per_request for spec in self.cache_specs
        )
        return total + _min_context(self.config, replica) * self.attention_bytes_per_token(replica)

    def pool_tokens(self, replica: Replica) -> int:
        """The tokens that the KV pool holds by default."""
        size = self.bytes_after_weights - self.buffer_bytes(replica)
        if not self.on_gpu:
            one_context = (replica.max_model_len + replica.page_size) * self.bytes_per_token
            size = min(size // 2, max(_CPU_POOL_BYTES, one_context))
        return size // self.bytes_per_token

    def spare_bytes(self, replica: Replica, tokens: int) -> int:
        """The bytes left beside a pool of `tokens`. Raises SetupError if that does not fit."""
        left = self.bytes_after_weights - self.buffer_bytes(replica)
        if (pool := tokens * self.bytes_per_token) <= left:
            return left - pool
        usable = f"{self.usable_bytes / GIB:.1f} GiB"
        available = f"{usable} is free"
        if self.on_gpu:
            available = (
                f"{usable} may be used ({self.memory.free_bytes / GIB:.1f} GiB free, "
                f"--gpu-memory-utilization {self.config.gpu_memory_utilization})"
            )
        raise SetupError(
            f"too little memory on {self.memory.device}: weights and buffers need "
            f"{(self.usable_bytes - left) / GIB:.1f} GiB and KV for {tokens} tokens needs "
            f"{pool / GIB:.1f} GiB, but {available}"
        )


def _min_context(config: Config, replica: Replica) -> int:
    wanted = config.max_model_len or _MIN_CONTEXT
    return min(wanted, replica.max_model_len, config.kv_tokens or wanted)


def _limits(
    config: Config,
    target: ModelConfig,
    drafter: Drafter | None,
    device: torch.device,
    dtype: torch.dtype,
    divisor: int,
) -> Replica:
    """Return a replica without pages. `divisor` shrinks the sizes that the user has not set."""
    context = config.max_model_len or target.max_positions
    if context > target.max_positions:
        raise SetupError(
            f"--max-model-len {context} exceeds the model's {target.max_positions} positions"
        )
    on_gpu = device.type == "cuda"
    running = config.max_running_requests or (256 if on_gpu else 32) // divisor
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


def _pass_bytes(model: Model, dtype: torch.dtype, tokens: int, draft_tokens: int) -> int:
    """An upper estimate of one forward pass's activations, and of its scratch."""
    layers = model.decoder_layers()
    sizes = (layer.attention.activation_size + layer.mlp.activation_size for layer in layers)
    widest = max(sizes, default=0)
    scratch = draft_tokens * sum(spec.bytes_per_draft_token for spec in model.cache_specs(dtype))
    return 2 * tokens * widest * dtype.itemsize + scratch


def _target_buffer_bytes(replica: Replica, model: Decoder, dtype: torch.dtype) -> int:
    entries = entry_capacity(replica)
    total = _pass_bytes(model, dtype, replica.max_batch_tokens, replica.max_logit_rows)
    # Logits, two copies of them for logprobs, and token counts for penalties.
    total += (3 * replica.max_logit_rows + entries) * len(model.head) * 4
    # Both workers' FutureMaps: three rows of tokens and two page tables for each request.
    per_position = 3 * 4 + 2 * 4 // replica.page_size + 1
    return total + (entries + 16) * position_capacity(replica) * per_position


def _drafter_buffer_bytes(replica: Replica, drafter: Drafter, dtype: torch.dtype) -> int:
    limits, target = drafter.limits(replica.device_type == "cuda"), drafter.target
    draft_tokens = replica.max_trees * limits.scratch
    total = _pass_bytes(
        drafter.model, dtype, max(replica.max_batch_tokens, draft_tokens), draft_tokens
    )
    aux_hidden = 5 * replica.max_batch_tokens * len(drafter.aux_layers) * target.hidden_size
    logits = 3 * replica.max_trees * limits.logit_rows * target.vocab_size
    return total + (aux_hidden + logits) * dtype.itemsize
