"""Runs the real command line, but with fake services that only answer health checks.

MODEL is a JSON object that gives each service a behaviour, such as "crash" or "hang".
"""

import json
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import grpc
from grpc_health.v1 import health, health_pb2_grpc

from longstride import SetupError
from longstride.cli.main import main
from longstride.rpc.channels import listen
from longstride.supervisor import process, supervised, supervisor

PROGRAM = [sys.executable, __file__]


def run(name, config):
    behaviour = json.loads(config.model).get(name, "serve")
    crashed = Path(config.target_address.removeprefix("unix:")).with_name("crashed")
    if behaviour.startswith("crash if ") and os.path.exists(behaviour.removeprefix("crash if ")):
        behaviour = "crash"
    if behaviour == "crash":
        crashed.touch()
        signal.raise_signal(signal.SIGKILL)
    while behaviour == "refuse after a crash" and not crashed.exists():
        time.sleep(0.02)
    if behaviour.startswith("refuse"):
        raise SetupError(behaviour)
    if behaviour == "hang":
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        print(f"{name} hangs", flush=True)
        time.sleep(60)
    stopped = threading.Event()
    for signum in signal.SIGTERM, signal.SIGINT:
        signal.signal(signum, lambda *_: stopped.set())
    server = grpc.server(ThreadPoolExecutor(1))
    health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), server)
    addresses = {
        "router": f"{config.host}:{config.grpc_port}",
        "scheduler": config.scheduler_address,
        "draft_worker": config.draft_address,
        "target_worker": config.target_address,
    }
    listen(server, addresses[name])
    server.start()
    while not stopped.wait(0.02):
        pass
    print(f"{name} stopped", flush=True)


if __name__ == "__main__":
    for service in ("router", "scheduler", "draft_worker", "target_worker"):
        sys.modules[f"longstride.{service}.service"] = SimpleNamespace(run=partial(run, service))
    process.LONGSTRIDE_COMMAND = PROGRAM
    if '"hang"' in " ".join(sys.argv):
        supervised.STOP_SECONDS = supervisor.STOP_SECONDS = 0.5
    sys.exit(main())
