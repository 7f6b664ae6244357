"""Chooses the device and the dtype, and copies to and from the device without blocking."""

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

# On a CPU, a narrower model gains too little from bfloat16 to give up float32's exactness.
CPU_BFLOAT16_MIN_HIDDEN = 1536


def choose_device(name: str) -> torch.device:
    """Resolve a --device value, check that the device works, and make it current on this thread."""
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
    except RuntimeError as error:  # For example, the GPU has no room for a CUDA context.
        raise SetupError(f"cannot use cuda:{index}: {str(error).splitlines()[0]}") from error
    _start_triton()
    return torch.device("cuda", index)


def _why_no_gpu() -> str:
    """Say why torch cannot use a GPU and what to do about it, as part of an error message."""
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
    """Start Triton now, to explain any failure: it compiles a module and links it to libcuda."""
    try:
        triton.runtime.driver.active.get_current_device()
    except AssertionError as error:  # Triton asserts that its search for libcuda succeeds.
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
    """Return whether the machine exposes a GPU, even one that torch cannot use."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and bool(glob.glob("/dev/nvidia[0-9]*"))


def choose_dtype(name: str, device: torch.device, model_config: ModelConfig) -> torch.dtype:
    """Resolve a --dtype value. "auto" depends on the checkpoint's dtype and on the device."""
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cpu":
        use_bfloat16 = (
            model_config.dtype == torch.bfloat16
            and model_config.hidden_size >= CPU_BFLOAT16_MIN_HIDDEN
            and torch.cpu._is_avx512_bf16_supported()
        )
        return torch.bfloat16 if use_bfloat16 else torch.float32
    return torch.float16 if model_config.dtype == torch.float16 else torch.bfloat16


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU, {torch.get_num_threads()} threads"


def zeros_int32(device: torch.device, *shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.int32, device=device)


def empty_pinned_like(tensor: Tensor) -> Tensor:
    """Allocate a host tensor of the same shape and dtype, pinned if `tensor` is on a GPU."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)


def upload(values: Sequence[float] | np.ndarray, out: Tensor) -> Tensor:
    """Enqueue a copy of host values into `out`, which has their shape, and return `out`."""
    staging = empty_pinned_like(out)
    staging.numpy()[...] = values
    return out.copy_(staging, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """Enqueue a copy of `tensor` to the host. Read it only after waiting for a later event."""
    return empty_pinned_like(tensor).copy_(tensor, non_blocking=True)


class StreamEvent:
    """An event recorded on the current CUDA stream. On a CPU it does nothing."""

    def __init__(self, device: torch.device) -> None:
        self._event = torch.cuda.Event(blocking=True) if device.type == "cuda" else None
        if self._event:
            self._event.record()

    def wait(self) -> None:
        """Block this thread until the work that was enqueued before the event is done."""
        if self._event:
            self._event.synchronize()
