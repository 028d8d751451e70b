"""Stores that are slow, full, refusing or cut off, and what may be written to them."""

import base64
import json
import re
import subprocess
import sys

import pytest

from bench._machines import CREDENTIALS, HUB, SECRET_KEY
from tests.e2e.apart import ENDLESS, assert_same_run
from tests.e2e.service import ROOT, until


def newest(job):
    return max((each["step"] for each in job.checkpoints()), default=0)


def assert_only_whole_checkpoints(laptop, job):
    stored = laptop.site.stored(job.id)
    for manifest in (path for path in stored if path.endswith("/manifest.json")):
        assert {
            manifest.replace("manifest.json", f"rank-{rank}.safetensors") for rank in (0, 1)
        } <= set(stored)


@pytest.mark.service
def test_training_goes_on_through_each_fault_of_a_bucket_and_the_operator_sees_it(
    apart, moving_spec
):
    # One node has the bucket's key, and the other goes through the server.
    laptop = apart(in_bucket=True).join("a").join("b", environment={})
    assert [laptop.node(name)["storage_access"] for name in "ab"] == ["BUCKET", "SERVER"]
    job = laptop.submit(laptop.own(moving_spec, ENDLESS, {"checkpoint": {"every_steps": 10}}))
    until(job.checkpoints, "a checkpoint")
    said = {"503": "HTTP 503", "403": "HTTP 403", "507": "HTTP 507", "cut": "", "down": ""}
    for fault, words in said.items():
        laptop.site.machines.set_bucket_fault(fault)
        error = until(lambda: job.show()["save_error"], f"the operator to be told of {fault}")
        assert re.match(rf"Step \d+ could not be uploaded: .*{words}", error)
        saved = newest(job)
        job.attempt(1, step=job.show()["step"] + 12)
        assert (newest(job), job.metric("ballast_job_save_failing")) == (saved, 1)
        assert f"step {saved} in the storage" in laptop("show", job.id).stdout
        assert_only_whole_checkpoints(laptop, job)
        laptop.site.machines.set_bucket_fault("")
        until(lambda saved=saved: newest(job) > saved, "the next checkpoint")
    laptop("pause", job.id)
    assert job.causes() == ["PAUSED"]
    kept = {each["path"].partition(f"{job.id}/")[2] for each in job.checkpoints()}
    until(
        lambda: (
            {path.rpartition("/")[0] for path in laptop.site.stored(job.id) if "step-" in path}
            == kept
        ),
        "the cleanup",
    )
    told = laptop("events", job.id).stdout + laptop("logs", job.id).stdout
    told += "".join(laptop.site.log(name).read_text() for name in ("server", "a", "b"))
    assert SECRET_KEY not in told
    assert CREDENTIALS["AWS_ACCESS_KEY_ID"] not in told


def test_a_crash_needs_no_store_and_the_end_waits_for_it(apart, moving_spec, calm_run):
    laptop = apart(in_bucket=True).join("a", slots=2)
    job = laptop.submit(laptop.own(moving_spec))
    first = job.attempt(1, step=5)
    first.freeze()
    laptop.site.machines.set_bucket_fault("503")
    first.thaw()
    job.attempt(1, step=job.show()["step"] + 9).kill(1)
    until(
        lambda: job.show()["step"] == 120 and job.show()["state"] == "RECOVERING",
        "the last save to fail",
    )
    assert "HTTP 503" in job.show()["state_reason"]
    assert job.metric("ballast_job_safe_state_age_seconds") > 0
    assert len(list(laptop.site.disk("a").rglob("step-*"))) <= 3, "the backlog is bounded"
    laptop.site.machines.set_bucket_fault("")
    assert_same_run(job.wait(), calm_run)
    assert job.attempts("restored_from") == ["NOTHING", "SNAPSHOT"]
    until(lambda: not list(laptop.site.disk("a").rglob(job.id)), "the scratch to be cleared")


def test_a_slow_link_holds_up_no_step(apart, moving_spec):
    laptop = apart().join("a", slots=2)
    job = laptop.submit(laptop.own(moving_spec, ENDLESS))
    until(job.checkpoints, "a checkpoint")
    laptop.site.machines.limit("a", "4mbit")

    def saves():
        return [int(re.search(r"\d+", text)[0]) for text in job.events("CHECKPOINT_COMMITTED")]

    until(
        lambda: len(steps := saves()) > 1 and steps[-1] - steps[-2] > 12,
        "checkpoints to be passed over",
    )
    assert job.causes() == ["CAUSE_UNSPECIFIED"]


def test_a_full_storage_folder_commits_nothing_until_there_is_room(apart, moving_spec):
    laptop = apart().join("a", "b")
    job = laptop.submit(laptop.own(moving_spec, ENDLESS, {"checkpoint": {"every_steps": 10}}))
    until(job.checkpoints, "a checkpoint")
    drafts = f"{laptop.site.storage}/drafts"
    in_server = ["nsenter", f"--target={laptop.site.server.pid}", "--mount"]
    subprocess.run(
        [*in_server, "mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", drafts], check=True
    )
    until(lambda: "No space left" in job.show()["save_error"], "the failure")
    saved = newest(job)
    job.attempt(1, step=job.show()["step"] + 12)
    assert newest(job) == saved
    assert_only_whole_checkpoints(laptop, job)
    subprocess.run([*in_server, "umount", "--lazy", drafts], check=True)
    until(lambda: newest(job) > saved, "the next checkpoint")


def test_what_a_dead_node_was_uploading_is_cleaned_up(apart, text_spec):
    laptop = apart(in_bucket=True).join("a")
    spec = text_spec(
        resources={"ranks": 1},
        model={"path": ROOT / "bench/workloads/small"},
        training={"steps": 10**6, "batch_size": 1, "micro_batch_size": 1},
        checkpoint={"every_steps": 10**6},
    )
    job = laptop.submit(laptop.own(spec))
    job.attempt(1, step=1)
    laptop.site.machines.set_bucket_fault("stall")

    def open_uploads():
        listing = laptop.site.machines.rclone("backend", "list-multipart-uploads", "s3:bucket")
        return [each for each in json.loads(listing)["bucket"] if job.id in each["Key"]]

    with subprocess.Popen([*laptop.prefix, "ballast", "pause", job.id], env=laptop.env):
        until(open_uploads, "a multipart upload", 0.1)
        laptop.site.destroy("a")
        laptop.site.machines.set_bucket_fault("")
        laptop.join("a")
    until(lambda: not open_uploads(), "its abort", 0.1)
    assert (job.checkpoints(), job.show()["step"]) == ([], 0)


def test_a_damaged_object_is_passed_over(apart, moving_spec, calm_run):
    laptop = apart(in_bucket=True).join("a", "b")
    job = laptop.submit(laptop.own(moving_spec))
    until(lambda: len(job.checkpoints()) == 2, "two checkpoints")
    laptop("pause", job.id)
    older, last = job.checkpoints()
    shards = [
        each["path"].replace("s3://", "s3:") + "/rank-1.safetensors" for each in (older, last)
    ]
    laptop.site.machines.rclone("copyto", "--ignore-times", *shards)
    job.resume()
    assert_same_run(job.wait(), calm_run)
    (event,) = job.events("CHECKPOINT_DAMAGED")
    assert f"{last['path']}/rank-1.safetensors does not match its checksum" in event


def test_scratch_is_kept_within_its_size(apart, text_spec):
    laptop = apart().join("a", slots=2, flags=["--scratch-size=24MiB"])
    spec = laptop.own(text_spec(training={"steps": 1}))
    for number in range(3):
        (spec["model"]["path"] / "notes.txt").write_bytes(bytes([number]) * (10 << 20))
        laptop.train(spec)
    assert len(list(laptop.site.disk("a").rglob("notes.txt"))) == 1
    (spec["model"]["path"] / "notes.txt").write_bytes(bytes(30 << 20))
    assert "the agent's --scratch-size is 24.0 MiB" in laptop.submit(spec).failure()


def test_a_command_gets_none_of_the_agents_keys(apart):
    laptop = apart(in_bucket=True).join("a", flags=["--allow-commands"])
    (laptop.folder / "code").mkdir()
    job = laptop.train(
        {"command": ["env"], "workdir": laptop.folder / "code", "resources": {"device": "cpu"}}
    )
    log = laptop("logs", job.id).stdout
    assert "AWS_ENDPOINT_URL" in log
    assert SECRET_KEY not in log
    assert "AWS_ACCESS_KEY_ID" not in log


def test_each_token_reaches_only_its_own_place(apart):
    laptop = apart("--max-upload-size=1MiB").join("a", flags=["--allow-commands"])
    (laptop.folder / "code").mkdir()
    code = "open('out', 'w').write('mine')"
    job = laptop.train(
        {
            "command": [sys.executable, "-c", code],
            "workdir": laptop.folder / "code",
            "resources": {"device": "cpu"},
        }
    )
    storage, disk = laptop.site.storage, laptop.site.disk("server")
    tokens = {
        role: laptop("token", "create", "--user=ann", f"--role={role}").stdout.strip()
        for role in ("agent", "submitter", "reader")
    }
    (disk / "storage" / job.id / "out").symlink_to(disk)

    def call(role, method, **request):
        command = [
            *laptop.site.machines.prefix(HUB),
            "grpcurl",
            "-plaintext",
            "-import-path",
            ROOT / "proto",
            *("-proto", "ballast/v1/storage.proto", "-H", f"authorization: Bearer {tokens[role]}"),
            *(
                "-d",
                json.dumps(request),
                laptop.env["BALLAST_SERVER"],
                f"ballast.v1.Storage/{method}",
            ),
        ]
        result = subprocess.run(command, capture_output=True, text=True)
        return re.search(r"Code: (\w+)", result.stderr)[1] if result.returncode else "OK"

    def put(role, address, data=b"", size=None):
        return call(
            role,
            "PutObject",
            address=address,
            bytes=size or len(data),
            data=base64.b64encode(data).decode(),
        )

    own = f"{storage}/{job.id}"
    assert put("agent", f"{own}/new") == "OK"
    for address in (
        f"{disk}/x",
        f"{own}/../../x",
        f"{own}/out/x",
        f"{storage}/.ballast-storage",
        f"{storage}x/{job.id}/x",
        own,
    ):
        assert put("agent", address) == "PermissionDenied", address
    assert call("agent", "DeleteObject", address=f"{own}/out/token") == "PermissionDenied"
    assert call("agent", "GetObject", address=f"{own}/out/token", bytes=1) == "PermissionDenied"
    assert put("agent", f"{own}/large", size=2 << 20) == "ResourceExhausted"
    assert put("agent", f"{own}/unchecked", b"bytes") == "DataLoss"
    assert put("agent", f"{own}/short", b"bytes", size=6) == "Canceled"
    assert put("submitter", f"{own}/x") == put("reader", f"{own}/x") == "PermissionDenied"
    result = {"address": f"{own}/lasting/workdir/out", "bytes": 4}
    assert [call(role, "GetObject", **result) for role in tokens] == [
        "OK",
        "PermissionDenied",
        "PermissionDenied",
    ]
    chunk = "0" * 64
    entry = {"path": "a", "bytes": 5, "chunks": [chunk]}
    assert put("submitter", f"{storage}/chunks/{chunk}", b"bytes") == "Unavailable"
    assert call("submitter", "OpenUpload", tree={"entries": [entry]}) == "OK"
    assert put("submitter", f"{storage}/chunks/{chunk}", b"bytes") == "DataLoss"
    assert (
        call("submitter", "OpenUpload", tree={"entries": [entry | {"path": "../a"}]})
        == "InvalidArgument"
    )
    names = {path.rpartition("/")[2] for path in laptop.site.stored()}
    assert not names & {"x", "large", "unchecked", "short", chunk}
    assert (laptop.site.stored("drafts"), (disk / "token").exists(), (disk / "x").exists()) == (
        [],
        True,
        False,
    )
