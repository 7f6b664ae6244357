"""The Python names that the manual documents keep working."""

import subprocess
import sys

import grpc
import pytest

import longstride
from longstride.client import RequestError
from longstride.supervisor.ports import free_port
from longstride.v1 import admin_pb2, inference_pb2

NAMES = ["AdminClient", "AsyncClient", "Client", "Config", "SetupError", "launch"]


def test_the_documented_names_resolve_without_importing_torch():
    script = (
        f"import sys, longstride; from longstride import {', '.join(NAMES)}; "
        "longstride.client.RequestError; print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "transformers"} & set(modules)
    assert sorted(longstride.__all__) == NAMES


def test_each_name_is_the_object_and_not_a_module_of_that_name():
    assert [getattr(longstride, name).__name__ for name in NAMES] == NAMES


def test_a_failed_call_raises_request_error():
    address = f"127.0.0.1:{free_port()}"
    with longstride.Client(address) as client, pytest.raises(RequestError) as failure:
        client.generate("Hi", timeout=5)
    assert isinstance(failure.value, grpc.RpcError)
    assert failure.value.code() == grpc.StatusCode.UNAVAILABLE


def test_the_public_services_keep_their_names():
    methods = {
        method.full_name
        for module in (admin_pb2, inference_pb2)
        for service in module.DESCRIPTOR.services_by_name.values()
        for method in service.methods
    }
    assert methods >= {
        "longstride.v1.Admin.UpdateWeights",
        "longstride.v1.Inference.Generate",
        "longstride.v1.Inference.GetModel",
    }
