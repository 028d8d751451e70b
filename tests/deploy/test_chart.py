"""What the Helm chart gives an agent's pod. deploy/checks/chart.py tries it on an API server."""

import subprocess

import yaml

from tests.e2e.service import ROOT


def agents_pod(*settings):
    command = ["helm", "template", ROOT / "deploy/helm/ballast", "--show-only=templates/agent.yaml"]
    required = ["image.repository=ballast", "storage.claim=shared", "agent.nodes=3"]
    rendered = subprocess.check_output([*command, *(f"--set={s}" for s in [*required, *settings])])
    [agents] = [each for each in yaml.safe_load_all(rendered) if each["kind"] == "Deployment"]
    assert agents["spec"]["replicas"] == 3
    pod = agents["spec"]["template"]
    return pod, pod["spec"]["containers"][0]


def test_by_default_nccl_chooses_its_network_and_the_pod_has_no_privilege():
    pod, container = agents_pod()
    assert not any(word.startswith("--address") for word in container["args"])
    assert container["securityContext"]["capabilities"] == {"drop": ["ALL"]}
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 8}
    assert "hostNetwork" not in pod["spec"]


def test_the_pod_can_have_rdma_a_second_network_and_the_clusters_driver():
    pod, container = agents_pod(
        "agent.rdma.resource=rdma/hca",
        "agent.rdma.count=4",
        "agent.hostNetwork=true",
        r"agent.podAnnotations.k8s\.v1\.cni\.cncf\.io/networks=roce",
        "agent.driverFolder=/run/nvidia/lib",
    )
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 8, "rdma/hca": 4}
    assert container["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": ["IPC_LOCK"]}
    assert {"name": "LD_LIBRARY_PATH", "value": "/run/nvidia/lib"} in container["env"]
    assert pod["metadata"]["annotations"] == {"k8s.v1.cni.cncf.io/networks": "roce"}
    assert pod["spec"]["hostNetwork"] is True
    assert pod["spec"]["dnsPolicy"] == "ClusterFirstWithHostNet"


def test_a_drain_evicts_the_agent_and_memory_pressure_does_not_take_it_first():
    pod, container = agents_pod()
    [rule] = pod["spec"]["affinity"]["podAntiAffinity"].values()
    assert rule[0]["labelSelector"]["matchLabels"] == pod["metadata"]["labels"]
    assert container["resources"]["requests"].keys() == {"cpu", "memory"}


def pods_with_a_bucket(*settings):
    required = [
        "image.repository=ballast",
        "agent.nodes=3",
        "storage.bucket=s3://b/p",
        "storage.secret=key",
    ]
    command = [
        "helm",
        "template",
        ROOT / "deploy/helm/ballast",
        *(f"--set={s}" for s in [*required, *settings]),
    ]
    by_kind = {each["kind"]: each for each in yaml.safe_load_all(subprocess.check_output(command))}
    return [by_kind[kind]["spec"]["template"]["spec"] for kind in ("StatefulSet", "Deployment")]


def test_with_a_bucket_no_volume_is_shared_and_the_key_may_stay_with_the_server():
    server, agent = pods_with_a_bucket()
    assert "--storage=s3://b/p" in server["containers"][0]["args"]
    for pod in (server, agent):
        assert not any("persistentVolumeClaim" in volume for volume in pod["volumes"])
        assert pod["containers"][0]["envFrom"] == [{"secretRef": {"name": "key"}}]
    server, agent = pods_with_a_bucket("storage.agentsHaveKey=false")
    assert ["envFrom" in pod["containers"][0] for pod in (server, agent)] == [True, False]
