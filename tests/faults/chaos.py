"""Sends mixed requests to two replicas while services are killed, stopped, drained and rolled."""

import itertools
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from signal import SIGKILL, SIGSTOP, SIGTERM

from chaos_cluster import Cluster, write_model
from chaos_traffic import Outage, Traffic
from serving_probes import PATIENCE, is_serving, wait_until

SERVICES = "draft-worker", "target-worker", "scheduler", "router"
# SIGTERM to a whole replica, and then a new one, is a step of a rollout.
EVERY_FAULT = [*itertools.product(SERVICES, (SIGKILL, SIGSTOP, SIGTERM))]
EVERY_FAULT += [("replica", SIGTERM)] * 2
FLAT_MIB = 10


def strike_router(cluster, traffic, number):
    router = cluster.router
    if number == SIGSTOP:
        router.process.suspend()
        time.sleep(3)
        return router.process.resume()
    traffic.outages.append(outage := Outage(number == SIGTERM, time.monotonic()))
    router.process.send_signal(number)
    assert router.process.wait(PATIENCE) == (0 if number == SIGTERM else -number)
    router.start()
    cluster.wait_for_replicas()
    outage.ended = time.monotonic() + 1  # A gRPC client takes a moment to connect again.


def strike_replica(replica, service, number):
    if service == "replica":
        replica.process.send_signal(number)
        assert replica.process.wait(PATIENCE) == 0
        replica.start()
    else:
        counter = f"restarts_total {service}"
        expected = wait_until(lambda: replica.metrics().get(counter, -1) + 1)
        replica.services()[service].send_signal(number)
        wait_until(lambda: replica.metrics().get(counter) == expected)
    wait_until(lambda: replica.metrics().get("draft_rounds_total"))
    assert is_serving(replica.config.scheduler_address)


def strike_in_turn(cluster, traffic, faults):
    for (service, number), replica in zip(faults, itertools.cycle(cluster.replicas)):
        wait_until(lambda replica=replica: replica.metrics().get("requests_running"))
        began = time.monotonic()
        if service == "router":
            strike_router(cluster, traffic, number)
        else:
            strike_replica(replica, service, number)
        print(f"{number.name} to the {service}: whole again in {time.monotonic() - began:.0f} s")


def chaos(folder, requests, faults, log=None):
    with ExitStack() as stack:
        cluster = Cluster(folder, stack, log)
        traffic = Traffic(cluster.router.config, cases=max(10, requests // 20))
        stack.enter_context(traffic.client)
        with ThreadPoolExecutor(1) as pool:
            striking = pool.submit(strike_in_turn, cluster, traffic, faults)
            traffic.run(requests, until=striking.done)
            striking.result()
        print(f"{dict(traffic.outcomes)}; the slowest took {traffic.slowest:.1f} s")

        # Every process is new by now, so memory is measured over calm traffic, after a warm-up.
        traffic.run(requests // 4)
        before = cluster.memory()
        traffic.run(requests // 4)
        growth = max(size - before[name] for name, size in cluster.memory().items())
        print(f"over {requests // 4} more requests no process grew by more than {growth:.1f} MiB")
        assert growth < FLAT_MIB

        for replica in cluster.replicas:
            wait_until(lambda replica=replica: replica.metrics().get("kv_pages used") == 0)
        wait_until(lambda: cluster.router.metrics()["open_requests"] == 0)
        print("no page is held and no request is open")
        return traffic.outcomes


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as model:
        write_model(Path(model))
        chaos(Path(model), 2000, EVERY_FAULT)
