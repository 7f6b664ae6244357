"""Exports a process's Prometheus metrics over gRPC and, when asked, over HTTP."""

import re
from collections.abc import Iterable

import grpc
import prometheus_client

from longstride.config import Config
from longstride.errors import SetupError
from longstride.v1 import metrics_pb2, metrics_pb2_grpc
from longstride.version import package_version

# Holds only longstride_* metrics. Each series belongs to one service, so that the four services'
# /metrics pages can be merged.
REGISTRY = prometheus_client.CollectorRegistry()
prometheus_client.disable_created_metrics()

_INFO = prometheus_client.Info("longstride", "What a service serves", registry=REGISTRY)
_info_labels: dict[str, str] = {}


def set_service_info(service: str, config: Config) -> None:
    """Label this process's longstride_info metric with its service, model and version."""
    set_info(service=service, model=config.model_name, version=package_version())


def set_info(**labels: str) -> None:
    """Set the given labels of the longstride_info metric, and keep its other labels."""
    _info_labels.update(labels)
    _INFO.info(_info_labels)


def join_pages(pages: Iterable[bytes]) -> bytes:
    """Merge /metrics pages. The format needs each metric's samples under one HELP and TYPE."""
    samples: dict[bytes, bytes] = {}
    for header, lines in re.findall(
        rb"(?m)^(# HELP .*\n# TYPE .*\n)((?:\w.*\n)*)", b"".join(pages)
    ):
        samples[header] = samples.get(header, b"") + lines
    return b"".join(header + lines for header, lines in samples.items())


class _MetricsServicer(metrics_pb2_grpc.MetricsServicer):
    def Scrape(self, request: metrics_pb2.ScrapeRequest, _: object) -> metrics_pb2.ScrapeResponse:
        return metrics_pb2.ScrapeResponse(text=prometheus_client.generate_latest(REGISTRY))


def export_metrics(server: grpc.Server | grpc.aio.Server, config: Config) -> None:
    """Add the Metrics service to `server`, and also serve HTTP if --metrics-port is set."""
    metrics_pb2_grpc.add_MetricsServicer_to_server(_MetricsServicer(), server)
    if config.metrics_port is not None:
        serve_metrics(config.host, config.metrics_port, REGISTRY)


def serve_metrics(host: str, port: int, registry: prometheus_client.CollectorRegistry) -> None:
    """Serve `registry` over HTTP from a background thread until the process exits."""
    try:
        prometheus_client.start_http_server(port, host, registry)
    except OSError as error:
        raise SetupError(f"cannot listen on {host}:{port}: {error.strerror}") from error
