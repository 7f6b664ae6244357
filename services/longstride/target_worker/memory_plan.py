"""Fixes a replica's limits, and gives the KV pool the memory that is left."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from triton import cdiv

from longstride.config import Config
from longstride.drafters.head import DraftHead
from longstride.drafters.limits import MAX_TREES, draft_depths, draft_limits
from longstride.drafters.registry import Draft
from longstride.errors import SetupError
from longstride.models.config import ModelConfig
from longstride.models.decoder import Decoder
from longstride.rpc.tensors import dtype_name
from longstride.v1.job_pb2 import Replica
from longstride.v1.rank_pb2 import Supply
from longstride.weights.checkpoint import size_in_bytes
from longstride.worker.device import device_name
from longstride.worker.future_map import entry_capacity, position_capacity
from longstride.worker.memory import free_host_memory
from longstride_kernels.tables import MAX_RUN

log = logging.getLogger(__name__)

GIB = 2**30
_GPU_PROCESS_BYTES = GIB  # CUDA's context, loaded kernels, graphs and cuBLAS's workspace
_NCCL_BYTES = GIB  # its kernels and buffers
_CPU_POOL_BYTES = 4 * GIB
_LEAST_CONTEXT = 256  # to which the default may shrink


def measure_supply(device: torch.device) -> Supply:
    on_gpu = device.type == "cuda"
    free, total = torch.cuda.mem_get_info(device) if on_gpu else (free_host_memory(), 0)
    return Supply(
        device=str(device), device_name=device_name(device), free_bytes=free, total_bytes=total
    )


@dataclass(frozen=True)
class _Memory:
    """One device's memory, and who uses it. Ranks on a CPU share one."""

    config: Config
    supply: Supply
    shards: list[Decoder]
    draft: Draft | None
    dtype: torch.dtype

    @property
    def on_gpu(self) -> bool:
        return self.supply.device != "cpu"

    @property
    def models(self) -> list[Decoder | DraftHead]:
        return [*self.shards, *([self.draft.model] if self.draft else [])]

    @property
    def token_bytes(self) -> int:
        return sum(each.config.kv_width for each in self.models) * self.dtype.itemsize

    @property
    def allowed(self) -> int:
        free, share = self.supply.free_bytes, self.config.gpu_memory_utilization
        return min(free, int(self.supply.total_bytes * share)) if self.on_gpu else free

    @cached_property
    def room(self) -> int:
        """What the weights and the processes leave."""
        config, first, itemsize = self.config, self.shards[0], self.dtype.itemsize
        shape = first.split.whole
        copies = [self.draft.fp8_head] if self.draft and self.draft.fp8_head else []
        modules = [*self.models, *copies]
        fixed = sum(size_in_bytes(each, self.dtype) for each in modules)
        if self.draft and self.draft.aux_layers and (config.link == "grpc" or not self.on_gpu):
            fixed += (2 - shape.tied) * shape.vocab * shape.hidden * itemsize  # borrowed tables
        if self.on_gpu:
            fixed += _GPU_PROCESS_BYTES * (1 + (config.speculates and not first.ranks.rank))
        else:
            # A CPU keeps a prepacked copy of the weights, and widens FP8 for it.
            fixed *= 2
            held = (weight for each in modules for weight in each.parameters())
            fixed += sum(w.numel() for w in held if w.dtype == torch.uint8) * (itemsize - 1)
        if config.tp > 1:  # Fingerprints and updates hold whole matrices, two at most.
            widest = shape.hidden * max(shape.intermediate, shape.heads * shape.head_dim)
            fixed += 2 * widest * itemsize * len(self.shards) + _NCCL_BYTES * self.on_gpu
        return self.allowed - fixed

    def context_bytes(self, replica: Replica) -> int:
        """For each token of the context: the masks and gathered keys of attention on a CPU."""
        if self.on_gpu:
            return 0
        keys = sum(each.config.kv_width // each.config.layers for each in self.shards)
        return 12 * replica.max_batch_tokens * len(self.shards) + keys * self.dtype.itemsize

    def buffers(self, replica: Replica) -> int:
        """With the least context that would do."""
        first, *others = self.shards
        total = _working_bytes(self.config, replica, first.config, self.draft)
        total += sum(_working_bytes(self.config, replica, each.config, None) for each in others)
        return total + _least_context(self.config, replica) * self.context_bytes(replica)

    def pool_tokens(self, replica: Replica) -> int:
        pool = self.room - self.buffers(replica)
        if not self.on_gpu:
            wanted = (replica.max_model_len + replica.page_size) * self.token_bytes
            pool = min(pool // 2, max(_CPU_POOL_BYTES, wanted))
        return pool // self.token_bytes

    def spare(self, replica: Replica, tokens: int) -> int:
        """The bytes left beside a pool of `tokens`. Raises SetupError if it does not fit."""
        left, pool = self.room - self.buffers(replica), tokens * self.token_bytes
        if pool <= left:
            return left - pool
        supply = f"{self.allowed / GIB:.1f} GiB is free"
        if self.on_gpu:
            supply = (
                f"{self.allowed / GIB:.1f} GiB may be used ({self.supply.free_bytes / GIB:.1f} GiB "
                f"free, --gpu-memory-utilization {self.config.gpu_memory_utilization})"
            )
        raise SetupError(
            f"too little memory on {self.supply.device}: weights and buffers need "
            f"{(self.allowed - left) / GIB:.1f} GiB and KV for {tokens} tokens needs "
            f"{pool / GIB:.1f} GiB, but {supply}"
        )


def plan_memory(
    config: Config,
    model: Decoder,
    draft: Draft | None,
    device: torch.device,
    dtype: torch.dtype,
    others: Sequence[tuple[Decoder, Supply]] = (),
) -> Replica:
    """Call this before either worker allocates anything. `others` are the ranks after 0."""
    own_names = {None, config.device, str(device), *(() if device.index else ("auto", device.type))}
    beside = draft if config.draft_device in own_names else None
    first = _Memory(config, measure_supply(device), [model], beside, dtype)
    memories = [first]
    for shard, supply in others:
        if not first.on_gpu:
            first.shards.append(shard)
        elif supply.device_name == first.supply.device_name:
            memories.append(_Memory(config, supply, [shard], None, dtype))
        else:  # They could round differently, and so choose different experts.
            raise SetupError(
                f"--tp needs GPUs of one kind, but {device} is {first.supply.device_name} "
                f"and {supply.device} is {supply.device_name}"
            )

    # Where memory is tight the default batch shrinks, until the buffers leave half of it for KV.
    for divisor in 1, 2, 4, 8:
        replica = _limits(config, model.split.whole, draft, device, dtype, divisor)
        if all(2 * memory.buffers(replica) <= memory.room for memory in memories):
            break
    fitting = min(memory.pool_tokens(replica) for memory in memories)
    tokens = config.kv_tokens or max(fitting, config.max_model_len or _LEAST_CONTEXT)
    spare = min(memory.spare(replica, tokens) for memory in memories)
    if divisor > 1:
        limits = replica.max_running_requests, replica.max_batch_tokens
        log.info("memory is tight: at most %d requests and %d rows in a round", *limits)
    replica.pages = cdiv(tokens, config.page_size)
    context = tokens = replica.pages * config.page_size
    if each := first.context_bytes(replica):
        context = min(context, _least_context(config, replica) + spare // each)
    if context < replica.max_model_len:
        cause = "the KV pool" if context == tokens else "free memory"
        log.warning("%s limits the context to %d tokens", cause, context)
        replica.max_model_len = context
    size = tokens * sum(memory.token_bytes for memory in memories) / GIB
    log.info("KV pool: %d tokens in %.1f GiB", tokens, size)
    return replica


def _least_context(config: Config, replica: Replica) -> int:
    wanted = config.max_model_len or _LEAST_CONTEXT
    return min(wanted, replica.max_model_len, config.kv_tokens or wanted)


def _limits(
    config: Config,
    shape: ModelConfig,
    draft: Draft | None,
    device: torch.device,
    dtype: torch.dtype,
    divisor: int,
) -> Replica:
    """`divisor` shrinks the sizes that the user has not set."""
    context = config.max_model_len or shape.max_positions
    if context > shape.max_positions:
        raise SetupError(
            f"--max-model-len {context} exceeds the model's {shape.max_positions} positions"
        )
    on_gpu = device.type == "cuda"
    running = config.max_running_requests or (256 if on_gpu else 32) // divisor
    widest = 64 if draft and on_gpu else MAX_RUN  # A suffix match alone is a chain.
    nodes = (config.speculative_num_draft_tokens or widest) if config.speculates else 1
    rows = max(config.max_batch_tokens or (4096 if on_gpu else 512) // divisor, running, nodes)
    depth = MAX_RUN - 1
    if draft and config.no_suffix:
        depth = draft_limits(config, draft, on_gpu).depth
    return Replica(
        max_model_len=context,
        vocab_size=shape.vocab,
        page_size=config.page_size,
        max_running_requests=running,
        max_batch_tokens=rows,
        max_logit_rows=min(rows, running * nodes, max(1024 // divisor, running, nodes)),
        max_nodes=nodes,
        max_run=min(depth + 1, nodes),
        lookahead=int(draft is not None and draft.kind in ("eagle", "eagle3")),
        device_type=device.type,
        device_name=device_name(device),
        dtype=dtype_name(dtype),
        drafter=draft.kind if draft else "",
        draft_depths=draft_depths(config, draft, on_gpu),
        max_trees=min(running, MAX_TREES),
    )


def _working_bytes(
    config: Config, replica: Replica, shape: ModelConfig, draft: Draft | None
) -> int:
    """An upper estimate of both workers' buffers and activations in their largest round."""
    itemsize = getattr(torch, replica.dtype).itemsize

    def one_pass(shape: ModelConfig, rows: int, scratch: int) -> int:
        inner = 4 * shape.intermediate  # FP8's rounded inputs fit where its fused gate saves.
        if moe := shape.mixture:
            inner = max(inner, moe.top * (2 * moe.width + shape.hidden) + 4 * moe.experts)
        row = inner + 8 * max(shape.hidden, shape.heads * shape.head_dim)
        return (2 * rows * row + scratch * shape.kv_width) * itemsize

    entries = entry_capacity(replica)
    total = one_pass(shape, replica.max_batch_tokens, replica.max_logit_rows)
    # Logits, two copies of them for logprobs, and token counts for penalties.
    total += (3 * replica.max_logit_rows + entries) * shape.vocab * 4
    total += (entries + 16) * position_capacity(replica) * (3 * 4 + 2 * 4 // replica.page_size + 1)
    if draft:
        limits = draft_limits(config, draft, replica.device_type == "cuda")
        rows = replica.max_trees * limits.scratch
        total += one_pass(draft.model.config, max(replica.max_batch_tokens, rows), rows)
        total += 5 * replica.max_batch_tokens * len(draft.aux_layers) * shape.hidden * itemsize
        total += 3 * replica.max_trees * limits.logit_rows * shape.vocab * itemsize
    return total
