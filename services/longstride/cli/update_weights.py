"""Replace the weights of a running server's target or drafter from a folder, without a restart.
Running requests finish on the old weights. A checkpoint that does not match changes nothing."""

import argparse

from longstride.config import Config
from longstride.errors import SetupError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="DIR", help="a checkpoint that the worker can read")
    add("--drafter", action="store_true", help="update the drafter, not the target")
    add(
        "--address",
        default=Config.scheduler_address,
        help="the admin address that `serve` logs, which is the scheduler's (default: %(default)s)",
    )
    add("--service-secret-file", metavar="FILE", help="the server's secret, if it has one")


def run(args: argparse.Namespace) -> None:
    import grpc

    from longstride.client.admin import AdminClient
    from longstride.client.inference import RequestError
    from longstride.rpc.auth import first_key

    secret = first_key("--service-secret-file", args.service_secret_file)
    try:
        with AdminClient(args.address, secret) as admin:
            num_tensors = admin.update_weights(args.folder, drafter=args.drafter)
    except RequestError as error:
        if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
            raise SetupError(f"nothing was changed: {error}") from error
        raise SetupError(
            f"the update failed at {args.address}, which should be the admin address that `serve` "
            f"logs: {error}"
        ) from error
    print(f"Replaced {num_tensors} tensors of the {'drafter' if args.drafter else 'target'}.")
