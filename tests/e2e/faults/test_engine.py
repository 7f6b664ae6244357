"""What failover and restarts need from the workers, in one process."""

import ctypes
import mmap
import tempfile
import time
from types import SimpleNamespace

import numpy
import pytest
import torch
from llguidance import LLMatcher

from longstride.config import Config
from longstride.scheduler import metrics
from longstride.target_worker.fingerprint import fingerprint
from longstride.target_worker.weights import TargetWeights
from longstride.v1.worker_pb2 import LinkMessage
from longstride.worker.link import cuda_ipc
from longstride.worker.link.handshake import join_link
from tests.support.rig import Rig, job
from tests.support.serving_probes import wait_until
from tests.support.tiny_models import write_head, write_target

PROMPT = list(range(10, 30))


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1, "seed": 3, "frequency_penalty": 1, "repetition_penalty": 1.3},
        {"min_tokens": 15, "stop_token_ids": [5], "logit_bias": {5: 100}},
        {"temperature": 1, "grammar": LLMatcher.grammar_from_regex("([a-z]{3}[0-9] ){9}")},
    ],
    ids=["penalties", "min_tokens", "grammar"],
)
def test_a_continued_job_ends_as_it_would_have(tiny, options):
    rig = Rig(tiny[0])
    (whole,) = rig.run(job(PROMPT, 30, **options))
    assert len(whole.tokens) == (16 if "min_tokens" in options else 30)
    for sent in 1, 7, len(whole.tokens) - 1:
        rest = rig.submit(job(PROMPT, 30, **options), whole.tokens[:sent])
        rig.run()
        assert (rest.tokens, rest.finish) == (whole.tokens[sent:], whole.finish)


def test_the_fingerprint_follows_every_weight_the_config_and_the_dtype(tmp_path):
    def load(name, dtype="float32", **settings):
        write_target(tmp_path / name, **settings)
        return Rig(tmp_path / name, speculation="off", dtype=dtype).target

    engine = load("first")
    original, model = engine.replica.weights_fingerprint, engine.verifier.model
    assert load("copy").replica.weights_fingerprint == original
    others = load("tuned", noise=1e-6), load("rope", rope_theta=500.0), load("half", "bfloat16")
    assert original not in {other.replica.weights_fingerprint for other in others}
    for weight in model.parameters():
        weight.view(-1)[-1].neg_()
        TargetWeights(engine).refresh()
        assert engine.replica.weights_fingerprint != original
        weight.view(-1)[-1].neg_()
    assert fingerprint(model) == original


@pytest.mark.parametrize("kind", ["dflash", "eagle", "eagle3", "standalone"])
def test_a_new_drafters_warm_up_ignores_a_live_exchange_and_leaves_it_alone(tiny, tmp_path, kind):
    rig = Rig(tiny[0], tiny[0] if kind == "standalone" else write_head(tmp_path, kind))
    rig.submit(job(PROMPT * 10))
    rig.step()
    live = vars(rig.verifier.exchange)
    before = {name: tensor.clone() for name, tensor in live.items()}
    proposer = rig._load_proposer()
    with torch.no_grad():  # As a GPU does for each graph.
        proposer._extend(4)
        proposer._propose(rig.replica.draft_depths[-1], 2)
    assert not proposer.batch.query_lens.any()
    assert all(tensor.equal(before[name]) for name, tensor in live.items())


@pytest.mark.parametrize("drafter", ["model", "suffix"])
def test_accepted_drafts_are_credited_to_their_drafter(tiny, drafter):
    rig = Rig(tiny[0], tiny[0] if drafter == "model" else None, no_suffix=drafter == "model")
    (first,) = rig.run(job(PROMPT, 40))
    counter = metrics.BY_MODEL if drafter == "model" else metrics.BY_SUFFIX
    before = counter._value.get()
    (second,) = rig.run(job(PROMPT, 40, prediction=first.tokens))
    assert counter._value.get() - before == 40 - len(second.runs) > 3


def test_workers_that_cannot_share_memory_fall_back_and_say_why(caplog):
    replies = [LinkMessage(offer={"error": "no handle"}), LinkMessage(linked={"id": 7})]
    link, _, link_id = join_link(Config("model"), torch.device("cuda"), iter(replies), [].append)
    assert (link.name, link_id) == ("grpc", 7)
    assert "cannot share GPU memory: no handle" in caplog.text


def test_tensors_inside_one_allocation_are_mapped_once_and_at_their_offsets(monkeypatch):
    """A stand-in driver maps a copy of host memory."""
    whole, opened = torch.arange(100, dtype=torch.int32), []
    copy, driver = whole.clone(), cuda_ipc.driver

    def call(function, *_):
        if function is driver.cuIpcOpenMemHandle:
            opened.append(copy.data_ptr())
            return opened[-1:]
        ranged = function is driver.cuMemGetAddressRange
        return [whole.data_ptr(), whole.nbytes] if ranged else [driver.CUipcMemHandle()]

    def wrap(memory):
        host = SimpleNamespace(__array_interface__=memory.__cuda_array_interface__)
        return torch.from_numpy(numpy.asarray(host))

    monkeypatch.setattr(cuda_ipc, "_call", call)
    monkeypatch.setattr(torch, "as_tensor", wrap)
    parts = {"first": whole[8:20].view(3, 4), "second": whole[50:]}
    mapped = cuda_ipc.import_tensors({name: cuda_ipc.export_tensor(parts[name]) for name in parts})
    assert len(opened) == 1 and all(mapped[name].equal(parts[name]) for name in parts)


def test_the_counters_of_an_ipc_link(monkeypatch):
    """A stand-in driver runs each write at once, and shows whether the last wait would pass."""
    waits = []

    def call(function, *args):
        if function is cuda_ipc.driver.cuStreamWriteValue32:
            ctypes.c_uint32.from_address(args[1]).value = args[2]
        elif function is cuda_ipc.driver.cuStreamWaitValue32:
            waits.append(args[1:3])
        return args

    def passes():
        address, value = waits[-1]
        return (ctypes.c_uint32.from_address(address).value - value) % 2**32 < 2**31

    def connect():
        ends = cuda_ipc.VERIFIED, cuda_ipc.DRAFTED
        with tempfile.TemporaryFile() as file:
            file.truncate(mmap.PAGESIZE)
            drafter = cuda_ipc.IpcLink(file, *reversed(ends))
            return drafter, cuda_ipc.IpcLink(file, *ends)

    monkeypatch.setattr(cuda_ipc, "_call", call)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: type("", (), {"cuda_stream": 0}))
    drafter, target = connect()
    assert not target.is_blocked_on_drafter()
    target.wait(None, None)
    assert target.is_blocked_on_drafter() and not passes()
    drafter.post(None, None)
    target.wait(None, None)
    assert not target.is_blocked_on_drafter()  # The drafter waits for the target's first round.
    target.post(None, None)
    assert target.is_blocked_on_drafter()
    target.wait(None, None)
    target.release()
    wait_until(passes)
    drafter.post(None, None)
    wait_until(passes)

    _, successor = connect()
    successor.wait(None, None)
    drafter.post(None, None)
    time.sleep(0.1)
    assert not passes()
