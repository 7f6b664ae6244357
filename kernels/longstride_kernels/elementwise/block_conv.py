"""DFlash2's convolutions, which mix each row of a block with the rows before it in that block.

Row t becomes the sum over taps s of `(base[s, channel] + dynamic[t, s, group]) * x[t - s]`, with
zeros before the block. A sublayer has one convolution on its input and one on its output. Each is
fused with the work beside it:

    convolve_input          returns conv(x), quantized as `quantize_rows` would if `to_fp8`
    convolve_add_rms_norm   returns (RMSNorm(conv(x) + residual), conv(x) + residual)

    x          [..., hidden] whole blocks, one after another; an output may be a `SplitK` of that
    residual   [..., hidden] contiguous
    weight     [hidden] the norm's
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.elementwise.combine import (
    GemmOutput,
    load_split_k,
    reduce_split_k,
    unpack_split_k,
)
from longstride_kernels.elementwise.norm import add_and_normalize, add_rms_norm, store_row
from longstride_kernels.gemm.fp8 import Matrix, empty_fp8_like, quantize
from longstride_kernels.gemm.tile import values_and_scales
from longstride_kernels.operation import Operation
from longstride_kernels.pdl import pdl_launch_and_wait, pdl_options

_INPUT, _OUTPUT = 0, 1  # The halves of the coefficients.


class ConvCoefficients(NamedTuple):
    """The coefficients of a sublayer's two convolutions: its input's, then its output's."""

    base: Tensor  # [2, taps, hidden]
    dynamic: GemmOutput  # [..., 2 * taps * groups] for each row; adjacent channels share a group
    block_size: int  # rows in a block


def _convolve(x: Tensor, coefficients: ConvCoefficients, half: int) -> Tensor:
    base, dynamic, block_size = coefficients
    taps, dynamic = base.shape[1], reduce_split_k(dynamic)
    groups = dynamic.shape[-1] // (2 * taps)
    blocks = x.reshape(-1, block_size, groups, x.shape[-1] // groups)
    bases = base[half].view(taps, groups, -1).unbind()
    dynamics = dynamic.reshape(-1, block_size, 2, taps, groups, 1)[:, :, half].unbind(2)
    out = (bases[0] + dynamics[0]) * blocks
    for tap in range(1, min(taps, block_size)):
        earlier = F.pad(blocks, (0, 0, 0, 0, tap, -tap))
        out = out + (bases[tap] + dynamics[tap]) * earlier
    return out.view(x.shape)


def _input_reference(x: Tensor, coefficients: ConvCoefficients, to_fp8: bool) -> Matrix:
    out = _convolve(x, coefficients, _INPUT)
    return quantize(out) if to_fp8 else out


def _output_reference(
    x: GemmOutput, coefficients: ConvCoefficients, residual: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    convolved = _convolve(reduce_split_k(x), coefficients, _OUTPUT)
    normed, new_residual = add_rms_norm.reference(convolved, residual, weight, eps)
    assert isinstance(normed, Tensor)
    return normed, new_residual


@triton.jit
def _block_conv_kernel(
    x_ptr, base_ptr, dynamic_ptr, residual_ptr, weight_ptr, out_ptr, out_scales_ptr,
    new_residual_ptr, eps,
    HALF: tl.constexpr, TAPS: tl.constexpr, ROWS_PER_BLOCK: tl.constexpr, HIDDEN: tl.constexpr,
    GROUPS: tl.constexpr, SPLIT_K: tl.constexpr, DYNAMIC_SPLIT_K: tl.constexpr,
    PADDED_GROUPS: tl.constexpr, PADDED_GROUP_SIZE: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Each program computes one row, as [groups, channels of a group]."""
    GROUP_SIZE: tl.constexpr = HIDDEN // GROUPS
    row = tl.program_id(0).to(tl.int64)
    groups, channels = (
        tl.arange(0, PADDED_GROUPS)[:, None],
        tl.arange(0, PADDED_GROUP_SIZE)[None, :],
    )
    cols, mask = groups * GROUP_SIZE + channels, (groups < GROUPS) & (channels < GROUP_SIZE)
    # Weights are read before the wait, since they are the only operands that L2 does not hold.
    bases = ()
    for tap in tl.static_range(TAPS):
        base = tl.load(base_ptr + (HALF * TAPS + tap) * HIDDEN + cols, mask=mask, other=0)
        bases = bases + (base,)  # type: ignore[assignment]  # noqa: RUF005
    if weight_ptr is not None:
        weight = tl.load(weight_ptr + cols, mask=mask, other=0).to(tl.float32)
    pdl_launch_and_wait(USE_PDL)

    out = tl.zeros([PADDED_GROUPS, PADDED_GROUP_SIZE], tl.float32)
    for tap in tl.static_range(TAPS):
        dynamic = load_split_k(
            dynamic_ptr, row, (HALF * TAPS + tap) * GROUPS + groups, groups < GROUPS,
            DYNAMIC_SPLIT_K, 2 * TAPS * GROUPS,
        )  # fmt: skip
        is_in_block = mask & (row % ROWS_PER_BLOCK >= tap)
        x = load_split_k(x_ptr, row - tap, cols, is_in_block, SPLIT_K, HIDDEN)
        out += (bases[tap].to(tl.float32) + dynamic) * x

    offsets = row * HIDDEN + cols
    if residual_ptr is not None:
        out = add_and_normalize(
            out, residual_ptr, new_residual_ptr, offsets, mask, weight, eps, HIDDEN, False
        )
    store_row(out_ptr, out_scales_ptr, row, offsets, mask, out.to(x_ptr.dtype.element_ty))


def _launch(x: GemmOutput, coefficients: ConvCoefficients, out: Matrix, **fused: Any) -> None:
    """`fused` holds the kernel's arguments that differ between the two convolutions."""
    values, split_k = unpack_split_k(x)
    dynamic, dynamic_split_k = unpack_split_k(coefficients.dynamic)
    _, taps, hidden = coefficients.base.shape
    groups = dynamic.shape[-1] // (2 * taps)
    padded_groups, padded_size = map(triton.next_power_of_2, (groups, hidden // groups))
    out_values, out_scales = values_and_scales(out)
    _block_conv_kernel[(out_values.numel() // hidden,)](
        values, coefficients.base, dynamic, out_ptr=out_values, out_scales_ptr=out_scales, **fused,
        TAPS=taps, ROWS_PER_BLOCK=coefficients.block_size, HIDDEN=hidden, GROUPS=groups,
        SPLIT_K=split_k, DYNAMIC_SPLIT_K=dynamic_split_k,
        PADDED_GROUPS=padded_groups, PADDED_GROUP_SIZE=padded_size,
        num_warps=min(max(padded_groups * padded_size // 256, 1), 16), **pdl_options(values.device),
    )  # fmt: skip


def _launch_input(x: Tensor, coefficients: ConvCoefficients, to_fp8: bool) -> Matrix:
    out = empty_fp8_like(x) if to_fp8 else x.new_empty(x.shape)
    no_norm = dict.fromkeys(["residual_ptr", "weight_ptr", "new_residual_ptr", "eps"])
    _launch(x, coefficients, out, HALF=_INPUT, **no_norm)
    return out


def _launch_output(
    x: GemmOutput, coefficients: ConvCoefficients, residual: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    out, new_residual = torch.empty_like(residual), torch.empty_like(residual)
    _launch(
        x, coefficients, out, HALF=_OUTPUT,
        residual_ptr=residual, weight_ptr=weight, new_residual_ptr=new_residual, eps=eps,
    )  # fmt: skip
    return out, new_residual


convolve_input = Operation(_launch_input, _input_reference)
convolve_add_rms_norm = Operation(_launch_output, _output_reference)
