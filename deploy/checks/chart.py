"""Installs the Helm chart in a real kube-apiserver. With no kubelet to start its pods, it then runs
their command lines itself, on the chart's own secrets, and trains a job.

As root, with etcd, kube-apiserver, kubectl and helm on PATH:
./dev exec python -m deploy.checks.chart
"""

import base64
import json
import os
import re
import secrets
from pathlib import Path

from deploy.checks.sandbox import ADDRESS, JOB, run, sandbox
from tests.e2e.service import ROOT, merged

CHART = ROOT / "deploy/helm/ballast"
REQUIRED = ["--set=image.repository=ballast", "--set=storage.claim=shared", "--set=agent.nodes=1"]
MONITORING = [
    "--set=monitoring.enabled=true",
    f"--set-file=monitoring.alerts={ROOT}/deploy/alerts.yml",
]
# Takes each template's other branch.
OTHER_VALUES = {
    "image": {"tag": "2", "pullSecrets": [{"name": "pull"}]},
    "tls": {"secret": "mine"},
    "server": {
        "tokenSecret": "mine",
        "flags": ["--node-timeout=60s"],
        "database": {"storageClass": "ssd"},
    },
    "agent": {
        "imageTag": "1",
        "gpus": 0,
        "cpuSlots": 4,
        "flags": ["--snapshot-memory=1GiB"],
        "env": [{"name": "NCCL_DEBUG", "value": "INFO"}],
        "resources": {"limits": {"memory": "8Gi"}},
        "runtimeClassName": "nvidia",
        "nodeSelector": None,
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}],
        "volumeMounts": [{"name": "data", "mountPath": "/data"}],
    },
    "networkPolicy": False,
}


def get(*words):
    return json.loads(run("kubectl", "get", "-ojson", *words).stdout)


def start_cluster(box):
    etcd = "http://127.0.0.1:2379"
    run(ROOT / "deploy/make-certificate", "tls", "127.0.0.1")
    run("openssl", "genrsa", "-out", "accounts.key", "2048")
    token = secrets.token_hex()
    Path("users.csv").write_text(f"{token},admin,1,system:masters\n")
    os.environ |= {"HOME": str(box.folder), "KUBECONFIG": str(box.folder / "kubeconfig")}
    cluster = ["--server=https://127.0.0.1:6443", "--certificate-authority=tls/ca.pem"]
    run("kubectl", "config", "set-cluster", "check", *cluster)
    run("kubectl", "config", "set-credentials", "admin", f"--token={token}")
    context = ["--cluster=check", "--user=admin", "--namespace=training"]
    run("kubectl", "config", "set-context", "check", *context)
    run("kubectl", "config", "use-context", "check")
    urls = [f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"]
    box.start("etcd", "--data-dir=etcd", *urls, ready=Path("etcd/member").exists)
    box.start(
        "kube-apiserver",
        f"--etcd-servers={etcd}",
        "--bind-address=127.0.0.1",
        f"--advertise-address={ADDRESS}",
        "--service-cluster-ip-range=10.0.0.0/24",
        "--tls-cert-file=tls/server.pem",
        "--tls-private-key-file=tls/server.key",
        "--token-auth-file=users.csv",
        "--service-account-issuer=check",
        "--service-account-key-file=accounts.key",
        "--service-account-signing-key-file=accounts.key",
        ready=lambda: run("kubectl", "get", "--raw=/readyz", status=None).returncode == 0,
    )
    print("Kubernetes", json.loads(run("kubectl", "get", "--raw=/version").stdout)["gitVersion"])
    print("Helm", run("helm", "version", "--short").stdout, end="")
    run("kubectl", "apply", "-f", ROOT / "deploy/checks/monitoring-crds.yaml")
    run("kubectl", "wait", "--for=condition=Established", "crd", "--all")
    run("kubectl", "create", "namespace", "training")
    run("kubectl", "create", "serviceaccount", "default")
    level = "pod-security.kubernetes.io/warn=restricted"
    run("kubectl", "label", "namespace", "training", level)


def check_objects():
    Path("other.json").write_text(json.dumps(OTHER_VALUES))
    assert "storage.claim" in run("helm", "template", CHART, *REQUIRED[::2], status=1).stderr
    for release, values in [("ballast", MONITORING), ("other", ["--values=other.json"])]:
        run("helm", "lint", "--strict", CHART, *REQUIRED, *values)
        # Helm lets an unknown field or a breach of the Pod Security level pass with a warning.
        rendered = run("helm", "template", release, CHART, *REQUIRED, *values).stdout
        strict = ["--dry-run=server", "--validate=strict", "--warnings-as-errors"]
        accepted = run("kubectl", "create", *strict, "-f-", "-oname", input=rendered).stdout
        print("Accepted:", *accepted.split())
        run("helm", "install", release, CHART, *REQUIRED, *values)
    before = get("secret", "ballast-admin-token", "ballast-tls")
    run("helm", "upgrade", "ballast", CHART, "--reuse-values", "--set=agent.cpuSlots=2")
    after = get("secret", "ballast-admin-token", "ballast-tls")
    assert [item["data"] for item in before["items"]] == [item["data"] for item in after["items"]]
    print("An upgrade kept the token and the certificate.")


class Pod:
    """A pod's container, with its mounts moved under a folder."""

    def __init__(self, workload):
        spec = get(workload)["spec"]["template"]["spec"]
        self.container = spec["containers"][0]
        self.root = Path(workload).absolute()
        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        for mount in self.container["volumeMounts"]:
            folder = Path(self.localize(mount["mountPath"]))
            folder.mkdir(parents=True, exist_ok=True)
            volume = volumes.get(mount["name"], {})
            sources = volume.get("projected", {}).get("sources", [volume])
            for secret in (source["secret"] for source in sources if "secret" in source):
                data = get("secret", secret.get("name") or secret["secretName"])["data"]
                for item in secret.get("items") or [{"key": key, "path": key} for key in data]:
                    (folder / item["path"]).write_bytes(base64.b64decode(data[item["key"]]))

    def localize(self, word):
        word = word.replace("$(NODE_NAME)", "node1")
        word = word.replace("/srv/ballast", str(Path("shared").absolute()))
        return re.sub(r"(?<![^=])/(?=(etc|var|run|dev)/|tmp$)", f"{self.root}/", word)

    def command(self):
        return [self.localize(word) for word in self.container["args"]]


def check_pods(box):
    # Stands in for the cluster's DNS, in this mount namespace alone.
    Path("hosts").write_text(f"127.0.0.1 localhost\n{ADDRESS} ballast-server.training.svc\n")
    run("mount", "--bind", "hosts", "/etc/hosts")
    server = Pod("statefulset/ballast-server")
    env = server.container["env"]
    ballast = box.client(
        **{item["name"]: server.localize(item["value"]) for item in env if "value" in item},
        BALLAST_TOKEN=Path(server.localize("/etc/ballast/admin/token")).read_text(),
    )
    box.start(*server.command(), ready=lambda: ballast("nodes", status=None).returncode == 0)

    # What the chart's notes tell the operator to type, less `kubectl exec`.
    notes = run("helm", "get", "notes", "ballast").stdout
    for pipeline in re.findall(r"-- (ballast token create .*\n.*)", notes):
        run("bash", "-o", "pipefail", "-c", pipeline, env=ballast.env)

    endpoint = get("servicemonitor/ballast")["spec"]["endpoints"][0]
    credentials = endpoint["authorization"]["credentials"]
    token = base64.b64decode(get("secret", credentials["name"])["data"][credentials["key"]])
    curl = ["curl", "--fail", "--cacert", ballast.env["BALLAST_CA_FILE"]]
    url = f"https://{endpoint['tlsConfig']['serverName']}:7471"
    run(*curl, url + server.container["readinessProbe"]["httpGet"]["path"])
    run(*curl, f"{url}/metrics", status=22)
    run(*curl, f"{url}/metrics", "-H", f"Authorization: Bearer {token.decode()}")

    agent = Pod("deployment/ballast-agent")
    assert agent.container["resources"]["limits"] == {"nvidia.com/gpu": "8"}
    probe = [agent.localize(word) for word in agent.container["readinessProbe"]["exec"]["command"]]
    # In a container the agent is process 1.
    container = ["unshare", "--pid", "--mount-proc", "--fork", *agent.command()]
    box.start(*container, ready=lambda: run(*probe, status=None).returncode == 0)
    ballast.train(merged(JOB, {"training": {"steps": 10}}))
    print("The pods' commands passed their probes, served the metrics and trained a job.")


def main():
    with sandbox("ballast", "curl", "etcd", "helm", "kube-apiserver", "kubectl") as box:
        start_cluster(box)
        check_objects()
        check_pods(box)


if __name__ == "__main__":
    main()
