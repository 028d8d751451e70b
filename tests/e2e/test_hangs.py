"""Ranks that stop, stall or dawdle are named."""

import ctypes
import os
import re
import signal
import time

import pytest

from tests.e2e.service import is_dead, merged, until

IMPATIENT = {"recovery": {"hang_timeout": "3s"}, "checkpoint": {"every_steps": None}}
IN_A_STEP = "in the (forward pass|backward pass|update)"


def test_a_stopped_rank_is_named_and_the_job_goes_on(ballast, moving_spec, calm_run):
    job = ballast.submit(merged(moving_spec, IMPATIENT))
    attempt = job.attempt(1, step=5)
    os.kill(attempt.pids[1], signal.SIGSTOP)
    job.wait().assert_same_run_as(calm_run)
    assert all(map(is_dead, attempt.pids))
    hung, _ = job.show()["attempts"]
    assert (hung["cause"], hung["culprit_rank"]) == ("HANG", 1)
    assert re.search(f"Rank 1 stopped running {IN_A_STEP} after step", hung["detail"])
    assert hung["phase"] in ("FORWARD", "BACKWARD", "UPDATING")
    assert hung["lost_seconds"] >= 3
    assert job.metric("ballast_job_restarts_total", cause="HANG") == 1


def test_a_rank_that_lives_but_does_not_arrive_is_named(ballast, moving_spec, calm_run):
    job = ballast.submit(merged(moving_spec, IMPATIENT))
    pid = job.attempt(1, step=5).pids[0]
    # A debugger's stop holds the training thread alone, as a deadlock would.
    ptrace = ctypes.CDLL(None).ptrace
    seize, interrupt = 0x4206, 0x4207
    if ptrace(seize, pid, None, None) != 0:
        ballast("cancel", job.id)
        pytest.skip("this user may not trace its own descendants")
    assert ptrace(interrupt, pid, None, None) == 0
    while not os.WIFSIGNALED(os.waitpid(pid, 0)[1]):  # Its agent sees it die only after we have.
        pass
    job.wait().assert_same_run_as(calm_run)
    hung, _ = job.show()["attempts"]
    assert (hung["cause"], hung["culprit_rank"]) == ("HANG", 0)
    assert re.search(f"Rank 0 stood still for .* {IN_A_STEP} .* did not arrive", hung["detail"])


def test_a_rank_that_stays_slow_raises_an_event(ballast, moving_spec):
    job = ballast.submit(
        merged(
            moving_spec, {"training": {"steps": 10**6, "batch_size": 32, "micro_batch_size": 16}}
        )
    )
    pid = job.attempt(1, step=1).pids[1]

    def throttled_until_named():
        for _ in range(100):
            os.kill(pid, signal.SIGSTOP)
            time.sleep(0.008)
            os.kill(pid, signal.SIGCONT)
            time.sleep(0.001)
        return job.events("STRAGGLER")

    (event,) = until(throttled_until_named, "the event", 0)
    assert event.startswith("Rank 1 keeps the others waiting")
    ballast("cancel", job.id)
    assert job.causes() == ["CANCELLED"]
