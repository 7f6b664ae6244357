"""Checks the Grafana and Prometheus files without running a server."""

import json
import re
import runpy

import pytest
import yaml

from longstride.config import Config
from tests.deploy.manifests import COMPONENTS, GRAFANA, OVERLAYS, of_kind, render, run


def load(name):
    return yaml.safe_load((GRAFANA / name).read_text())


def test_the_committed_files_equal_the_generators_output():
    for path, text in runpy.run_path(str(GRAFANA / "generate.py"))["generated_files"]().items():
        assert path.read_text() == text, f"{path.name} is out of date: run make dashboard"


def test_promtool_passes_a_test_of_every_alert():
    run("promtool", "check", "config", GRAFANA / "prometheus.yaml")
    run("promtool", "test", "rules", GRAFANA / "alerts_test.yaml")
    alerts = {rule["alert"] for group in load("alerts.yaml")["groups"] for rule in group["rules"]}
    checks = [
        each for test in load("alerts_test.yaml")["tests"] for each in test["alert_rule_test"]
    ]
    for firing in (True, False):
        assert {each["alertname"] for each in checks if ("exp_alerts" in each) == firing} == alerts


def test_the_prometheus_operator_gets_the_same_alerts():
    (rules,) = of_kind(render("gpu", COMPONENTS), "PrometheusRule").values()
    assert rules["spec"] == load("alerts.yaml")


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_keda_scales_on_the_queues_of_its_own_namespace(overlay):
    (scaled,) = of_kind(render(overlay, ("keda",), "qwen"), "ScaledObject").values()
    queries = " ".join(trigger["metadata"]["query"] for trigger in scaled["spec"]["triggers"])
    assert re.findall(r"\{.*?\}", queries) == ['{namespace="qwen"}'] * 2


def test_compose_joins_grafana_prometheus_and_a_default_server_on_loopback():
    rendered = run("docker-compose", "--file", GRAFANA / "compose.yaml", "config", "--format=json")
    prometheus, grafana = map(json.loads(rendered)["services"].get, ("prometheus", "grafana"))
    mounts = {
        volume["target"]: GRAFANA / volume["source"]
        for volume in prometheus["volumes"] + grafana["volumes"]
        if volume["type"] == "bind"
    }
    assert all(source.exists() for source in mounts.values())

    flags = dict(word.split("=") for word in prometheus["command"])
    (job,) = load(mounts[flags["--config.file"]])["scrape_configs"]
    assert job["static_configs"] == [{"targets": [f"{Config.host}:{Config.port}"]}]
    (source,) = load("provisioning/datasources/prometheus.yaml")["datasources"]
    assert source["url"] == f"http://{flags['--web.listen-address']}"
    (provider,) = load("provisioning/dashboards/longstride.yaml")["providers"]
    assert (mounts[provider["options"]["path"]] / "longstride.json").is_file()
    assert flags["--web.listen-address"].startswith("127.0.0.1:")
    assert grafana["environment"]["GF_SERVER_HTTP_ADDR"] == "127.0.0.1"
