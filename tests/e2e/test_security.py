"""Tokens, roles, TLS, and clients that misbehave."""

import json
import re
import signal
import socket
import ssl
import subprocess
import urllib.error
import urllib.request

import pytest

from tests.e2e.service import ROOT, merged, until
from tests.e2e.team import make_certificate
from tests.e2e.test_api import SERVICE, grpcurl

READS = {
    "GetJob",
    "ListJobs",
    "WatchJob",
    "ListSteps",
    "ListEvents",
    "ListCheckpoints",
    "ReadLog",
    "ListNodes",
    "GetServer",
    "GetUsage",
    "CompareJobs",
    "ListEvaluations",
    "GetSweep",
    "ListSweeps",
    "ListExports",
    "CreateSignInCode",
}
CHANGES = {"CreateJob", "ParseJob", "PauseJob", "ResumeJob", "CancelJob", "DeleteJob"}
CHANGES |= {"ForkJob", "LabelJob", "CreateSweep", "CancelSweep", "CreateExport", "DeleteExport"}
ALLOWED = {"reader": READS, "submitter": READS | CHANGES | {"ListRows"}, "agent": {"Attach"}}


def every_method():
    return [
        f"ballast.v1.{service}/{method}"
        for name, service in [("coordinator", "Coordinator"), ("agent", "AgentLink")]
        for method in re.findall(
            r"rpc (\w+)", (ROOT / f"proto/ballast/v1/{name}.proto").read_text()
        )
    ]


def fetch(url, token=None, **options):
    """The HTTP status."""
    request = urllib.request.Request(
        url, headers={"Authorization": f"Bearer {token}"} if token else {}
    )
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(**options)
    )
    try:
        with opener.open(request) as response:
            return response.status
    except urllib.error.HTTPError as error:
        return error.code


@pytest.mark.service
def test_every_call_is_refused_without_a_token_and_to_each_role_that_may_not_make_it(
    team, tmp_path
):
    team.serve()
    protoset = tmp_path / "api.protoset"
    grpcurl(team, "describe", flags=["-protoset-out", protoset])
    flags = ["-protoset", protoset]
    methods = every_method()
    assert len(methods) > 20
    for token in ("", "0" * 64):
        for method in methods:
            assert "Unauthenticated" in grpcurl(team, method, {}, token, flags), method
        assert "Unauthenticated" in grpcurl(team, "list", token=token)
    assert "SERVING" in grpcurl(team, "grpc.health.v1.Health/Check", {}, "", flags)
    for role in ("reader", "submitter", "agent", "admin"):
        token = team.token("someone", role)
        answers = {
            method.split("/")[1]: grpcurl(team, method, {}, token, flags) for method in methods
        }
        allowed = {
            name
            for name, answer in answers.items()
            if not re.search("PermissionDenied|Unauthenticated", answer)
        }
        assert allowed == ALLOWED.get(role, set(answers)), role
        assert fetch(f"http://{team.endpoint()['http']}/api/jobs", token) == (
            403 if role == "agent" else 200
        )
    assert fetch(f"http://{team.endpoint()['http']}/api/jobs") == 401


def test_only_the_owner_or_an_admin_changes_a_job_and_limits_hold(team, text_spec):
    team.serve()
    ann = {"BALLAST_TOKEN": team.token("ann", "submitter", "--max-slots=2")}
    bob = {"BALLAST_TOKEN": team.token("bob", "submitter", "--max-priority=3")}
    job = team.job_in(team("submit", team.write(text_spec()), env=ann).stdout)
    assert job.show()["user"] == "ann"
    for command in ("pause", "resume", "cancel", "delete"):
        assert "belongs to ann" in team(command, job.id, env=bob, status=2).stderr
    team("pause", job.id, env=ann)
    for setting, limit in [("priority=1", "at most 0"), ("resources.ranks=3", "at most 2")]:
        assert limit in team("resume", job.id, "--set", setting, env=ann, status=2).stderr
        assert (
            limit
            in team("submit", team.write(text_spec()), "--set", setting, env=ann, status=2).stderr
        )
    team("submit", team.write(text_spec(priority=3)), env=bob)
    team("cancel", job.id)


def test_a_revoked_token_ends_its_streams_and_no_secret_is_written_down(team, text_spec):
    team.serve()
    secret = team.token("ann", "submitter")
    job = team.job_in(
        team(
            "submit", team.write(text_spec(resources={"ranks": 9})), env={"BALLAST_TOKEN": secret}
        ).stdout
    )
    team.join("n")
    command = ["ballast", "watch", job.id, "--json"]
    with subprocess.Popen(
        command,
        env=team.env | {"BALLAST_TOKEN": secret},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as watcher:
        watcher.stdout.readline()
        for token in team.records("token", "list"):
            team("token", "revoke", token["id"])
        assert b"revoked" in watcher.communicate()[1]
    until(lambda: team.node("n")["state"] == "DISCONNECTED", "the agent to be turned away")
    team.stop_server()
    team.serve()
    assert "revoked" in team("jobs", env={"BALLAST_TOKEN": secret}, status=2).stderr

    secrets = [secret, (team.folder / "agent.token").read_text(), team.env["BALLAST_TOKEN"]]
    files = [
        *team.folder.glob("*.log"),
        *team.home.glob("ballast.db*"),
        *team.storage.rglob("*.log"),
    ]
    written = (
        b"".join(path.read_bytes() for path in files)
        + repr([team.metrics(), team.records("token", "list"), job.show()]).encode()
    )
    assert [secret for secret in secrets if secret.encode() in written] == []


def test_tls_covers_both_ports_and_the_certificate_is_checked(team, tmp_path):
    certificate, key = make_certificate(tmp_path, "127.0.0.1")
    team.serve("--tls-cert", certificate, "--tls-key", key)
    team("jobs", env={"BALLAST_CA_FILE": str(certificate)})
    assert "agree about TLS" in team("jobs", status=3).stderr
    (tmp_path / "other").mkdir()
    other, other_key = make_certificate(tmp_path / "other", "127.0.0.1")
    assert (
        "self-signed certificate"
        in team("jobs", env={"BALLAST_CA_FILE": str(other)}, status=3).stderr
    )
    assert (
        fetch(
            f"https://{team.endpoint()['http']}/healthz",
            context=ssl.create_default_context(cafile=certificate),
        )
        == 200
    )

    command = [
        "ballast-server",
        "--database",
        tmp_path / "db",
        "--storage",
        tmp_path,
        "--listen=127.0.0.1:0",
        "--http=127.0.0.1:0",
    ]
    wrong = subprocess.run(
        [*command, "--tls-cert", certificate, "--tls-key", other_key],
        capture_output=True,
        text=True,
    )
    assert (wrong.returncode, "its own key" in wrong.stderr) == (2, True)


def test_beyond_loopback_tls_must_be_turned_off_by_name_and_metrics_need_a_token(network, team):
    team.prefix = network[0]
    team.env["BALLAST_INSECURE"] = "1"
    team.serve("--insecure", host="192.0.2.1")
    assert "token is missing" in team("jobs", env={"BALLAST_TOKEN": ""}, status=2).stderr
    script = "import sys; from tests.e2e.test_security import fetch"
    script += "; print(*(fetch(sys.argv[1], t) for t in sys.argv[2:]))"
    url = f"http://{team.endpoint()['http']}/metrics"
    command = [*network[1], "python", "-c", script, url, "", team.token("prometheus", "reader")]
    assert subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout == "401 200\n"
    listing = subprocess.run(
        [*network[1], "grpcurl", "-plaintext", team.endpoint()["grpc"], "list"],
        capture_output=True,
        text=True,
    )
    assert "does not support the reflection API" in listing.stderr


@pytest.mark.service
def test_clients_that_misbehave_get_a_status_and_nobody_else_notices(team, text_spec):
    team.serve("--max-queued-jobs=3").join("n", 2)
    job = team.submit(text_spec(training={"steps": 30}))
    watchers = [
        subprocess.Popen(
            ["ballast", "watch", job.id, "--json"], env=team.env, stdout=subprocess.PIPE
        )
        for _ in range(2)
    ]
    try:
        for watcher, fate in zip(watchers, [signal.SIGSTOP, signal.SIGKILL], strict=True):
            watcher.stdout.readline()
            watcher.send_signal(fate)
        for address in team.endpoint().values():
            with socket.create_connection(address.split(":")) as raw:
                raw.sendall(bytes(range(256)) * 16)
        command = [
            "grpcurl",
            "-plaintext",
            "-H",
            f"authorization: Bearer {team.env['BALLAST_TOKEN']}",
            "-d",
            "@",
        ]
        for megabytes, status in [(1, "InvalidArgument"), (5, "ResourceExhausted")]:
            request = json.dumps({"spec": {"name": "x" * (megabytes << 20)}})
            answer = subprocess.run(
                [*command, team.endpoint()["grpc"], f"{SERVICE}/CreateJob"],
                input=request,
                capture_output=True,
                text=True,
            )
            assert status in answer.stderr
        assert job.wait().causes() == ["COMPLETED"]
    finally:
        for watcher in watchers:
            watcher.kill()
            watcher.communicate()

    huge = merged(text_spec(), {"resources": {"ranks": 4096}})
    never = [team.submit(huge) for _ in range(2)]
    until(
        lambda: (
            "it needs 4096 CPU slots, and those that take work have 2"
            in never[0].show()["state_reason"]
        ),
        "why",
    )
    team.train(text_spec(training={"steps": 1}))
    until(
        lambda: team("submit", team.write(huge), status=None).returncode == 0, "room in the queue"
    )
    assert "which is its limit" in team("submit", team.write(huge), status=2).stderr
