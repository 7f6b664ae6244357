"""Fixes a replica's limits, and gives the KV pool the memory that is left."""

import logging

import torch
from triton import cdiv

from longstride.config import Config
from longstride.errors import SetupError
from longstride.models.checkpoint import size_in_bytes
from longstride.models.decoder import Decoder
from longstride.models.drafts import Draft
from longstride.models.shape import Shape
from longstride.v1.job_pb2 import Replica
from longstride.worker.device import device_name, dtype_name
from longstride.worker.draft_limits import MAX_TREES, draft_depths, draft_limits
from longstride.worker.future_map import entry_capacity, position_capacity
from longstride.worker.memory import free_host_memory
from longstride_kernels.tables import MAX_RUN

log = logging.getLogger(__name__)

GIB = 2**30
_GPU_PROCESS_BYTES = GIB  # CUDA's context, loaded kernels, graphs and cuBLAS's workspace
_CPU_POOL_BYTES = 4 * GIB


def size_replica(
    config: Config, model: Decoder, draft: Draft | None, device: torch.device, dtype: torch.dtype
) -> Replica:
    """Call this before either worker allocates anything."""
    shape, on_gpu = model.shape, device.type == "cuda"
    own_names = {None, config.device, str(device), *(() if device.index else ("auto", device.type))}
    beside = draft if config.draft_device in own_names else None
    models = [model, beside.model] if beside else [model]
    token_bytes = sum(each.shape.kv_width for each in models) * dtype.itemsize
    fixed = sum(size_in_bytes(each, dtype) for each in models)
    if beside and beside.taps and (config.link == "grpc" or not on_gpu):
        fixed += (2 - shape.tied) * shape.vocab * shape.hidden * dtype.itemsize  # borrowed tables
    if on_gpu:
        fixed += _GPU_PROCESS_BYTES * (1 + config.speculates)
    else:
        # A CPU keeps a prepacked copy of the weights, and widens FP8 for it.
        fixed *= 2
        held = (weight for each in models for weight in each.parameters())
        fixed += sum(w.numel() for w in held if w.dtype == torch.uint8) * (dtype.itemsize - 1)
    allowed, supply = _supply(config, device)

    # Where memory is tight the default batch shrinks, until the buffers leave half of it for KV.
    for divisor in 1, 2, 4, 8:
        replica = _limits(config, shape, draft, device, dtype, divisor)
        buffers = _working_bytes(config, replica, shape, beside)
        if 2 * buffers <= allowed - fixed:
            break
    fixed += buffers
    pool = allowed - fixed
    if not on_gpu:
        wanted = max(_CPU_POOL_BYTES, (replica.max_model_len + config.page_size) * token_bytes)
        pool = min(pool // 2, wanted)

    tokens = config.kv_tokens or max(pool // token_bytes, config.max_model_len or 256)
    replica.pages = cdiv(tokens, config.page_size)
    if fixed + tokens * token_bytes > allowed:
        raise SetupError(
            f"too little memory on {device}: weights and buffers need {fixed / GIB:.1f} GiB and "
            f"KV for {tokens} tokens needs {tokens * token_bytes / GIB:.1f} GiB, but {supply}"
        )
    if divisor > 1:
        limits = replica.max_running_requests, replica.max_rows
        log.info("memory is tight: at most %d requests and %d rows in a round", *limits)
    tokens = replica.pages * config.page_size
    if tokens < replica.max_model_len:
        log.warning("the KV pool limits the context to %d tokens", tokens)
        replica.max_model_len = tokens
    log.info("KV pool: %d tokens in %.1f GiB", tokens, tokens * token_bytes / GIB)
    return replica


def _supply(config: Config, device: torch.device) -> tuple[int, str]:
    """The bytes that both workers may use, and the same in words."""
    if device.type != "cuda":
        free = free_host_memory()
        return free, f"{free / GIB:.1f} GiB is free"
    free, total = torch.cuda.mem_get_info(device)
    allowed = min(free, int(total * config.gpu_memory_utilization))
    return allowed, (
        f"{allowed / GIB:.1f} GiB may be used ({free / GIB:.1f} GiB free, "
        f"--gpu-memory-utilization {config.gpu_memory_utilization})"
    )


def _limits(
    config: Config,
    shape: Shape,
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
        max_rows=rows,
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


def _working_bytes(config: Config, replica: Replica, shape: Shape, draft: Draft | None) -> int:
    """An upper estimate of both workers' buffers and activations in their largest round."""
    itemsize = getattr(torch, replica.dtype).itemsize

    def one_pass(shape: Shape, rows: int, scratch: int) -> int:
        inner = 4 * shape.intermediate  # FP8's rounded inputs fit where its fused gate saves.
        if moe := shape.mixture:
            inner = max(inner, moe.top * (2 * moe.width + shape.hidden) + 4 * moe.experts)
        row = inner + 8 * max(shape.hidden, shape.heads * shape.head_dim)
        return (2 * rows * row + scratch * shape.kv_width) * itemsize

    entries = entry_capacity(replica)
    total = one_pass(shape, replica.max_rows, replica.max_logit_rows)
    # Logits, two copies of them for logprobs, and token counts for penalties.
    total += (3 * replica.max_logit_rows + entries) * shape.vocab * 4
    total += (entries + 16) * position_capacity(replica) * (3 * 4 + 2 * 4 // replica.page_size + 1)
    if draft:
        limits = draft_limits(config, draft, replica.device_type == "cuda")
        rows = replica.max_trees * limits.scratch
        total += one_pass(draft.model.shape, max(replica.max_rows, rows), rows)
        total += 5 * replica.max_rows * len(draft.taps) * shape.hidden * itemsize
        total += 3 * replica.max_trees * limits.logit_rows * shape.vocab * itemsize
    return total
