"""Runs a router and a replica as the manifests do, on loopback, and monitors them."""

import json
import math
import os
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlencode

import grpc
import psutil
import pytest
import yaml

import longstride
from longstride.client.inference import join_chunks
from longstride.rpc.channels import CHANNEL_OPTIONS
from longstride.v1.scheduler_pb2_grpc import SchedulerStub
from tests.deploy.manifests import (
    COMPONENTS,
    GRAFANA,
    free_address,
    of_kind,
    render,
    run,
    running,
    selects,
    templates,
)
from tests.deploy.pods import API_KEY, Pod, fetch
from tests.support.paths import ROOT
from tests.support.tiny_models import write_head, write_target, write_tokenizer

GREEDY = {"temperature": 0, "ignore_eos": True, "timeout": 60}
PROMPT = "the same words, the same words, the same words"


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def snapshot_folder(pod, setting):
    """Return the Hugging Face cache folder for the model that the variable `setting` names."""
    name, commit = pod.variables[setting].replace("/", "--"), "0" * 40
    folder = Path(pod.to_host_paths(pod.variables["HF_HOME"]), "hub", f"models--{name}")
    (folder / "refs").mkdir(parents=True, exist_ok=True)
    (folder / "refs/main").write_text(commit)
    return folder / "snapshots" / commit


@contextmanager
def deployed(overlay, folder, **settings):
    """Yield ready pods by name. Tiny models are in the cache, and the Hub refuses connections."""
    subnet = f"127.{1 + os.getpid() // 256 % 250}.{os.getpid() % 256}"
    first = 1 if overlay == "cpu" else 3
    pods = {
        name: Pod(render(overlay), name, f"{subnet}.{host}", folder / name)
        for host, name in enumerate(("replica", "router"), first)
    }
    with ExitStack() as stack:
        hub = stack.enter_context(socket.socket())
        hub.bind(("127.0.0.1", 0))
        for pod in pods.values():
            write_target(snapshot_folder(pod, "MODEL"))
            write_tokenizer(snapshot_folder(pod, "MODEL"))
            if pod.variables["DRAFT"]:
                write_head(snapshot_folder(pod, "DRAFT"), "dflash")
            pod.variables["HF_ENDPOINT"] = f"http://127.0.0.1:{hub.getsockname()[1]}"
            pod.variables |= {"DEVICE": "cpu", "OMP_NUM_THREADS": "1"} | settings
            pod.start({"longstride-replicas": pods["replica"].ip})
            stack.callback(pod.stop)
        eventually(lambda: all(pod.passes_probe("startup") for pod in pods.values()))
        eventually(lambda: all(pod.passes_probe("readiness") for pod in pods.values()))
        yield pods


def connect(pods):
    return longstride.Client(pods["router"].address("grpc"), api_key=API_KEY)


@pytest.fixture(scope="module")
def pods(tmp_path_factory):
    with deployed("gpu", tmp_path_factory.mktemp("pods")) as pods:
        yield pods


@pytest.fixture(scope="module")
def targets(pods):
    """The addresses that the PodMonitor would scrape."""
    objects = render("gpu", COMPONENTS)
    monitor = of_kind(objects, "PodMonitor")["longstride"]["spec"]
    return [
        pod.address(endpoint["port"])
        for name, pod in pods.items()
        for endpoint in monitor["podMetricsEndpoints"]
        if selects(monitor["selector"]["matchLabels"], templates(objects)[name])
        and endpoint["port"] in pod.ports
    ]


@pytest.fixture(scope="module")
def queries_without_data(pods, targets, tmp_path_factory):
    """A function that sends traffic and returns the queries that still have no data after 40 s."""
    folder, address = tmp_path_factory.mktemp("prometheus"), free_address()
    settings = yaml.safe_load((GRAFANA / "prometheus.yaml").read_text())
    settings["global"]["scrape_interval"] = "500ms"
    settings["rule_files"] = [str(GRAFANA / name) for name in settings["rule_files"]]
    static = {"targets": targets, "labels": {"namespace": "longstride"}}
    settings["scrape_configs"][0]["static_configs"] = [static]
    (folder / "settings").write_text(yaml.safe_dump(settings))

    def has_data(query):
        query = query.replace("$namespace", "longstride").replace("$__rate_interval", "5m")
        reply = json.loads(fetch(f"http://{address}/api/v1/query?{urlencode({'query': query})}"))
        return any(math.isfinite(float(each["value"][1])) for each in reply["data"]["result"])

    def queries_without_data(queries):
        assert queries
        deadline = time.monotonic() + 40
        while queries and time.monotonic() < deadline:
            list(pool.map(lambda _: client.generate(PROMPT, max_tokens=48, **GREEDY), range(4)))
            with suppress(OSError):  # Prometheus is starting.
                queries = [query for query in queries if not has_data(query)]
        return queries

    prometheus = running(
        "prometheus",
        f"--config.file={folder}/settings",
        f"--storage.tsdb.path={folder}/data",
        f"--web.listen-address={address}",
    )
    with prometheus, connect(pods) as client, ThreadPoolExecutor() as pool:
        yield queries_without_data


def test_the_public_ports_require_the_api_key_from_the_secret(pods):
    url = f"http://{pods['router'].address('http')}/v1/completions"
    body = {"model": pods["router"].variables["MODEL"], "prompt": PROMPT, "max_tokens": 8}
    reply = json.loads(fetch(url, body | {"temperature": 0, "ignore_eos": True}, API_KEY))
    with connect(pods) as client:
        assert client.generate(PROMPT, max_tokens=8, **GREEDY).text == reply["choices"][0]["text"]
    assert reply["usage"]["completion_tokens"] == 8
    with pytest.raises(HTTPError, match="401"):
        fetch(url, body)


def test_the_scheduler_needs_the_services_secret(pods):
    with grpc.insecure_channel(pods["replica"].address("scheduler"), CHANNEL_OPTIONS) as channel:
        assert SchedulerStub(channel).Serve(iter(()), 30).code() == grpc.StatusCode.UNAUTHENTICATED


def test_every_query_of_every_panel_returns_data(queries_without_data):
    panels = json.loads((GRAFANA / "dashboards/longstride.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel.get("targets", ())]
    assert queries_without_data(queries) == []


def test_each_autoscaling_query_returns_one_value(queries_without_data):
    (scaled,) = of_kind(render("gpu", COMPONENTS), "ScaledObject").values()
    queries = [trigger["metadata"]["query"] for trigger in scaled["spec"]["triggers"]]
    assert queries_without_data([f"count({query}) == 1" for query in queries]) == []


def test_alerts_read_series_that_exist(queries_without_data):
    selectors = re.findall(r"longstride_\w+(?:\{.*?\})?", (GRAFANA / "alerts.yaml").read_text())
    assert queries_without_data([*selectors, 'sum(up{job="longstride"}) == 2']) == []


def test_promtool_accepts_the_metrics_and_the_docs_list_them_all(targets, queries_without_data):
    # It has no series at first.
    assert queries_without_data(["longstride_round_stage_seconds_count"]) == []
    pages = [fetch(f"http://{target}/metrics") for target in targets]
    for page in pages:
        run("promtool", "check", "metrics", stdin=page)
    section = (ROOT / "docs/operations.md").read_text().partition("\n### Every service\n")[2]
    listed = re.findall(r"(?m)^\| `(\w+)", section)
    assert sorted(listed) == sorted({*re.findall(r"(?m)^# TYPE longstride_(\w+)", "".join(pages))})


def test_each_page_names_the_model_and_version_of_its_services(pods, targets):
    replica, router = (
        sorted(re.findall(r"(?m)^longstride_info\{(.*)\} 1.0", fetch(f"http://{target}/metrics")))
        for target in targets
    )

    def labels(service):
        model = pods["router"].variables["MODEL"]
        return f'model="{model}",service="{service}",version="{version("longstride")}"'

    weights = re.search(r',weights="[0-9a-f]{16}"', replica[-1])[0]
    assert router == [labels("router")]
    assert replica == [
        labels("draft-worker"),
        labels("scheduler") + weights,
        labels("target-worker") + weights,
    ]


def test_liveness_probes_notice_a_frozen_loop(pods):
    children = psutil.Process(pods["replica"].process.pid).children()
    (scheduler,) = (child for child in children if "scheduler" in child.cmdline())
    assert all(pod.passes_probe("liveness") for pod in pods.values())
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        for process in (scheduler, psutil.Process(pods["router"].process.pid)):
            process.suspend()
            stack.callback(process.resume)
        assert not any(pool.map(lambda pod: pod.passes_probe("liveness"), pods.values()))
    eventually(lambda: all(pod.passes_probe("readiness") for pod in pods.values()))


def test_sigterm_lets_a_stream_finish_within_the_grace_period(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drain")  # Short enough for a socket's path.
    with deployed("cpu", folder, HF_HUB_OFFLINE="1") as pods, connect(pods) as client:
        children = psutil.Process(pods["replica"].process.pid).children()
        stream = client.stream(PROMPT, max_tokens=400, **GREEDY | {"speculation": False})
        chunks = [next(stream)]
        for pod in pods.values():
            pod.process.terminate()
        assert join_chunks([*chunks, *stream]).usage.completion_tokens == 400
        for pod in pods.values():
            assert pod.process.wait(pod.spec["terminationGracePeriodSeconds"]) == 0
        assert len(children) == 3 and not any(child.is_running() for child in children)
