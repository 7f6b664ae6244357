"""silu(gate) * up, from the fused gate and up projection."""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.operation import Operation
from longstride_kernels.pdl import follow, pdl_options


def _reference(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate) * up


@triton.jit
def _silu_mul(gate_up, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr, USE_PDL: tl.constexpr):
    follow(USE_PDL)
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    gate = tl.load(gate_up + row * 2 * WIDTH + column, inside).to(tl.float32)
    up = tl.load(gate_up + row * 2 * WIDTH + WIDTH + column, inside).to(tl.float32)
    tl.store(out + row * WIDTH + column, gate * tl.sigmoid(gate) * up, inside)


def _launch(gate_up: Tensor) -> Tensor:
    width, block = gate_up.shape[-1] // 2, 1024
    out = gate_up.new_empty(*gate_up.shape[:-1], width)
    _silu_mul[(out.numel() // width, triton.cdiv(width, block))](
        gate_up, out, width, block, **pdl_options(out.device)
    )
    return out


silu_mul = Operation(_launch, _reference)
