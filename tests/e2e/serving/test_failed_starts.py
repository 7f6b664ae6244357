"""When either worker cannot start, the user gets one message and no process is left behind."""

import json
import shutil

import psutil
import pytest

import longstride
from tests.support.tiny_models import write_head


def assert_refused(capfd, message, model, **settings):
    before = psutil.Process().children()
    with (
        pytest.raises(longstride.SetupError, match=message) as failure,
        longstride.launch(model, **{"device": "cpu", "kv_tokens": 256} | settings),
    ):
        pass
    assert "\n" not in str(failure.value)
    assert "Traceback" not in capfd.readouterr().err
    assert set(psutil.Process().children()) <= set(before)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kv_tokens": 2**30}, "too little memory"),
        ({"link": "cuda-ipc"}, "cannot share GPU memory: the target runs on a CPU"),
        ({"draft_device": "cuda:99"}, "cannot use the GPU|there is no cuda:99"),
    ],
    ids=["memory", "link", "gpu"],
)
def test_settings_that_the_machine_cannot_meet(tiny_checkpoints, capfd, settings, message):
    assert_refused(capfd, message, tiny_checkpoints[0] / "target", **settings)


def test_an_unsupported_model(tiny_checkpoints, capfd, tmp_path):
    shutil.copytree(tiny_checkpoints[0] / "target", tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    config |= {"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_refused(capfd, "(?i)gemma2", tmp_path)


def test_a_drafter_for_another_model(tiny_checkpoints, capfd, tmp_path):
    config = json.loads((write_head(tmp_path, "dflash") / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"hidden_size": 64}))
    assert_refused(capfd, "64.*32", tiny_checkpoints[0] / "target", draft=str(tmp_path))
