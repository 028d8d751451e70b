"""A transformers Trainer with no line for Ballast never starts again over its own saves."""

import re
import shutil
import sys

from tests.e2e.commands import PROGRAMS, log_of


def fit(ballast, folder, killed_after, *outputs):
    return ballast.train(
        {
            "command": [sys.executable, PROGRAMS / "plain_trainer.py", str(killed_after), *outputs],
            "workdir": folder,
            "env": {"ACCELERATE_USE_CPU": "true"},
            "resources": {"device": "cpu"},
        }
    )


def results(log):
    return dict(re.findall(r"^(\w+) (\[\[.*)$", log, re.MULTILINE))


def test_it_goes_on_from_its_own_checkpoint_and_not_from_another_jobs(ballast, tmp_path):
    (tmp_path / "resumed/checkpoint-99").mkdir(parents=True)
    for name in ("trainer_state.json", "rng_state.pth"):
        (tmp_path / "resumed/checkpoint-99" / name).write_text("{}")
    job = fit(ballast, tmp_path, 32, "resumed", "calm")
    assert job.causes() == ["CRASH", "COMPLETED"]
    log = log_of(job, attempt=2)
    assert f"goes on from {tmp_path}/resumed/checkpoint-30" in log
    assert results(log)["resumed"] == results(log)["calm"]

    # Resumed at its end, it takes no step more.
    shutil.rmtree(tmp_path / "calm")
    job.resume("env.AGAIN=1")
    assert results(log_of(job.wait(), attempt=3)) == results(log)


def test_saves_that_it_cannot_go_on_from_are_kept(ballast, tmp_path):
    fit(ballast, tmp_path, 32, "weights_only")
    assert {path.name for path in (tmp_path / "weights_only").iterdir()} == {
        *(f"before-attempt-2-step-{step}" for step in (25, 30)),
        *(f"checkpoint-{step}" for step in (35, 40)),
    }
