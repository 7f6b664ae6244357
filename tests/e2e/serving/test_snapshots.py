"""Snapshots of recurrent state through the four services, and across a weight update."""

import torch

import longstride
from tests.support.engine_reference import prompt
from tests.support.hybrid_models import write_hybrid
from tests.support.serving_probes import metrics
from tests.support.tiny_models import write_tokenizer


def test_a_hit_restores_no_state_of_older_weights(tmp_path, device):
    old, new = (
        write_hybrid(tmp_path / name, seed=seed, mtp=True) for seed, name in enumerate("ab")
    )
    write_tokenizer(tmp_path / "a")
    tokens = prompt(0, 100)

    def cached_tokens(model):
        reply = client.generate(tokens, max_tokens=12, temperature=0)
        logits = model(torch.tensor([[*tokens, *reply.token_ids]])).logits[0, len(tokens) - 1 : -1]
        assert list(reply.token_ids) == logits.argmax(1).tolist()
        assert reply.usage.speculation.drafted
        return reply.usage.cached_tokens

    sizes = {"kv_tokens": 1024, "max_running_requests": 4, "speculative_num_draft_tokens": 8}
    with (
        longstride.launch(tmp_path / "a", device=device, dtype="float32", **sizes) as client,
        longstride.AdminClient(client.admin_address) as admin,
    ):
        assert [cached_tokens(old), cached_tokens(old)] == [0, 80]
        admin.update_weights(tmp_path / "b")
        assert metrics(client)["snapshots cached"] == 0
        assert [cached_tokens(new), cached_tokens(new)] == [0, 80]
        assert metrics(client)["snapshot_hits_total"] == 2
