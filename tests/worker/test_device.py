"""A GPU that cannot be used gives an error that names the cause and the remedy."""

from unittest.mock import Mock

import pytest
import torch
from triton.backends.nvidia import driver as triton_driver

from longstride import SetupError
from longstride.worker import device


def test_triton_without_the_drivers_library(monkeypatch):
    """Triton's own search runs, on a linker cache that lacks the library."""

    class Driver:
        active = property(lambda _: triton_driver.libcuda_dirs.__wrapped__())

    for name in "LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(triton_driver.subprocess, "check_output", lambda _: b"")
    monkeypatch.setattr(device.triton.runtime, "driver", Driver())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    for name in "set_device", "mem_get_info":
        monkeypatch.setattr(torch.cuda, name, lambda _: None)
    with pytest.raises(SetupError, match=r"cannot find libcuda\.so\.1.*TRITON_LIBCUDA_PATH"):
        device.choose_device("cuda")


@pytest.mark.parametrize(
    ("load", "message"),
    [
        (
            Mock(side_effect=OSError("libcuda.so.1: cannot open")),
            r"so\.1: cannot open.*LD_LIBRARY_PATH",
        ),
        (lambda _: None, r"\(The NVIDIA driver is too old\).*fits the driver"),
    ],
)
def test_torch_without_a_fitting_driver(monkeypatch, load, message):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(
        torch.cuda, "init", Mock(side_effect=RuntimeError("The NVIDIA driver is too old"))
    )
    monkeypatch.setattr(device.ctypes, "CDLL", load)
    with pytest.raises(SetupError, match=message):
        device.choose_device("cuda")
