"""The chart, installed for real: `make test-k8s`. The tests share one release, and each leaves it serving."""

import gzip
import json
import os
import re
from pathlib import Path

import pytest

from tests.kubernetes.cluster import HERE, CommandError, Release, is_ready, new_namespace, run, wait_for

IMAGE = os.environ.get("TRIMARAN_TEST_IMAGE")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not IMAGE, reason="needs a cluster: run `make test-k8s`")]


@pytest.fixture(scope="module")
def installed():
    with new_namespace() as namespace:
        release = Release(namespace, IMAGE)
        try:
            release.install()
            wait_for("the first answer", release.call)
        except Exception:
            print(release.describe())
            raise
        yield release


@pytest.fixture
def release(installed, request):
    failures = request.session.testsfailed
    yield installed
    if request.session.testsfailed > failures:
        print(installed.describe())


@pytest.fixture
def ray_cluster_crd():
    """The cluster's own, or else the file that KUBERAY_CRD names, for the time of the test."""
    if run("kubectl", "get", "crd", "rayclusters.ray.io", "--ignore-not-found"):
        yield
        return
    if not (path := os.environ.get("KUBERAY_CRD")):
        pytest.skip("needs KubeRay's definition of a RayCluster: install it, or set KUBERAY_CRD to its file")
    content = Path(path).read_bytes()
    run("kubectl", "create", "--filename=-", stdin=gzip.decompress(content) if path.endswith(".gz") else content)
    wait_for("the definition", lambda: run("kubectl", "wait", "--for=condition=Established", "crd/rayclusters.ray.io"))
    yield
    run("kubectl", "delete", "crd", "rayclusters.ray.io")


def restarts(release):
    counts = {name: pod["status"]["containerStatuses"][0]["restartCount"] for name, pod in release.pods().items()}
    return {name: count for name, count in counts.items() if count}


def test_it_starts_with_no_restart_and_passes_helm_test(release):
    assert "3 of 3 models are ready" in release.namespace.helm("test", release.NAME, "--logs")
    assert restarts(release) == {}


def test_the_command_in_the_notes_lists_the_models(release):
    notes = release.namespace.helm("get", "notes", release.NAME)
    (command,) = [line.split() for line in notes.splitlines() if " exec " in line]
    status = run(*command)
    assert all(model in status for model in ("add_sub", "running_mean", "sleepy"))


def test_a_sequence_through_two_gateways_stays_whole(release):
    first, second = (pod["status"]["podIP"] for pod in release.pods("gateway").values())
    assert json.loads(release.client("sequence", first, second)) == [2, 3, 4, 5, 6, 7, 8, 9, 10, 11]


def test_a_pool_scales_up_and_down_under_load(release):
    with release.load() as load:
        with_one = load.answers_per_s()
        release.scale("pool-default", 2)
        release.settle()
        pods = release.pods("worker")
        assert len(pods) == 2
        load.await_pods(pods)
        # A busy machine can only lower a rate. Sleep caps one pod's, so take its best, and give two pods a few tries.
        best_of_two = max(load.answers_per_s() for _ in range(3))
        release.scale("pool-default", 1)
        release.settle()
        load.await_pods(release.pods("worker"))
        with_one = max(with_one, load.answers_per_s())
    assert load.errors == []
    assert best_of_two >= 1.7 * with_one


def test_an_upgrade_to_a_new_tag_fails_no_request_and_spares_the_head(release):
    release.namespace.run_pod("next-image", f"{IMAGE}-next", ["true"], "Succeeded")
    before, head = release.pods(), release.pods("head")
    secret = release.namespace.get("secret", release.NAME)["data"]
    image = release.values["image"]
    with release.load() as load:
        release.upgrade(image=image | {"tag": f"{image['tag']}-next"})
        load.await_pods(release.pods("worker"))
    assert load.errors == []
    assert load.sequences > 0
    assert before.keys() & release.pods().keys() == head.keys()
    assert release.namespace.get("secret", release.NAME)["data"] == secret
    assert restarts(release) == {}


def test_an_upgrade_stops_at_a_pod_that_cannot_load_a_model(release):
    old = release.pods("worker").keys()
    broken = {"pools": {"default": {"env": [{"name": "BROKEN", "value": "yes"}]}}}

    def failed_loads():
        return release.namespace.kubectl("logs", "deployment/trimaran-control").count("lacks a package")

    with release.load() as load:
        release.namespace.helm("upgrade", release.NAME, values=release.values | broken)
        wait_for("a third try at loading", lambda: failed_loads() >= 3)
        assert {name for name, pod in release.pods("worker").items() if is_ready(pod)} == old
        release.namespace.helm("rollback", release.NAME)
        release.settle()
    assert load.errors == []
    assert release.pods("worker").keys() == old


def test_a_new_version_of_ray_would_give_the_head_the_new_image(release):
    def head_image(**changes):
        values = release.values | {"image": {"repository": "other", "tag": "2"}} | changes
        manifest = release.namespace.helm("upgrade", "--dry-run=server", release.NAME, values=values)
        (head,) = [part for part in manifest.split("\n---\n") if "trimaran/checksum" in part]
        return head.partition(" image: ")[2].split()[0]

    assert head_image() == IMAGE
    assert head_image(ray={"version": "9.0.0"}) == "other:2"
    assert head_image(head={"image": {"tag": "3"}}) == "other:3"


@pytest.mark.parametrize("component", ["gateway", "scheduler", "control", "head", "worker"])
def test_it_recovers_when_every_pod_of_a_part_is_deleted(release, component):
    instance = wait_for("an answer", release.call)
    release.namespace.kubectl("delete", "pod", "--now", *release.pods(component))
    release.settle()
    if component in ("head", "worker"):
        wait_for("a new instance", lambda: release.call() != instance)
    release.namespace.helm("test", release.NAME)
    if component not in ("head", "worker"):
        assert wait_for("an answer", release.call) == instance, "the model was loaded again"
    with release.load() as load:
        load.await_pods(release.pods("worker"))
    assert load.errors == []


def test_open_grpc_clients_find_a_new_gateway(release):
    def has_served(pod):
        page = run(
            "kubectl", "get", "--raw", f"/api/v1/namespaces/{release.namespace.name}/pods/{pod}:8002/proxy/metrics"
        )
        return re.search(r'^trimaran_gateway_requests_total{.*"sleepy".*} [1-9]', page, re.MULTILINE)

    release.upgrade(gateway={"replicas": 1, "maxConnectionAgeSeconds": 2})
    old = release.pods("gateway").keys()
    with release.load() as load:
        release.scale("gateway", 2)
        release.settle()
        (new,) = release.pods("gateway").keys() - old
        wait_for("a request at the new gateway", lambda: has_served(new))
    assert load.errors == []


def test_uninstalling_does_not_wait_out_the_pools_drain(release):
    """The last to use the release. A pod that waited its `exitTimeoutSeconds` would outlast `wait_for`."""
    release.namespace.helm("uninstall", release.NAME)
    wait_for("the pods to go", lambda: not release.pods("worker"))


def test_the_api_server_takes_every_optional_object():
    with new_namespace() as namespace:
        namespace.helm("install", "all", f"--values={HERE / 'everything.yaml'}", values={})
        kinds = [item["kind"] for item in namespace.get("deployments,hpa,ingresses,networkpolicies,pdb")]
    counts = {"Deployment": 6, "HorizontalPodAutoscaler": 2, "Ingress": 2, "NetworkPolicy": 2, "PodDisruptionBudget": 4}
    assert {kind: kinds.count(kind) for kind in kinds} == counts


def test_the_ray_cluster_passes_kuberays_definition(ray_cluster_crd):
    values = {"ray": {"kuberay": True}, "pools": {"gpu": {"autoscaling": {"enabled": False}}}}
    with new_namespace() as namespace:
        only = "--show-only=templates/raycluster.yaml"
        manifest = namespace.helm("template", "all", only, f"--values={HERE / 'everything.yaml'}", values=values)
        create = ("create", "--validate=strict", "--filename=-")
        with pytest.raises(CommandError, match="unknown field"):
            namespace.kubectl(*create, stdin=manifest.replace("startupProbe", "startProbe").encode())
        namespace.kubectl(*create, stdin=manifest.encode())
        groups = namespace.get("raycluster", "all-trimaran")["spec"]["workerGroupSpecs"]
    assert [group["groupName"] for group in groups] == ["default", "gpu"]
