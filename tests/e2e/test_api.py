"""The gRPC API and the HTTP endpoints, through clients that are not ours."""

import json
import re
import stat
import subprocess

import pytest

from tests.e2e.service import ROOT

SERVICE = "ballast.v1.Coordinator"


def grpcurl(ballast, target, request=None, token=None, flags=()):
    token = (ballast.home / "token").read_text().strip() if token is None else token
    command = ["grpcurl", "-plaintext", *flags]
    if token:
        command += ["-H", f"authorization: Bearer {token}"]
    if request is not None:
        command += ["-d", json.dumps(request, default=str)]
    result = subprocess.run(
        [*command, ballast.endpoint()["grpc"], target], capture_output=True, text=True
    )
    return result.stdout + result.stderr


def call(ballast, method, **request):
    return json.loads(grpcurl(ballast, f"{SERVICE}/{method}", request))


@pytest.mark.service
def test_a_job_is_submitted_once_and_read_by_reflection_alone(ballast, text_spec):
    spec = text_spec(training={"steps": 5})
    spec["data"] = spec["data"] | {"train": [spec["data"]["train"]]}
    job = call(ballast, "CreateJob", spec=spec, request_id="once")
    assert call(ballast, "CreateJob", spec=spec, request_id="once")["id"] == job["id"]
    other = {"spec": spec | {"name": "other"}, "request_id": "once"}
    assert "AlreadyExists" in grpcurl(ballast, f"{SERVICE}/CreateJob", other)
    assert '"SUCCEEDED"' in grpcurl(ballast, f"{SERVICE}/WatchJob", {"id": job["id"]})

    pages, token = [], ""
    while token is not None:
        page = call(ballast, "ListSteps", job_id=job["id"], page_size=2, page_token=token)
        pages.append([row["step"] for row in page["steps"]])
        token = page.get("nextPageToken") or page.get("next_page_token")
    assert pages == [[1, 2], [3, 4], [5]]


@pytest.mark.parametrize(
    ("method", "request_", "expected"),
    [
        ("CreateJob", {}, "InvalidArgument.*model.path is required"),
        (
            "CreateJob",
            {"spec": {"model": {"path": "m"}, "data": {"train": ["rows.jsonl"]}}},
            "InvalidArgument.*absolute",
        ),
        ("GetJob", {"id": "' OR 1=1 --"}, "NotFound"),
        ("CancelJob", {"id": "job-0"}, "NotFound"),
        ("ListJobs", {"page_token": "x"}, "InvalidArgument"),
    ],
)
@pytest.mark.service
def test_a_bad_request_gets_its_status(ballast, method, request_, expected):
    assert re.search(expected, grpcurl(ballast, f"{SERVICE}/{method}", request_), re.DOTALL)


def test_the_token_file_is_private(ballast):
    assert stat.S_IMODE((ballast.home / "token").stat().st_mode) == 0o600


@pytest.mark.service
def test_counters_exist_from_zero_and_promised_series_are_there(ballast, text_spec):
    job = ballast.submit(text_spec())
    assert job.metric("ballast_job_skipped_steps_total") == 0
    assert job.metric("ballast_job_restarts_total", cause="CRASH") == 0
    last = job.wait().steps()[-1]
    assert job.metric("ballast_job_step") == 10
    # prometheus-cpp prints 16 digits, one short of a double.
    gauges = [job.metric(f"ballast_job_{name}") for name in ("loss", "grad_norm", "goodput_ratio")]
    expected = [last["loss"], last["grad_norm"], job.show()["goodput"]]
    assert gauges == pytest.approx(expected, rel=1e-15)
    assert job.metric("ballast_job_last_checkpoint_timestamp_seconds") > 1.7e9
    metrics = ballast.metrics()
    assert metrics["ballast_checkpoint_stall_seconds_count"] >= 1
    assert 'ballast_recovery_seconds_bucket{le="+Inf"}' in metrics
    names = {re.sub(r"(_bucket|_sum|_count)?(\{.*)?$", "", series) for series in metrics}
    documented = (ROOT / "docs/metrics.md").read_text()
    assert [name for name in names if f"`{name}" not in documented] == []


def serve(folder, *flags):
    command = ["ballast-server", "--storage", folder / "jobs", "--http=127.0.0.1:0", *flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_a_server_shares_neither_its_database_nor_its_ports(ballast, tmp_path):
    taken = serve(tmp_path, "--database", ballast.home / "ballast.db", "--listen=127.0.0.1:0")
    assert (taken.returncode, "Another ballast-server" in taken.stderr) == (2, True)
    fresh = ["--database", tmp_path / "db"]
    assert "Is it in use?" in serve(tmp_path, *fresh, "--listen", ballast.endpoint()["grpc"]).stderr
    exposed = serve(tmp_path, *fresh, "--listen=0.0.0.0:0")
    assert (exposed.returncode, "no TLS" in exposed.stderr) == (2, True)


@pytest.mark.service
def test_an_agent_with_the_wrong_token_says_so_and_leaves(ballast, tmp_path):
    (tmp_path / "token").write_text("wrong")
    command = ["ballast-agent", "--server", ballast.endpoint()["grpc"]]
    result = subprocess.run(
        [*command, "--token-file", tmp_path / "token"], capture_output=True, text=True, timeout=60
    )
    assert (result.returncode, "refused this agent" in result.stderr) == (2, True)
