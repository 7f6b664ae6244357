"""Matrix products on a CPU, with each weight rearranged once into the form that its library reads.

A plain product of eight rows takes about four times as long. The rearranged copy is kept beside the
weight, and is made again if the weight is written to.
"""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from longstride_kernels.gemm.fp8 import Fp8Tensor, Matrix, dequantize, index_matrix, raw_values

Product = Callable[[Tensor], Tensor]

_SMALLEST = 2**16  # numbers in a weight that is worth it
_HALF_STEP = 2**-25  # the most that float16 rounds away from a tiny 16-bit weight
_products: WeakTensorKeyDictionary = WeakTensorKeyDictionary()


def prepacked(x: Tensor, weight: Matrix, expert: int = 0) -> Product | None:
    """`x -> x @ weight.T` for a frozen parameter on a CPU, where that is faster.

    A stack of experts is packed whole at its first use, which is before any request.
    """
    held, fp8 = raw_values(weight), isinstance(weight, Fp8Tensor)
    frozen = isinstance(held, nn.Parameter) and not (held.requires_grad or x.requires_grad)
    if not (frozen and held.is_cpu and (fp8 or held.shape[-2:].numel() >= _SMALLEST)):
        return None
    version, products = _products.get(held, (None, None))
    if version != held._version:
        matrices = (
            [weight] if held.dim() == 2 else [index_matrix(weight, i) for i in range(len(held))]
        )
        products = [
            _pack_fp8(m, x.dtype) if isinstance(m, Fp8Tensor) else _pack(m) for m in matrices
        ]
        _products[held] = held._version, products
    return products[expert]


def _pack_fp8(weight: Fp8Tensor, dtype: torch.dtype) -> Product:
    """Rounding to float16 is 128 times finer than FP8's, and makes it as fast as 16-bit weights."""
    wide = dequantize(weight)
    product = _pack(wide.half().to(dtype)) if wide.numel() >= _SMALLEST else None
    return product or functools.partial(F.linear, weight=wide.to(dtype))


def _pack(weight: Tensor) -> Product | None:
    if weight.dtype == torch.float32:
        # A 16-bit checkpoint loses nothing in FBGEMM, which reads float16 and computes in float32.
        fbgemm = "fbgemm" in torch.backends.quantized.supported_engines
        if fbgemm and (weight.half().float() - weight).abs().max() <= _HALF_STEP:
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
