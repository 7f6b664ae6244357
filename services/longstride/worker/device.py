"""Chooses the device and the dtype, and moves host values there without waiting."""

import ctypes
import glob
import os
import platform
import subprocess
from collections.abc import Sequence

import numpy as np
import torch
import triton
from torch import Tensor

from longstride.errors import SetupError
from longstride.models.config import ModelConfig

# A narrower model gains too little from bfloat16 products to give up float32's exactness for them.
CPU_BFLOAT16_WIDTH = 1536


def choose_device(name: str) -> torch.device:
    """The device that `name` means. It becomes this thread's current one."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() or _gpu_is_visible() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        device = torch.device("meta")
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise SetupError(f"unknown device {name!r}; use auto, cpu, cuda or cuda:N")
    if not torch.cuda.is_available():
        raise SetupError(
            f"cannot use the GPU: torch {torch.__version__} {_why_no_gpu()}, or pass --device cpu"
        )
    index = device.index or 0
    if index >= torch.cuda.device_count():
        raise SetupError(f"there is no {name}: torch sees {torch.cuda.device_count()} GPU(s)")
    if torch.cuda.get_device_capability(index) < (8, 0):
        raise SetupError(
            f"{torch.cuda.get_device_name(index)} is too old: Ampere or later is needed"
        )
    try:
        torch.cuda.set_device(index)
        torch.cuda.mem_get_info(index)
    except RuntimeError as error:  # Such as a card so full that no context fits.
        raise SetupError(f"cannot use cuda:{index}: {str(error).splitlines()[0]}") from error
    _start_triton()
    return torch.device("cuda", index)


def _why_no_gpu() -> str:
    """The cause and its remedy."""
    if not torch.version.cuda:
        return "is a CPU build. Install a CUDA build that fits the driver"
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        return (
            f"cannot load NVIDIA's driver ({error}). Install the driver, give a container the GPU "
            "through NVIDIA's runtime, add the library's folder to LD_LIBRARY_PATH"
        )
    try:
        torch.cuda.init()
    except RuntimeError as error:  # Unlike is_available, this says why.
        cause = f" ({str(error).splitlines()[0]})"
    else:
        cause = ""
    return (
        f"finds no working driver or GPU{cause}. Check CUDA_VISIBLE_DEVICES, install a CUDA build "
        "that fits the driver"
    )


def _start_triton() -> None:
    """Triton compiles a small module, and links it to the driver's library."""
    try:
        triton.runtime.driver.active.get_current_device()
    except AssertionError as error:  # Its search for that library ends in one.
        raise SetupError(
            "Triton cannot find libcuda.so.1, NVIDIA's driver library: run ldconfig, or name the "
            "library's folder in TRITON_LIBCUDA_PATH"
        ) from error
    except (RuntimeError, ImportError, OSError, subprocess.CalledProcessError) as error:
        raise SetupError(
            f"Triton cannot start: {error}. It needs a C compiler, Python's headers, libcuda.so.1 "
            "(see TRITON_LIBCUDA_PATH), and a TRITON_CACHE_DIR that it can write and run code from"
        ) from error


def _gpu_is_visible() -> bool:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and bool(glob.glob("/dev/nvidia[0-9]*"))


def choose_dtype(name: str, device: torch.device, shape: ModelConfig) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cpu":
        wide = shape.dtype == torch.bfloat16 and shape.hidden >= CPU_BFLOAT16_WIDTH
        return torch.bfloat16 if wide and torch.cpu._is_avx512_bf16_supported() else torch.float32
    return torch.float16 if shape.dtype == torch.float16 else torch.bfloat16


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU, {torch.get_num_threads()} threads"


def ints(device: torch.device, *shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.int32, device=device)


def host_buffer(tensor: Tensor) -> Tensor:
    """An empty host tensor that can be copied to or from `tensor` without a wait."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)


def upload(values: Sequence[float] | np.ndarray, to: Tensor) -> Tensor:
    """Enqueue a copy of host values into `to`, and return it."""
    staged = host_buffer(to)
    staged.numpy()[...] = values
    return to.copy_(staged, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """Enqueue a copy to the host. It is valid once the stream has passed this point."""
    return host_buffer(tensor).copy_(tensor, non_blocking=True)


class Milestone:
    """The point that the stream will have reached when all work enqueued so far is done."""

    def __init__(self, device: torch.device) -> None:
        self._event = torch.cuda.Event(blocking=True) if device.type == "cuda" else None
        if self._event:
            self._event.record()

    def wait(self) -> None:
        if self._event:
            self._event.synchronize()
