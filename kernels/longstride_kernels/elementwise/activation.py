"""`silu_mul` computes silu(gate) * up from the output of a fused gate and up projection.

gate_up   [..., 2 * intermediate] contiguous; the gate, then up
returns   [..., intermediate]
"""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from longstride_kernels.operation import Operation
from longstride_kernels.pdl import pdl_launch_and_wait, pdl_options


def _reference(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate) * up


@triton.jit
def _silu_mul_kernel(
    gate_up_ptr, out_ptr, NUM_COLS: tl.constexpr, BLOCK_SIZE: tl.constexpr, USE_PDL: tl.constexpr
):
    pdl_launch_and_wait(USE_PDL)
    row = tl.program_id(0).to(tl.int64)
    cols = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = cols < NUM_COLS
    gate = tl.load(gate_up_ptr + row * 2 * NUM_COLS + cols, mask=mask).to(tl.float32)
    up = tl.load(gate_up_ptr + row * 2 * NUM_COLS + NUM_COLS + cols, mask=mask).to(tl.float32)
    tl.store(out_ptr + row * NUM_COLS + cols, gate * tl.sigmoid(gate) * up, mask=mask)


def _launch(gate_up: Tensor) -> Tensor:
    num_cols, block_size = gate_up.shape[-1] // 2, 1024
    out = gate_up.new_empty(*gate_up.shape[:-1], num_cols)
    _silu_mul_kernel[(out.numel() // num_cols, triton.cdiv(num_cols, block_size))](
        gate_up, out, NUM_COLS=num_cols, BLOCK_SIZE=block_size, **pdl_options(out.device)
    )
    return out


silu_mul = Operation(_launch, _reference)
