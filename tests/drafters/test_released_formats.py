"""Drafters that `longstride train` wrote in a release give the same logits in every later one.

version_1.json was recorded at commit 7a429ca. For each method it has the config.json, the tensors'
shapes and the index tensors that `train` wrote there. Its logits are the ones served there,
in every twelfth column, once `fix_weights` had replaced the weights of drafter and target.
"""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.lattice_probe import PROMPT, drafting_rig, record
from tests.support.rig import Rig, job
from tests.support.tiny_models import fix_weights, write_head, write_target
from tests.train.learnable_target import write_learnable

VERSION_1 = json.loads((Path(__file__).parent / "version_1.json").read_text())


def chain_logits(target, draft):
    """The draft logits at four depths, after the prompt and again after a round: [8, vocab]."""
    sizes = {"speculative_num_steps": 4, "speculative_num_draft_tokens": 5}
    rig = Rig(target, draft, no_suffix=True, speculative_eagle_topk=1, **sizes)
    runner, rows = rig.proposer.drafter.runner, []
    top_tokens = runner.top_tokens

    def recording(logits, *where):
        rows.append(logits[0].clone())
        return top_tokens(logits, *where)

    runner.top_tokens = recording
    rig.run(job(list(range(40, 60)), 6))
    return torch.cat(rows)[:8]


@pytest.mark.parametrize("method", VERSION_1)
def test_a_drafter_of_version_1_keeps_its_logits(tmp_path, method):
    target, draft, released = tmp_path / "target", tmp_path / "draft", VERSION_1[method]
    write_learnable(target)
    draft.mkdir()
    (draft / "config.json").write_text(json.dumps(released["config"]))
    tensors = {key: torch.zeros(shape).bfloat16() for key, shape in released["shapes"].items()}
    tensors |= {key: torch.tensor(values) for key, values in released["indices"].items()}
    save_file(tensors, draft / "model.safetensors")
    fix_weights(target)
    fix_weights(draft)
    logits = chain_logits(target, draft)[:, ::12]
    torch.testing.assert_close(logits, torch.tensor(released["logits"]), atol=1e-3, rtol=0)


def test_an_eagle3_head_as_train_writes_it_keeps_its_scores(tmp_path):
    """Its layer is named `midlayer`, and it has no `norm_output`."""
    target, head = tmp_path / "target", tmp_path / "head"
    write_target(target)
    aux_layers = {"eagle_aux_hidden_state_layer_ids": [1, 2, 0]}
    file = write_head(head, "eagle3", eagle_config=aux_layers) / "model.safetensors"
    save_file({k.replace("layers.0.", "midlayer."): v for k, v in load_file(file).items()}, file)
    fix_weights(target)
    fix_weights(head)
    _, offers = record(drafting_rig(target, head, speculative_num_steps=3), PROMPT, 6)
    # Later paths overwrite earlier ones, which leaves one for each depth.
    best = {len(path): scores[0] for path, (_, scores) in offers[0].states.items()}
    assert list(best.values()) == pytest.approx([-1.3119, -1.1547, -1.3390], abs=1e-3)
