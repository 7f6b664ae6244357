"""Loads the TLS certificate that both public ports use."""

import ssl
from dataclasses import dataclass
from pathlib import Path

import grpc

from longstride.config import Config
from longstride.errors import SetupError


@dataclass(frozen=True)
class Tls:
    """The certificate in the form that each port needs. Both are None if TLS is off."""

    http: ssl.SSLContext | None = None
    rpc: grpc.ServerCredentials | None = None


def load_tls(config: Config) -> Tls:
    if config.tls_cert_file is None and config.tls_key_file is None:
        return Tls()
    if not config.tls_cert_file or not config.tls_key_file:
        raise SetupError("TLS needs both --tls-cert-file and --tls-key-file")
    paths = Path(config.tls_cert_file).expanduser(), Path(config.tls_key_file).expanduser()
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        chain, key = (path.read_text("utf-8-sig").encode() for path in paths)
        context.load_cert_chain(*paths, password="")  # Or OpenSSL would ask on the terminal.
    except (OSError, UnicodeError) as error:
        raise SetupError(
            "--tls-cert-file and --tls-key-file must be a PEM certificate chain and its key, "
            f"without a passphrase: {error}"
        ) from error
    return Tls(context, grpc.ssl_server_credentials([(key, chain)]))
