"""The model's own MTP head through the four services, and through the target's weight updates."""

import os
import signal

import pytest

import longstride
from longstride.client.inference import RequestError
from tests.support.hybrid_models import write_hybrid
from tests.support.mtp_models import head_tensors, replace_head
from tests.support.serving_probes import metrics, wait_until
from tests.support.tiny_models import write_tokenizer
from tests.support.updatable_pair import TREES, fresh_rounds, served_rounds

SIZES = {"kv_tokens": 1024, "max_running_requests": 4, "max_batch_tokens": 128}


def test_the_head_follows_the_targets_updates(tmp_path, device):
    old, new, mixed, bare = (tmp_path / name for name in ("old", "new", "mixed", "bare"))
    for folder, seed in (old, 0), (new, 4), (mixed, 0), (bare, 0):
        write_hybrid(folder, seed=seed, mtp=folder != bare)
    write_tokenizer(old)
    replace_head(mixed, head_tensors(new))
    expected = {folder: fresh_rounds(folder, None) for folder in (old, new, mixed)}
    assert expected[old] != expected[mixed]

    with (
        longstride.launch(old, device=device, **TREES | SIZES) as client,
        longstride.AdminClient(client.admin_address) as admin,
    ):
        assert client.model().drafter == "mtp"
        with_head = admin.update_weights(new)
        assert served_rounds(client) == expected[new]
        assert admin.update_weights(bare) == with_head - len(head_tensors(new))
        assert served_rounds(client) == expected[mixed]
        assert admin.update_weights(head_tensors(old)) == len(head_tensors(old))
        assert served_rounds(client) == expected[old]

        replace_head(bare, {"mtp.fc.weight": head_tensors(new)["mtp.fc.weight"]})
        with pytest.raises(RequestError, match=r"lacks tensors: mtp\."):
            admin.update_weights(bare)

        # An update that comes while the draft worker restarts still reaches the head.
        os.kill(client.pids["draft-worker"], signal.SIGKILL)
        wait_until(lambda: metrics(client).get("restarts_total draft-worker"))
        assert admin.update_weights(mixed) < with_head
        wait_until(lambda: client.generate([5, 6], max_tokens=4).usage.speculation.drafted)
        assert served_rounds(client) == expected[mixed]
