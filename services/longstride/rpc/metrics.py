"""Exports a process's Prometheus metrics over gRPC and, when asked, over HTTP."""

import grpc
import prometheus_client

from longstride.config import Config
from longstride.errors import SetupError
from longstride.v1 import metrics_pb2, metrics_pb2_grpc

# Holds only longstride_* metrics. Each name belongs to one service, so that the four services'
# texts can be joined into one page.
REGISTRY = prometheus_client.CollectorRegistry()
prometheus_client.disable_created_metrics()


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
