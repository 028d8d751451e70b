"""Finding, counting, deleting and backing up jobs."""

import csv
import io
import shutil
from datetime import datetime
from pathlib import Path

import pytest

from tests.e2e.service import merged


def test_jobs_are_filtered_counted_and_deleted(team, text_spec):
    team.serve().join("n", 2)
    ann = {"BALLAST_TOKEN": team.token("ann", "submitter")}
    crashed = team.submit(text_spec(name="crashed", training={"steps": 30}))
    crashed.attempt(1).kill(0)
    assert "must be cancelled" in team("delete", crashed.id, status=2).stderr
    crashed.wait()
    anns = team.job_in(team("submit", team.write(text_spec(name="ann's")), env=ann).stdout).wait()

    def names(*flags):
        return [job["name"] for job in team.records("jobs", *flags)]

    assert names("--since=1d") == names("--since=2020-01-01") == ["ann's", "crashed"]
    assert (
        names("--user=ann") == names("--since", anns.show()["create_time"][:26] + "Z") == ["ann's"]
    )
    assert names("--cause=crash", "--state=succeeded") == ["crashed"]
    assert names("--cause=crash", "--user=ann") == []
    assert "Did you mean OUT_OF_MEMORY" in team("jobs", "--cause=out-of-memry", status=2).stderr
    assert "such as 7d" in team("jobs", "--since=01/02/2026", status=2).stderr

    def usage():
        return next(row for row in team.records("usage") if row["user"] == "ann")

    (attempt,) = anns.show()["attempts"]
    took = datetime.fromisoformat(attempt["end_time"]) - datetime.fromisoformat(
        attempt["start_time"]
    )
    before = usage()
    assert before["cpu_slot_hours"] == pytest.approx(2 * took.total_seconds() / 3600, rel=1e-3)
    assert (before["gpu_hours"], before["stored_bytes"]) == (0, anns.show()["stored_bytes"])

    team("delete", anns.id, "--files-only", env=ann)
    assert not Path(anns.show()["folder"]).exists()
    assert (len(anns.steps()), anns.checkpoints()) == (10, [])
    assert "were deleted" in anns.resume("training.steps=20", status=2).stderr
    team("delete", anns.id, env=ann)
    assert "There is no job" in team("show", anns.id, status=2).stderr
    assert names() == ["crashed"]
    assert usage() == before | {"stored_bytes": "0"}
    assert anns.id not in repr(team.metrics())
    crashed.export()


def test_steps_as_csv_are_the_rows_to_the_bit(ballast, text_spec):
    job = ballast.train(text_spec(data={"validation_fraction": 0.1}, training={"steps": 3}))
    rows = list(csv.DictReader(io.StringIO(ballast("steps", job.id, "--csv").stdout)))
    for row, step in zip(rows, job.steps(), strict=True):
        assert datetime.fromisoformat(row.pop("end_time")) == datetime.fromisoformat(
            step.pop("end_time")
        )
        step |= {f"logged.{name}": value for name, value in step.pop("logged").items()}
        assert {k: float(v) for k, v in row.items() if v} == {k: float(v) for k, v in step.items()}


def test_a_backup_taken_online_is_restored_without_harm_to_later_work(team, moving_spec, calm_run):
    team.serve().join("n", 2)
    reader = {"BALLAST_TOKEN": team.token("ann", "reader")}
    done = team.train(merged(moving_spec, {"training": {"steps": 3}}))
    running = team.submit(moving_spec)
    running.attempt(1, step=10)
    backup = team.folder / "backup.db"
    team("backup", backup)
    assert "exists already" in team("backup", backup, status=2).stderr
    before = done.show(), done.steps()
    done.resume("training.steps=4")
    running.attempt(1, step=running.show()["step"] + 20)
    team("pause", running.id)
    done.wait()
    later = running.checkpoints()[-1]["step"]

    team.stop_server()
    for path in team.home.glob("ballast.db-*"):
        path.unlink()
    shutil.copy(backup, team.home / "ballast.db")
    team.serve()
    assert (done.show(), done.steps()) == before
    team("jobs", env=reader)
    assert running.wait().state_bytes() == calm_run.state_bytes()
    assert running.attempts("start_step")[-1] == later
    done.resume("training.steps=5")
    assert done.wait().attempts("start_step")[-1] == 4
