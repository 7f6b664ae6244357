"""Workers that cannot share GPU memory fall back to the grpc link, if there is room."""

from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch

from longstride import Config, SetupError
from longstride.v1.worker_pb2 import IpcOffer, IpcTensor, Linked, LinkMessage
from longstride.worker.link import handshake
from longstride.worker.link.cuda_ipc import CudaError

GPU = torch.device("cuda", 0)


def test_a_target_that_cannot_share_plans_for_the_grpc_link(monkeypatch):
    monkeypatch.setattr(handshake, "choose_device", lambda _: GPU)
    monkeypatch.setattr(handshake, "_why_no_ipc", handshake._why_no_ipc.__wrapped__)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch, "ones", lambda *_, **__: None)
    monkeypatch.setattr(handshake, "IpcLink", lambda *_: None)
    monkeypatch.setattr(handshake, "export_tensor", lambda _: None)
    assert handshake.resolve_link(Config("model")).link == "auto"
    monkeypatch.setattr(handshake, "export_tensor", Mock(side_effect=CudaError("NOT_SUPPORTED")))
    assert handshake.resolve_link(Config("model")).link == "grpc"
    assert handshake._why_no_ipc(GPU) == "the driver refuses CUDA IPC here (NOT_SUPPORTED)"


@pytest.mark.parametrize(
    ("offered", "gpu", "falls_back"),
    [([], 0, True), (["nodes"], 0, True), (["embedding"], 1, True), (["embedding"], 0, False)],
    ids=["planned", "nothing to copy", "another GPU", "unplanned"],
)
def test_a_drafter_falls_back_only_within_the_memory_plan(
    monkeypatch, caplog, offered, gpu, falls_back
):
    monkeypatch.setattr(handshake, "_map_offer", Mock(side_effect=CudaError("the cause")))
    offer = IpcOffer(tensors=dict.fromkeys(offered, IpcTensor()), error="" if offered else "no")
    messages = iter([LinkMessage(offer=offer), LinkMessage(linked=Linked(id=1))])
    arguments = Config("model"), torch.device("cuda", gpu), messages, lambda _: None
    if falls_back:
        assert handshake.join_link(*arguments)[0].name == "grpc"
        assert "cannot share GPU memory: the cause" in caplog.text
    else:
        with pytest.raises(SetupError, match=r"the cause.*one container.*--link grpc"):
            handshake.join_link(*arguments)
