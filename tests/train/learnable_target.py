"""A tiny target that a drafter can learn in seconds, and ways to train one for it."""

import itertools
import signal
import sys

import torch

from longstride.cli.main import main
from longstride.train import trainer as trainer_module
from longstride.train.distill import Student
from longstride.train.generation import AnswerGenerator
from longstride.train.settings import Training
from longstride.train.trainer import Trainer
from tests.support.tiny_models import write_target, write_tokenizer

CONTEXT = 64


def write_learnable(folder, **settings):
    """The next token follows mostly from the last one, and a little from the context.

    A fully random target is chaotic: no drafter could learn it.
    """
    model = write_target(folder, max_position_embeddings=CONTEXT, num_hidden_layers=5, **settings)
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight *= 0.01
            layer.mlp.down_proj.weight *= 0.005
        model.lm_head.weight *= 2
        for unused in model.lm_head.weight[:40], model.lm_head.weight[60:]:
            unused *= 1e-3  # Few tokens and no early end, but no ties either.
    model.save_pretrained(folder, max_shard_size="60KB")
    write_tokenizer(folder)
    return model


def trainer(target, output, method="eagle3", **settings):
    defaults = {"answers": 16, "steps": 1, "device": "cpu"}
    return Trainer(Training(str(target), method, output, **defaults | settings))


def command(target, output, *options):
    required = [str(target), "--method=eagle3", f"--output={output}", "--device=cpu"]
    return ["train", *required, *map(str, options)]


def run_until_signal(arguments, stage, number):
    """In a child process: the command, which gets the signal at a fixed point of a stage."""
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    owner, name, at = {"answers": (AnswerGenerator, "_keep", 40), "student": (Student, "step", 3)}[
        stage
    ]
    original, calls = getattr(owner, name), itertools.count()

    def counted(*args):
        if next(calls) == at:
            signal.raise_signal(number)
        return original(*args)

    setattr(owner, name, counted)
    # Only the periodic saves can outlive SIGKILL. The other signals must do without them.
    trainer_module.REPORTS = 1
    trainer_module.MAX_REPORT_GAP = 0 if number == signal.SIGKILL else 600
    sys.exit(main(arguments))
