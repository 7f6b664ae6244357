"""Matrix products on a CPU, with each weight rearranged once into the form that its library reads.

A plain product of eight rows takes about four times as long. The rearranged copy is kept beside the
weight, and is made again if the weight is written to.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

Product = Callable[[Tensor], Tensor]

_SMALLEST = 2**16  # numbers in a weight that is worth it
_HALF_STEP = 2**-25  # the most that float16 rounds away from a tiny 16-bit weight
_products: WeakTensorKeyDictionary = WeakTensorKeyDictionary()


def prepacked(x: Tensor, weight: Tensor) -> Product | None:
    """`x -> x @ weight.T` for a frozen parameter on a CPU, where that is faster."""
    frozen = isinstance(weight, nn.Parameter) and not (weight.requires_grad or x.requires_grad)
    if not (frozen and weight.is_cpu and weight.numel() >= _SMALLEST):
        return None
    version, product = _products.get(weight, (None, None))
    if version != weight._version:
        product = _pack(weight)
        _products[weight] = weight._version, product
    return product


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
