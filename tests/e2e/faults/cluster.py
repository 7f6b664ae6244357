"""A router and two replicas of a tiny model, run by their own commands as a cluster would."""

import os
import sys
from contextlib import suppress

import psutil

from longstride.config import Config, command_line
from longstride.supervisor.ports import free_port
from tests.support.serving_probes import metrics_at, wait_until
from tests.support.tiny_models import write_target, write_tokenizer

CONTEXT = 4096


def write_model(folder):
    write_tokenizer(folder)
    return write_target(folder, max_position_embeddings=CONTEXT)


def settings(folder):
    """Return settings in which the model drafts for itself, for four tokens per round."""
    chain = {"speculative_num_steps": 3, "speculative_eagle_topk": 1, "no_suffix": True}
    chain |= {"speculative_num_draft_tokens": 4, "draft": str(folder), "dtype": "float32"}
    sizes = {"kv_tokens": 8192, "max_running_requests": 8, "max_batch_tokens": 64}
    return chain | sizes | {"device": "cpu", "stall_seconds": 3, "request_log": False}


class Command:
    """A `longstride` command that runs in the background."""

    def __init__(self, name, folder, log=None, **options):
        self.config = Config(str(folder), **settings(folder) | options)
        self._args = [sys.executable, "-m", "longstride", name, *command_line(self.config)]
        self._log = log
        self.start()

    def start(self):
        # A tiny model gains nothing from threads, and four workers share the cores.
        env = os.environ | {"OMP_NUM_THREADS": "1", "GRPC_VERBOSITY": "ERROR"}
        self.process = psutil.Popen(self._args, stderr=self._log, env=env)

    def services(self):
        """Return the supervisor's child processes by service name."""
        return {child.cmdline()[4]: child for child in self.process.children()}

    def metrics(self):
        """Scrape the metrics. Empty while the command is down; a slow service's are missing."""
        with suppress(OSError):
            return metrics_at(f"127.0.0.1:{self.config.metrics_port or self.config.port}")
        return {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            processes = [self.process, *self.process.children()]
            self.process.terminate()
            for survivor in psutil.wait_procs(processes, timeout=15)[1]:
                survivor.kill()


class Cluster:
    def __init__(self, folder, stack, log=None):
        port, grpc_port, *ports = (free_port() for _ in range(6))
        addresses = [f"127.0.0.1:{port}" for port in ports[:2]]

        def run(name, **options):
            return stack.enter_context(Command(name, folder, log, drain_seconds=10, **options))

        self.replicas = [
            run("replica", scheduler_address=address, metrics_port=metrics_port)
            for address, metrics_port in zip(addresses, ports[2:], strict=True)
        ]
        self.router = run("router", replicas=",".join(addresses), port=port, grpc_port=grpc_port)
        self.wait_for_replicas()

    def wait_for_replicas(self):
        wait_until(lambda: self.router.metrics().get("replicas ready") == 2)

    def memory(self):
        """Return the resident memory of each process in MiB."""
        named = {"router": self.router.process}
        for index, replica in enumerate(self.replicas):
            processes = replica.services() | {"supervisor": replica.process}
            named |= {f"{name} {index}": process for name, process in processes.items()}
        return {name: process.memory_info().rss / 2**20 for name, process in named.items()}
