"""`add_rms_norm` returns (RMSNorm(x + residual), x + residual), both [..., hidden].

x               [..., hidden], or a `SplitK` of that if there is a residual
residual        [..., hidden] contiguous, or None
weight          [hidden]
to_fp8          quantizes the first result, exactly as `quantize_rows` would
zero_centered   multiplies by 1 + weight, as `rms_norm` describes
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.elementwise.combine import (
    GemmOutput,
    load_split_k,
    reduce_split_k,
    unpack_split_k,
)
from longstride_kernels.gemm.fp8 import Matrix, empty_fp8_like, quantize, store_fp8_row
from longstride_kernels.gemm.tile import values_and_scales
from longstride_kernels.operation import Operation
from longstride_kernels.pdl import pdl_launch_and_wait, pdl_options


def rms_norm(x: Tensor, weight: Tensor, eps: float, zero_centered: bool = False) -> Tensor:
    """Normalize the last dimension of `x`, round to its dtype, and then multiply by `weight`.

    A `zero_centered` norm multiplies by 1 + `weight` in float32 instead, and rounds after that.
    """
    if not zero_centered:
        return torch.rms_norm(x, x.shape[-1:], None, eps) * weight
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return rms_norm(wide, 1 + weight.type_as(wide), eps).type_as(x)


def _reference(
    x: GemmOutput, residual: Tensor | None, weight: Tensor, eps: float, to_fp8: bool = False,
    zero_centered: bool = False,
) -> tuple[Matrix, Tensor]:  # fmt: skip
    new_residual = reduce_split_k(x) if residual is None else reduce_split_k(x) + residual
    out = rms_norm(new_residual, weight, eps, zero_centered)
    return quantize(out) if to_fp8 else out, new_residual


@triton.jit
def add_and_normalize(
    x, residual_ptr, new_residual_ptr, offsets, mask, weight, eps,
    HIDDEN: tl.constexpr, ZERO_CENTERED: tl.constexpr,
):  # fmt: skip
    """Return RMSNorm(x + residual) of one float32 row, and store the sum if there is a residual."""
    dtype = new_residual_ptr.dtype.element_ty
    if residual_ptr is not None:
        residual = tl.load(residual_ptr + offsets, mask=mask, other=0).to(tl.float32)
        new_residual = (x + residual).to(dtype)
        tl.store(new_residual_ptr + offsets, new_residual, mask=mask)
        x = new_residual.to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x) / HIDDEN + eps)
    return x * (1 + weight) if ZERO_CENTERED else x.to(dtype).to(tl.float32) * weight


@triton.jit
def store_row(out_ptr, out_scales_ptr, row, offsets, mask, out):
    """Store one row, and quantize it if the matrix has scales."""
    if out_scales_ptr is None:
        tl.store(out_ptr + offsets, out, mask=mask)
    else:
        store_fp8_row(out_ptr + offsets, out_scales_ptr + row, out.to(tl.float32), mask)


@triton.jit
def _add_rms_norm_kernel(
    x_ptr, residual_ptr, weight_ptr, out_ptr, out_scales_ptr, new_residual_ptr, eps,
    SPLIT_K: tl.constexpr, HIDDEN: tl.constexpr, ZERO_CENTERED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    row, cols = tl.program_id(0), tl.arange(0, BLOCK_SIZE)
    mask, offsets = cols < HIDDEN, row * HIDDEN + cols
    weight = tl.load(weight_ptr + cols, mask=mask, other=0).to(tl.float32)
    pdl_launch_and_wait(USE_PDL)
    x = load_split_k(x_ptr, row, cols, mask, SPLIT_K, HIDDEN)
    out = add_and_normalize(
        x, residual_ptr, new_residual_ptr, offsets, mask, weight, eps, HIDDEN, ZERO_CENTERED
    )
    store_row(out_ptr, out_scales_ptr, row, offsets, mask, out.to(x_ptr.dtype.element_ty))


def _launch(
    x: GemmOutput, residual: Tensor | None, weight: Tensor, eps: float, to_fp8: bool = False,
    zero_centered: bool = False,
) -> tuple[Matrix, Tensor]:  # fmt: skip
    values, split_k = unpack_split_k(x)
    new_residual = values if residual is None else values.new_empty(residual.shape)
    out = empty_fp8_like(new_residual) if to_fp8 else torch.empty_like(new_residual)
    hidden = len(weight)
    block_size = triton.next_power_of_2(hidden)
    _add_rms_norm_kernel[(new_residual.numel() // hidden,)](
        values, residual, weight, *values_and_scales(out), new_residual, eps,
        SPLIT_K=split_k, HIDDEN=hidden, ZERO_CENTERED=zero_centered, BLOCK_SIZE=block_size,
        num_warps=min(max(block_size // 256, 1), 16), **pdl_options(new_residual.device),
    )  # fmt: skip
    return out, new_residual


add_rms_norm = Operation(_launch, _reference)
