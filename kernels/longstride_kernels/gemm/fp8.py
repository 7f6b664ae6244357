"""FP8 (E4M3) matrices, and `quantize_rows`, which quantizes activations with a scale per token.

x         [..., hidden]
returns   an `Fp8Tensor` with values [..., hidden] and scales [..., 1]
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.operation import Operation
from longstride_kernels.pdl import pdl_launch_and_wait, pdl_options

E4M3 = torch.float8_e4m3fn
_FP8_MAX = tl.constexpr(448.0)
_MIN_AMAX = tl.constexpr(1e-20)  # Gives a row of zeros a usable scale.


class Fp8Tensor(NamedTuple):
    """An FP8 matrix, or a stack of them. Each row has a scale for each group of its columns."""

    values: Tensor  # [..., rows, columns] uint8, the bits of E4M3 numbers
    scales: Tensor  # [..., rows, num_groups] float32; dequantizing multiplies by them
    group: int = 0  # columns that share a scale: 32, 64 or 128, or 0 for the whole row
    dtype: torch.dtype = torch.float32  # before quantizing; a GEMM of these activations returns it

    @property
    def shape(self) -> torch.Size:
        return self.values.shape


Matrix = Tensor | Fp8Tensor


def index_matrix(matrix: Matrix, index: Any) -> Matrix:
    """Index the first dimension, scales included: a matrix's rows, or a stack's matrices."""
    if isinstance(matrix, Tensor):
        return matrix[index]
    return matrix._replace(values=matrix.values[index], scales=matrix.scales[index])


def raw_values(matrix: Matrix) -> Tensor:
    """Return the tensor that stores a matrix's elements, without any scales."""
    return matrix if isinstance(matrix, Tensor) else matrix.values


def group_size(matrix: Matrix) -> int:
    """Return the number of columns that share a scale, or 0 unless the matrix is block-scaled."""
    return 0 if isinstance(matrix, Tensor) else matrix.group


def as_fp8_if_supported(values: Tensor) -> Tensor:
    """View bytes as E4M3 on Ada and later. On older cards, kernels encode and decode the bytes."""
    has_fp8 = values.is_cuda and torch.cuda.get_device_capability(values.device) >= (8, 9)
    return values.view(E4M3) if has_fp8 else values


def dequantize(matrix: Matrix) -> Tensor:
    """Convert an FP8 matrix to float32. A plain tensor is returned as it is."""
    if isinstance(matrix, Tensor):
        return matrix
    values, scales, group, _ = matrix
    if group:
        scales = scales.repeat_interleave(group, -1)[..., : values.shape[-1]]
    return values.view(E4M3).float() * scales


def quantize(x: Tensor, group: int = 0) -> Fp8Tensor:
    """Round `x` [..., columns] to FP8, scaling each group's largest magnitude to E4M3's largest."""
    num_cols = x.shape[-1]
    group_cols = group or num_cols
    groups = F.pad(x.float(), (0, -num_cols % group_cols)).unflatten(-1, (-1, group_cols))
    amax = groups.abs().amax(-1, keepdim=True).clamp(min=_MIN_AMAX.value)
    fp8_max = torch.full_like(amax, _FP8_MAX.value)
    values = (groups * (fp8_max / amax)).flatten(-2)[..., :num_cols].to(E4M3).contiguous()
    return Fp8Tensor(values.view(torch.uint8), (amax / fp8_max)[..., 0], group, x.dtype)


@triton.jit
def _encode_e4m3(x):
    """Round float32 to E4M3's bits in integer arithmetic, since Ampere has no such instruction."""
    magnitude = tl.abs(x)
    bits = magnitude.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    # Float32's step at 2**14 is that of E4M3's subnormals, so the addition does the rounding.
    subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 15
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 128
    return (tl.where(magnitude < 0.015625, subnormal, normal) | sign).to(tl.uint8)


@triton.jit
def decode_e4m3(bits):
    """Convert E4M3's bits to float16 by shifts alone. The results are 256 times too small."""
    bits16 = bits.to(tl.uint16)
    return (((bits16 & 127) << 7) | ((bits16 & 128) << 8)).to(tl.float16, bitcast=True)


@triton.jit
def store_fp8_row(out_ptrs, scale_ptr, x, mask):
    """Quantize a float32 row, which must be 0 outside `mask`, and store its values and scale."""
    # NaN counts as infinite. The maximum would skip it, and the row could come out finite.
    amax = tl.maximum(tl.max(tl.where(x == x, tl.abs(x), float("inf"))), _MIN_AMAX)
    scaled = x * tl.div_rn(_FP8_MAX, amax)
    values = _encode_e4m3(scaled) if out_ptrs.dtype.element_ty == tl.uint8 else scaled
    tl.store(out_ptrs, values, mask=mask)
    tl.store(scale_ptr, tl.div_rn(amax, _FP8_MAX))


@triton.jit
def _quantize_rows_kernel(
    x_ptr, out_ptr, scales_ptr,
    HIDDEN: tl.constexpr, BLOCK_SIZE: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    pdl_launch_and_wait(USE_PDL)
    row, cols = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_SIZE)
    x = tl.load(x_ptr + row * HIDDEN + cols, cols < HIDDEN, other=0).to(tl.float32)
    store_fp8_row(out_ptr + row * HIDDEN + cols, scales_ptr + row, x, cols < HIDDEN)


def empty_fp8_like(x: Tensor) -> Fp8Tensor:
    """Allocate an FP8 matrix in the shape of `x`, with one scale for each row."""
    scales = x.new_empty(*x.shape[:-1], 1, dtype=torch.float32)
    return Fp8Tensor(x.new_empty(x.shape, dtype=torch.uint8), scales, 0, x.dtype)


def _launch(x: Tensor) -> Fp8Tensor:
    hidden, out = x.shape[-1], empty_fp8_like(x)
    block_size = triton.next_power_of_2(hidden)
    _quantize_rows_kernel[(out.scales.numel(),)](
        x.contiguous(), as_fp8_if_supported(out.values), out.scales,
        HIDDEN=hidden, BLOCK_SIZE=block_size,
        num_warps=min(max(block_size // 256, 1), 16), **pdl_options(x.device),
    )  # fmt: skip
    return out


quantize_rows = Operation(_launch, quantize)


def quantize_activations(x: Tensor) -> Matrix:
    """Prepare `x` [..., hidden] for a GEMM with FP8 weights. A CPU gains nothing, and skips it."""
    return quantize_rows(x) if x.is_cuda else x
