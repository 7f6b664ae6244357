"""`longstride train` as users meet it: their files, their mistakes and their interruptions."""

import contextlib
import io
import json
import multiprocessing
import resource
import signal

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, processors

from longstride.cli.main import main
from longstride.offline.multi_step import MultiStep
from longstride.train.answers import unpack_answers
from longstride.train.distill import Student
from tests.support.rig import Rig, job
from tests.train.learnable_target import (
    CONTEXT,
    command,
    run_until_signal,
    trainer,
    write_learnable,
)

QUICK = "--answers=16", "--steps=1"
TEXTS = [f"Question {number}?" for number in range(12)]
FORMATS = {
    "messages.jsonl": lambda text: json.dumps({"messages": [{"role": "user", "content": text}]}),
    "sharegpt.jsonl": lambda text: json.dumps(
        {"conversations": [{"from": "human", "value": text}, {"from": "gpt", "value": "Theirs."}]}
    ),
    "plain.txt": str,
}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    write_learnable(folder)
    return folder


@pytest.fixture(autouse=True)
def own_sigterm():
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture
def fails(capsys):
    def run(*arguments):
        assert main(command(*arguments)) == 1
        return capsys.readouterr().err

    return run


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def prompts_of(run, target):
    tokenizer = Tokenizer.from_file(str(target / "tokenizer.json"))
    return {tokenizer.decode(a.tokens[: a.start].tolist(), False) for a in run.answers}


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_of_prompts_is_answered(target, tmp_path, name, caplog):
    lines = [*map(FORMATS[name], [*TEXTS, "x" * CONTEXT]), ""]
    (tmp_path / name).write_text("\r\n\r\n".join(lines), encoding="utf-8-sig")
    run = trainer(target, tmp_path / "draft", prompts=tmp_path / name)
    run.run()
    assert prompts_of(run, target) == {f"<s>{text}</s><s>" for text in TEXTS}
    assert "left out for having over 56 tokens: 1 row at line 25" in caplog.text
    held, studied = (
        {a.tokens[: a.start].tobytes() for a in run.answers if a.held_out == side}
        for side in (True, False)
    )
    assert held and studied and not held & studied


@pytest.mark.parametrize("name", ["messages.jsonl", "sharegpt.jsonl"])
def test_a_bad_line_is_reported_by_number(target, tmp_path, fails, name):
    good = FORMATS[name]("Hello")
    (tmp_path / name).write_text(f"{good}\n\n{good[:-3]}\n{good}\n")
    assert "line 3" in fails(target, tmp_path / "draft", "--prompts", tmp_path / name)
    assert not (tmp_path / "draft").exists()


def test_the_template_and_its_variables_are_those_of_serve(target, tmp_path, fails):
    template, file = tmp_path / "chat.jinja", tmp_path / "prompts.jsonl"
    template.write_text("{{ tone }}:{{ messages[0].content }}")
    file.write_text('{"prompt": "a"} {"prompt": "b", "chat_template_kwargs": {"tone": "own"}}')
    options = {"chat_template": str(template), "chat_template_kwargs": '{"tone": "dry"}'}
    run = trainer(target, tmp_path / "draft", prompts=file, **options)
    run.run()
    assert prompts_of(run, target) == {"dry:a", "own:b"}

    arguments = target, tmp_path / "other", f"--chat-template={template}", "--minutes=0.001"
    assert "kwargs is not valid JSON" in fails(*arguments, "--chat-template-kwargs={")
    assert "raise --minutes" in fails(*arguments, "--answers=16")
    changed = fails(*arguments, '--chat-template-kwargs={"tone": "dry"}')
    assert "differs in its chat template kwargs" in changed
    template.write_text("{{ messages | length }}")
    assert "cannot write its own prompts" in fails(target, tmp_path / "third", *arguments[2:])


def test_a_shipped_template_is_found_by_its_name(target, tmp_path, fails):
    assert "needs the token <|im_" in fails(
        target, tmp_path / "draft", "--chat-template=chatml_tools"
    )


def test_a_token_beyond_the_embedding_costs_only_the_rows_that_hold_it(tmp_path, caplog):
    target, file = tmp_path / "target", tmp_path / "prompts.txt"
    rows = write_learnable(target).config.vocab_size
    tokenizer = Tokenizer.from_file(str(target / "tokenizer.json"))
    tokenizer.add_tokens(["[NEW]"])
    assert tokenizer.token_to_id("[NEW]") == rows
    tokenizer.save(str(target / "tokenizer.json"))
    (target / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, rows]}))
    file.write_text("\n".join(["a [NEW]", *TEXTS]))
    run = trainer(target, tmp_path / "draft", prompts=file)
    run.run()
    assert prompts_of(run, target) == {f"<s>{text}</s><s>" for text in TEXTS}
    assert "outside the vocabulary" in caplog.text and "1 row at line 1" in caplog.text


@pytest.mark.parametrize(
    ("room", "steps", "file"),
    [(100, 1, "answers.pt"), (20_000, 3, "student.pt"), (20_000, 1, "model.safetensors")],
)
def test_a_failed_write_is_one_line_and_the_run_resumes(target, tmp_path, room, steps, file):
    arguments = target, tmp_path, "--answers=16", f"--steps={steps}"
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with contextlib.redirect_stderr(io.StringIO()) as error:
            status = main(command(*arguments))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    last = error.getvalue().splitlines()[-1]
    assert status == 1 and file in last and "File too large" in last
    assert not (tmp_path / "progress/partial").exists()
    assert (tmp_path / "progress/answers.pt").exists() == (file != "answers.pt")
    assert main(command(*arguments)) == 0


def test_a_drafter_that_cannot_be_written_needs_no_more_training(
    target, tmp_path, fails, monkeypatch
):
    (tmp_path / "model.safetensors").mkdir()
    assert "Is a directory" in fails(target, tmp_path, *QUICK, "--overwrite")
    (tmp_path / "model.safetensors").rmdir()
    monkeypatch.setattr(Student, "step", None)
    assert main(command(target, tmp_path, *QUICK)) == 0
    assert {path.name for path in tmp_path.iterdir()} == {"config.json", "model.safetensors"}


def test_a_seed_that_torch_cannot_take_is_refused_at_once(target, tmp_path, fails):
    assert "--seed must fit in 64 bits" in fails(target, tmp_path, f"--seed={2**64}")


def test_damaged_progress_is_named(target, tmp_path, fails):
    (tmp_path / "progress").mkdir()
    (tmp_path / "progress/answers.pt").write_bytes(b"PK\x03\x04")
    assert "answers.pt: it is damaged" in fails(target, tmp_path, *QUICK)


def test_one_prompt_is_too_few_and_more_then_work(target, tmp_path, fails):
    arguments = target, tmp_path / "draft", "--prompts", tmp_path / "prompts.txt", *QUICK
    (tmp_path / "prompts.txt").write_text("Hello\nHello\n")
    assert "several different prompts" in fails(*arguments)
    (tmp_path / "prompts.txt").write_text("Hello\nGoodbye\n")
    assert main(command(*arguments)) == 0


@pytest.mark.parametrize("own_prompts", [True, False])
def test_a_model_without_a_chat_template_continues_text_after_its_bos(tmp_path, own_prompts):
    target, file = tmp_path / "target", tmp_path / "prompts.txt"
    write_learnable(target, rope_scaling={"rope_type": "linear", "factor": 4.0})
    (target / "chat_template.jinja").unlink()
    tokenizer = Tokenizer.from_file(str(target / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save(str(target / "tokenizer.json"))
    file.write_text("\n".join(TEXTS))
    run = trainer(target, tmp_path / "draft", prompts=None if own_prompts else file)
    run.run()
    assert all(answer.tokens[0] == 0 for answer in run.answers)
    assert own_prompts or prompts_of(run, target) == {f"<s>{text}" for text in TEXTS}
    assert json.loads((tmp_path / "draft/config.json").read_text())["rope_theta"] == 10000
    assert len(Rig(target, tmp_path / "draft").run(job([0, 40], 8))[0].tokens) == 8


def test_too_few_minutes_do_not_spoil_a_longer_run(target, tmp_path, fails):
    assert "must be positive" in fails(target, tmp_path, "--minutes=0")
    assert "raise --minutes" in fails(target, tmp_path, "--minutes=0.001")
    assert not (tmp_path / "config.json").exists()
    longer = trainer(target, tmp_path, answers=70)
    longer.run()
    assert len(longer.answers) >= 70


def test_minutes_end_the_run(target, tmp_path):
    """On a clock that only reading it advances."""
    run, ticks = trainer(target, tmp_path, minutes=1, answers=None, steps=None), iter(range(99))
    run.clock = lambda: float(next(ticks))
    run.run()
    assert 50 <= run.clock() <= 63
    assert (tmp_path / "model.safetensors").exists()


def test_an_interruption_keeps_unfinished_answers(target, tmp_path, monkeypatch):
    (tmp_path / "prompts.txt").write_text("\n".join(TEXTS))
    bursts, collect = iter(range(99)), MultiStep.collect

    def interrupted(burst):
        if next(bursts) == 5:  # Each answer has 40 tokens by now, and none has ended.
            raise KeyboardInterrupt
        return collect(burst)

    monkeypatch.setattr(MultiStep, "collect", interrupted)
    with pytest.raises(KeyboardInterrupt):
        trainer(target, tmp_path, prompts=tmp_path / "prompts.txt", answers=99).run()
    saved = unpack_answers(torch.load(tmp_path / "progress/answers.pt"))
    assert len(saved) >= len(TEXTS) and all(len(a.tokens) < CONTEXT for a in saved)


def test_a_finished_drafter_is_replaced_only_when_asked(target, tmp_path, fails, capsys):
    assert main(command(target, tmp_path, *QUICK)) == 0
    assert "tokens a round" in capsys.readouterr().out
    (tmp_path / "README.md").write_text("Mine.")
    first = contents(tmp_path)
    assert "--overwrite" in fails(target, tmp_path, *QUICK)
    assert contents(tmp_path) == first

    assert "raise --minutes" in fails(target, tmp_path, "--overwrite", "--minutes=0.001")
    assert first.items() <= contents(tmp_path).items()
    assert main(command(target, tmp_path, *QUICK, "--overwrite", "--seed=1")) == 0
    second = contents(tmp_path)
    assert second.keys() == first.keys()
    assert second[tmp_path / "model.safetensors"] != first[tmp_path / "model.safetensors"]


def test_the_target_is_never_overwritten(target, fails):
    before = contents(target)
    assert "own folder" in fails(target, target / ".." / target.name, *QUICK, "--overwrite")
    assert contents(target) == before


def test_two_runs_cannot_share_a_folder(target, tmp_path, fails):
    with trainer(target, tmp_path).workspace.claimed():
        assert "another run" in fails(target, tmp_path, *QUICK)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("stage", ["answers", "student"])
def test_an_interrupted_run_resumes(target, tmp_path, monkeypatch, fails, stage, number):
    count = 80 if stage == "answers" else 16
    processes = multiprocessing.get_context("forkserver")  # The imports are paid for once.
    processes.set_forkserver_preload(["longstride.train.trainer", "torch._dynamo"])
    arguments = command(target, tmp_path, f"--answers={count}", "--steps=5")
    child = processes.Process(target=run_until_signal, args=(arguments, stage, number))
    child.start()
    child.join()
    assert child.exitcode == (-number if number == signal.SIGKILL else 130)
    assert not (tmp_path / "config.json").exists()
    saved = unpack_answers(torch.load(tmp_path / "progress/answers.pt"))
    assert saved and (len(saved) < count) == (stage == "answers")
    if stage == "student":
        assert "differs in its method" in fails(target, tmp_path, "--method=dflash")
        masters = torch.load(tmp_path / "progress/student.pt")["masters"]

    steps, learn = [], Student.step

    def counted(student, *args):
        steps.append((student.steps, student.model.fc.weight.detach().clone()))
        return learn(student, *args)

    monkeypatch.setattr(Student, "step", counted)
    resumed = trainer(target, tmp_path, answers=count, steps=5)
    resumed.run()
    assert len(resumed.answers) >= count
    for before, after in zip(saved, resumed.answers, strict=False):
        assert np.array_equal(before.tokens, after.tokens) and before.held_out == after.held_out
    assert [step for step, _ in steps] == ([0, 1, 2, 3, 4] if stage == "answers" else [3, 4])
    assert stage == "answers" or steps[0][1].equal(masters["fc.weight"])
    assert {path.name for path in tmp_path.iterdir()} == {"config.json", "model.safetensors"}
