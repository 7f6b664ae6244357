"""`train` and `check` against a mixture of experts in an FP8 checkpoint."""

import pytest

from longstride.check import trial
from longstride.check.findings import examine
from tests.support.fp8_models import MOE, save_fp8
from tests.support.rig import Rig, job
from tests.support.tiny_models import write_target, write_tokenizer
from tests.train.learnable_target import CONTEXT, trainer


@pytest.mark.filterwarnings("ignore")
def test_a_drafter_learns_it_and_loses_little_in_fp8(tmp_path, monkeypatch):
    target, draft = tmp_path / "target", tmp_path / "draft"
    # A fully random model is chaotic: no drafter could learn it.
    model = write_target(target, "qwen3_moe", max_position_embeddings=CONTEXT, **MOE)
    for name, weight in model.named_parameters():
        weight.data *= 0.005 if "o_proj" in name or "down_proj" in name else 1
    model.lm_head.weight.data[:40] = model.lm_head.weight.data[60:] = 0
    write_tokenizer(target)
    save_fp8(model, target, "qwen")
    run = trainer(target, draft, "eagle3", answers=24, steps=40)
    assert run.run() > 2
    answer = next(answer for answer in run.answers if answer.held_out)
    prompt, rest = answer.tokens[: answer.start].tolist(), answer.tokens[answer.start :].tolist()
    rates = []
    for flag in "auto", "fp8":
        options = {"no_suffix": True, "speculative_num_draft_tokens": 8, "draft_quantization": flag}
        (outcome,) = Rig(target, draft, **options).run(job(prompt, len(rest)))
        assert outcome.tokens == rest
        rates.append(outcome.tokens_per_round)
    assert rates[1] > 0.85 * rates[0] > 2

    monkeypatch.setattr(trial, "_prompts", lambda *_: [prompt])
    monkeypatch.setattr(trial, "ANSWER_TOKENS", 16)
    settings = {"model": str(target), "draft": str(draft), "device": "cpu"}
    findings = examine(trial.run_trial(settings, 60))
    assert findings.facts["agreement"].startswith("2 of 2")
    assert findings.facts["device"].endswith("float32 with FP8 weights")
