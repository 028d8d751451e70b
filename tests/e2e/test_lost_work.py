"""Nothing deletes or condemns the only good copy of a job's state."""

import contextlib
import os
import pty
import shutil
import signal
import sqlite3
from pathlib import Path

import pytest

from tests.e2e import reference
from tests.e2e.service import is_dead, merged, until

TIMER_ONLY = {"checkpoint": {"every_steps": None}}


def newest(attempt):
    return max((step for step, whole in attempt.saves().items() if whole), default=0)


@contextlib.contextmanager
def away(folder):
    aside = folder.rename(folder.with_name("away"))
    yield
    assert not folder.exists(), "something has been written in its place"
    aside.rename(folder)


def paused(service, spec):
    job = service.submit(spec)
    job.pause_after(5)
    return job


@pytest.mark.service
def test_two_nodes_that_shut_down_after_their_server_go_on_from_their_save(
    team, moving_spec, calm_run
):
    job = team.serve().join("a").join("b").submit(merged(moving_spec, TIMER_ONLY))
    attempt = job.attempt(1, step=5)
    attempt.freeze()
    team.stop_server()
    for agent in team.agents.values():
        agent.terminate()
    attempt.thaw()
    until(lambda: all(map(is_dead, attempt.pids)), "the ranks to save and exit")
    saved = newest(attempt)
    team.close()  # The agents would wait a while longer for their server.
    team.serve().join("b").join("a")
    job.wait().assert_same_run_as(calm_run)
    assert job.attempts("start_step") == [0, saved]
    assert saved >= 5


def test_saves_made_while_the_server_was_down_outlive_both_nodes(team, moving_spec, calm_run):
    job = team.serve().join("a").join("b").submit(moving_spec)
    attempt = job.attempt(1, step=1)
    team.stop_server()
    attempt.freeze_when(lambda _: newest(attempt) >= 60)
    saved = newest(attempt)
    team.close()
    team.serve().join("b").join("a")
    job.wait().assert_same_run_as(calm_run)
    assert job.attempts("start_step") == [0, saved]
    assert f"step {saved} was found in its folder" in job.attempts("action")[0]


def put_back(team, copy):
    team.stop_server()
    for path in team.home.glob("ballast.db*"):
        path.unlink()
    for path in copy.iterdir():
        shutil.copy(path, team.home)
    team.serve()


@pytest.mark.service
@pytest.mark.parametrize("state", ["running", "queued"])
def test_an_older_copy_of_the_database_adopts_what_was_done_since(
    team, moving_spec, calm_run, state
):
    job = team.serve().submit(moving_spec)
    (team.folder / "agent.token").write_text(team.token("nodes", "agent"))
    if state == "running":
        team.join("n", 2)
        (attempt := job.attempt(1, step=5)).freeze()
    team.stop_server()
    (copy := team.folder / "copy").mkdir()
    for path in team.home.glob("ballast.db*"):
        shutil.copy(path, copy)
    team.serve()
    if state == "running":
        # Otherwise the job could end before its agent has found the server again.
        later = max(attempt.saves(), default=0) + 8
        attempt.thaw()
        attempt.freeze_when(lambda saves: max(saves, default=0) >= later)
        job.attempt(1, step=later)
        attempt.thaw()
    else:
        team.join("n", 2)
    job.pause_after(30)
    job.resume()
    kept = [checkpoint["path"] for checkpoint in job.wait().checkpoints()]
    unknown = team.train(merged(moving_spec, {"training": {"steps": 2}})).checkpoints()[-1]

    put_back(team, copy)
    until(lambda: len(job.causes()) == 3, "the job to be taken up")
    job.wait().assert_same_run_as(calm_run)
    assert [checkpoint["path"] for checkpoint in job.checkpoints()][-2:] == kept
    assert job.attempts("start_step")[-1] == 120
    assert Path(unknown["path"], "manifest.json").exists()


def test_a_job_whose_attempt_folder_is_away_waits_says_why_and_goes_on(
    ballast, moving_spec, calm_run
):
    job = paused(ballast, moving_spec)
    folder = Path(job.show()["folder"], "attempt-1")
    with away(folder):
        job.resume()
        until(lambda: f"its storage: {folder}" in job.show()["state_reason"], "the reason")
        ballast.train(merged(moving_spec, {"resources": {"ranks": 4}, "training": {"steps": 1}}))
    job.wait().assert_same_run_as(calm_run)
    assert job.causes() == ["PAUSED", "COMPLETED"]


@pytest.mark.parametrize("file", ["rank-1.safetensors", "tokens.ids"])
def test_one_failed_read_condemns_nothing(alone, faults, moving_spec, calm_run, file):
    job = paused(alone.up(), merged(moving_spec, {"recovery": {"max_restarts": 0}}))
    (faults / "unreadable").write_text(file)
    job.resume()
    job.wait().assert_same_run_as(calm_run)
    assert job.causes() == ["PAUSED", "STORAGE", "COMPLETED"]
    assert f"{file}: Input/output error" in job.attempts("detail")[1]
    assert job.attempts("start_step")[2] == job.attempts("end_step")[0]
    assert (job.events("CHECKPOINT_DAMAGED"), job.show()["restarts"]) == ([], 0)


@pytest.mark.service
def test_storage_that_is_away_as_a_rank_dies_costs_neither_the_node_nor_a_step(
    team, moving_spec, calm_run
):
    job = team.serve().join("n", 2).submit(moving_spec)
    attempt = job.attempt(1, step=5)
    with away(team.storage):
        until(lambda: job.events("CHECKPOINT_FAILED"), "a save to fail")
        attempt.kill(1)
        until(lambda: "Waiting for its storage" in job.show()["state_reason"], "the reason")
        assert team.node("n")["state"] == "SET_ASIDE"
    job.wait().assert_same_run_as(calm_run)
    assert job.causes() == ["CRASH", "STORAGE", "COMPLETED"]
    assert job.attempts("restored_from")[-1] == "SNAPSHOT"
    assert team.node("n")["state"] == "READY"


def test_a_home_that_has_moved_is_followed(alone, moving_spec, calm_run):
    changes = {"data": {"validation_fraction": 0.1}, "training": {"steps": 2}}
    done = alone.up().train(merged(moving_spec, changes))
    job = paused(alone, moving_spec)
    alone("down")
    alone.home = alone.home.rename(alone.folder / "moved")
    alone.env["BALLAST_HOME"] = str(alone.home)
    alone.up()
    job.resume()
    job.wait().assert_same_run_as(calm_run)
    assert job.causes() == ["PAUSED", "COMPLETED"]
    assert "Training from step 0" in alone("logs", done.id).stdout
    done.export("--best")
    alone("delete", done.id)
    assert not (alone.home / "jobs" / done.id).exists()


def test_a_job_that_is_left_in_another_storage_folder_stops_no_node(team, text_spec):
    old = team.serve().join("n", 2).train(text_spec(training={"steps": 1}))
    team.stop_server()
    before, team.storage = team.storage, team.folder / "new"
    (before / ".ballast-storage").unlink()
    team.serve()
    old.resume("training.steps=2")
    until(lambda: old.causes()[1:2] == ["STORAGE"], "it to be tried")
    team.train(text_spec(training={"steps": 1}))
    assert old.events("NODE_SET_ASIDE") == []
    team("cancel", old.id)
    (before / old.id).rename(team.storage / old.id)
    old.resume()
    assert old.wait().column("step") == [1, 2]


def test_a_job_that_keeps_failing_at_one_step_moves_and_sets_no_node_aside(team, moving_spec):
    no_step_ends = {"training": {"batch_size": 10**5}, "data": {"overlap": 63}}
    job = team.serve().join("first", 2).join("other", 3).submit(merged(moving_spec, no_step_ends))
    for number in (1, 2, 3):
        attempt = job.attempt(number)
        assert attempt.nodes == ["first"] * 2
        attempt.kill(0)
    assert job.attempt(4).nodes == ["other"] * 2
    assert team.node("first")["state"] == "READY"


@pytest.mark.parametrize(("steps", "snapshots"), [(3, True), (9, True), (9, False)])
def test_weights_that_are_not_finite_are_never_committed(ballast, text_spec, steps, snapshots):
    checkpoint = {"keep": 1, "every_steps": 1, "snapshots": snapshots}
    job = ballast.train(text_spec(training={"steps": 2}, checkpoint=checkpoint))
    good = job.checkpoints(), job.state_bytes()
    rates = "optimizer.learning_rate=1e30", "optimizer.weight_decay=1e10"
    job.resume(f"training.steps={steps}", *rates)
    assert "is not finite" in job.failure()
    assert job.causes() == ["COMPLETED", "DIVERGED"]
    assert (job.checkpoints(), job.state_bytes()) == good


@pytest.mark.service
def test_an_attempt_that_was_given_up_is_dead_before_the_next_writes(team, scripts):
    code = """
    while True:
        with Path(os.environ["BALLAST_LASTING_FOLDER"], "marks").open("a") as marks:
            marks.write(str(ATTEMPT))
        time.sleep(0.01)
        if ATTEMPT == 2 and Path("enough").exists():
            break
    """
    team.agent_flags = ["--allow-commands"]
    job = team.serve("--node-timeout=3s").join("a").submit(scripts(code))
    first = job.attempt(1)
    team.join("b").agents["a"].send_signal(signal.SIGSTOP)
    marks = Path(job.show()["folder"], "lasting/marks")
    until(lambda: marks.read_text().count("2") > 20, "the second attempt")
    assert is_dead(first.pids[0])
    scripts.tell("enough")
    assert job.wait().causes() == ["NODE_LOST", "COMPLETED"]
    assert "21" not in marks.read_text()


def test_new_validation_files_leave_the_old_best_checkpoint(ballast, rows_spec, llama, tmp_path):
    old, new = (
        reference.write_rows(tmp_path / f"v{seed}.jsonl", reference.random_rows([20] * 4, seed))
        for seed in (1, 2)
    )
    job = ballast.train(
        rows_spec(
            llama,
            reference.random_rows([30] * 4),
            data={"validation": old},
            training={"steps": 20, "evaluate_every": 2},
            optimizer={"learning_rate": 1e-2},
            checkpoint={"keep": 1},
        )
    )
    best, _ = job.checkpoints()
    job.resume("training.steps=26", f"data.validation={new}")
    first, *others = job.wait().checkpoints()
    assert (first["path"], first["pinned"]) == (best["path"], True)
    assert all(each["step"] > 20 and not each["pinned"] for each in others)
    job.export(f"--step={best['step']}")
    job.export("--best")


def test_delete_asks_at_a_terminal_and_names_what_goes(ballast, text_spec):
    def delete(job, typed, *flags, status):
        keyboard, terminal = pty.openpty()
        try:
            os.write(keyboard, typed)
            return ballast("delete", job.id, *flags, stdin=terminal, status=status).stderr
        finally:
            os.close(keyboard)
            os.close(terminal)

    job = ballast.train(text_spec(name="precious", training={"steps": 1}))
    folder = Path(job.show()["folder"])
    question = delete(job, b"\n", status=1)
    assert f"{folder}, with 1 checkpoint (1.4 MiB)" in question
    assert '"precious", and its history' in question
    assert folder.exists()
    delete(job, b"y\n", "--files-only", status=0)
    assert not folder.exists()
    assert delete(job, b"", "--yes", status=0) == ""
    with contextlib.closing(sqlite3.connect(ballast.home / "ballast.db")) as database:
        assert not database.execute("SELECT 1 FROM jobs WHERE id = ?", [job.id]).fetchall()
