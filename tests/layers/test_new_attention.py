"""A recurrent kind of attention that is defined here alone, among layers with paged KV.

Its state is a decaying sum of its inputs. It loops on the host, so it runs only on a CPU.
"""

import json
from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from longstride.layers.attention import ATTENTION_KINDS
from longstride.layers.attention.base import Attention, AttentionConfig
from longstride.layers.kv_pool import Cache, CacheSpec
from longstride.layers.linear import Linear
from longstride.models.llama import Llama
from longstride.models.registry import FAMILIES
from tests.support.engine_reference import counted
from tests.support.lattice_probe import PROMPT
from tests.support.rig import Rig, job
from tests.support.tiny_models import HIDDEN, TINY_CONFIG, greedy, randomize, write_target
from tests.support.tree_logits import check_logits

DECAY = 0.7
LAYER_TYPES = ["linear_attention", "full_attention"] * 2


@dataclass(frozen=True)
class DecayCache(Cache):
    tensor: torch.Tensor  # [layers, R, hidden] each request's state
    nodes: torch.Tensor  # [layers, R, nodes, hidden] the state after each node of its tree

    def commit(self, requests, batch, accepted, paths, max_entries):
        for entry in batch.query_lens.nonzero().flatten().tolist():
            before_root = batch.query_lens[entry] - batch.scratch_lens[entry] - 1
            if (kept := accepted.num_committed[entry] - before_root) > 0:
                row = batch.future_indices[entry]
                self.tensor[:, row] = self.nodes[:, row, paths[entry, kept - 1]]

    def restore(self, future_index, source):
        self.tensor[:, future_index] = 0 if source is None else self.tensor[:, source]


@dataclass(frozen=True)
class DecaySpec(CacheSpec):
    window = bytes_per_token = 0
    bytes_per_request = 4 * HIDDEN

    def allocate(self, num_layers, size, requests):
        rows = len(requests.num_computed_tokens)
        return DecayCache(*(torch.empty(num_layers, rows, *more, HIDDEN) for more in ([], [32])))


class Decay(Attention):
    activation_size = 2 * HIDDEN

    def __init__(self, args):
        super().__init__()
        self.index, self.o_proj = args.index, Linear(HIDDEN, HIDDEN)

    def cache_spec(self, dtype):
        return DecaySpec()

    def forward(self, x, batch):
        (cache, layer), layout, out = batch.pool.layers[self.index], batch.layout, x.clone()
        for entry in layout.query_lens.nonzero().flatten().tolist():
            start, drafts = layout.query_starts[entry], layout.scratch_lens[entry]
            row, root = layout.future_indices[entry], start + layout.query_lens[entry] - drafts - 1
            state, nodes = cache.tensor[layer, row], cache.nodes[layer, row]
            for token in range(start, root):  # Only the root and the drafts may be dropped.
                out[token] = state.mul_(DECAY).add_(x[token])
            out[root] = nodes[0] = DECAY * state + x[root]
            for node in range(1, drafts + 1):
                parents = (layout.mask[entry, node, :drafts] == 2).nonzero() + 1
                parent = int(parents) if len(parents) else 0
                out[root + node] = nodes[node] = DECAY * nodes[parent] + x[root + node]
        return self.o_proj(out)


@dataclass(frozen=True)
class DecayConfig(AttentionConfig):
    def build(self, args):
        return Decay(args)


class PlainDecay(nn.Module):
    """The same layer for transformers, over whole sequences."""

    def __init__(self):
        super().__init__()
        self.o_proj = nn.Linear(HIDDEN, HIDDEN, bias=False)

    def forward(self, hidden_states, **_):
        positions = torch.arange(hidden_states.shape[1])
        weights = (DECAY ** (positions[:, None] - positions)).tril()
        return self.o_proj(weights @ hidden_states), None


@pytest.fixture
def hybrid(tmp_path, monkeypatch):
    """The checkpoint's folder, and the same model in transformers."""
    monkeypatch.setitem(ATTENTION_KINDS, "linear_attention", lambda hf_config, rope: DecayConfig())
    monkeypatch.setitem(FAMILIES, "hybrid", Hybrid)
    model = write_target(tmp_path / "plain", use_cache=False)
    for layer in model.model.layers[::2]:
        layer.self_attn = PlainDecay()
    save_file(randomize(model).state_dict(), tmp_path / "model.safetensors")
    text_config = TINY_CONFIG | {"model_type": "llama", "layer_types": LAYER_TYPES}
    (tmp_path / "config.json").write_text(json.dumps(text_config | {"model_type": "hybrid"}))
    return tmp_path, model


class Hybrid(Llama):
    model_type = "hybrid"

    @classmethod
    def read_config(cls, settings, name):
        return super().read_config(settings | {"model_type": "llama"}, name)


def test_every_node_has_the_logits_of_its_path_and_the_scheduler_is_told_of_the_state(hybrid):
    (caches,) = check_logits(*hybrid).replica.caches
    assert (caches.bytes_per_request, caches.bytes_per_token) == (2 * 4 * HIDDEN, 2 * 128)


def test_a_request_with_state_starts_afresh_after_a_repeat_or_a_retraction(hybrid):
    folder, model = hybrid
    sizes = {"kv_tokens": 96, "page_size": 4, "max_batch_tokens": 16, "state_snapshots": 0}
    rig = Rig(folder, speculation="off", **sizes)
    before = counted("retractions")
    outcomes = rig.run(*(job(PROMPT, 30) for _ in range(3)))
    assert [outcome.tokens for outcome in outcomes] == [greedy(model, PROMPT, 30)] * 3
    assert not any(outcome.request.num_cached_tokens for outcome in outcomes)
    assert counted("retractions") > before
