"""Sends mixed requests to two replicas while services are killed, stopped, drained and rolled.

Another caller sends heavy inputs meanwhile, and again to the calm cluster, which must stay calm.
"""

import itertools
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from signal import SIGKILL, SIGSTOP, SIGTERM

from tests.e2e.faults.cluster import Cluster, write_model
from tests.e2e.faults.traffic import HeavyTraffic, Outage, Traffic
from tests.support.serving_probes import PATIENCE, is_serving, wait_until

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


def upset_nothing(cluster, traffic, heavy, scales):
    def troubles():
        pages = [each.metrics() for each in (cluster.router, *cluster.replicas)]
        counters = "restarts_total", "failovers_total"
        return [{k: v for k, v in page.items() if k.startswith(counters)} for page in pages]

    before = troubles()
    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(lambda: [heavy.run(scale) for scale in scales])
        traffic.run(0, until=sending.done)
        sending.result()
    assert troubles() == before
    print(f"heavy inputs restarted nothing and moved no request: {dict(heavy.outcomes)}")


def chaos(folder, requests, faults, scales=(1, 10), seconds=3, log=None):
    with ExitStack() as stack:
        cluster = Cluster(folder, stack, log)
        traffic = Traffic(cluster.router.config, cases=max(10, requests // 20))
        stack.enter_context(traffic.client)
        heavy = HeavyTraffic(cluster.router.config, traffic.outages, seconds)
        with ThreadPoolExecutor(2) as pool:
            striking = pool.submit(strike_in_turn, cluster, traffic, faults)
            sending = pool.submit(heavy.run, scales[0], until=striking.done)
            traffic.run(requests, until=striking.done)
            striking.result()
            sending.result()
        print(f"{dict(traffic.outcomes)}; the slowest took {traffic.slowest:.1f} s")
        upset_nothing(cluster, traffic, heavy, scales)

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
