"""Sends mixed requests to two replicas while services are killed, stopped and drained.

Another client sends heavy inputs during the faults. It sends them again once the faults are over,
when they must cause no restart or failover.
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
# SIGTERM to a whole replica, and then a new one, is one step of a rolling update.
EVERY_FAULT = [*itertools.product(SERVICES, (SIGKILL, SIGSTOP, SIGTERM))]
EVERY_FAULT += [("replica", SIGTERM)] * 2
MAX_GROWTH_MIB = 10


def inject_router_fault(cluster, traffic, signum):
    router = cluster.router
    if signum == SIGSTOP:
        router.process.suspend()
        time.sleep(3)
        return router.process.resume()
    traffic.outages.append(outage := Outage(signum == SIGTERM, time.monotonic()))
    router.process.send_signal(signum)
    assert router.process.wait(PATIENCE) == (0 if signum == SIGTERM else -signum)
    router.start()
    cluster.wait_for_replicas()
    outage.ended = time.monotonic() + 1  # A gRPC client takes a moment to connect again.


def inject_replica_fault(replica, service, signum):
    if service == "replica":
        replica.process.send_signal(signum)
        assert replica.process.wait(PATIENCE) == 0
        replica.start()
    else:
        counter = f"restarts_total {service}"
        expected = wait_until(lambda: replica.metrics().get(counter, -1) + 1)
        replica.services()[service].send_signal(signum)
        wait_until(lambda: replica.metrics().get(counter) == expected)
    wait_until(lambda: replica.metrics().get("draft_rounds_total"))
    assert is_serving(replica.config.scheduler_address)


def inject_faults(cluster, traffic, faults):
    for (service, signum), replica in zip(faults, itertools.cycle(cluster.replicas)):
        wait_until(lambda replica=replica: replica.metrics().get("requests_running"))
        began = time.monotonic()
        if service == "router":
            inject_router_fault(cluster, traffic, signum)
        else:
            inject_replica_fault(replica, service, signum)
        print(f"{signum.name} to the {service}: recovered in {time.monotonic() - began:.0f} s")


def assert_heavy_inputs_cause_no_faults(cluster, traffic, heavy, scales):
    def fault_counters():
        pages = [each.metrics() for each in (cluster.router, *cluster.replicas)]
        counters = "restarts_total", "failovers_total"
        return [{k: v for k, v in page.items() if k.startswith(counters)} for page in pages]

    before = fault_counters()
    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(lambda: [heavy.run(scale) for scale in scales])
        traffic.run(0, until=sending.done)
        sending.result()
    assert fault_counters() == before
    print(f"heavy inputs restarted nothing and moved no request: {dict(heavy.outcomes)}")


def chaos(folder, requests, faults, scales=(1, 10), seconds=3, log=None):
    """Inject `faults` under traffic, check that nothing leaks, and count the outcomes."""
    with ExitStack() as stack:
        cluster = Cluster(folder, stack, log)
        traffic = Traffic(cluster.router.config, cases=max(10, requests // 20))
        stack.enter_context(traffic.client)
        heavy = HeavyTraffic(cluster.router.config, traffic.outages, seconds)
        with ThreadPoolExecutor(2) as pool:
            injecting = pool.submit(inject_faults, cluster, traffic, faults)
            sending = pool.submit(heavy.run, scales[0], until=injecting.done)
            traffic.run(requests, until=injecting.done)
            injecting.result()
            sending.result()
        print(f"{dict(traffic.outcomes)}; the slowest took {traffic.slowest:.1f} s")
        assert_heavy_inputs_cause_no_faults(cluster, traffic, heavy, scales)

        # Every process is new by now, so measure memory after a warm-up, without faults.
        traffic.run(requests // 4)
        before = cluster.memory()
        traffic.run(requests // 4)
        growth = max(size - before[name] for name, size in cluster.memory().items())
        print(f"over {requests // 4} more requests no process grew by more than {growth:.1f} MiB")
        assert growth < MAX_GROWTH_MIB

        for replica in cluster.replicas:
            wait_until(lambda replica=replica: replica.metrics().get("kv_pages used") == 0)
        wait_until(lambda: cluster.router.metrics()["open_requests"] == 0)
        print("no page is held and no request is open")
        return traffic.outcomes


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as model:
        write_model(Path(model))
        chaos(Path(model), 2000, EVERY_FAULT)
