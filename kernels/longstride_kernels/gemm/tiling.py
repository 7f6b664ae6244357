"""How a matrix product is cut into tiles. The rules come from timing whole layers on an H200."""

import math
from typing import Any, NamedTuple

import triton

from longstride_kernels.gemm.fp8 import Matrix, group_of, raw_values
from longstride_kernels.pdl import pdl_options

MULTIPROCESSORS = 132  # Hopper's
MAX_SPLITS = 4
_STAGE = 256  # bytes of a line in one stage of the pipeline, if there is room


class Tiling(NamedTuple):
    rows: int
    lines: int  # of the weight
    splits: int = 1  # along the depth

    def grid(self, rows: int, lines: int) -> tuple[int, int, int]:
        return triton.cdiv(rows, self.rows), triton.cdiv(lines, self.lines), self.splits

    def programs(self, rows: int, lines: int) -> int:
        return math.prod(self.grid(rows, lines))


def row_block(rows: int) -> int:
    return min(max(triton.next_power_of_2(rows), 16), 128)


def split_tiling(rows: int, lines: int, line_bytes: int) -> Tiling:
    """One program on each multiprocessor, as nearly as splitting the depth allows."""
    tiling = Tiling(row_block(rows), 64)
    share = tiling.programs(rows, lines) / MULTIPROCESSORS
    if rows > 128 or 0.5 < share < 0.7:
        tiling = tiling._replace(lines=128)
    elif share * MAX_SPLITS <= 1:
        tiling = tiling._replace(rows=min(tiling.rows, 64))
    fitting = MULTIPROCESSORS // tiling.programs(rows, lines)
    if not fitting:
        return whole_tiling(rows, lines)
    stages = triton.cdiv(line_bytes, _STAGE)
    each = max(triton.cdiv(stages, min(fitting, MAX_SPLITS)), 2)
    return tiling._replace(splits=triton.cdiv(stages, each))


def whole_tiling(rows: int, lines: int, wide: bool = False) -> Tiling:
    """The smallest tiles that all run at once: a second wave would leave the memory half idle.

    `wide` allows more than 128 lines.
    """
    block = row_block(rows)
    choices = [(64, 3 if block < 128 else 1), (128, 1), (192, wide), (128, 2)]
    for size, resident in choices:
        if Tiling(block, size).programs(rows, lines) <= resident * MULTIPROCESSORS:
            return Tiling(block, size)
    return Tiling(block, 256 if wide else 64 if block < 64 else 128)


def pipeline(weight: Matrix, tiling: Tiling, programs: int) -> dict[str, Any]:
    """Launch options. The programs on a multiprocessor share its memory and its registers."""
    values, (rows, lines, splits) = raw_values(weight), tiling
    group = group_of(weight)
    options = pdl_options(values.device)
    sums = rows * lines * (2 if group else 1)
    most = 3 if sums <= 64 * 64 else 2 if sums <= 128 * 128 else 1
    resident = min(triton.cdiv(programs, MULTIPROCESSORS), most)
    room = (222 // resident if options["USE_PDL"] else 64) * 1024 // (rows + lines)
    span = _STAGE if room >= (3 if rows < 128 else 4) * _STAGE else _STAGE // 2
    depth = triton.cdiv(values.shape[-1], splits)
    columns = min(span // values.element_size(), max(triton.next_power_of_2(depth), 32))
    return options | {
        "BLOCK_M": rows,
        "BLOCK_K": columns,
        "num_stages": max(min(room // span, 6 if group else 8, triton.cdiv(depth, columns)), 3),
        "num_warps": 8 if rows * lines > 64 * 192 else 4,
    }
