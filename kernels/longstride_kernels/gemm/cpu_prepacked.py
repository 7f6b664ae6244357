"""Matrix products on a CPU, with each weight packed once into the layout of FBGEMM or oneDNN.

Without packing, a product of eight rows takes about four times as long. The packed copy lives as
long as its weight, and is made again if the weight is written to.
"""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from longstride_kernels.gemm.fp8 import Fp8Tensor, Matrix, dequantize, index_matrix, raw_values

PackedLinear = Callable[[Tensor], Tensor]  # [..., in_features] -> [..., out_features]

_MIN_NUMEL = 2**16  # A smaller weight is not worth packing.
_MAX_FP16_ERROR = 2**-25  # The most that float16 rounds away from a tiny 16-bit weight.
# A weight's values -> (the tensor's version when it was packed, a function for each matrix in it).
_cache: WeakTensorKeyDictionary = WeakTensorKeyDictionary()


def prepacked_linear(x: Tensor, weight: Matrix, expert: int = 0) -> PackedLinear | None:
    """Return a function that computes `x @ weight.T`, or None where packing does not apply.

    `weight` must be a frozen parameter on a CPU. It is [out_features, in_features], or a stack of
    those that `expert` indexes. A stack is packed whole at its first use, before any request.
    """
    values, is_fp8 = raw_values(weight), isinstance(weight, Fp8Tensor)
    is_frozen = isinstance(values, nn.Parameter) and not (values.requires_grad or x.requires_grad)
    if not (is_frozen and values.is_cpu and (is_fp8 or values.shape[-2:].numel() >= _MIN_NUMEL)):
        return None
    version, linears = _cache.get(values, (None, None))
    if version != values._version:
        matrices = [weight]
        if values.dim() > 2:
            matrices = [index_matrix(weight, index) for index in range(len(values))]
        linears = [
            _pack_fp8(matrix, x.dtype) if isinstance(matrix, Fp8Tensor) else _pack(matrix)
            for matrix in matrices
        ]
        _cache[values] = values._version, linears
    return linears[expert]


def _pack_fp8(weight: Fp8Tensor, dtype: torch.dtype) -> PackedLinear:
    """Pack an FP8 weight as float16, which rounds 128 times finer and is as fast as any 16 bits."""
    dequantized = dequantize(weight)
    packed = _pack(dequantized.half().to(dtype)) if dequantized.numel() >= _MIN_NUMEL else None
    return packed or functools.partial(F.linear, weight=dequantized.to(dtype))


def _pack(weight: Tensor) -> PackedLinear | None:
    if weight.dtype == torch.float32:
        # A 16-bit checkpoint loses nothing in FBGEMM, which reads float16 and computes in float32.
        has_fbgemm = "fbgemm" in torch.backends.quantized.supported_engines
        if has_fbgemm and (weight.half().float() - weight).abs().max() <= _MAX_FP16_ERROR:
            packed = torch.ops.quantized.linear_prepack_fp16(weight, None)
            return lambda x: torch.ops.quantized.linear_dynamic_fp16(x, packed)
    if not torch.backends.mkldnn.is_available():
        return None
    onednn = torch.ops.mkldnn
    if weight.dtype == torch.float32 or (
        weight.dtype == torch.bfloat16 and onednn._is_mkldnn_bf16_supported()
    ):
        reordered = onednn._reorder_linear_weight(weight, 16)
        return lambda x: onednn._linear_pointwise(x, reordered, None, "none", [], "")
    return None
