"""Exports a process's Prometheus metrics over gRPC and, when asked, over HTTP."""

import re
from collections.abc import Iterable
from importlib import metadata

import grpc
import prometheus_client

from longstride.config import Config
from longstride.errors import SetupError
from longstride.v1 import metrics_pb2, metrics_pb2_grpc

# Holds only longstride_* metrics. Each series belongs to one service, so that the four services'
# pages can be joined.
REGISTRY = prometheus_client.CollectorRegistry()
prometheus_client.disable_created_metrics()

_INFO = prometheus_client.Info("longstride", "What a service serves", registry=REGISTRY)
_info_labels: dict[str, str] = {}


def introduce(service: str, config: Config) -> None:
    """Says on this process's page which service, model and version it is about."""
    try:
        version = metadata.version("longstride")
    except metadata.PackageNotFoundError:  # It runs from a checkout.
        version = "unknown"
    set_info(service=service, model=config.model_name, version=version)


def set_info(**labels: str) -> None:
    """Sets labels of longstride_info, and leaves the others."""
    _info_labels.update(labels)
    _INFO.info(_info_labels)


def join_pages(pages: Iterable[bytes]) -> bytes:
    """The text format wants a metric's samples together, under one HELP and TYPE."""
    samples: dict[bytes, bytes] = {}
    for header, lines in re.findall(
        rb"(?m)^(# HELP .*\n# TYPE .*\n)((?:\w.*\n)*)", b"".join(pages)
    ):
        samples[header] = samples.get(header, b"") + lines
    return b"".join(header + lines for header, lines in samples.items())


class _Scraper(metrics_pb2_grpc.MetricsServicer):
    def Scrape(self, request: metrics_pb2.ScrapeRequest, _: object) -> metrics_pb2.ScrapeResponse:
        return metrics_pb2.ScrapeResponse(text=prometheus_client.generate_latest(REGISTRY))


def export_metrics(server: grpc.Server | grpc.aio.Server, config: Config) -> None:
    metrics_pb2_grpc.add_MetricsServicer_to_server(_Scraper(), server)
    if config.metrics_port is not None:
        serve_metrics(config.host, config.metrics_port, REGISTRY)


def serve_metrics(host: str, port: int, registry: prometheus_client.CollectorRegistry) -> None:
    """Over HTTP, until the process ends."""
    try:
        prometheus_client.start_http_server(port, host, registry)
    except OSError as error:
        raise SetupError(f"cannot listen on {host}:{port}: {error.strerror}") from error
