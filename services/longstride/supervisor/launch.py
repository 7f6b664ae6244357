"""`longstride.launch`, which starts a server from a Python program."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from longstride.client.inference import Client
from longstride.config import Config
from longstride.errors import SetupError
from longstride.launch_line.translate import LaunchLine
from longstride.rpc.auth import first_key
from longstride.supervisor.ports import free_port
from longstride.supervisor.supervisor import Supervisor, supervise

log = logging.getLogger(__name__)


class LaunchedClient(Client):
    """A client of a server that `launch` started, with that server's addresses and process ids.

    Addresses are `host:port` or `unix:path`. `addresses` and `pids` are keyed by service:
    "router", "scheduler", "target-worker" and, if there is one, "draft-worker".
    """

    def __init__(self, server: Supervisor) -> None:
        key = first_key("--api-key-file", server.config.api_key_file)
        # With TLS this address is the router's private Unix socket, which needs no certificate.
        super().__init__(server.addresses["router"], api_key=key)
        self.config = server.config
        self.grpc_address = server.grpc_address
        self.http_address = server.http_address
        self.admin_address = server.config.scheduler_address
        self.addresses = server.addresses
        self._server = server

    @property
    def pids(self) -> dict[str, int]:
        """The process id of each service, which changes when the service is restarted."""
        return {name: service.pid for name, service in self._server.services.items()}


@contextmanager
def launch(model: str | os.PathLike[str] | None = None, **options: Any) -> Iterator[LaunchedClient]:
    """Serve `model` until the `with` block ends, on free ports unless they are given.

    `options` are those of `longstride serve`, in our spelling or in vLLM's or SGLang's, with
    `request_log` off by default. A start that fails raises SetupError.
    """
    line = LaunchLine.from_keywords(options | {"model": model})
    line.log_notes()
    settings = line.settings
    if not settings.get("model"):
        raise SetupError("give a model: a Hugging Face name or a folder")
    host = settings.get("host", Config.host)
    ports = {"port": free_port(host), "grpc_port": free_port(host)}
    with supervise({"request_log": False, **ports, **settings}) as server:
        threading.Thread(target=_watch, args=(server,), daemon=True).start()
        with LaunchedClient(server) as client:
            yield client


def _watch(server: Supervisor) -> None:
    try:
        server.watch()
    except SetupError as error:
        log.error("%s; stopping the server", error)
        server.stop()
