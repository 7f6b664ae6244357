"""Runs kernels in Triton's interpreter, in a process of their own.

Triton chooses between compiling and interpreting when a kernel is defined, so this module must not
import it before `start` has run.
"""

import io
import os

import numpy as np
import torch
from torch.utils._pytree import tree_leaves


def dump(value):
    """Serialize `value`. Unlike `Tensor.to`, this keeps strides, offsets and shared storage."""
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def load(data, device="cpu"):
    return torch.load(io.BytesIO(data), map_location=device, weights_only=False)


def tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def launch(data, device="cpu"):
    """Run a dumped (launcher, arguments), and dump (result, arguments)."""
    launcher, args = load(data, device)
    return dump((launcher(*args), args))


def start():
    os.environ["TRITON_INTERPRET"] = "1"
    torch.set_num_threads(1)
    np.seterr(all="ignore")
    # Fills what launchers get from `torch.empty` with NaN, or the largest integer.
    torch.use_deterministic_algorithms(True)
    _check_bounds()


def _check_bounds():
    """Make it an error to load or store outside the storage of a kernel's arguments."""
    from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

    edges = []  # The sorted start and end addresses of the running kernel's storages.
    execute = GridExecutor.__call__

    def execute_with_edges(self, *args, **kwargs):
        described = [getattr(leaf, "base", leaf) for leaf in tree_leaves((args, kwargs))]
        storages = [tensor.untyped_storage() for tensor in tensors(described)]
        spans = {(s.data_ptr(), s.data_ptr() + s.nbytes()) for s in storages}
        edges[:] = [np.array(sorted(spans), np.uint64).flatten()]
        return execute(self, *args, **kwargs)

    def checked(access, mask_index):
        def method(self, pointers, *rest, **options):
            addresses, mask = np.broadcast_arrays(pointers.data, rest[mask_index].data)
            if not (edges[0].searchsorted(addresses[mask != 0], "right") % 2).all():
                raise IndexError(f"{access.__name__} is out of bounds")
            return access(self, pointers, *rest, **options)

        return method

    GridExecutor.__call__ = execute_with_edges
    InterpreterBuilder.create_masked_load = checked(InterpreterBuilder.create_masked_load, 0)
    InterpreterBuilder.create_masked_store = checked(InterpreterBuilder.create_masked_store, 1)
