"""`longstride check` on pairs that are good, and bad in each way that it can name."""

import json
import logging
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from longstride.check import trial
from longstride.check.findings import examine
from longstride.cli.main import main
from tests.support.tiny_models import VOCAB, write_head, write_target, write_tokenizer


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("check") / "Tiny-Instruct"
    write_target(folder)
    write_tokenizer(folder)
    return folder


@pytest.fixture(autouse=True)
def short_trial(monkeypatch):
    prompts = trial.read_prompts(None)[:4]
    monkeypatch.setattr(trial, "read_prompts", lambda _: prompts)
    monkeypatch.setattr(trial, "ANSWER_TOKENS", 16)
    yield
    for name in "draft_worker.loading", "target_worker.memory_plan":
        logging.getLogger(f"longstride.{name}").setLevel(logging.NOTSET)


@pytest.fixture
def check(capsys):
    def run(model, *options):
        try:
            status = main(["check", str(model), "--device=cpu", *map(str, options)])
        except SystemExit as exit:
            status = exit.code
        out, err = capsys.readouterr()
        return status, " ".join((out or err).split())

    return run


def test_a_good_drafter_works_and_its_tree_beats_its_chain(check, target, tmp_path):
    write_target(tmp_path, noise=0.015)
    status, report = check(target, "--draft", tmp_path)
    chain, tree = map(float, re.findall(r"([\d.]+) tokens a round", report))
    assert 1.5 < chain < tree
    assert "standalone" in report and "8 of 8 answers equal" in report
    assert status == 0 and report.endswith("This pair works.")


def test_a_fine_tune_may_add_a_token_that_the_embedding_lacks(check, target, tmp_path):
    write_target(tmp_path)
    tokenizer = write_tokenizer(tmp_path)
    tokenizer.add_special_tokens({"pad_token": "[PAD]", "eos_token": "[END]"})
    tokenizer.save_pretrained(tmp_path)
    assert tokenizer.eos_token_id >= VOCAB
    status, report = check(tmp_path, "--draft", target)
    assert status == 0 and report.endswith("This pair works.")


@pytest.mark.parametrize(
    "kind, aux_layers",
    [("dflash", "[1, 3]"), ("dflash2", "[1, 3]"), ("dspark", "[1, 3]"), ("eagle3", "[2, 2, 1]")],
)
def test_an_untrained_head_is_no_better_than_chance(check, target, tmp_path, kind, aux_layers):
    write_head(tmp_path, kind, base_model_name_or_path="someone/tiny-instruct")
    status, report = check(target, "--draft", tmp_path)
    assert f"{kind}, in the original layout" in report and f"layers {aux_layers}" in report
    assert "8 of 8 answers equal" in report and "no better than chance" in report
    assert "trained for" not in report and "chat template" not in report
    assert status == 1 and "does not work" in report


def test_another_target_and_a_missing_template_are_named(check, tmp_path):
    write_target(tmp_path / "Tiny")
    write_tokenizer(tmp_path / "Tiny")
    (tmp_path / "Tiny/chat_template.jinja").unlink()
    about = {"verifier": {"name_or_path": "someone/Tiny-Instruct"}}
    draft = write_head(tmp_path / "draft", "eagle3", speculators_config=about)
    status, report = check(tmp_path / "Tiny", "--draft", draft)
    assert status == 1
    assert "trained for 'someone/Tiny-Instruct'" in report and "no chat template" in report


def test_nan_logits_are_named(check, target, tmp_path):
    file = write_head(tmp_path, "dflash") / "model.safetensors"
    save_file(load_file(file) | {"norm.weight": torch.full([32], torch.nan)}, file)
    status, report = check(target, "--draft", tmp_path)
    assert status == 1 and "NaN" in report and "8 of 8 answers equal" in report


def test_a_pair_that_cannot_start_is_an_error(check, target, tmp_path):
    config = write_head(tmp_path, "dflash") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_target_layers": 36}))
    status, error = check(target, "--draft", tmp_path)
    assert status == 1 and "layer count 36" in error
    status, error = check(target)
    assert status == 1 and "has no MTP head" in error and "with --draft" in error


def test_a_near_tie_is_told_from_a_real_difference(target):
    result = trial.run_trial({"model": str(target), "draft": str(target), "device": "cpu"}, 600)
    answer, score = result.tree.answers[0], result.plain.answers[0].scores[3]
    answer.tokens[3], score.top_logprobs[1] = score.top_token_ids[1], score.logprob - 1e-5
    findings = examine(result)
    assert findings.works and "1 part at a near-tie, 0 elsewhere" in findings.facts["agreement"]

    score.top_logprobs[1] = score.logprob - 0.1
    assert not examine(result).works
    answer.tokens[3] = min(set(range(VOCAB)) - set(score.top_token_ids))
    findings = examine(result)
    assert not findings.works and "0 part at a near-tie, 1 elsewhere" in findings.facts["agreement"]


def test_time_cuts_the_trial_short_but_leaves_a_result(target, tmp_path, monkeypatch):
    monkeypatch.setattr(trial, "ANSWER_TOKENS", 100)
    settings = {"model": str(target), "draft": str(write_head(tmp_path, "eagle")), "device": "cpu"}
    result = trial.run_trial(settings, 0)
    assert trial.MIN_ROUNDS <= len(result.chain.runs) <= 2 * trial.MIN_ROUNDS
    assert "0 elsewhere" in examine(result).facts["agreement"]
