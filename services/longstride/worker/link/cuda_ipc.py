"""The link for two workers on one GPU: shared device memory, ordered by two counters.

Posting and waiting are stream operations, so no host waits. The counters lie in shared host memory,
where a plain store can end a wait even while CUDA calls would block. Each link has its own,
so a late post on an old link reaches nothing.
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
from longstride.worker.link.base import Slices

DRAFTED, VERIFIED = 0, 32  # the counters' indices, a cache line apart
# Kept for good, at a page each: the driver may still use a link's page, and would refuse a new one
# that was mapped at the same address.
_LINKS: list["IpcLink"] = []


class CudaError(RuntimeError):
    pass


def _call(function: Any, *args: Any) -> Any:
    status, *results = function(*args)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise CudaError(f"{function.__name__}: {status.name}")
    return results


def export_tensor(tensor: Tensor) -> IpcTensor:
    base, _ = _call(driver.cuMemGetAddressRange, tensor.data_ptr())
    (handle,) = _call(driver.cuIpcGetMemHandle, base)
    return IpcTensor(
        handle=ctypes.string_at(handle.getPtr(), driver.CU_IPC_HANDLE_SIZE),
        offset=tensor.data_ptr() - int(base),
        shape=tensor.shape,
        dtype=dtype_name(tensor.dtype),
    )


class _DeviceBytes:
    """Foreign device memory, in the form that torch wraps without copying."""

    def __init__(self, address: int, size: int) -> None:
        interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
        self.__cuda_array_interface__ = interface


def import_tensors(offers: Mapping[str, IpcTensor]) -> dict[str, Tensor]:
    bases: dict[bytes, int] = {}  # An allocation can hold several tensors, but opens only once.
    tensors = {}
    for name, offer in offers.items():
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
    name = "cuda-ipc"

    def __init__(self, file: IO[bytes], mine: int, theirs: int) -> None:
        """`file` holds one page, with this worker's counter at index `mine`.

        The stream must have passed every wait of an earlier link.
        """
        self._memory = mmap.mmap(file.fileno(), mmap.PAGESIZE)
        self._counters = (ctypes.c_uint32 * (VERIFIED + 1)).from_buffer(self._memory)
        address = ctypes.addressof(self._counters)
        _call(driver.cuMemHostRegister, address, mmap.PAGESIZE, driver.CU_MEMHOSTREGISTER_DEVICEMAP)
        _LINKS.append(self)
        self._device_address = int(_call(driver.cuMemHostGetDevicePointer, address, 0)[0])
        self._mine, self._theirs = mine, theirs
        self._posted = self._awaited = 0  # rounds on this link, which is what counters count
        self._released = False

    def post(self, round: Round, written: Slices) -> None:
        self._posted += 1
        self._enqueue(driver.cuStreamWriteValue32, self._mine, self._posted)

    def wait(self, round: Round, written: Slices) -> None:
        self._awaited += 1
        self._enqueue(driver.cuStreamWaitValue32, self._theirs, self._awaited)

    def _enqueue(self, operation: Any, counter: int, value: int) -> None:
        if not self._released:
            stream = torch.cuda.current_stream().cuda_stream
            _call(operation, stream, self._device_address + 4 * counter, value % 2**32, 0)

    def follow(self, messages: Iterator[LinkMessage]) -> None:
        for _ in messages:
            pass

    def release(self) -> None:
        self._released = True
        threading.Thread(target=self._hold_open, daemon=True).start()

    def held_up(self) -> bool:
        return self._counters[self._mine] == self._counters[self._theirs] != self._awaited % 2**32

    def _hold_open(self) -> None:
        # The comparison is cyclic, so the largest value would not do. The store is repeated
        # because a dying peer's last post can still land on top of it.
        while _LINKS[-1] is self:
            self._counters[self._theirs] = (self._awaited + 2**30) % 2**32
            time.sleep(0.05)
