"""The router's Prometheus metrics, and the page that joins them with the other services'."""

import asyncio

import grpc
from prometheus_client import Counter, Gauge, Histogram, generate_latest

from longstride.config import Config
from longstride.rpc.channels import CHANNEL_OPTIONS
from longstride.rpc.metrics import REGISTRY, join_pages
from longstride.v1.metrics_pb2 import ScrapeRequest
from longstride.v1.metrics_pb2_grpc import MetricsStub

SCRAPE_SECONDS = 2.0
_BUCKETS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]


def _seconds_histogram(name: str, help: str) -> Histogram:
    return Histogram(f"longstride_{name}_seconds", help, buckets=_BUCKETS, registry=REGISTRY)


REQUESTS = Counter(
    "longstride_requests", "Calls that have ended", ["api", "outcome"], registry=REGISTRY
)
OPEN_REQUESTS = Gauge("longstride_open_requests", "Calls in progress", registry=REGISTRY)
DURATION = _seconds_histogram("request_duration", "From a successful call's arrival to its end")
FIRST_TOKEN = _seconds_histogram(
    "time_to_first_token", "From a call's arrival to an output's first token"
)
PER_TOKEN = _seconds_histogram(
    "time_per_output_token", "An output's mean time for a token after its first"
)
CHUNK_GAP = _seconds_histogram(
    "chunk_gap", "Between two rounds of an output, whatever their tokens"
)
REPLICAS = Gauge("longstride_replicas", "Replicas that were found", ["state"], registry=REGISTRY)
FAILOVERS = Counter(
    "longstride_failovers", "Times an output went on after losing its replica", registry=REGISTRY
)


async def metrics_page(config: Config) -> bytes:
    """Return the router's metrics, joined with those of each service that answers in time.

    With `--replicas`, the page has only the router's own.
    """
    if config.replicas:
        return generate_latest(REGISTRY)
    addresses = [config.scheduler_address, config.target_address]
    if config.speculates:
        addresses.append(config.draft_address)
    return join_pages([generate_latest(REGISTRY), *await asyncio.gather(*map(_scrape, addresses))])


async def _scrape(address: str) -> bytes:
    async with grpc.aio.insecure_channel(address, CHANNEL_OPTIONS) as channel:
        try:
            return (await MetricsStub(channel).Scrape(ScrapeRequest(), timeout=SCRAPE_SECONDS)).text
        except grpc.RpcError:
            return b""
