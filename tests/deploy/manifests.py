"""Renders the manifests, and runs the programs that check them."""

import functools
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

from longstride.supervisor.ports import free_port
from tests.support.paths import ROOT

K8S, GRAFANA = ROOT / "deploy/k8s", ROOT / "deploy/grafana"
OVERLAYS = sorted(path.name for path in (K8S / "overlays").iterdir())
COMPONENTS = tuple(sorted(path.name for path in (K8S / "components").iterdir()))
# Includes the folder that .ci/programs installs to, in case `make` did not start pytest.
SEARCH_PATH = f"{ROOT / '.tools/programs/bin'}{os.pathsep}{os.environ['PATH']}"


def find_program(name):
    if path := shutil.which(name, path=SEARCH_PATH):
        return path
    fail_or_skip = pytest.fail if os.environ.get("CI") else pytest.skip
    fail_or_skip(f"{name} is not installed; .ci/programs installs it")


def run(name, *arguments, stdin=""):
    done = subprocess.run(
        [find_program(name), *arguments], input=stdin, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@contextmanager
def running(name, *arguments):
    """Run a program in the background until the block ends."""
    with subprocess.Popen([find_program(name), *arguments]) as process:
        try:
            yield
        finally:
            process.kill()


def free_address():
    return f"127.0.0.1:{free_port()}"


@functools.cache
def render(overlay, components=(), namespace="longstride"):
    """Return an overlay's Kubernetes objects, with `components` enabled."""
    with tempfile.TemporaryDirectory() as copy:
        shutil.copytree(ROOT / "deploy", copy, dirs_exist_ok=True)
        file = Path(copy, "k8s/overlays", overlay, "kustomization.yaml")
        text = file.read_text().replace("namespace: longstride", f"namespace: {namespace}")
        for name in components:
            for line in ("components:", f"  - ../../components/{name}"):
                assert line in text
                text = text.replace(f"# {line}", line)
        file.write_text(text)
        rendered = run("kubectl", "--kubeconfig", os.devnull, "kustomize", file.parent)
    return list(yaml.safe_load_all(rendered))


def of_kind(objects, kind):
    return {each["metadata"]["name"]: each for each in objects if each["kind"] == kind}


def templates(objects):
    """Return the pod templates by name: "router" and "replica"."""
    return {
        name.removeprefix("longstride-"): deployment["spec"]["template"]
        for name, deployment in of_kind(objects, "Deployment").items()
    }


def selects(labels, template):
    """Whether a label selector matches a pod template."""
    return labels.items() <= template["metadata"]["labels"].items()


def ports(template):
    (container,) = template["spec"]["containers"]
    return {port["name"]: port["containerPort"] for port in container["ports"]}
