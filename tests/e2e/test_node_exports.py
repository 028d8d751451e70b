"""Exports that a node makes, for clients without the program `ballast`."""

import json
import os
import shutil
import signal
import urllib.error
import urllib.request
from pathlib import Path

import pytest

from tests.e2e import reference
from tests.e2e.exports import Exports, assert_same_folders
from tests.e2e.service import Job, children, is_dead, merged, until

# Tells its process id, and waits while the gate is there.
HELD_TRAINER = """#!/bin/sh
if [ "$1" = export ] && [ -e {gate} ]; then
  echo $$ >{gate}.draft && mv {gate}.draft {gate}.pid
  while [ -e {gate} ]; do sleep 0.05; done
fi
exec {trainer} "$@"
"""


class Gate:
    """Holds up the exports of agents that start after it."""

    def __init__(self, service):
        self.path = service.folder / "gate"
        self.path.touch()
        script = service.folder / "trainer"
        script.write_text(
            HELD_TRAINER.format(gate=self.path, trainer=shutil.which("ballast-trainer"))
        )
        script.chmod(0o755)
        service.env["BALLAST_TRAINER"] = str(script)

    def next_pid(self):
        told = self.path.with_suffix(".pid")
        until(told.exists, "an export to begin")
        pid = int(told.read_text())
        told.unlink()
        return pid

    def open(self):
        self.path.unlink()


@pytest.fixture
def spec(rows_spec, llama):
    changes = {"resources": {"ranks": 1}, "training": {"steps": 2}, "checkpoint": {"keep": 1}}
    spec = rows_spec(llama, reference.random_rows([9] * 4), **changes)
    return merged(spec, {"name": "my model/v1", "model": {"lora": {"rank": 2}}})


def request(service, path, body=None, **headers):
    """The status and the body."""
    url = f"http://{service.endpoint()['http']}/{path}"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    headers["Content-Type"] = "application/json"
    try:
        with opener.open(urllib.request.Request(url, body, headers)) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()


def test_it_is_what_the_command_writes_and_is_made_once(ballast, spec):
    job = ballast.train(spec)
    exports = Exports(job)
    for options, refusal in [
        ({"step": 1}, "has checkpoints only of step 2"),
        ({"best": True}, "was evaluated"),
        ({"best": True, "step": 2}, "excludes"),
        ({"format": "onnx"}, "must be one of safetensors, gguf"),
        ({"dtype": "q8_0"}, "requires --format gguf"),
        ({"merge_base": "original"}, "requires --merge"),
    ]:
        assert refusal in exports.create(**options)
    assert exports.all() == []

    for options, flags in [
        ({}, []),
        ({"merge": True, "dtype": "bf16"}, ["--merge", "--dtype=bf16"]),
    ]:
        made = exports.wait(exports.create(**options))
        assert [file["path"] for file in made["files"]] == [
            "my-model-v1-step-2.zip",
            "my-model-v1-step-2.md",
        ]
        there, here = exports.unpack(made), job.export(*flags)
        assert_same_folders(there, here)
        cards = [exports.fetch(made, 1), there / "README.md", here / "README.md"]
        assert len({card.read_text() for card in cards}) == 1
        assert exports.create(step=2, **options) == made

    merged_model, adapter = exports.all()
    assert exports.call("DeleteExport", id=merged_model["id"]) == {}
    assert exports.all() == [adapter]
    until(lambda: not Path(merged_model["folder"]).exists(), "its files to go")
    assert Path(adapter["folder"]).exists()
    ballast("delete", job.id, "--files-only", "--yes")
    assert exports.all() == []
    assert "are gone" in exports.create()


def test_a_commands_files_are_archived(ballast, scripts):
    job = ballast.train(
        scripts("open(os.environ['BALLAST_LASTING_FOLDER'] + '/result', 'w').write('42')")
    )
    exports = Exports(job)
    made = exports.wait(exports.create())
    assert len(made["files"]) == 1
    assert (exports.unpack(made) / "lasting/result").read_text() == "42"


@pytest.mark.service
def test_it_outlasts_its_server_its_node_and_its_checkpoints_turn(team, spec):
    gate = Gate(team)
    job = team.serve().join("a").train(spec)
    [first] = job.checkpoints()
    exports = Exports(job)
    made = exports.create()
    held = gate.next_pid()

    job.resume("training.steps=4")
    assert [each["step"] for each in job.wait().checkpoints()] == [4]
    team.process.kill()
    team.process.wait()
    team.serve().join("b")
    assert not is_dead(held)
    team.agents["a"].terminate()
    again = gate.next_pid()
    assert exports.wait(made, "RUNNING")["node"] == "b"
    until(lambda: is_dead(held), "the first node's export to end")

    # It is ready to upload while the server is away.
    team.stop_server()
    gate.open()
    until(lambda: is_dead(again), "the conversion")
    team.serve()
    unpacked = exports.unpack(exports.wait(made))
    assert_same_folders(unpacked, team.train(spec).export())
    until(lambda: not Path(first["path"]).exists(), "the old checkpoint to go")
    until(lambda: not list(team.folder.glob("scratch/*/*/export-*")), "the scratch space to empty")


@pytest.mark.service
def test_one_that_is_deleted_killed_or_too_large_makes_way_and_says_why(team, spec):
    gate = Gate(team)
    exports = Exports(team.serve().join("a").train(spec))
    deleted, killed = exports.create(), exports.create(dtype="fp16")
    held = gate.next_pid()
    assert exports.all()[0]["stateReason"] == "Waiting for another export on a."
    exports.call("DeleteExport", id=deleted["id"])
    gate.next_pid()
    assert is_dead(held)

    [exporter] = [
        pid
        for pid in children(team.agents["a"].pid)
        if Path(f"/proc/{pid}/cmdline").read_text() == "ballast-export\0"
    ]
    assert Path(f"/proc/{exporter}/oom_score_adj").read_text() == "1000\n"
    assert (team.folder / "agent.token").read_bytes() not in Path(
        f"/proc/{exporter}/environ"
    ).read_bytes()
    os.kill(exporter, signal.SIGKILL)
    assert exports.wait(killed, "FAILED")["stateReason"] == "The export was killed by SIGKILL."

    team.agents["a"].terminate()
    team.agents["a"].wait()
    again = exports.create(dtype="fp16")
    assert again["id"] != killed["id"]
    until(lambda: exports.all()[0]["stateReason"] == "Waiting for a node.", "the reason")
    team.join("small", flags=["--scratch-size=1KiB"])
    assert "--scratch-size is 1" in exports.wait(again, "FAILED")["stateReason"]


@pytest.mark.service
def test_only_its_jobs_owner_gets_it_and_a_link_gives_one_file_until_revoked(team, spec):
    team.serve().join("a")
    ann, bob = (team.token(user, "submitter") for user in ("ann", "bob"))
    job = Job(
        team, team("submit", team.write(spec), env={"BALLAST_TOKEN": ann}).stdout.strip()
    ).wait()
    exports, others = Exports(job, ann), Exports(job, bob)
    made = exports.wait(exports.create())
    assert "belongs to ann" in others.create()
    assert "belongs to ann" in others.call("DeleteExport", id=made["id"])

    def ask(token, file):
        body = json.dumps({"export_id": made["id"], "file": file}).encode()
        return request(team, "api/download", body, Authorization=f"Bearer {token}")

    name = made["files"][0]["path"]
    assert [ask(bob, name)[0], ask(ann, "../../prepare.log")[0]] == [403, 404]
    code = json.loads(ask(ann, name)[1])["code"]
    stored = Path(made["folder"], name)
    assert request(team, f"download/{code}") == (200, stored.read_bytes())
    assert request(team, f"download/{code}", Range="bytes=100-") == (206, stored.read_bytes()[100:])
    assert request(team, "api/jobs", Authorization=f"Bearer {code}")[0] == 401
    assert request(team, f"download/{ann}")[0] == 404

    # A job's own code can write in its folder.
    stored.unlink()
    stored.symlink_to(team.home / "token")
    assert request(team, f"download/{code}")[0] == 403
    team(
        "token",
        "revoke",
        next(t["id"] for t in team.records("token", "list") if t["user"] == "ann"),
    )
    assert request(team, f"download/{code}")[0] == 404


def test_only_a_submitter_may_post_a_large_body_and_only_a_chunk_that_is_awaited(ballast):
    body = bytes(1 << 17)
    status, why = request(ballast, "api/session", body)
    assert (status, b"token is missing" in why) == (401, True)
    secret = (ballast.home / "token").read_text().strip()
    assert request(ballast, "api/chunk", body, Authorization=f"Bearer {secret}")[0] == 409
