"""Fixtures that several files of router tests use."""

import json
import logging
import subprocess

import pytest

from tests.router.harness import bare_model


@pytest.fixture
def no_tokenizer(tmp_path):
    """Return settings for a model without a tokenizer, which starts quickly."""
    return bare_model(tmp_path)


@pytest.fixture
def tls(tmp_path):
    """Return settings for TLS with a new self-signed certificate."""
    cert, key = str(tmp_path / "cert.pem"), str(tmp_path / "key.pem")
    command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    files = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
    subprocess.run([*command.split(), *files], check=True, capture_output=True)
    return {"tls_cert_file": cert, "tls_key_file": key}


@pytest.fixture
def log_lines(caplog):
    """Return a function that lists the request log's lines so far, parsed."""
    caplog.set_level(logging.INFO, "longstride")
    return lambda: [json.loads(r.message) for r in caplog.records if r.name.endswith("requests")]
