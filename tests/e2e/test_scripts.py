"""The example scripts, with the helper and the callback, under the real service."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.e2e.service import ROOT, until

FETCH = """
import http.client, sys
(connection := http.client.HTTPConnection(sys.argv[1])).request("GET", "/metrics")
print(connection.getresponse().read().decode())
"""


@pytest.fixture
def inside(network, alone):
    """PyTorch's store listens on every address, so the examples keep to a network namespace."""
    alone.prefix = network[0]
    yield alone
    alone.close()


def submit(service, example, **sections):
    settings = [
        f"--set={section}.{name}={value}"
        for section, values in sections.items()
        for name, value in values.items()
    ]
    file = ROOT / f"examples/scripts/{example}.yaml"
    return service.job_in(service("submit", file, "--set=resources.device=cpu", *settings).stdout)


def metric(job, name):
    command = [*job.ballast.prefix, sys.executable, "-c", FETCH, job.ballast.endpoint()["http"]]
    page = subprocess.check_output(command, text=True)
    return float(re.search(rf'^{name}{{job_id="{job.id}"}} (.*)', page, re.MULTILINE)[1])


def result(job, name):
    return Path(job.show()["folder"]) / "lasting" / name


def frozen_after_a_checkpoint(job, number):
    """That attempt, past a checkpoint of its own. Frozen, it cannot finish while a test is slow."""
    attempt = job.attempt(number)
    until(lambda: len(attempt.saves()) > 1, "a second save to begin")
    attempt.freeze()
    until(lambda: any(saved["attempt"] == number for saved in job.checkpoints()), "a commit")
    return attempt


def test_the_fsdp2_example_killed_twice_in_fp16_ends_bit_identical(inside):
    inside.up(prefix=inside.prefix)
    settings = {
        "training": {"steps": 80, "micro_batch_size": 2},
        "loss_scale": {"initial": 2**20, "growth_interval": 3, "hysteresis": 2},
    }
    job = submit(inside, "fsdp2", checkpoint={"every_steps": 7}, **settings)
    frozen_after_a_checkpoint(job, 1).kill(1)
    frozen_after_a_checkpoint(job, 2).kill(0)
    calm = submit(inside, "fsdp2", **settings).wait()
    job.wait()

    assert job.causes() == ["CRASH", "CRASH", "COMPLETED"]
    assert job.attempts("culprit_rank")[:2] == [1, 0]
    assert 0 < job.attempts("start_step")[1] < job.attempts("start_step")[2]
    assert job.rows() == calm.rows()
    assert job.column("step") == list(range(1, 81))
    assert job.steps()[-1]["validation_loss"] < job.column("loss")[0] - 1
    ours, theirs = (torch.load(result(each, "model.pt")) for each in (job, calm))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)

    overflows, scaler = job.column("overflows"), calm.checkpoints()[-1]["scaler"]
    assert sum(count > 0 for count in overflows) > 5
    assert job.checkpoints()[-1]["scaler"] == scaler
    assert metric(job, "ballast_job_loss_scale") == scaler["scale"] > 1
    assert metric(job, "ballast_job_overflows_total") == sum(overflows)
    assert metric(job, "ballast_job_skipped_steps_total") == 0
    assert "first in the gradient of" in job.events("OVERFLOWED")[0]


def test_the_fsdp2_example_outlasts_a_failed_allocation_with_the_same_batch(inside, tmp_path):
    # Attention over such rows takes about 110 MiB for each, and all else about as much.
    (text := tmp_path / "text").write_bytes(bytes(range(256)) * 48)
    job = inside.up(prefix=inside.prefix).train(
        {
            "command": ["python", "fsdp2.py", "--length=1024", f"--text={text}"],
            "workdir": ROOT / "examples/scripts",
            "resources": {"ranks": 2, "device": "cpu", "memory_per_rank": "450MiB"},
            "training": {"steps": 1, "precision": "fp32"},
        }
    )
    *failures, last = job.causes()
    assert (set(failures), last) == ({"OUT_OF_MEMORY"}, "COMPLETED")
    assert "DefaultCPUAllocator" in job.attempts("detail")[0]
    assert "micro-batch 4 -> 2; the batch is still 8" in inside("show", job.id).stdout
    assert job.column("target_tokens") == [str(8 * 1024)]
    # As for any untrained model, which a wrong weighting of the passes would not give.
    assert job.column("loss") == [pytest.approx(5.7, abs=0.3)]


def test_the_trainer_example_survives_a_kill_and_a_preemption(inside):
    inside.up(cpu_slots=1, prefix=inside.prefix)
    job = submit(inside, "trainer", checkpoint={"every_steps": 15, "snapshots": False})
    frozen_after_a_checkpoint(job, 1).kill(0)
    attempt = frozen_after_a_checkpoint(job, 2)
    urgent = inside.submit({"command": ["true"], "resources": {"device": "cpu"}, "priority": 1})
    until(lambda: "make way" in urgent.show()["state_reason"], "the order to yield")
    attempt.thaw()
    urgent.wait()
    job.wait()
    calm = submit(inside, "trainer").wait()

    _, second, third = job.show()["attempts"]
    assert job.causes() == ["CRASH", "PREEMPTED", "COMPLETED"]
    assert 0 < second["start_step"] < second["end_step"] == third["start_step"]
    assert job.rows() == calm.rows()
    assert job.column("step") == list(range(1, 201))
    assert metric(job, "ballast_job_validation_loss") < job.column("loss")[0] - 1
    ours, theirs = (result(each, "model.safetensors").read_bytes() for each in (job, calm))
    assert ours == theirs


SWALLOWS = """
import torch
from ballast.train import Run

run, model = Run(epochs=1, batch_size=1), torch.nn.Linear(1, 1)
run.restore(model, torch.optim.SGD(model.parameters()))
try:
    for batch in run.batches(torch.tensor([[1.0], [2], [torch.nan], [4]]), shuffle=False):
        run.step(batch, lambda row: model(row).mean())
except Exception:
    pass
print("Training complete!")
"""


def test_a_swallowed_divergence_fails_the_job_and_a_rollback_leaves_its_batch_out(ballast):
    job = ballast.submit(
        {
            "command": ["python", "-c", SWALLOWS],
            "resources": {"device": "cpu"},
            "checkpoint": {"every_steps": 1},
        }
    )
    assert "Step 3 diverged: the loss is not finite in fp32" in job.failure()
    assert "Training complete!" in ballast("logs", job.id).stdout
    job.resume("recovery.on_divergence=rollback")
    assert job.wait().causes() == ["DIVERGED", "DIVERGED", "COMPLETED"]
    assert (job.column("step"), job.show()["skipped_steps"]) == ([1, 2, 3], 1)
