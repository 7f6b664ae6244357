"""gRPC options that both ends of every connection agree on."""

import grpc

from longstride.errors import SetupError

# The version of the messages between services. Raise it when an older service would misread them.
PROTOCOL_VERSION = 2

_KEEPALIVE = [
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
]
# A round's hidden states can take hundreds of megabytes, so messages have no size limit.
_UNLIMITED = [("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1)]

CHANNEL_OPTIONS = [
    *_KEEPALIVE,
    *_UNLIMITED,
    # Peers start at the same time, so the first attempts to connect usually fail.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.enable_http_proxy", 0),
]
SERVER_OPTIONS = [
    *_KEEPALIVE,
    *_UNLIMITED,
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
    # By default gRPC lets two servers share a port, and splits the calls between them.
    ("grpc.so_reuseport", 0),
]


def listen(
    server: grpc.Server | grpc.aio.Server, address: str, tls: grpc.ServerCredentials | None = None
) -> None:
    """Bind `server` to `address`, or raise SetupError."""
    try:
        if tls:
            server.add_secure_port(address, tls)
        else:
            server.add_insecure_port(address)
    except RuntimeError as error:
        raise SetupError(f"cannot listen on {address}: it is in use or not local") from error
