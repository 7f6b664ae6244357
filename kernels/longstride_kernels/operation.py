"""Pairs a Triton kernel with its torch reference, and picks between them."""

from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
R = TypeVar("R")
# A cache that lasts for one forward pass. The torch references keep in it what every layer would
# otherwise compute again, such as attention masks. The kernels ignore it.
PassCache = dict[object, Any]


class Operation(Generic[P, R]):
    """Runs the kernel on a GPU, and the reference on a CPU or wherever gradients are enabled.

    The first argument, a tensor or a table of tensors, gives the device.
    """

    def __init__(self, kernel: Callable[P, R], reference: Callable[P, R]) -> None:
        self.kernel, self.reference = kernel, reference

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        first: Any = args[0]
        on_gpu = (first[0] if isinstance(first, tuple) else first).is_cuda
        function = self.kernel if on_gpu and not torch.is_grad_enabled() else self.reference
        return function(*args, **kwargs)
