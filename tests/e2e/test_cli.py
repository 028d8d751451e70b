"""The command line, as people and scripts use it."""

import json
import os
import pty
import re
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from tests.e2e import reference
from tests.e2e.service import ROOT, is_dead, merged, until

ENDLESS = {"training": {"steps": 1_000_000}}


def test_the_quickstart_starts_ballast_learns_and_says_where_things_are(alone):
    output = alone("run", ROOT / "examples/quickstart.yaml", "--set=training.steps=60").stdout
    job = alone.job_in(output)
    assert job.column("loss")[-1] < 0.65 * job.column("loss")[0]
    assert job.show()["name"] == "quickstart"
    assert "overflowed fp16" in output
    assert re.search(r"Model: +(\S+)", output)[1] == job.checkpoints()[-1]["path"]
    assert f"http://{alone.endpoint()['http']}/metrics" in output
    assert "\r" not in output

    endpoint = alone.endpoint()
    assert "already up" in alone("up", status=2).stderr
    alone("down")
    assert is_dead(endpoint["server_pid"])
    assert is_dead(endpoint["agent_pid"])
    assert alone.endpoint() is None


def test_the_gpu_example_is_the_quickstart_on_cuda(ballast):
    gpu, cpu = (
        ballast.records("check", ROOT / f"examples/quickstart{suffix}.yaml")[0]
        for suffix in ("-gpu", "")
    )
    assert gpu["spec"]["resources"]["device"] == "cuda"
    assert (gpu["parameters"], gpu["train"]) == (cpu["parameters"], cpu["train"])


def test_commands_that_start_together_share_one_ballast(alone):
    racers = [
        subprocess.Popen(["ballast", "nodes", "--json"], env=alone.env, stdout=subprocess.PIPE)
        for _ in range(4)
    ]
    assert [json.loads(racer.communicate()[0])["state"] for racer in racers] == ["READY"] * 4


def test_an_idle_ballast_leaves_but_not_while_a_job_waits(alone, text_spec):
    job = alone.up().submit(text_spec(resources={"ranks": 5}))
    until(lambda: "those that take work have 4" in job.show()["state_reason"], "the job to wait")
    alone("down")
    alone.up("--idle-timeout=1s")
    with pytest.raises(subprocess.TimeoutExpired):
        alone.process.wait(timeout=3)
    alone("cancel", job.id)
    assert alone.process.wait() == 0


def test_a_hangup_does_not_stop_a_ballast_under_nohup(alone, text_spec):
    alone.up(prefix=["nohup"])
    alone.process.send_signal(signal.SIGHUP)
    alone.train(text_spec(training={"steps": 1}))
    assert alone.process.poll() is None


def test_a_huge_first_row_does_not_clog_the_agent(alone, text_spec):
    (alone.folder / "long.txt").write_text("x" * 5_000_000)
    data = {"train": alone.folder / "long.txt", "sequence_length": 8_000_000}
    job = alone.up().submit(text_spec(resources={"ranks": 5}, data=data))
    until(lambda: job.events("PREPARED"), "the plan to reach the server")
    assert job.show()["total_steps"] == 10


def test_ctrl_c_pauses_the_job_and_says_how_to_continue(ballast, text_spec):
    ours, theirs = pty.openpty()
    command = ["ballast", "run", ballast.write(text_spec(**ENDLESS))]
    run = subprocess.Popen(command, env=ballast.env, stdout=theirs, stderr=subprocess.PIPE)
    os.close(theirs)
    screen = ""
    while not re.search(r"\[\.{10}\] step \d+/1000000  loss .* left  epoch", screen):
        screen += os.read(ours, 4096).decode()
        assert len(screen) < 20_000, screen[-500:]
    run.send_signal(signal.SIGINT)
    errors = run.communicate()[1].decode()
    os.close(ours)
    job = ballast.job_in(screen)
    assert run.returncode == 1
    assert f"ballast resume {job.id}" in errors
    assert job.show()["state"] == "PAUSED"


def test_a_job_starts_only_when_all_its_ranks_fit(ballast, text_spec):
    first = ballast.submit(text_spec(resources={"ranks": 3}, **ENDLESS))
    attempt = first.attempt(1)
    second = ballast.submit(text_spec())
    until(lambda: second.show()["state_reason"] == "Waiting for 2 CPU slots to be free.", "a queue")
    assert (second.show()["state"], second.show()["attempts"]) == ("QUEUED", [])
    assert ballast.metrics()['ballast_slots{state="used"}'] == 3
    assert ballast.metrics()['ballast_jobs{state="QUEUED"}'] == 1
    assert "nothing to resume" in first.resume(status=2).stderr

    ballast("cancel", first.id)
    assert all(map(is_dead, attempt.pids))
    assert first.wait("CANCELLED").causes() == ["CANCELLED"]
    assert "cannot be paused" in ballast("pause", second.wait().id, status=2).stderr


def test_records_have_their_fields_and_a_jobs_spec_is_a_job_file(ballast, text_spec):
    name = 'it\'s "100%"; DROP TABLE jobs\x1b[2J 日本'
    job = ballast.train(text_spec(name=name, training={"steps": 3}))
    record = job.show()
    assert record.keys() >= {"user", "create_time", "end_time", "folder", "widened_steps"}
    assert record["attempts"][0]["ranks"][1].keys() >= {"rank", "node", "device", "pid"}
    assert record["spec"]["optimizer"]["betas"] == [0.9, 0.999]
    assert ballast.train(record["spec"]).state_bytes() == job.state_bytes()

    assert len(named := ballast.records("jobs", "--name", name, "--state", "succeeded")) == 2
    assert named[1] == record
    assert ballast.records("jobs", "--limit", 1) == named[:1]
    assert ballast.records("jobs", "--name", name, "--state", "FAILED") == []
    assert "Did you mean FAILED?" in ballast("jobs", "--state", "faild", status=2).stderr
    for command, lines in [("steps", 4), ("checkpoints", 2)]:
        assert len(ballast(command, job.id).stdout.splitlines()) == lines
    for output in (ballast("jobs").stdout, ballast("show", job.id).stdout):
        assert "DROP TABLE jobs\\u001b[2J 日本" in output
    assert "Attempt 1 ended (COMPLETED)" in ballast("events", job.id).stdout
    assert f"{job.id} SUCCEEDED" in ballast("watch", job.id).stdout
    assert ballast.records("watch", job.id) == ballast.records("wait", job.id) == [record]


def test_logs_follow_a_job_and_can_be_narrowed(ballast, text_spec):
    job = ballast.submit(text_spec())
    followed = ballast("logs", job.id, "--follow").stdout
    assert "[attempt 1 rank 1] " in followed
    assert "Saved step 10" in followed
    log = Path(job.show()["folder"]) / "attempt-1/rank-1.log"
    assert ballast("logs", job.id, "--rank=1", "--attempt=1").stdout == log.read_text()
    assert [r["line"] for r in ballast.records("logs", job.id, "--rank=1")] == (
        log.read_text().splitlines()
    )
    assert "no such attempt or rank" in ballast("logs", job.id, "--rank=2", status=2).stderr


def test_export_overwrites_nothing(ballast, text_spec, tmp_path):
    job = ballast.train(text_spec(training={"steps": 1}))
    (tmp_path / "notes.txt").write_text("mine")
    assert "not an empty folder" in ballast("export", job.id, tmp_path, status=2).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
    assert "only of step 1" in ballast("export", job.id, "x", "--step=7", status=2).stderr
    assert "was evaluated" in ballast("export", job.id, "x", "--best", status=2).stderr
    ballast("export", job.id, "a/b/", cwd=tmp_path)
    assert reference.load_model(tmp_path / "a/b").config.hidden_size == 64


def test_check_trains_nothing_and_shows_the_targets(alone, text_spec):
    rows = [{"prompt": "Two and two?", "completion": "Four."}] * 5
    data = {"train": reference.write_rows(alone.folder / "qa.jsonl", rows)}
    spec = text_spec(name="qa", data=data, training={"steps": None, "epochs": 2, "batch_size": 2})
    output = alone("check", alone.write(spec)).stdout
    assert re.search(r"Two and two\?\s+Assistant:\s+«Four\.\s*»", output)
    assert re.search(r"Steps +6,", output)
    assert alone.endpoint() is None
    # What it prints last is a job file with the same meaning.
    (alone.folder / "resolved.yaml").write_text(output.partition("with its defaults:")[2])
    assert alone.records("check", alone.folder / "resolved.yaml") == [alone.check(spec)]


def test_another_server_is_reached_with_its_token_and_never_started(ballast, alone, text_spec):
    remote = {"BALLAST_SERVER": ballast.endpoint()["grpc"]}
    token = {"BALLAST_TOKEN": (ballast.home / "token").read_text()}
    assert "BALLAST_TOKEN" in alone("jobs", env=remote, status=2).stderr
    path = alone.write(merged(text_spec(), {"training": {"steps": 1}}))
    job_id = alone("submit", path, env=remote | token).stdout.strip()
    ballast("wait", job_id)
    assert "no job" in alone("show", "job-0", env=remote | token, status=2).stderr
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        assert address in alone("jobs", "--server", address, status=3).stderr
    assert not alone.home.exists()
