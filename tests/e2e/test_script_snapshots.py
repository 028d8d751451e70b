"""Scripts' snapshots, under the real service."""

import json
import sys
from pathlib import Path

import pytest
import torch

from tests.e2e.service import merged, until
from tests.e2e.test_scripts import result

# Each of an attempt's first three steps has a snapshot, whatever they cost.
STALLS = """
import os, signal, sys, torch
from ballast.train import Run

run = Run(steps=9, batch_size=2, precision="fp16", seed=0)
model = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))
run.restore(model, torch.optim.AdamW(model.parameters()))
for batch in run.batches(torch.arange(40.0).view(10, 4) / 9):
    if f"{os.environ['BALLAST_ATTEMPT']}:{run.steps_done}" in sys.argv:
        (run.folder / f"stalled-{run.steps_done}").touch()
        signal.pause()
    run.log(before=run.steps_done)
    step = run.step(batch, lambda rows: model(rows).float().square().mean())
    run.log(twice=torch.tensor(2 * step.number))
torch.save(model.state_dict(), run.folder / "model.pt")
"""


def stalled(job, attempt, step):
    running = job.attempt(attempt, step)
    until(result(job, f"stalled-{step}").exists, "the script to stall")
    return running


def test_neither_a_kill_nor_a_cancel_costs_a_step(ballast):
    spec = {"command": [sys.executable, "-c", STALLS], "resources": {"device": "cpu"}}
    stalls = {"command": [*spec["command"], "1:3", "2:5"], "env": {"KEY": "a secret"}}
    job, calm = ballast.submit(merged(spec, stalls)), ballast.submit(spec)
    stalled(job, 1, 3).kill(0)
    stalled(job, 2, 5)
    ballast("cancel", job.id)
    (saved,) = job.wait("CANCELLED").checkpoints()
    assert (saved["step"], saved["scaler"]["scale"]) == (5, job.column("loss_scale")[-1])
    assert "a secret" not in Path(saved["path"], "manifest.json").read_text()
    job.resume()

    assert job.wait().attempts("restored_from") == ["NOTHING", "SNAPSHOT", "CHECKPOINT"]
    assert (job.attempts("start_step"), job.attempts("lost_steps")) == ([0, 3, 5], [0, 0, 0])
    assert job.rows() == calm.wait().rows()
    ours, theirs = (torch.load(result(each, "model.pt")) for each in (job, calm))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert job.column("logged") == [{"before": n, "twice": 2 * n + 2} for n in range(9)]


FAILS = """
link = Link(snapshots=True)
link.begin()
link.train(1)
link.save()
link.train(2)
link.snapshot(int(os.environ["BITS"]))
link.say(failure={"cause": "INVALID"})
"""


@pytest.mark.parametrize(("bits", "steps"), [(0x3F80, [1, 2]), (0x7FC0, [1])], ids=["1", "NaN"])
def test_a_failed_jobs_snapshot_is_saved_only_if_it_is_finite(ballast, scripts, bits, steps):
    job = ballast.submit(scripts(FAILS, env={"BITS": str(bits)})).wait("FAILED")
    assert [saved["step"] for saved in job.checkpoints()] == steps
    assert ("w is not finite" in "".join(job.events("CHECKPOINT_FAILED"))) == (steps == [1])


def test_slots_are_granted_within_the_agents_budget_and_only_if_the_job_wants_them(alone, scripts):
    code = """
        link = Link(snapshots=True)
        link.begin()
        link.train(1)
        tell("room", json.dumps([len(link.slots), bool(link.slots) and link.snapshot(0)]))
    """
    job = alone.up("--snapshot-memory=100KiB").train(scripts(code))
    assert json.loads(scripts.heard("room")) == [2, False]
    assert job.attempts("snapshots") == [False]
    (warning,) = job.events("WARNING")
    assert warning.startswith("There is no room for snapshots: they need 128.1 KiB, and 100.0 KiB")
    alone.train(scripts(code, checkpoint={"snapshots": False}))
    assert json.loads(scripts.heard("room")) == [0, False]
