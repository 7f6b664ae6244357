"""Tell whether a drafter works with MODEL: its kind, its tokens per round on built-in prompts,
whether the output equals plain decoding, and the likely cause when few drafts are accepted.
Without --draft, the drafter is the model's own MTP head.
Exits with status 1 if the pair does not work."""

import argparse
import logging
import textwrap

from longstride.cli.options import add_config_options, given_settings, positive_int
from longstride.config import Config
from longstride.errors import SetupError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [--draft PATH] [options]"
    parser.add_argument(
        "--seconds",
        type=positive_int,
        default=40,
        metavar="N",
        help="time for decoding (default: 40)",
    )
    add_config_options(parser)


def run(args: argparse.Namespace) -> None:
    from longstride.supervisor.api_keys import without_api_key

    settings = without_api_key(given_settings(args))
    config = Config(**settings)
    if config.speculative_algorithm == "ngram":
        raise SetupError("check is for a draft model, not for suffix matching")
    if not config.names_drafter:  # A head that `serve` would pass over is an error here.
        settings["speculative_algorithm"] = "mtp"
    if config.speculation == "off" or config.random_weights or config.draft_device:
        raise SetupError("check cannot use --speculation off, --random-weights or --draft-device")
    if config.tp > 1:
        raise SetupError("check cannot use --tp: it runs in one process")
    from longstride.supervisor.environment import apply_service_environment

    apply_service_environment()
    from longstride.check.findings import examine
    from longstride.check.trial import run_trial

    # These loggers would report the check's own sizes as if the user had chosen them.
    logging.getLogger("longstride.draft_worker.loading").setLevel(logging.WARNING)
    logging.getLogger("longstride.target_worker.memory_plan").setLevel(logging.ERROR)
    findings = examine(run_trial(settings, args.seconds))
    for name, fact in findings.facts.items():
        print(f"{name:<12} {fact}")
    print(f"\n{findings.verdict}")
    for cause in findings.causes:
        print(textwrap.fill(cause, 100, initial_indent="- ", subsequent_indent="  "))
    if not findings.works:
        raise SystemExit(1)
