"""Compiles, without a GPU, whatever each operation launches for Qwen3-8B and Qwen3-30B-A3B."""

import functools
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton
from torch.utils._pytree import tree_map_only
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import make_launcher
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from longstride.config import MAX_LOGIT_BIAS, MAX_LOGPROBS, MAX_TREE_NODES
from longstride_kernels.attention.rope import QKNorm
from longstride_kernels.elementwise.combine import SplitK
from longstride_kernels.gemm.fp8 import Fp8Tensor
from longstride_kernels.moe.route import Routes
from longstride_kernels.pdl import pdl_options
from longstride_kernels.sampling.logit_bias import Biases
from longstride_kernels.sampling.penalties import Penalties
from longstride_kernels.speculation.expand_frontier import Frontier
from longstride_kernels.tables import BRANCHES, MAX_RUN
from tests.kernels import tables as kernel_tables
from tests.kernels.tables import full, operations

SHARED_KB = {80: 163, 89: 99, 90: 227}  # the most shared memory that a block can have
MULTIPROCESSORS = {80: 108, 89: 142, 90: 132}
LAYERS, HIDDEN, INNER, HEADS, KV_HEADS, DIM, VOCAB = 36, 4096, 12288, 32, 8, 128, 151936
ENTRIES, SLOTS, ROWS, PREFILL_ROWS = 256, 272, 64, 4096
EXPERTS, TOP, MOE_HIDDEN, MOE_INNER = 128, 8, 2048, 768


def empty(*shape, dtype=torch.bfloat16):
    """Nothing touches its memory."""
    return torch.empty(shape, dtype=dtype)


def fp8(*shape, group=0):
    groups = shape[-1] // group if group else 1
    scales = empty(*shape[:-2], groups, shape[-2], dtype=torch.float32).mT
    return Fp8Tensor(empty(*shape, dtype=torch.uint8), scales, group, torch.bfloat16)


def experts(rows, gated, group=None):
    routes = Routes(full(EXPERTS), full(EXPERTS, rows), empty(rows, TOP, dtype=torch.float32))
    x = (rows, MOE_HIDDEN) if gated else (rows * TOP, MOE_INNER)
    weight = EXPERTS, 2 * MOE_INNER if gated else MOE_HIDDEN, x[1]
    if group is None:
        return empty(*x), empty(*weight), routes, gated
    return fp8(*x), fp8(*weight, group=group), routes, gated


@functools.cache
def calls():
    """For each operation, the arguments of the calls that the workers make."""
    requests = kernel_tables.make_requests(SLOTS, context=1024)
    entries = kernel_tables.make_entries([], [], size=ENTRIES)
    proposals = kernel_tables.empty_proposals(ENTRIES, MAX_TREE_NODES)
    trees = kernel_tables.empty_trees(ROWS, ENTRIES, MAX_TREE_NODES)
    batch = kernel_tables.empty_batch(entries.future_indices, ROWS, trees.ancestry[:, :, 1:])
    runs, paths = kernel_tables.empty_runs(ENTRIES), full(ENTRIES, MAX_RUN)
    lattice, guesses = kernel_tables.empty_lattice(8, 47), kernel_tables.empty_guesses(SLOTS)
    hidden, features, pool = empty(ROWS, HIDDEN), empty(ROWS, 5 * HIDDEN), (2, 64, KV_HEADS)
    floats = functools.partial(empty, dtype=torch.float32)
    logits, column, norms = floats(ROWS, VOCAB), full(ROWS), QKNorm(empty(DIM), empty(DIM), 1e-6)
    biases = Biases(full(SLOTS, MAX_LOGIT_BIAS), floats(SLOTS, MAX_LOGIT_BIAS), full(SLOTS))
    penalties = Penalties(full(SLOTS), *floats(3, SLOTS))

    def attention(rows=ROWS, dim=DIM, dtype=torch.bfloat16, window=0, causal=True):
        q, planes = empty(rows, HEADS, dim, dtype=dtype), empty(*pool, dim, dtype=dtype)
        return q, planes, batch, requests, window, causal

    def expansion(nodes, width, features):
        ancestry = empty(8, nodes, 17, dtype=torch.int8)
        frontier = Frontier(full(8, nodes), floats(8, nodes), ancestry, features)
        return lattice, frontier, full(8 * nodes, BRANCHES), floats(8 * nodes, BRANCHES), width

    return {
        "accept": [(requests, entries, trees, column, runs, paths, 0, column)],
        "apply_logit_bias": [(logits, requests, trees, biases)],
        "add_rms_norm": [
            (hidden, None, empty(HIDDEN), 1e-6),
            (SplitK(empty(ROWS, 2, HIDDEN)), hidden, empty(HIDDEN), 1e-6, True),
        ],
        "advance": [(requests, entries, runs)],
        "paged_attention": [
            *(attention(rows) for rows in (ROWS, 256, PREFILL_ROWS)),
            attention(dim=64, window=2048, causal=False),
            attention(dim=256),
            attention(dtype=torch.float32),
        ],
        "gumbel_topk": [
            (logits, requests, column, column, 1),
            (logits, requests, column, column, triton.next_power_of_2(MAX_LOGPROBS)),
            (empty(ROWS, VOCAB), requests, column, column, BRANCHES, full(VOCAB)),
        ],
        "combine": [(empty(ROWS, TOP, MOE_HIDDEN), torch.bfloat16, floats(ROWS, TOP), True)],
        "commit_kv": [(empty(LAYERS, *pool, DIM), requests, batch, runs, paths, 8)],
        "expand_frontier": [expansion(1, 8, empty(8, 1, HIDDEN)), expansion(16, 16, None)],
        "expert_linear": [experts(1, True), experts(PREFILL_ROWS, False), experts(128, True, 128)],
        "apply_bitmask": [(logits, trees, full(4, 2 + VOCAB // 32))],
        "merge_suffix": [(lattice, entries, guesses, 15)],
        "grow_trees": [(lattice, requests, entries, proposals, 15, BRANCHES, MAX_RUN)],
        "prepare_inputs": [
            (requests, batch, trees.starts, trees.chunk_lens, ROWS, given, 48)
            for given in (trees, None)
        ],
        "match_suffixes": [(requests, entries, guesses, 8, 512)],
        "gather_hidden": [(features, batch, trees, runs, paths, features)],
        "lossy_accept": [(logits, requests, trees, column, 0.5, 0.5)],
        "apply_penalties": [(logits, requests, entries, trees, penalties, full(8, VOCAB))],
        "gemm": [
            (empty(16, INNER), empty(HIDDEN, INNER), None, "parts"),
            (empty(ROWS, HIDDEN), empty((HEADS + 2 * KV_HEADS) * DIM, HIDDEN), None, "heads"),
            *((empty(rows, HIDDEN), empty(2 * INNER, HIDDEN), None, "gated") for rows in (1, 128)),
            (fp8(1, INNER), fp8(HIDDEN, INNER, group=128), empty(HIDDEN)),
            (fp8(PREFILL_ROWS, HIDDEN), fp8(2 * INNER, HIDDEN), None, "gated"),
            (fp8(PREFILL_ROWS, INNER), fp8(HIDDEN, INNER, group=128), None, "parts"),
        ],
        "quantize_rows": [(empty(ROWS, INNER),)],
        "rope_and_store": [
            (empty(ROWS, heads * DIM), empty(*pool, DIM), batch, floats(1024, DIM), norms)
            for heads in (HEADS + 2 * KV_HEADS, 2 * KV_HEADS)
        ],
        "route": [(empty(rows, EXPERTS), TOP, full(rows)) for rows in (1, PREFILL_ROWS)],
        "silu_mul": [(empty(ROWS, 2 * INNER),)],
        "validate_trees": [(requests, entries, proposals, trees, VOCAB, MAX_RUN)],
        "apply_top_k_top_p": [(logits, requests, column)],
    }


def pretend_card(monkeypatch, capability):
    """Returns a function that makes a CPU tensor tell launchers that it is on such a card."""

    class OnCard(torch.Tensor):
        # Launchers cache what they learn about a device, so each card has its own index.
        device, is_cuda = torch.device("cuda", capability), True

    card = SimpleNamespace(multi_processor_count=MULTIPROCESSORS[capability])
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: divmod(capability, 10))
    return lambda tensor: tensor.as_subclass(OnCard)


def compile_launch(function, target, args, kwargs):
    """What `JITFunction.run` does before it needs a driver."""
    backend = make_backend(target)
    bind = create_function_from_signature(function.signature, function.params, backend)
    options, *source = function._pack_args(backend, kwargs, *bind(*args, **kwargs))
    kernel = triton.compile(ASTSource(function, *source), target, vars(options))
    # This refuses arguments that would compile, but that a launch could not pass.
    make_launcher({}, kernel.src.signature, getattr(kernel.metadata, "tensordesc_meta", None))
    return kernel


@pytest.mark.parametrize("name", operations())
@pytest.mark.parametrize("capability", SHARED_KB, ids="sm{}".format)
def test_kernels_compile_within_shared_memory(monkeypatch, capability, name):
    target, kernels = GPUTarget("cuda", capability, 32), []

    def run(function, *args, grid, warmup, **kwargs):
        kernels.append(compile_launch(function, target, args, kwargs))

    monkeypatch.setattr(JITFunction, "run", run)
    for args in tree_map_only(torch.Tensor, pretend_card(monkeypatch, capability), calls()[name]):
        operations()[name].kernel(*args)
    assert kernels
    for kernel in kernels:
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_KB[capability] * 1024, kernel.name


def test_a_newer_card_with_little_shared_memory_gets_the_tiles_of_sm89(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (12, 0))
    assert not any(pdl_options(torch.device("cuda", 120)).values())


def test_every_operation_is_compared_with_its_reference():
    source = "".join(path.read_text() for path in Path(__file__).parent.rglob("test_*.py"))
    assert set(operations()) <= set(re.findall(r"\b(?:compare|call)\(\s*(\w+),", source))
