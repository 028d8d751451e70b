"""Restarts from shared memory, and checkpoints that are written from it."""

import contextlib
import fcntl
import os
import signal
from pathlib import Path

import pytest

from tests.e2e.service import children, descriptors, is_dead, merged, snapshot_slots, until

NO_CHECKPOINTS = {"checkpoint": {"every_steps": None}}


def test_kills_in_warm_up_and_later_epochs_resume_from_snapshots(ballast, moving_spec, calm_run):
    job = ballast.submit(merged(moving_spec, NO_CHECKPOINTS))
    for number, step in enumerate([3, 25, 50], start=1):
        attempt = job.attempt(number, step=step)
        until(
            lambda: job.show()["attempts"][-1]["end_step"] > job.attempts("start_step")[-1] + 1,
            "a step",
        )
        attempt.kill(number % 2)
    job.wait().assert_same_run_as(calm_run)
    first, *later = attempts = job.show()["attempts"]
    assert [a["restored_from"] for a in later] == ["SNAPSHOT"] * 3
    for failed, following in zip(attempts, later, strict=False):
        assert failed["lost_steps"] == failed["end_step"] - following["start_step"]
        assert failed["lost_seconds"] > 0
    story = ballast("show", job.id).stdout
    assert "Rank 1 was killed by SIGKILL" in story
    assert "Its log ends:" in story
    assert f"Restarting from the snapshot of step {later[0]['start_step']}." in story
    assert f"That cost {first['lost_steps']} step" in story
    assert "Goodput" in story
    until(lambda: snapshot_slots(ballast.endpoint()["agent_pid"]) == 0, "the slots to be freed")


@pytest.mark.parametrize("step", [2, 4, 5], ids=["warm-up", "epoch's end", "mid second epoch"])
def test_a_kill_at_any_place_in_an_epoch_sees_the_same_rows(ballast, moving_spec, tmp_path, step):
    (tmp_path / "text.txt").write_text(moving_spec["data"]["train"].read_text()[: 64 * 20])
    spec = merged(
        moving_spec,
        {
            "data": {"train": tmp_path / "text.txt"},
            "training": {"steps": 10},
            "optimizer": {"warmup_steps": 3},
            "checkpoint": {"every_steps": 1, "keep": 10},
        },
    )
    for _ in range(20):  # The moment is short, and this process may sleep through it.
        job = ballast.submit(spec)
        folder = Path(job.show()["folder"]) / "attempt-1"
        if strike(ballast, folder / f"step-{step}", folder / f"step-{step + 1}"):
            break
        job.wait()
    job.wait().assert_same_run_as(ballast.train(spec))
    assert job.attempts("start_step")[1] in (step - 1, step, step + 1)


def strike(ballast, reached, passed):
    """Kills a rank once `reached` exists, unless `passed` does too."""
    until(reached.exists, "the step", 0.0002)
    ranks = [pid for pid in children(ballast.endpoint()["agent_pid"]) if is_rank(pid)]
    for pid in ranks:
        os.kill(pid, signal.SIGSTOP)
    in_time = not passed.exists()
    for pid in ranks:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL if in_time else signal.SIGCONT)
    return in_time


def is_rank(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/comm").read_text() == "ballast-rank\n"
    return False


def test_ranks_are_forked_from_a_warm_parent_that_may_itself_die(alone, moving_spec, calm_run):
    agent = alone.up().endpoint()["agent_pid"]
    (parent,) = children(agent)
    job = alone.submit(moving_spec)
    attempt = job.attempt(1, step=2)
    # Each program that starts afresh gets a layout of its own.
    maps = [Path(f"/proc/{pid}/maps").read_text() for pid in (parent, *attempt.pids)]
    assert len({next(line for line in m.splitlines() if "libtorch_cpu" in line) for m in maps}) == 1
    attempt.freeze()
    os.kill(parent, signal.SIGKILL)
    until(lambda: is_dead(parent), "its end")
    assert not any(map(is_dead, attempt.pids))
    attempt.kill(0)
    job.wait().assert_same_run_as(calm_run)
    assert job.causes() == ["CRASH", "COMPLETED"]


@pytest.mark.service
def test_cancelling_saves_the_newest_snapshot(ballast, moving_spec, calm_run):
    job = ballast.submit(merged(moving_spec, NO_CHECKPOINTS))
    job.attempt(1, step=5).freeze()
    ballast("cancel", job.id)
    (saved,) = job.wait("CANCELLED").checkpoints()
    assert f"from the checkpoint of step {saved['step']}" in job.show()["state_reason"]
    job.resume()
    job.wait().assert_same_run_as(calm_run)
    assert job.attempts("start_step") == [0, saved["step"]]


def test_giving_up_saves_the_newest_snapshot(ballast, moving_spec, calm_run):
    job = ballast.submit(merged(moving_spec, NO_CHECKPOINTS | {"recovery": {"max_restarts": 0}}))
    job.attempt(1, step=5).kill(1)
    assert "Giving up" in job.failure()
    job.resume()
    job.wait().assert_same_run_as(calm_run)
    assert job.attempts("restored_from") == ["NOTHING", "CHECKPOINT"]


def test_restarts_do_not_put_the_timed_checkpoint_off(ballast, moving_spec):
    changes = {"training": {"steps": 10**6}, "checkpoint": {"every_steps": None, "every": "3s"}}
    job = ballast.submit(merged(moving_spec, changes))
    number = 0
    # No attempt lives to see three seconds of training, but together they do.
    while not job.checkpoints():
        number += 1
        assert number < 40
        job.attempt(number, step=job.show()["step"] + 8).kill(0)
    ballast("cancel", job.id)


def test_with_no_room_for_slots_it_says_so_and_saves_in_the_foreground(
    alone, moving_spec, calm_run
):
    job = alone.up("--snapshot-memory=1MiB").submit(moving_spec)
    job.attempt(1, step=10).kill(0)
    job.wait().assert_same_run_as(calm_run)
    assert job.attempts("restored_from") == ["NOTHING", "CHECKPOINT"]
    assert job.attempts("snapshots") == [False, False]
    assert "1.0 MiB of the agent's --snapshot-memory is free" in job.events("WARNING")[0]


@contextlib.contextmanager
def stalled(path):
    """Whoever opens `path` for writing waits, as on a stuck disk, because we hold a lease."""
    path.touch()
    with path.open("rb") as file:
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # The notice would otherwise end us.

        def lease():
            with contextlib.suppress(BlockingIOError):  # A writer has it open just now.
                return fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK) == 0
            return False

        until(lease, "the lease", 0.001)
        yield


def test_training_goes_on_past_a_slow_disk_and_the_operator_is_told(ballast, moving_spec, calm_run):
    job = ballast.submit(moving_spec)
    attempt = job.attempt(1)
    with stalled(attempt.folder / "journal"):
        (warning,) = until(lambda: job.events("STORAGE_SLOW"), "the warning", 0.2)
        saved = job.checkpoints()
        until(lambda: job.show()["step"] == 120, "the last step", 0.2)
        assert (job.show()["state"], job.checkpoints()) == ("RUNNING", saved)
    assert "Training goes on" in warning
    job.wait().assert_same_run_as(calm_run)
    assert job.causes() == ["COMPLETED"]


def test_a_kill_while_the_best_step_is_being_written_does_not_lose_it(ballast, moving_spec):
    spec = merged(
        moving_spec,
        {
            "data": {"validation_fraction": 0.1},
            "training": {"steps": 60, "evaluate_every": 20},
            "checkpoint": {"every_steps": None, "keep": 1, "keep_best": 3},
        },
    )
    job = ballast.submit(spec)
    attempt = job.attempt(1)
    with stalled(attempt.folder / "journal"):
        stuck = until(lambda: [s for s, whole in attempt.saves().items() if not whole], "a save")[0]
        job.attempt(1, step=stuck + 5).kill(1)
    assert [c["step"] for c in job.wait().checkpoints()] == [20, 40, 60]
    job.assert_same_run_as(ballast.train(spec))


def resident_kib(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("RssAnon"))


def test_many_restarts_of_jobs_at_once_leak_nothing(alone, moving_spec):
    alone.up()
    pids = [alone.endpoint()[name] for name in ("agent_pid", "server_pid")]
    spec = merged(moving_spec, {"training": {"steps": 10**6}})

    def churn():
        jobs = [alone.submit(spec) for _ in range(2)]
        for number in range(1, 11):
            for job in jobs:
                job.attempt(
                    number, step=job.attempts("start_step")[-1] + 2 if number > 1 else 1
                ).kill(0)
        for job in jobs:
            job.attempt(11)
            alone("cancel", job.id)
            assert job.causes() == ["CRASH"] * 10 + ["CANCELLED"]
        until(lambda: snapshot_slots(pids[0]) == 0 and len(children(pids[0])) == 1, "quiet")

    churn()
    before = [(len(descriptors(pid)), resident_kib(pid)) for pid in pids]
    # A pool that grew with its busiest moment would look like a leak.
    assert sum(name.endswith(".db-wal") for name in descriptors(pids[1])) == 1 + 8
    churn()
    for pid, (open_before, kib_before) in zip(pids, before, strict=True):
        until(
            lambda pid=pid, most=open_before: len(descriptors(pid)) <= most, "descriptors to close"
        )
        # A sanitizer holds freed memory back on purpose.
        assert resident_kib(pid) < kib_before + 8192 or "BALLAST_SANITIZER" in os.environ
