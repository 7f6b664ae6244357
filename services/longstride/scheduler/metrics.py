"""The scheduler's Prometheus metrics."""

from collections.abc import Iterator, Sized
from dataclasses import dataclass

from prometheus_client import Counter, Histogram
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from longstride.rpc.metrics import REGISTRY
from longstride.scheduler.pages import PagePool


def _counter(name: str, help: str) -> Counter:
    return Counter(f"longstride_{name}_total", help, registry=REGISTRY)


def _seconds(name: str, help: str) -> Histogram:
    buckets = [step * 10.0**power for power in range(-3, 2) for step in (1, 2, 3, 5, 7)]
    buckets = [round(bound, 3) for bound in buckets]
    return Histogram(f"longstride_{name}_seconds", help, buckets=buckets, registry=REGISTRY)


ROUNDS = _counter("rounds", "Rounds that the target has reported.")
ROUND_TIME = _seconds("round", "From a round's plan, or the previous result if later, to its own.")
QUEUE_TIME = _seconds("queue", "From a request's arrival to its first admission.")
PROMPT_TOKENS = _counter("prompt_tokens", "Prompt tokens of admitted requests.")
CACHED_TOKENS = _counter("cached_tokens", "Prompt tokens taken from the prefix cache.")
GENERATED_TOKENS = _counter("generated_tokens", "Tokens emitted.")
DECODE_ROUNDS = _counter("speculation_rounds", "Decoding rounds, counted for each request in them.")
DRAFTED = _counter("speculation_drafted", "Draft nodes verified, roots left out.")
ACCEPTED = _counter("speculation_accepted", "Draft tokens emitted, each round's own left out.")
RETRACTIONS = _counter("retractions", "Running requests put back in the queue for lack of pages.")


@dataclass(eq=False)
class Occupancy(Collector):
    """Gauges read at scrape time. The page states come from one reading, so they always add up."""

    pool: PagePool
    running: Sized
    queued: Sized

    def collect(self) -> Iterator[GaugeMetricFamily]:
        pages = GaugeMetricFamily("longstride_kv_pages", "Pages of the KV pool.", labels=["state"])
        for state, count in self.pool.census().items():
            pages.add_metric([state], count)
        yield pages
        yield GaugeMetricFamily(
            "longstride_requests_running", "Requests in prefill or decoding.", len(self.running)
        )
        yield GaugeMetricFamily(
            "longstride_requests_queued", "Requests waiting for admission.", len(self.queued)
        )
