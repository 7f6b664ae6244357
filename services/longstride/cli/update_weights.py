"""Replace the weights of a running server's target or drafter from a folder, without a restart.
Running requests finish on the old weights. A checkpoint that does not match changes nothing."""

import argparse

from longstride.cli.admin import add_connection_arguments, connect


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="DIR", help="a checkpoint that the worker can read")
    add("--drafter", action="store_true", help="update the drafter, not the target")
    add("--abort", action="store_true", help="end the running requests, and do not wait for them")
    add_connection_arguments(parser)


def run(args: argparse.Namespace) -> None:
    with connect(args, "the update") as admin:
        result = admin.update_weights(args.folder, drafter=args.drafter, abort=args.abort)
    print(f"Replaced {result} tensors of the {'drafter' if args.drafter else 'target'}.")
    if not args.drafter:
        print(f"Outputs now have the weights_version {result.weights_version}.")
