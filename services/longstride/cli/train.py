"""Distil a drafter from MODEL itself, on a GPU or a CPU. The model answers your prompts, or prompts
of its own, and the drafter learns to predict those answers. Repeat an interrupted command to resume
it. Serve the result with: longstride serve MODEL --draft DIR"""

import argparse
import math
import signal
import sys
from dataclasses import MISSING, fields
from pathlib import Path

from longstride.cli.options import positive_int
from longstride.errors import SetupError
from longstride.train.settings import METHODS, Training


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name or a folder")
    add("--method", choices=METHODS, required=True, help="the kind of drafter")
    add("--output", type=Path, required=True, metavar="DIR", help="where to write the drafter")
    add("--prompts", type=Path, metavar="FILE", help="JSON or text (default: the model's own)")
    add("--chat-template", metavar="FILE", help="Jinja file that replaces the model's template")
    add("--chat-template-kwargs", metavar="JSON", help="default template variables, as for serve")
    add("--minutes", type=float, metavar="M", help="time for the whole run (default: %(default)s)")
    add(
        "--answers",
        type=positive_int,
        metavar="N",
        help="generate this many answers, however long it takes",
    )
    add(
        "--steps",
        type=positive_int,
        metavar="N",
        help="train this many steps, however long it takes",
    )
    add("--overwrite", action="store_true", help="replace a finished drafter in DIR")
    add("--revision", help="branch, tag or commit of the model")
    add("--device", help="auto, cpu, cuda or cuda:N (default: %(default)s)")
    add(
        "--gpu-memory-utilization",
        type=float,
        metavar="X",
        help="while generating answers (default: %(default)s)",
    )
    add("--seed", type=int, metavar="N", help="default: %(default)s")
    optional = [spec for spec in fields(Training) if spec.default is not MISSING]
    parser.set_defaults(**{spec.name: spec.default for spec in optional})


def run(args: argparse.Namespace) -> None:
    if not 0 < args.minutes < math.inf:
        raise SetupError(f"--minutes must be positive, not {args.minutes}")
    if not -(2**63) <= args.seed < 2**64:
        raise SetupError(f"--seed must fit in 64 bits, not {args.seed}")
    from longstride.supervisor.environment import apply_service_environment

    apply_service_environment()
    from longstride.train.trainer import Trainer

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Save a checkpoint, as on Ctrl-C.
    trainer = Trainer(
        Training(**{spec.name: getattr(args, spec.name) for spec in fields(Training)})
    )
    try:
        score = trainer.run()
    except KeyboardInterrupt:
        print("Interrupted. Repeat the command to resume.", file=sys.stderr)
        raise
    print(f"Wrote {args.output} in {trainer.clock():.0f} s.")
    print(f"Held out: {score:.2f} tokens a round as a chain; a tree usually gets more.")
