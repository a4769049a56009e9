"""The chart, given to a real API server and its controllers, and its pods as local processes."""

import json
import os
import re
import shutil
import signal

import pytest

from support import deployed, kubernetes
from support.fleet import Trained
from support.kubelet import Node
from support.program import ROOT, Output, program_path

CHART = ROOT / "deploy/helm/nibble"
CPU = ("--values", CHART / "values-cpu.yaml")
WORKERS = "deployment/nibble-a-worker"
REQUIRED = {
    "image": {"repository": "nibble"},
    "credentials": {"existingSecret": "keys"},
    "job": {"model": "Qwen/Qwen3-8B", "data": "train.jsonl"},
}
PLACED = {
    "initContainers": [{"name": "prepare", "image": "busybox", "command": ["true"]}],
    "env": [{"name": "NIBBLE_LOG_FORMAT", "value": "json"}],
    "podLabels": {"team": "a"},
    "podAnnotations": {"note": "b"},
    "priorityClassName": "low",
    "nodeSelector": {"pool": "c"},
    "affinity": {"podAntiAffinity": {}},
    "tolerations": [{"key": "d", "operator": "Exists"}],
}
EVERYTHING = {
    **REQUIRED,
    "image": {"repository": "nibble", "cpuTag": "1", "cudaTag": "2", "pullSecrets": ["pull"]},
    "hubToken": {"existingSecret": "hub"},
    "dataVolume": {"persistentVolumeClaim": {"claimName": "datasets"}},
    "serviceAccount": {"existing": "mine"},
    "server": {
        **PLACED,
        "storage": {"existingClaim": "results"},
        "service": {"type": "LoadBalancer", "port": 443, "annotations": {"note": "e"}},
    },
    "workers": {
        **PLACED,
        "replicas": 0,
        "gpus": 8,
        "options": {"placement": "sharded"},
        "runtimeClassName": "nvidia",
        "cacheVolume": {"persistentVolumeClaim": {"claimName": "bases"}},
    },
    "networkPolicy": {
        "serverFrom": [{"ipBlock": {"cidr": "192.0.2.0/24"}}],
        "workerEgress": [{"ports": [{"port": 443}]}],
    },
}
BARE = {
    **REQUIRED,
    "serviceAccount": {"annotations": {"note": "f"}},
    "server": {"storage": {"className": "fast"}},
    "workers": {"releaseAtEnd": False},
    "networkPolicy": {"enabled": False},
}


@pytest.fixture(scope="module")
def control_plane(conda_forge, tmp_path_factory):
    programs = conda_forge(*kubernetes.PACKAGES)
    with kubernetes.cluster(programs, tmp_path_factory.mktemp("cluster")) as started:
        yield started


@pytest.fixture
def cluster(control_plane):
    control_plane.enter_new_namespace()
    return control_plane


def helm(cluster, verb, values, *words, release="a", **options):
    text = json.dumps(values)
    return cluster.helm(verb, release, CHART, *words, "--values=-", text=text, **options)


def admit(cluster, manifest, **options):
    apply = ["apply", "--dry-run=server", "--warnings-as-errors", "--output=json", "--filename=-"]
    return cluster.kubectl(*apply, text=manifest, **options)


def admitted(cluster, values, *words, **options):
    """The objects as the API server would store them, by kind."""
    manifest = helm(cluster, "template", values, *words, **options)
    return {one["kind"]: one for one in json.loads(admit(cluster, manifest))["items"]}


def pod_of(workload):
    return workload["spec"]["template"]["spec"]


# -- What is rendered --


@pytest.mark.parametrize("values", [REQUIRED, EVERYTHING, BARE], ids=["few", "all", "bare"])
@pytest.mark.parametrize("words", [(), CPU], ids=["gpu", "cpu"])
def test_the_chart_renders_one_text_that_is_admitted_as_restricted(cluster, values, words):
    kinds = admitted(cluster, values, *words)

    assert {"StatefulSet", "Deployment", "Service"} <= kinds.keys()
    assert "Secret" not in kinds
    assert helm(cluster, "template", values, *words) == helm(cluster, "template", values, *words)


def test_the_api_server_would_notice_a_pod_that_is_not_restricted(cluster):
    as_root = {**REQUIRED, "podSecurityContext": {"runAsNonRoot": False}}

    assert "restricted" in admit(cluster, helm(cluster, "template", as_root), check=False)


@pytest.mark.parametrize("release", ["7.b", "x" * 53])
def test_any_name_of_a_release_gives_valid_names(cluster, release):
    server = admitted(cluster, REQUIRED, release=release)["StatefulSet"]

    assert len(server["metadata"]["name"]) <= 52  # its revision's label adds 11


def test_no_service_becomes_a_variable(cluster):
    kinds = admitted(cluster, REQUIRED)

    assert not pod_of(kinds["StatefulSet"])["enableServiceLinks"]
    assert not pod_of(kinds["Deployment"])["enableServiceLinks"]


def test_workers_ask_for_gpus_unless_the_values_are_for_cpus(cluster, nibble):
    version = nibble.run("--version").stdout.split()[1]
    (gpu,) = pod_of(admitted(cluster, REQUIRED)["Deployment"])["containers"]
    (cpu,) = pod_of(admitted(cluster, REQUIRED, *CPU)["Deployment"])["containers"]

    assert (gpu["image"], cpu["image"]) == (f"nibble:{version}-cuda12", f"nibble:{version}-cpu")
    assert "--device=cuda" in gpu["args"]
    assert "--device=cpu" in cpu["args"]
    assert gpu["resources"]["limits"] == {"nvidia.com/gpu": "1"}
    assert "nvidia.com/gpu" not in cpu["resources"]["limits"]


def test_the_network_policies_select_the_pods_that_they_mean(cluster):
    found = json.loads(admit(cluster, helm(cluster, "template", REQUIRED)))["items"]
    specs = {(one["kind"], one["metadata"]["name"]): one.get("spec") for one in found}
    server = specs["StatefulSet", "nibble-a-server"]["selector"]
    worker = specs["Deployment", "nibble-a-worker"]["selector"]
    port = [{"port": 7070, "protocol": "TCP"}]

    around_server = specs["NetworkPolicy", "nibble-a-server"]
    around_worker = specs["NetworkPolicy", "nibble-a-worker"]
    assert specs["Service", "nibble-a-server"]["selector"] == server["matchLabels"]
    assert (around_server["podSelector"], around_worker["podSelector"]) == (server, worker)
    assert around_server["ingress"] == [{"ports": port, "from": [{"podSelector": worker}]}]
    assert around_worker["egress"][0] == {"ports": port, "to": [{"podSelector": server}]}


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        ({"credentials": {}}, "existingSecret"),
        ({"job": {"data": "d"}}, "model"),
        ({"job": {**REQUIRED["job"], "output": "/tmp"}}, "output"),
        ({"workers": {"replcas": 2}}, "replcas"),
        ({"workers": {"gpus": -1}}, "gpus"),
        ({"workers": {"terminationGracePeriodSeconds": 5}}, "terminationGracePeriodSeconds"),
    ],
)
def test_the_schema_refuses_wrong_values_by_name(cluster, mistake, named):
    refusal = helm(cluster, "template", {**REQUIRED, **mistake}, check=False)

    assert re.search(f"schema.*{named}", refusal, re.DOTALL)


# -- What runs --


def stage_commands(stage):
    """The RUN lines of a stage of the Dockerfile, without their mounts."""
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
    (lines,) = re.findall(rf"^FROM \S+ AS {stage}\n(.*?)(?=^FROM |\Z)", text, re.M | re.DOTALL)
    return re.findall(r"^RUN (?:--mount=\S+ +)*(.+)", lines, re.MULTILINE)


@pytest.fixture(scope="module")
def image(clean_root, packages):
    """What the Dockerfile's target `cpu` makes of the package."""
    (clean_root / "packages").mkdir()
    shutil.copy(packages["nibble"], clean_root / "packages")
    for command in [*stage_commands("runtime"), *stage_commands("cpu")]:
        clean_root.run(command, online=True)
    return clean_root


@pytest.fixture(scope="module")
def values(image, long_job):
    """An init container brings the job's files into the data volume."""
    fill = {
        "name": "fill",
        "image": "nibble",
        "command": ["sh", "-c", "cp -r /srv/job/* /data"],
        "volumeMounts": [{"name": "data", "mountPath": "/data"}],
    }
    return {
        **REQUIRED,
        "job": deployed.carry(long_job, image / "srv/job", "."),
        "hubToken": {"existingSecret": "hub"},
        "server": {"initContainers": [fill]},
        "workers": {"options": {"threads": 1}},
    }


@pytest.fixture
def node(cluster, image, nibble, tmp_path):
    nibble.run("credentials", str(tmp_path / "keys"))
    cluster.kubectl("create", "secret", "generic", "keys", f"--from-file={tmp_path}/keys")
    cluster.kubectl("create", "secret", "generic", "hub", "--from-literal=token=hf_made_up")
    with Node(cluster, image, tmp_path / "node") as started:
        yield started


def await_server(node):
    (pod,) = node.await_pods("server", 1)
    server = pod.containers[0]
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        server.process.wait_until(lambda probe=probe: server.passes(probe))
    return server


def status(server):
    return json.loads(server.exec("nibble", "status", "--json"))


def train_a_little(server, pods):
    """Leaves the job paused, after each of these workers has had a share in it."""

    def counts():
        return {worker["name"]: worker["micro_batches"] for worker in status(server)["workers"]}

    server.process.wait_until(lambda: counts().keys() == {pod.name for pod in pods})
    before = counts()
    server.exec("nibble", "resume")
    server.process.wait_until(lambda: all(counts()[name] > before[name] for name in before))
    server.exec("nibble", "pause")


def scale(node, count):
    node.cluster.kubectl("scale", WORKERS, f"--replicas={count}")
    return node.await_pods("worker", count)


def delete(node, pod):
    node.cluster.kubectl("delete", "pod", pod.name)
    node.sync()


def test_pods_come_and_go_and_the_job_ends_with_the_same_bytes(
    cluster, node, values, long_job_undisturbed, tmp_path
):
    helm(cluster, "install", {**values, "workers": {**values["workers"], "replicas": 0}}, *CPU)
    server = await_server(node)
    server.exec("nibble", "pause")
    assert server.variables["HF_TOKEN"] == "hf_made_up"

    train_a_little(server, scale(node, 1))
    train_a_little(server, scale(node, 3))
    first, second = scale(node, 2)
    delete(node, first)
    workers = node.await_pods("worker", 2)
    assert second in workers
    assert os.listdir(second.volumes["credentials"]) == ["join.json"]
    train_a_little(server, workers)

    step = status(server)["step"]
    delete(node, *node.await_pods("server", 1))
    server = await_server(node)
    node.await_pods("worker", 0)  # by nobody's hand but the chart's

    assert f"resuming after step {step}," in server.process.stderr
    assert [pod.results[0].status for pod in node.deleted if pod.component == "worker"] == [0] * 4
    assert server.passes("readinessProbe")
    access = [f"--join={tmp_path}/keys/admin.json", "--server=127.0.0.1:7070"]
    cluster.run(program_path(), "fetch", *access, f"--output={tmp_path}/fetched")
    assert Trained.read(Output(tmp_path / "fetched")) == long_job_undisturbed

    delete(node, *node.await_pods("server", 1))
    assert [result.status for result in node.deleted[-1].results] == [0, 0]
    server = await_server(node)
    server.process.wait_until(lambda: status(server)["state"] == "finished")
    node.await_pods("worker", 0)


def test_a_stopped_job_gives_its_workers_back_and_can_be_upgraded(cluster, node, values):
    endless = {**values, "job": {**values["job"], "max_steps": 10**9}}
    helm(cluster, "install", endless, *CPU)
    server = await_server(node)
    scale(node, 2)
    server.process.wait_until(lambda: status(server)["step"] > 0)

    helm(cluster, "upgrade", {**endless, "job": {**endless["job"], "save_steps": 7}}, *CPU)
    cluster.wait_until(lambda: node.sync() or node.deleted)
    server = await_server(node)
    server.process.wait_until(lambda: status(server)["state"] == "training")
    assert cluster.get(WORKERS)["spec"]["replicas"] == 2
    server.exec("nibble", "stop")

    node.await_pods("worker", 0)
    assert status(server)["state"] == "stopped"


def test_a_release_without_data_takes_jobs_and_keeps_them_through_an_eviction(
    cluster, node, values, long_job, long_job_undisturbed, tmp_path
):
    helm(cluster, "install", {**values, "job": {"model": values["job"]["model"]}}, *CPU)
    server = await_server(node)
    scale(node, 0)
    access = [f"--join={tmp_path}/keys/admin.json", "--server=127.0.0.1:7070"]
    settings = {name: value for name, value in long_job.items() if name != "model"}
    (tmp_path / "job.yaml").write_text(json.dumps(settings, default=str))
    cluster.run(program_path(), "submit", *access, "--name=first", tmp_path / "job.yaml")

    delete(node, *node.await_pods("server", 1))
    server = await_server(node)
    scale(node, 1)
    server.process.wait_until(
        lambda: [job["state"] for job in status(server)["jobs"]] == ["finished"]
    )

    cluster.run(program_path(), "fetch", *access, "--job=first", f"--output={tmp_path}/fetched")
    assert Trained.read(Output(tmp_path / "fetched")) == long_job_undisturbed
    assert cluster.get(WORKERS)["spec"]["replicas"] == 1
    server.exec("nibble", "stop")
    node.await_pods("worker", 0)


def test_a_frozen_server_fails_its_liveness_probe(cluster, node, values):
    helm(cluster, "install", {**values, "workers": {"replicas": 0}}, *CPU)
    server = await_server(node)

    os.kill(server.pid, signal.SIGSTOP)

    assert not server.passes("livenessProbe")


def test_the_account_may_scale_its_workers_and_nothing_else(cluster):
    helm(cluster, "install", REQUIRED)
    account = f"--as=system:serviceaccount:{cluster.namespace}:nibble-a"

    rules = cluster.kubectl("auth", "can-i", "--list", "--no-headers", account).splitlines()

    granted = [rule.split() for rule in rules if re.match(r"(?!selfsubject)\S", rule)]
    assert granted == [["deployments.apps/scale", "[]", "[nibble-a-worker]", "[patch]"]]


def test_a_count_in_the_values_is_helms_to_restore(cluster):
    counted = {**REQUIRED, "workers": {"replicas": 3}}
    helm(cluster, "install", counted)
    cluster.kubectl("scale", WORKERS, "--replicas=5")

    assert "conflict" in helm(cluster, "upgrade", counted, check=False)
    helm(cluster, "upgrade", counted, "--force-conflicts")

    assert cluster.get(WORKERS)["spec"]["replicas"] == 3
