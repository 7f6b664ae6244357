"""What a start makes of a GPU that lacks its library, or whose memory cannot be shared."""

import os
from contextlib import nullcontext

import pytest
import torch
from triton.backends.nvidia import driver as triton_driver

import longstride
from longstride import Config, SetupError
from longstride.draft_worker import handshake as draft_linking
from longstride.target_worker import handshake as target_linking
from longstride.v1.worker_pb2 import IpcOffer, IpcTensor, Linked, LinkMessage
from longstride.worker import device
from longstride.worker.allocator import choose_shareable_allocator
from longstride.worker.host import naming_memory_errors
from longstride.worker.link.cuda_ipc import CudaError
from tests.support.serving_probes import FLOAT32_NEAR_TIE, GREEDY, metrics, shortfalls

GPU = torch.device("cuda", 0)
ALLOCATORS = [
    ("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True"),
    ("PYTORCH_ALLOC_CONF", "expandable_segments:True"),
    ("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync"),
]


def raising(error):
    def function(*_):
        raise error

    return function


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
        (raising(OSError("libcuda.so.1: cannot open")), r"so\.1: cannot open.*LD_LIBRARY_PATH"),
        (lambda _: None, r"\(The NVIDIA driver is too old\).*fits the driver"),
    ],
)
def test_torch_without_a_fitting_driver(monkeypatch, load, message):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", raising(RuntimeError("The NVIDIA driver is too old")))
    monkeypatch.setattr(device.ctypes, "CDLL", load)
    with pytest.raises(SetupError, match=message):
        device.choose_device("cuda")


@pytest.mark.parametrize(
    "figures",
    ["out of memory", "Tried to allocate 2 GiB. GPU 0 has 80 GiB of which 1 GiB is free."],
)
def test_running_out_of_memory_keeps_its_figures(figures):
    with pytest.raises(SetupError) as error, naming_memory_errors():
        raise torch.OutOfMemoryError(f"{figures} Including non-PyTorch memory, and so on")
    assert str(error.value).endswith(f"({figures})")


@pytest.mark.parametrize("name", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_a_worker_drops_only_the_allocator_settings_that_bar_sharing(monkeypatch, name):
    asked = "backend:cudaMallocAsync,max_split_size_mb:64, expandable_segments: True"
    monkeypatch.setenv(name, asked)
    choose_shareable_allocator()
    assert os.environ[name] == "backend:native,max_split_size_mb:64, expandable_segments:False"


def test_a_target_that_cannot_share_plans_for_the_grpc_link(monkeypatch):
    monkeypatch.setattr(target_linking, "choose_device", lambda _: GPU)
    monkeypatch.setattr(target_linking, "_obstacle", target_linking._obstacle.__wrapped__)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch, "ones", lambda *_, **__: None)
    monkeypatch.setattr(target_linking, "IpcLink", lambda *_: None)
    monkeypatch.setattr(target_linking, "export_tensor", lambda _: None)
    assert target_linking.plan_link(Config("model")).link == "auto"
    monkeypatch.setattr(target_linking, "export_tensor", raising(CudaError("NOT_SUPPORTED")))
    assert target_linking.plan_link(Config("model")).link == "grpc"
    assert target_linking._obstacle(GPU) == "the driver refuses CUDA IPC here (NOT_SUPPORTED)"


@pytest.mark.parametrize(
    ("offered", "gpu", "falls_back"),
    [([], 0, True), (["nodes"], 0, True), (["embedding"], 1, True), (["embedding"], 0, False)],
    ids=["planned", "nothing to copy", "another GPU", "unplanned"],
)
def test_a_drafter_falls_back_only_within_the_plan(monkeypatch, caplog, offered, gpu, falls_back):
    monkeypatch.setattr(draft_linking, "_map_offer", raising(CudaError("the cause")))
    offer = IpcOffer(tensors=dict.fromkeys(offered, IpcTensor()), error="" if offered else "no")
    messages = iter([LinkMessage(offer=offer), LinkMessage(linked=Linked(id=1))])
    arguments = Config("model"), torch.device("cuda", gpu), messages, lambda _: None
    if falls_back:
        assert draft_linking.join_link(*arguments)[0].name == "grpc"
        assert "cannot share GPU memory: the cause" in caplog.text
    else:
        with pytest.raises(SetupError, match=r"the cause.*one container.*--link grpc"):
            draft_linking.join_link(*arguments)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "setting"), ALLOCATORS)
def test_cuda_ipc_whatever_the_allocator(tiny_checkpoints, monkeypatch, name, setting):
    monkeypatch.setenv(name, setting)
    folder, model = tiny_checkpoints
    settings = {"device": "cuda", "dtype": "float32", "kv_tokens": 1024, "max_batch_tokens": 64}
    settings |= {"max_running_requests": 4, "speculative_num_draft_tokens": 8}
    prompt = list(range(3, 20))
    with longstride.launch(folder / "target", draft=str(folder / "dflash"), **settings) as client:
        result = client.generate(prompt, max_tokens=40, timeout=120, **GREEDY)
        exported = metrics(client)
    assert shortfalls(model, prompt, result.token_ids).max() < FLOAT32_NEAR_TIE
    assert result.usage.speculation.drafted > 0
    assert (exported["link cuda-ipc"], exported["draft_faults_total"]) == (1, 0)
