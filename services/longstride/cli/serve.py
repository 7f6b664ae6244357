"""Start the router, the scheduler and the workers, each in its own process, and serve MODEL over
gRPC and the OpenAI HTTP API until Ctrl-C. `longstride replica` leaves out the router."""

import argparse
import logging
import signal
from contextlib import suppress

from longstride.cli.options import add_config_options, given_settings

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [options]"
    add_config_options(parser)


def run(args: argparse.Namespace) -> None:
    from longstride.supervisor.supervisor import Terminated, supervise

    def terminate(*_: object) -> None:
        raise Terminated

    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, terminate)
    with_router = args.command == "serve"
    with suppress(KeyboardInterrupt), supervise(given_settings(args), with_router) as server:
        signal.signal(signal.SIGTERM, lambda *_: server.stop_watching())
        if with_router:
            log.info("admin address, for update-weights: %s", server.config.scheduler_address)
            url = f"{'https' if server.config.tls_cert_file else 'http'}://{server.http_address}"
            log.info("ready: gRPC at %s, HTTP at %s", server.grpc_address, url)
        else:
            log.info("ready: the scheduler is at %s", server.config.scheduler_address)
        server.watch()
        server.drain()
