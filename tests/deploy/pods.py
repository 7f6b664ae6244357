"""Runs a rendered pod as a kubelet would, with a loopback address and folders for its volumes."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import urllib.request

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from longstride.rpc.channels import CHANNEL_OPTIONS
from tests.deploy.manifests import of_kind, ports, templates
from tests.support.paths import ROOT

DOCKERFILE = (ROOT / "Dockerfile").read_text()
SECRETS = {
    "longstride": {"api-keys": "key-of-a-test\n", "service-secret": "secret-of-a-test\n"},
    "huggingface": {"token": "token-of-a-test"},
}
API_KEY = SECRETS["longstride"]["api-keys"].strip()


def fetch(url, body=None, key=None, timeout=30):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    request = urllib.request.Request(url, body and json.dumps(body).encode(), headers)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(request, timeout=timeout) as reply:
        return reply.read().decode()


def environment(objects, container):
    variables = dict(re.findall(r"(?m)^ENV (\w+)=(.*)", DOCKERFILE))
    for source in container["envFrom"]:
        variables |= of_kind(objects, "ConfigMap")[source["configMapRef"]["name"]]["data"]
    for variable in container["env"]:
        secret = variable["valueFrom"].get("secretKeyRef")
        # The only other source is the pod's CPU request. A test can spare one core at most.
        variables[variable["name"]] = SECRETS[secret["name"]][secret["key"]] if secret else "1"
    return variables


def arguments(container, variables):
    return [re.sub(r"\$\((\w+)\)", lambda name: variables[name[1]], a) for a in container["args"]]


class Pod:
    def __init__(self, objects, name, ip, folder):
        template = templates(objects)[name]
        self.spec, self.ports, self.ip = template["spec"], ports(template), ip
        (self.container,) = self.spec["containers"]
        self.variables = environment(objects, self.container)
        self.folder = folder
        self._mounts = {
            mount["name"]: mount["mountPath"] for mount in self.container["volumeMounts"]
        }
        for volume in self.spec["volumes"]:
            mounted = folder / self._mounts[volume["name"]].lstrip("/")
            mounted.mkdir(parents=True)
            for item in volume.get("secret", {}).get("items", ()):
                secret = SECRETS[volume["secret"]["secretName"]]
                (mounted / item["path"]).write_text(secret[item["key"]])

    def to_host_paths(self, text):
        """Rewrite the mount paths in `text` to point into the pod's folder."""
        mounts = "|".join(self._mounts.values())
        return re.sub(rf"(^|=)(?=(?:{mounts})(?:/|$))", rf"\g<1>{self.folder}", text)

    def start(self, dns):
        """Start the container's command. `dns` maps each Service's name to an IP address."""
        for port in self.ports.values():
            socket.create_server((self.ip, port)).close()  # Probes must reach no other server.
        words = [self.to_host_paths(word) for word in arguments(self.container, self.variables)]
        for name, ip in (dns | {"0.0.0.0": self.ip}).items():
            words = [re.sub(rf"={re.escape(name)}(?=:|$)", f"={ip}", word) for word in words]
        variables = {name: self.to_host_paths(value) for name, value in self.variables.items()}
        variables["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.defpath])
        entrypoint = json.loads(re.search(r"(?m)^ENTRYPOINT (.*)", DOCKERFILE)[1])
        self.process = subprocess.Popen([*entrypoint, *words], env=variables, cwd=self.folder)

    def stop(self):
        self.process.send_signal(signal.SIGINT)
        try:
            self.process.wait(10)
        finally:
            self.process.kill()

    def address(self, port):
        return f"{self.ip}:{self.ports.get(port, port)}"

    def passes_probe(self, kind):
        """Run the "startup", "readiness" or "liveness" probe once, and return whether it passed."""
        assert self.process.poll() is None, "the container has exited"
        probe = self.container[f"{kind}Probe"]
        timeout = probe.get("timeoutSeconds", 1)
        try:
            if http := probe.get("httpGet"):
                fetch(f"http://{self.address(http['port'])}{http['path']}", timeout=timeout)
                return True
            check = HealthCheckRequest(service=probe["grpc"].get("service", ""))
            address = self.address(probe["grpc"]["port"])
            with grpc.insecure_channel(address, CHANNEL_OPTIONS) as channel:
                reply = HealthStub(channel).Check(check, timeout)
            return reply.status == HealthCheckResponse.SERVING
        except (OSError, grpc.RpcError):
            return False
