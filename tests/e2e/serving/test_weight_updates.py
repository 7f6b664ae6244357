"""Weight updates through the four running services."""

import json
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest
import torch
from safetensors.torch import load_file

import longstride
from longstride.cli.main import main
from longstride.client.inference import RequestError, join_chunks
from longstride.v1.admin_pb2 import UpdateWeightsRequest
from longstride.v1.admin_pb2_grpc import AdminStub
from longstride.v1.worker_pb2 import Done, TensorPart
from tests.support.serving_probes import is_serving, kill_in_mid_stream, metrics, wait_until
from tests.support.tiny_models import write_head, write_target
from tests.support.updatable_pair import (
    GREEDY,
    PROMPTS,
    TREES,
    Pair,
    fresh_rounds,
    served_rounds,
    without_embedding,
)

NORM, PROMPT = "model.norm.weight", PROMPTS[0]
# It goes before each bad tensor, and would change the output if it were applied.
GOOD = {"lm_head.weight": torch.ones(96, 32)}
SIZES = {"kv_tokens": 8192, "max_running_requests": 4, "max_batch_tokens": 128}


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return Pair(tmp_path_factory.mktemp("old"), 0)


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    return Pair(tmp_path_factory.mktemp("new"), 2)


@pytest.fixture(scope="module")
def client(old):
    with longstride.launch(old.target, draft=str(old.draft), device="cpu", **TREES | SIZES) as it:
        yield it


@pytest.fixture
def admin(client, old):
    with longstride.AdminClient(client.admin_address) as admin:
        admin.update_weights(old.target, timeout=60)
        admin.update_weights(old.draft, drafter=True, timeout=60)
        yield admin


def answer(client, max_tokens=8):
    return client.generate(PROMPT, max_tokens=max_tokens, timeout=60, **GREEDY)


def switch_and_compare(client, admin, old, new, folder):
    """After each update, tokens and rounds are those of a replica started from the same weights."""
    stages = [(old.target, old.draft), (new.target, without_embedding(old, folder))]
    expected = [fresh_rounds(*stage) for stage in [*stages, (new.target, new.draft)]]
    assert expected[0] != expected[1] != expected[2]
    assert served_rounds(client) == expected[0]
    assert answer(client).usage.cached_tokens == 16
    assert admin.update_weights(new.target) == len(new.model.state_dict())
    assert answer(client).usage.cached_tokens == 0
    assert served_rounds(client) == expected[1]
    admin.update_weights(new.draft_tensors, drafter=True)
    assert served_rounds(client) == expected[2]
    admin.update_weights(old.model.named_parameters())
    admin.update_weights(old.draft, drafter=True)
    assert served_rounds(client) == expected[0]


def test_updated_weights_serve_as_fresh_ones(client, admin, old, new, tmp_path):
    switch_and_compare(client, admin, old, new, tmp_path)


@pytest.mark.gpu
def test_updated_weights_serve_as_fresh_ones_over_cuda_ipc(old, new, tmp_path):
    settings = TREES | SIZES | {"device": "cuda", "link": "cuda-ipc", "draft": str(old.draft)}
    with (
        longstride.launch(old.target, **settings) as client,
        longstride.AdminClient(client.admin_address) as admin,
    ):
        switch_and_compare(client, admin, old, new, tmp_path)
        admin.update_weights(new.target)
        admin.update_weights(new.draft, drafter=True)
        os.kill(client.pids["target-worker"], signal.SIGKILL)
        wait_until(lambda: metrics(client).get("restarts_total target-worker"))
        wait_until(lambda: is_serving(client.admin_address) and is_serving(client.address))
        assert served_rounds(client) == fresh_rounds(new.target, new.draft)


def test_some_tensors_can_be_replaced_in_parts(client, admin, old, tmp_path, monkeypatch):
    monkeypatch.setattr("longstride.rpc.tensors._PART_BYTES", 100)
    changed, name = Pair(tmp_path, 0), "model.layers.1.self_attn.k_proj.weight"
    tensor = changed.model.state_dict()[name]
    tensor.copy_(-tensor.bfloat16())
    assert admin.update_weights({name: tensor.bfloat16()}) == 1
    tokens = answer(client, 24).token_ids
    assert changed.wrote(PROMPT, tokens) and not old.wrote(PROMPT, tokens)


def test_running_requests_end_on_old_weights_and_waiting_ones_get_new(client, admin, old, new):
    stream = client.stream(PROMPT, max_tokens=200, timeout=60, **GREEDY)
    first, answers = next(stream), []
    with ThreadPoolExecutor(1) as pool:
        update = pool.submit(admin.update_weights, new.target, timeout=60)
        while not update.done():
            answers.append(answer(client).token_ids)
        update.result()
    answers.append(answer(client).token_ids)
    assert old.wrote(PROMPT, join_chunks([first, *stream]).token_ids)
    renewed = [new.wrote(PROMPT, tokens) for tokens in answers]
    assert renewed == sorted(renewed) and renewed[-1]
    assert all(old.wrote(PROMPT, tokens) for tokens in answers[: renewed.index(True)])


def test_an_update_in_a_pause_need_not_wait_and_mixes_no_weights(client, admin, old, new, capsys):
    def command(*arguments):
        assert main([*arguments, "--address", client.admin_address]) == 0
        return capsys.readouterr().out

    before = admin.status().weights_version
    endless = client.stream(PROMPT, max_tokens=4000, request_id="endless", timeout=60, **GREEDY)
    first = next(endless)
    assert admin.pause(timeout=60).running == metrics(client)["paused"] == 1
    with ThreadPoolExecutor(2) as pool:
        waiting = pool.submit(answer, client)
        unwanted = pool.submit(client.generate, PROMPT, request_id="unwanted", timeout=60)
        wait_until(lambda: admin.status().queued == 2)
        assert is_serving(client.address) and admin.abort([]) == 0
        assert admin.abort("endless") == 1
        assert json.loads(command("admin", "abort", "--request-id", "unwanted"))["aborted"] == 1
        after = admin.update_weights(new.target, timeout=60).weights_version
        status = json.loads(command("admin", "resume"))
    assert (status["weights_version"], status["paused"]) == (after, False) and after != before

    cut, empty, fresh = join_chunks([first, *endless]), unwanted.result(), waiting.result()
    assert (cut.finish_reason, cut.weights_version) == ("abort", before)
    assert old.wrote(PROMPT, cut.token_ids)
    assert (empty.finish_reason, empty.token_ids, empty.weights_version) == ("abort", [], before)
    assert (fresh.weights_version, fresh.usage.cached_tokens) == (after, 0)
    assert new.wrote(PROMPT, fresh.token_ids)

    endless = client.stream(PROMPT, max_tokens=4000, timeout=60, **GREEDY)
    next(endless)
    assert before in command("update-weights", str(old.target), "--abort")
    assert join_chunks(list(endless)).finish_reason == "abort"


def test_a_cancelled_update_resumes_service_and_changes_nothing(client, admin, old, new):
    endless = client.stream(PROMPT, max_tokens=4000, **GREEDY)
    next(endless)
    with pytest.raises(RequestError) as error:
        admin.update_weights(new.target, timeout=0.7)
    assert error.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    assert old.wrote(PROMPT, answer(client).token_ids)
    endless.close()
    assert old.wrote(PROMPT, answer(client).token_ids)


def test_concurrent_updates_take_turns(client, admin, old, new):
    both_sending = threading.Barrier(2)

    def update(pair):
        def tensors():
            for index, item in enumerate(pair.model.state_dict().items()):
                if index == 1:
                    both_sending.wait(60)
                yield item

        return admin.update_weights(tensors(), timeout=60)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(update, [old, new])) == [len(old.model.state_dict())] * 2
    tokens = answer(client, 24).token_ids
    assert old.wrote(PROMPT, tokens) != new.wrote(PROMPT, tokens)


def test_wrong_weights_change_nothing(client, admin, old, new, tmp_path):
    before, zeros = served_rounds(client), {"fc.weight": torch.zeros(32, 96)}
    write_target(tmp_path / "wider", intermediate_size=64)
    write_target(tmp_path / "rope", seed=2, rope_theta=500.0)
    shard = min(shutil.copytree(new.target, tmp_path / "cut").glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-9])
    tokenizer = shutil.copytree(new.target, tmp_path / "words") / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace('"a":', '"ä":'))
    config = shutil.copytree(old.draft, tmp_path / "aux_layers") / "config.json"
    aux_layers = {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
    config.write_text(json.dumps(json.loads(config.read_text()) | aux_layers))
    for drafter, weights, cause in [
        (False, GOOD | {"model.nrom.weight": torch.ones(32)}, "no tensor named 'nrom.weight'"),
        (False, GOOD | {NORM: torch.ones(33)}, r"shape \[33\]"),
        (False, GOOD | {NORM: torch.ones(0)}, r"shape \[0\]"),
        (False, GOOD | {NORM: torch.ones(32).int()}, "type 'int32'"),
        (False, GOOD | {NORM: torch.full([32], torch.nan)}, "not finite"),
        (False, GOOD | {NORM: torch.full([32], 1e300, dtype=torch.float64)}, "not finite"),
        (False, [*GOOD.items()] * 2, "sent twice"),
        (False, {}, "none of the model's tensors"),
        (False, tmp_path / "absent", "no folder"),
        (False, tmp_path / "wider", r"intermediate_size \(64, not 48\)"),
        (False, tmp_path / "rope", "in rope"),
        (False, tmp_path / "cut", "cannot read"),
        (False, tmp_path / "words", "different tokenizers"),
        (False, old.draft, "is a draft head"),
        (True, write_head(tmp_path / "dflash", "dflash"), "is dflash, but eagle3 is served"),
        (True, tmp_path / "aux_layers", "aux_layers"),
        (True, new.draft, "must stay equal to the target's"),
        (True, zeros | {"d2t": torch.full([40], 90)}, "outside the target's vocabulary"),
        (True, zeros | {"embedding": torch.ones(96, 32)}, "no tensor named"),
    ]:
        with pytest.raises(RequestError, match=cause) as error:
            admin.update_weights(weights, drafter=drafter, timeout=60)
        assert error.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert answer(client).usage.cached_tokens == 16
    assert served_rounds(client) == before


def test_a_broken_upload_changes_nothing(client, admin, old):
    def part(size, **changes):
        fields = {"name": NORM, "shape": [32], "dtype": "float32", "data": bytes(size)} | changes
        return UpdateWeightsRequest(tensor=TensorPart(**fields))

    def failing():
        yield from GOOD.items()
        raise OSError("the trainer's disk failed")

    end = UpdateWeightsRequest(end=Done())
    with grpc.insecure_channel(client.admin_address) as channel:
        for requests, cause in [
            ([], "incomplete"),
            ([part(128)], "incomplete"),
            ([part(100), end], "in the middle of norm.weight"),
            ([part(100), part(100), end], "more than the 128 bytes"),
            ([part(32), part(32, dtype="float16"), end], "does not match"),
            ([part(128, dtype="load"), end], "cannot have the type"),
            ([part(128), UpdateWeightsRequest(folder=str(old.target))], "not both"),
        ]:
            with pytest.raises(grpc.RpcError, match=cause):
                AdminStub(channel).UpdateWeights(iter(requests), timeout=60)
        with pytest.raises(grpc.RpcError, match="not valid protobuf"):
            channel.stream_unary("/longstride.v1.Admin/UpdateWeights")(iter([b"\xff"]), timeout=60)
    with pytest.raises(OSError, match="disk failed"):
        admin.update_weights(failing(), timeout=60)
    assert old.wrote(PROMPT, answer(client).token_ids)


def test_the_command_works_on_the_admin_address_only(client, admin, old, new, capsys, monkeypatch):
    monkeypatch.chdir(new.target.parent)
    assert main(["update-weights", "target", "--address", client.grpc_address]) == 1
    assert "admin address" in capsys.readouterr().err
    assert main(["update-weights", "draft", "--address", client.admin_address]) == 1
    assert "nothing was changed" in capsys.readouterr().err
    assert old.wrote(PROMPT, answer(client).token_ids)
    for arguments in ["target"], ["draft", "--drafter"]:
        assert main(["update-weights", *arguments, "--address", client.admin_address]) == 0
    assert "tensors of the drafter" in capsys.readouterr().out
    assert new.wrote(PROMPT, answer(client).token_ids)


def weights_on_the_page(client):
    """Each service's fingerprint, from longstride_info."""
    return {name.split()[2]: name.split()[4:] for name in metrics(client) if name[:5] == "info "}


def test_restarts_keep_the_updates_of_both_workers(client, admin, old, new, tmp_path):
    first = weights_on_the_page(client)
    admin.update_weights({NORM: torch.ones(32)}, timeout=60)  # The folder makes up for it.
    (tmp_path / "latest").symlink_to(new.target)
    admin.update_weights(tmp_path / "latest", timeout=60)
    (tmp_path / "latest").unlink()
    admin.update_weights(new.draft_tensors, drafter=True, timeout=60)
    updated = weights_on_the_page(client)
    assert updated["scheduler"] == updated["target-worker"] != first["target-worker"]
    assert updated["router"] == updated["draft-worker"] == []

    stream = kill_in_mid_stream(client, "target-worker", PROMPT, max_tokens=400, **GREEDY)
    assert len(stream.token_ids) == 400 and new.wrote(PROMPT, stream.token_ids)
    assert metrics(client)["restarts_total target-worker"] == 1
    assert served_rounds(client) == fresh_rounds(new.target, new.draft)
    assert weights_on_the_page(client) == updated


def test_streamed_tensors_stop_a_replica_that_would_restart(client, admin, new, caplog):
    """It comes last, since it ends the server."""
    admin.update_weights(new.target, timeout=60)
    admin.update_weights({NORM: torch.full([32], 2.0)}, timeout=60)
    pids = client.pids
    os.kill(pids["scheduler"], signal.SIGKILL)
    wait_until(lambda: not any(map(psutil.pid_exists, pids.values())))
    assert "signal 9 (Killed); not restarting, since that would undo an update by" in caplog.text
    assert client.pids == pids
    with pytest.raises(RequestError) as refusal:
        answer(client)
    assert refusal.value.code() == grpc.StatusCode.UNAVAILABLE


def test_a_rounded_drafter_follows_the_targets_head_and_takes_16_bit_tensors(old, new, tmp_path):
    first, second = (write_head(tmp_path / str(seed), "dflash", seed) for seed in (0, 2))
    fp8 = {"draft_quantization": "fp8"}
    with (
        longstride.launch(old.target, draft=str(first), device="cpu", **TREES | SIZES | fp8) as it,
        longstride.AdminClient(it.admin_address) as admin,
    ):
        admin.update_weights(new.target, timeout=60)
        assert served_rounds(it) == fresh_rounds(new.target, first, **fp8)
        admin.update_weights(load_file(second / "model.safetensors"), drafter=True, timeout=60)
        assert served_rounds(it) == fresh_rounds(new.target, second, **fp8)
