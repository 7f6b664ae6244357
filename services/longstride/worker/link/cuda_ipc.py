"""The link for two workers on one GPU: shared device memory, ordered by two counters.

Posting and waiting are stream operations, so no host waits. The counters lie in shared host memory,
where a plain store can end a wait even while CUDA calls would block. Each link has its own
counters, so a late post on an old link affects nothing.
"""

import ctypes
import mmap
import threading
import time
from collections.abc import Iterator, Mapping
from typing import IO, Any

import torch
from cuda.bindings import driver
from torch import Tensor

from longstride.rpc.tensors import dtype_name
from longstride.v1.worker_pb2 import IpcTensor, LinkMessage
from longstride.worker.future_map import Round
from longstride.worker.link.base import GetSlices

# The indices of the counters that the drafter and the target write. They are a cache line apart.
DRAFTED, VERIFIED = 0, 32
# Links are never freed, which costs a page of memory each. The driver may still use an old link's
# page, and would refuse a new one that was mapped at the same address.
_LINKS: list["IpcLink"] = []


class CudaError(RuntimeError):
    """A call to the CUDA driver failed, or device memory cannot be shared."""


def _call(function: Any, *args: Any) -> Any:
    """Call a driver function, check its status, and return the list of its other results."""
    status, *results = function(*args)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise CudaError(f"{function.__name__}: {status.name}")
    return results


def export_tensor(tensor: Tensor) -> IpcTensor:
    """Describe a contiguous GPU tensor of any shape, so that another process can map it."""
    base, _ = _call(driver.cuMemGetAddressRange, tensor.data_ptr())
    (handle,) = _call(driver.cuIpcGetMemHandle, base)
    return IpcTensor(
        handle=ctypes.string_at(handle.getPtr(), driver.CU_IPC_HANDLE_SIZE),
        offset=tensor.data_ptr() - int(base),
        shape=tensor.shape,
        dtype=dtype_name(tensor.dtype),
    )


class _DeviceBytes:
    """Another process's device memory, in a form that torch wraps without copying."""

    def __init__(self, address: int, size: int) -> None:
        interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
        self.__cuda_array_interface__ = interface


def import_tensors(exported: Mapping[str, IpcTensor]) -> dict[str, Tensor]:
    """Map the tensors that another process exported, each with its original shape and dtype."""
    bases: dict[bytes, int] = {}  # An allocation can hold several tensors, but opens only once.
    tensors = {}
    for name, offer in exported.items():
        if offer.handle not in bases:
            handle = driver.CUipcMemHandle()
            ctypes.memmove(handle.getPtr(), offer.handle, driver.CU_IPC_HANDLE_SIZE)
            flag = driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
            bases[offer.handle] = int(_call(driver.cuIpcOpenMemHandle, handle, flag)[0])
        shape, dtype = torch.Size(offer.shape), getattr(torch, offer.dtype)
        memory = _DeviceBytes(bases[offer.handle] + offer.offset, shape.numel() * dtype.itemsize)
        tensors[name] = torch.as_tensor(memory).view(dtype).view(shape)
    return tensors


class IpcLink:
    """Each worker counts its posts in its own counter, and its stream waits on the peer's."""

    name = "cuda-ipc"

    def __init__(self, file: IO[bytes], own_index: int, peer_index: int) -> None:
        """`file` is the page of shared memory that holds the counters at these two indices.

        The CUDA stream must already have passed every wait of an earlier link.
        """
        self._memory = mmap.mmap(file.fileno(), mmap.PAGESIZE)
        self._counters = (ctypes.c_uint32 * (VERIFIED + 1)).from_buffer(self._memory)
        address = ctypes.addressof(self._counters)
        _call(driver.cuMemHostRegister, address, mmap.PAGESIZE, driver.CU_MEMHOSTREGISTER_DEVICEMAP)
        _LINKS.append(self)
        self._device_address = int(_call(driver.cuMemHostGetDevicePointer, address, 0)[0])
        self._own_index, self._peer_index = own_index, peer_index
        self._num_posts = self._num_waits = 0  # The counters count these, not round numbers.
        self._released = False

    def post(self, round: Round, get_slices: GetSlices) -> None:
        self._num_posts += 1
        self._enqueue(driver.cuStreamWriteValue32, self._own_index, self._num_posts)

    def wait(self, round: Round, get_slices: GetSlices) -> None:
        self._num_waits += 1
        self._enqueue(driver.cuStreamWaitValue32, self._peer_index, self._num_waits)

    def _enqueue(self, operation: Any, index: int, value: int) -> None:
        if not self._released:
            stream = torch.cuda.current_stream().cuda_stream
            _call(operation, stream, self._device_address + 4 * index, value % 2**32, 0)

    def receive(self, messages: Iterator[LinkMessage]) -> None:
        for _ in messages:  # No posts travel on the stream. Its end shows that the peer is gone.
            pass

    def release(self) -> None:
        self._released = True
        threading.Thread(target=self._keep_unblocked, daemon=True).start()

    def is_blocked_on_drafter(self) -> bool:
        # The target has answered every post of the drafter's, and has enqueued a wait for another.
        own, peer = self._counters[self._own_index], self._counters[self._peer_index]
        return own == peer != self._num_waits % 2**32

    def _keep_unblocked(self) -> None:
        """Hold the peer's counter ahead of every enqueued wait, until there is a newer link."""
        # The comparison is cyclic, so the largest value would not do. The store is repeated
        # because a dying peer's last post can still land on top of it.
        while _LINKS[-1] is self:
            self._counters[self._peer_index] = (self._num_waits + 2**30) % 2**32
            time.sleep(0.05)
