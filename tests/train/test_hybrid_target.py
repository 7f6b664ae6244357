"""`train` against a target with recurrent layers, whose config states no dense MLP's width."""

import pytest
from safetensors.torch import load_file, save_file

from tests.support.hybrid_models import write_hybrid
from tests.support.rig import Rig, job
from tests.support.tiny_models import write_tokenizer
from tests.train.learnable_target import trainer


@pytest.mark.filterwarnings("ignore")
def test_dflash2_learns_it_and_is_accepted_as_a_tree(tmp_path):
    target, draft = tmp_path / "target", tmp_path / "draft"
    small = {"num_hidden_layers": 2, "full_attention_interval": 2, "max_position_embeddings": 32}
    write_hybrid(target, "qwen3_5_moe", **small)
    write_tokenizer(target)
    tensors = load_file(file := target / "model.safetensors")
    for name, weight in tensors.items():  # A fully random model is too chaotic to learn.
        weight *= 0.002 if any(part in name for part in ("o_proj", "out_proj", "down_proj")) else 1
    tensors["lm_head.weight"][:40] = tensors["lm_head.weight"][60:] = 0
    save_file(tensors, file)

    run = trainer(target, draft, "dflash2", answers=16, steps=30)
    assert run.run() > 2
    answer = next(answer for answer in run.answers if answer.held_out)
    prompt, rest = answer.tokens[: answer.start].tolist(), answer.tokens[answer.start :].tolist()
    rig = Rig(target, draft, no_suffix=True, speculative_num_draft_tokens=32)
    (outcome,) = rig.run(job(prompt, len(rest)))
    assert outcome.tokens == rest and outcome.tokens_per_round > 2
