"""FP8 (E4M3) matrices, and the rounding of activations to FP8 with one scale for each row."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.operation import Operation
from longstride_kernels.pdl import follow, pdl_options

E4M3 = torch.float8_e4m3fn
_LARGEST = tl.constexpr(448.0)
_FLOOR = tl.constexpr(1e-20)  # under a row's peak, so that a row of zeros has a scale


class Fp8Tensor(NamedTuple):
    """A matrix, or a stack of them: each value times the scale of its line and group of columns."""

    values: Tensor  # [..., lines, depth] uint8, the bits of E4M3 numbers
    scales: Tensor  # [..., lines, groups] float32
    group: int = 0  # columns that share a scale: 32, 64, 128, or 0 for a whole line
    dtype: torch.dtype = torch.float32  # that it was rounded from, and that products with it have

    @property
    def shape(self) -> torch.Size:
        return self.values.shape


Matrix = Tensor | Fp8Tensor


def index_matrix(matrix: Matrix, index: Any) -> Matrix:
    """Indexes the first dimension: lines, or the matrices of a stack."""
    if isinstance(matrix, Tensor):
        return matrix[index]
    return matrix._replace(values=matrix.values[index], scales=matrix.scales[index])


def raw_values(matrix: Matrix) -> Tensor:
    return matrix if isinstance(matrix, Tensor) else matrix.values


def group_of(matrix: Matrix) -> int:
    return 0 if isinstance(matrix, Tensor) else matrix.group


def native(values: Tensor) -> Tensor:
    """Before Ada there is no FP8 type, so a kernel gets bytes to encode or decode."""
    able = values.is_cuda and torch.cuda.get_device_capability(values.device) >= (8, 9)
    return values.view(E4M3) if able else values


def dequantize(matrix: Matrix) -> Tensor:
    """FP8 becomes float32. A plain tensor stays as it is."""
    if isinstance(matrix, Tensor):
        return matrix
    values, scales, group, _ = matrix
    if group:
        scales = scales.repeat_interleave(group, -1)[..., : values.shape[-1]]
    return values.view(E4M3).float() * scales


def quantize(x: Tensor, group: int = 0) -> Fp8Tensor:
    """Scales each group's largest number to E4M3's, and rounds to the nearest."""
    depth, width = x.shape[-1], group or x.shape[-1]
    groups = F.pad(x.float(), (0, -depth % width)).unflatten(-1, (-1, width))
    peaks = groups.abs().amax(-1, keepdim=True).clamp(min=_FLOOR.value)
    largest = torch.full_like(peaks, _LARGEST.value)
    values = (groups * (largest / peaks)).flatten(-2)[..., :depth].to(E4M3).contiguous()
    return Fp8Tensor(values.view(torch.uint8), (peaks / largest)[..., 0], group, x.dtype)


@triton.jit
def _encode(value):
    """E4M3's bits, in integer arithmetic because Ampere has no instruction for it."""
    size = tl.abs(value)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    # Float32's step at 2**14 is that of E4M3's subnormals, so the addition does the rounding.
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15
    sign = (value.to(tl.int32, bitcast=True) >> 24) & 128
    return (tl.where(size < 0.015625, subnormal, normal) | sign).to(tl.uint8)


@triton.jit
def decode(bits):
    """Float16 numbers that are 256 times too small."""
    wide = bits.to(tl.uint16)
    return (((wide & 127) << 7) | ((wide & 128) << 8)).to(tl.float16, bitcast=True)


@triton.jit
def store_rounded(cells, scale, row, inside):
    """`row` is float32, and zero where it is not `inside`."""
    # A maximum would skip NaN, and the row must stay spoilt.
    peak = tl.maximum(tl.max(tl.where(row == row, tl.abs(row), float("inf"))), _FLOOR)
    scaled = row * tl.div_rn(_LARGEST, peak)
    tl.store(cells, _encode(scaled) if cells.dtype.element_ty == tl.uint8 else scaled, inside)
    tl.store(scale, tl.div_rn(peak, _LARGEST))


@triton.jit
def _quantise(x, values, scales, WIDTH: tl.constexpr, BLOCK: tl.constexpr, USE_PDL: tl.constexpr):
    follow(USE_PDL)
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    value = tl.load(x + row * WIDTH + column, column < WIDTH, other=0).to(tl.float32)
    store_rounded(values + row * WIDTH + column, scales + row, value, column < WIDTH)


def empty_rows(like: Tensor) -> Fp8Tensor:
    scales = like.new_empty(*like.shape[:-1], 1, dtype=torch.float32)
    return Fp8Tensor(like.new_empty(like.shape, dtype=torch.uint8), scales, 0, like.dtype)


def _launch(x: Tensor) -> Fp8Tensor:
    width, block, out = x.shape[-1], triton.next_power_of_2(x.shape[-1]), empty_rows(x)
    _quantise[(out.scales.numel(),)](
        x.contiguous(), native(out.values), out.scales, width, block,
        num_warps=min(max(block // 256, 1), 16), **pdl_options(x.device),
    )  # fmt: skip
    return out


quantize_rows = Operation(_launch, quantize)


def quantize_activations(x: Tensor) -> Matrix:
    """The input of a product with FP8 weights. A CPU would gain nothing from rounding it."""
    return quantize_rows(x) if x.is_cuda else x
