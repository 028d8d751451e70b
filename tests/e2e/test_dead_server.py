"""Jobs outlive their server, and a lost agent costs only the steps since the last checkpoint."""

import contextlib
import os
import re
import shutil
import signal
import sqlite3
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e.service import is_dead, merged, snapshot_slots, until


@contextlib.contextmanager
def server_down(ballast):
    """Kills the server, and holds back the supervisor that would start another."""
    before = ballast.endpoint()
    ballast.process.send_signal(signal.SIGSTOP)
    os.kill(before["server_pid"], signal.SIGKILL)
    yield before
    ballast.process.send_signal(signal.SIGCONT)
    until(lambda: ballast.endpoint()["server_pid"] != before["server_pid"], "a new server")


def whole_saves(attempt):
    return sorted(step for step, whole in attempt.saves().items() if whole)


@pytest.mark.service
def test_training_goes_on_with_two_uncommitted_checkpoints_and_is_replayed(
    alone, moving_spec, calm_run
):
    job = alone.up().submit(moving_spec)
    attempt = job.attempt(1, step=1)
    with server_down(alone) as before:
        until(
            lambda: 100 in whole_saves(attempt) or max(attempt.saves(), default=0) > 100, "step 100"
        )
        until(lambda: all(map(is_dead, attempt.pids)), "the ranks to finish")
        # Two committed ones may be left from before, and the last is reported as the ranks end.
        until(lambda: len(whole_saves(attempt)) <= 5, "the others to go")
    job.wait().assert_same_run_as(calm_run)
    assert job.causes() == ["COMPLETED"]
    assert job.events("OVERFLOWED") == calm_run.events("OVERFLOWED")
    assert alone.endpoint() | {"server_pid": 0} == before | {"server_pid": 0}


def test_a_rank_that_dies_meanwhile_waits_with_its_snapshot(alone, moving_spec, calm_run):
    job = alone.up().submit(moving_spec)
    attempt = job.attempt(1, step=1)
    with server_down(alone) as before:
        attempt.freeze_when(lambda saves: max(saves, default=0) >= 40)
        attempt.kill(1)
        assert snapshot_slots(before["agent_pid"]) == 4
        assert not attempt.folder.with_name("attempt-2").exists()
    job.wait().assert_same_run_as(calm_run)
    assert job.attempts("restored_from") == ["NOTHING", "SNAPSHOT"]


def test_a_checkpoint_whose_reports_died_with_the_agent_is_found(alone, moving_spec, calm_run):
    job = alone.up().submit(moving_spec)
    attempt = job.attempt(1, step=1)
    with server_down(alone) as before:
        attempt.freeze_when(lambda saves: any(whole for step, whole in saves.items() if step >= 60))
        newest = whole_saves(attempt)[-1]
        os.kill(before["agent_pid"], signal.SIGKILL)
    job.wait().assert_same_run_as(calm_run)
    assert job.causes() == ["NODE_LOST", "COMPLETED"]
    assert job.attempts("start_step") == [0, newest]
    assert job.events("OVERFLOWED") == calm_run.events("OVERFLOWED")


def test_a_silent_agent_is_lost_and_damages_nothing_when_it_returns(alone, moving_spec, calm_run):
    job = alone.up().submit(moving_spec)
    attempt = job.attempt(1, step=10)
    endpoint = alone.endpoint()
    attempt.freeze()
    os.kill(endpoint["agent_pid"], signal.SIGSTOP)
    command = ["ballast-agent", "--server", endpoint["grpc"], "--token-file", alone.home / "token"]
    with subprocess.Popen([*command, "--name=spare"], stderr=subprocess.DEVNULL) as spare:
        try:
            job.attempt(2, step=1)
            attempt.thaw()
            os.kill(endpoint["agent_pid"], signal.SIGCONT)
            job.wait().assert_same_run_as(calm_run)
        finally:
            spare.terminate()
    until(lambda: all(map(is_dead, attempt.pids)), "the old ranks to be ended")
    lost, second = job.show()["attempts"]
    assert (lost["cause"], second["ranks"][0]["node"]) == ("NODE_LOST", "spare")
    assert second["restored_from"] == "CHECKPOINT"
    assert {checkpoint["attempt"] for checkpoint in job.checkpoints()} == {2}


def test_the_restart_limit_holds_across_a_server_restart(alone, moving_spec):
    # No step can end in the time that it takes to kill a rank.
    endless = {
        "training": {"batch_size": 10**5},
        "data": {"overlap": 63},
        "recovery": {"max_restarts": 2},
    }
    job = alone.up().submit(merged(moving_spec, endless))
    for number in (1, 2, 3):
        attempt = job.attempt(number)
        with server_down(alone):
            attempt.kill(0)
    assert "Giving up after 2 restarts" in job.failure()
    assert job.causes() == ["CRASH"] * 3


def test_500_short_jobs_succeed_beside_a_long_read_of_the_database(alone, text_spec, tmp_path):
    (tmp_path / "text.txt").write_text("ballast")
    spec = text_spec(
        resources={"ranks": 1},
        data={"train": tmp_path / "text.txt"},
        training={"steps": 1, "precision": "fp32"},
        checkpoint={"snapshots": False},
    )
    file = alone.up().write(spec)
    series_at_rest = len(alone.metrics())
    with contextlib.closing(
        sqlite3.connect(f"file:{alone.home}/ballast.db?mode=ro", uri=True)
    ) as reader:
        reader.execute("BEGIN")
        assert reader.execute("SELECT count(*) FROM jobs").fetchone() == (0,)
        with ThreadPoolExecutor(4) as pool:
            ids = list(pool.map(lambda _: alone("submit", file).stdout.strip(), range(500)))
        assert reader.execute("SELECT count(*) FROM jobs").fetchone() == (0,)
    assert len(set(ids)) == 500
    for job_id in ids[::50]:
        alone("wait", job_id)
    until(lambda: len(alone.records("jobs", "--state=SUCCEEDED")) == 500, "the last jobs", 1)
    # Only a job's own series come with it, and a unit test shows that they go after five minutes.
    series = alone.metrics()
    assert sum("job_id=" not in name for name in series) == series_at_rest
    assert max(Counter(re.findall(r'job_id="(.*?)"', "".join(series))).values()) <= 30
    alone("down")
    shutil.rmtree(alone.home / "jobs")
