"""Checks the rendered Kubernetes manifests, on their own and against a real API server."""

import copy
import os
import re
import secrets
import subprocess
import time

import pytest
import yaml

from longstride.cli.main import build_parser
from longstride.cli.options import given_settings
from longstride.config import Config
from tests.deploy.manifests import (
    COMPONENTS,
    OVERLAYS,
    free_address,
    of_kind,
    ports,
    render,
    run,
    running,
    selects,
    templates,
)
from tests.deploy.pods import DOCKERFILE, arguments, environment
from tests.support.paths import ROOT

# Their definitions come with KEDA and the Prometheus Operator, so a bare API server lacks them.
CUSTOM_KINDS = {"ScaledObject", "PodMonitor", "PrometheusRule"}


@pytest.fixture(params=[(o, c) for o in OVERLAYS for c in ((), COMPONENTS)], ids=str)
def objects(request):
    return render(*request.param)


def config(objects, name):
    (container,) = templates(objects)[name]["spec"]["containers"]
    args = build_parser().parse_args(arguments(container, environment(objects, container)))
    assert args.command == name
    return Config(**given_settings(args))


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    """A function that runs kubectl on the `given` objects against a private API server."""
    folder, token = tmp_path_factory.mktemp("api"), secrets.token_hex(16)
    key, store, peer, address = folder / "key", free_address(), free_address(), free_address()
    run("openssl", "ecparam", "-genkey", "-noout", "-name", "prime256v1", "-out", key)
    (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")

    def kubectl(*words, given=()):
        server = [f"--server=https://{address}", f"--token={token}", f"--kubeconfig={os.devnull}"]
        files = [f"--certificate-authority={folder}/apiserver.crt", f"--cache-dir={folder}/cache"]
        stdin = yaml.safe_dump_all(given)
        return run("kubectl", *server, *files, "--warnings-as-errors", *words, stdin=stdin)

    etcd = running(
        "etcd",
        f"--data-dir={folder}/etcd",
        f"--listen-client-urls=http://{store}",
        f"--advertise-client-urls=http://{store}",
        f"--listen-peer-urls=http://{peer}",
    )
    api_server = running(
        "kube-apiserver",
        f"--etcd-servers=http://{store}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--secure-port={address.partition(':')[2]}",
        f"--cert-dir={folder}",
        f"--token-auth-file={folder}/tokens",
        "--authorization-mode=RBAC",
        "--disable-admission-plugins=ServiceAccount",  # No controller creates the default one.
        "--service-account-issuer=local",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
        "--service-cluster-ip-range=10.96.0.0/24",
    )
    with etcd, api_server:
        deadline = time.monotonic() + 60
        while True:
            try:
                kubectl("get", "--raw=/readyz")
                break
            except AssertionError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.5)
        yield kubectl


def pod(name, template):
    metadata = {"name": name, "namespace": "longstride"}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}


def test_an_api_server_accepts_the_objects_and_their_pods(kubectl, objects):
    known = [each for each in objects if each["kind"] not in CUSTOM_KINDS]
    applied = kubectl("apply", "--validate=strict", "--filename=-", given=known)
    assert len(applied.splitlines()) == len(known)
    # The Pod Security level is enforced on pods. A Deployment would only get a warning.
    pods = [pod(*each) for each in templates(objects).items()]
    assert kubectl("create", "--dry-run=server", "--filename=-", given=pods).count("created") == 2


def test_the_namespace_enforces_the_restricted_level(kubectl):
    objects = render("gpu")
    kubectl("apply", "--filename=-", given=of_kind(objects, "Namespace").values())
    lax = copy.deepcopy(pod("lax", templates(objects)["replica"]))
    del lax["spec"]["securityContext"]["seccompProfile"]
    with pytest.raises(AssertionError, match=r'Forbidden.*violates PodSecurity "restricted'):
        kubectl("create", "--dry-run=server", "--filename=-", given=[lax])


@pytest.mark.parametrize(("overlay", "gpus"), [("gpu", 1), ("multi-gpu", 2)])
def test_both_workers_share_one_container_with_the_gpus_and_sized_shared_memory(overlay, gpus):
    objects = render(overlay)
    spec, settings = templates(objects)["replica"]["spec"], config(objects, "replica")
    (container,) = spec["containers"]
    assert settings.device == "cuda" and settings.speculates and not settings.draft_device
    assert container["resources"]["limits"]["nvidia.com/gpu"] == settings.tp == gpus
    (name,) = (m["name"] for m in container["volumeMounts"] if m["mountPath"] == "/dev/shm")
    (memory,) = (volume["emptyDir"] for volume in spec["volumes"] if volume["name"] == name)
    assert memory["medium"] == "Memory" and memory["sizeLimit"]


def test_pods_have_no_host_access_and_no_privileges(objects):
    for template in templates(objects).values():
        spec = template["spec"]
        (container,) = spec["containers"]
        assert not re.search(r"\bhost[A-Z]\w+:|privileged", yaml.safe_dump(spec))
        assert spec["automountServiceAccountToken"] is False
        assert f"\nUSER {spec['securityContext']['runAsUser']}\n" in DOCKERFILE
        assert container["securityContext"] == {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        }


def test_caches_lie_on_writable_volumes(objects):
    for template in templates(objects).values():
        (container,) = template["spec"]["containers"]
        writable = tuple(m["mountPath"] for m in container["volumeMounts"] if not m.get("readOnly"))
        variables = environment(objects, container)
        for name in ("HOME", "HF_HOME", "TMPDIR", "TRITON_CACHE_DIR"):
            assert variables[name].startswith(writable)


def test_keys_come_from_secrets_that_the_operator_creates(objects):
    assert not of_kind(objects, "Secret")
    router, replica = config(objects, "router"), config(objects, "replica")
    assert router.api_key_file and not router.allow_no_api_key
    assert router.service_secret_file and replica.service_secret_file
    assert "api-keys" not in yaml.safe_dump(templates(objects)["replica"])


def test_draining_ends_within_the_grace_period(objects):
    for name, template in templates(objects).items():
        (container,) = template["spec"]["containers"]
        pause = container["lifecycle"]["preStop"]["sleep"]["seconds"] if name == "router" else 0
        needed = pause + config(objects, name).drain_seconds
        assert needed + 15 <= template["spec"]["terminationGracePeriodSeconds"]


def test_services_and_disruption_budgets_select_their_pods(objects):
    pods, services = templates(objects), of_kind(objects, "Service")
    for service, name in (("longstride", "router"), ("longstride-replicas", "replica")):
        spec = services[service]["spec"]
        budget = of_kind(objects, "PodDisruptionBudget")[f"longstride-{name}"]["spec"]
        for labels in (spec["selector"], budget["selector"]["matchLabels"]):
            assert [each for each in pods if selects(labels, pods[each])] == [name]
        # Routers dial a headless Service's pods directly, so its ports cannot be remapped.
        assert all(port["port"] == ports(pods[name])[port["targetPort"]] for port in spec["ports"])
    assert services["longstride-replicas"]["spec"]["clusterIP"] == "None"


def test_only_routers_reach_a_scheduler(objects):
    pods = templates(objects)

    def admitted(name, direction, peers, port):
        """Return the pods that the network policies of `name` allow on `port`."""
        found = []
        for policy in of_kind(objects, "NetworkPolicy").values():
            if selects(policy["spec"]["podSelector"]["matchLabels"], pods[name]):
                for rule in policy["spec"].get(direction, ()):
                    if port in (each["port"] for each in rule["ports"]):
                        found += rule.get(peers, [{}])
        labels = [peer.get("podSelector", {}).get("matchLabels", {}) for peer in found]
        return {other for other in pods for each in labels if selects(each, pods[other])}

    replica = ports(pods["replica"])
    assert admitted("replica", "ingress", "from", replica["scheduler"]) == {"router"}
    assert admitted("router", "egress", "to", replica["scheduler"]) == {"replica"}
    assert admitted("replica", "ingress", "from", replica["metrics"]) == set(pods)
    for port in ports(pods["router"]).values():
        assert admitted("router", "ingress", "from", port) == set(pods)


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_components_take_over_the_replica_count_and_the_cache(overlay):
    objects = render(overlay, COMPONENTS)
    (scaled,) = of_kind(objects, "ScaledObject").values()
    target = of_kind(objects, "Deployment")[scaled["spec"]["scaleTargetRef"]["name"]]
    assert "replicas" not in target["spec"]
    (claim,) = of_kind(objects, "PersistentVolumeClaim")
    for template in templates(objects).values():
        volume = {"name": "models", "persistentVolumeClaim": {"claimName": claim}}
        assert volume in template["spec"]["volumes"]
    assert "longstride.json" in of_kind(objects, "ConfigMap")["longstride-dashboard"]["data"]
    assert {each["metadata"].get("namespace") for each in objects} == {"longstride", None}


def test_the_wheel_builds_from_what_the_image_copies(tmp_path):
    from hatchling.builders.wheel import WheelBuilder  # The GPU tests run without it.

    copied = re.findall(r"(?m)^!(.*)", (ROOT / ".dockerignore").read_text())
    subprocess.run(["cp", "-R", *copied, tmp_path], cwd=ROOT, check=True)
    assert (tmp_path / "constraints.txt").is_file()
    assert list(WheelBuilder(str(tmp_path)).build(versions=["standard"]))
