"""A transformers Trainer with no line for Ballast never starts again over its own saves."""

import json
import re
import shlex
import shutil
import sys

from tests.e2e.commands import PROGRAMS, log_of


def fit(ballast, folder, killed_after, *outputs):
    program = PROGRAMS / "plain_trainer.py"
    return run(ballast, folder, [sys.executable, program, str(killed_after), *outputs])


def run(ballast, folder, command):
    return ballast.train(
        {
            "command": command,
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

    # Resumed at its end, in a copy of its folder, it takes no step more until it is called again.
    shutil.copytree(tmp_path / "resumed", tmp_path / "moved/resumed", copy_function=shutil.copy)
    job.resume("env.AGAIN=1", f"workdir={tmp_path}/moved")
    again = log_of(job.wait(), attempt=3)
    assert f"goes on from {tmp_path}/moved/resumed/checkpoint-40" in again
    assert results(again) == results(log)
    assert again.count("trained on") == 2


def test_saves_that_it_cannot_go_on_from_are_kept(ballast, tmp_path):
    fit(ballast, tmp_path, 32, "weights_only")
    assert {path.name for path in (tmp_path / "weights_only").iterdir()} == {
        *(f"before-attempt-2-step-{step}" for step in (25, 30)),
        *(f"checkpoint-{step}" for step in (35, 40)),
    }


def test_programs_that_share_an_output_folder_each_train_from_the_start(ballast, tmp_path):
    line = shlex.join([sys.executable, str(PROGRAMS / "plain_trainer.py"), "-1", "shared"])
    job = run(ballast, tmp_path, ["sh", "-c", f"{line}; RATE=0.01 {line}"])
    first, second = re.findall(r"^shared (.*)$", log_of(job), re.MULTILINE)
    assert first != second
    assert "Ballast: the Trainer" not in log_of(job)

    # Another job's checkpoints have taken the place of this one's.
    fit(ballast, tmp_path, -1, "shared")
    job.resume("command=" + json.dumps(["sh", "-c", f"RATE=0.01 {line}"]))
    assert results(log_of(job.wait(), attempt=2)) == {"shared": second}
