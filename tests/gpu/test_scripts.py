"""Command jobs on GPUs, with the helper and the callback."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.e2e.service import ROOT, merged
from tests.e2e.test_script_snapshots import stalled
from tests.e2e.test_scripts import frozen_after_a_checkpoint, result

WIDENS = """
import torch, torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from ballast.train import Run

run = Run(steps=1, batch_size=2, precision="fp16", seed=0)
dist.init_process_group("nccl")
model = torch.nn.Linear(8, 8)
fully_shard(model, mp_policy=MixedPrecisionPolicy(run.dtype, torch.float32))
run.restore(model, torch.optim.SGD(model.parameters()))
for batch in run.batches(torch.full((2, 8), 1e6)):
    run.step(batch, lambda rows: model(rows.to(run.device)).float().mean())
"""


@pytest.fixture
def inside(network, simulated):
    """PyTorch's store listens on every address, so scripts keep to a network namespace."""

    def start(*cards):
        service = simulated(*cards)
        service.prefix = network[0]
        return service.up(prefix=service.prefix)

    return start


def example(name, ranks):
    return {
        "command": ["python", f"{name}.py"],
        "workdir": ROOT / "examples/scripts",
        "resources": {"ranks": ranks, "device": "cuda"},
    }


def test_the_fsdp2_example_killed_in_fp16_ends_bit_identical(inside):
    service = inside("h100", "h100", "h100")
    spec = example("fsdp2", 2) | {
        "training": {"steps": 25, "deterministic": True},
        "loss_scale": {"initial": 2**20, "growth_interval": 3},
    }
    job = service.submit(merged(spec, {"checkpoint": {"every_steps": 5}}))
    frozen_after_a_checkpoint(job, 1).kill(1)
    calm = service.train(spec)
    assert job.wait().causes() == ["CRASH", "COMPLETED"]
    assert job.attempts("start_step")[1] > 0
    assert job.show()["overflows"] > 2
    assert job.rows() == calm.rows()
    ours, theirs = (torch.load(result(each, "model.pt"), "cpu") for each in (job, calm))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert {"AllGather", "ReduceScatter"} <= service.names(job)


def test_a_trainer_in_fp16_under_fsdp_that_is_killed_ends_as_a_plain_one(inside):
    def spec(**more):
        command = ["python", "stalling_trainer.py", json.dumps({"fp16": True, "fsdp": True} | more)]
        return example("", 2) | {"command": command, "workdir": Path(__file__).parent / "programs"}

    service = inside("h100", "h100", "h100")
    job = service.submit(spec(stall=3) | {"checkpoint": {"every_steps": 4, "keep": 9}})
    # The snapshot of step 3 may still be on its way, but that of step 2 is sealed.
    stalled(job, 1, 3).kill(1)
    assert job.wait().attempts("restored_from") == ["NOTHING", "SNAPSHOT"]
    assert job.attempts("start_step")[1] >= 2
    assert job.column("step") == list(range(1, 11 - job.show()["skipped_steps"]))
    assert job.show()["overflows"] > 2
    saved = job.checkpoints()[0]
    assert saved["step"] == 4
    resumed = service.train(spec(stall=3) | {"checkpoint": {"resume_from": saved["path"]}})
    runs = job, resumed, service.train(spec())
    assert len({result(each, "model/model.safetensors").read_bytes() for each in runs}) == 1


CHANGES_WHILE_COPIED = """
import torch
from ballast.train._copier import Copier

weight, seals = torch.ones(1 << 20, device="cuda"), []
place, copier = torch.zeros(1 << 20, pin_memory=True), Copier(weight.device)


class Spoiled(dict):
    def __getitem__(self, key):
        # The simulator copies at once, so this stands for a change in the middle of the copy.
        return place if torch.cuda.current_stream() != torch.cuda.default_stream() else place + 1


for places in ({"w": place}, Spoiled(), {"w": place}):
    copier.start({"w": weight.add_(1)}, places, lambda: seals.append(place[0].item()))
    beside = copier._thread is not None
    copier.finish()
assert (seals, beside) == ([2, 4], False), seals
"""


def test_a_copy_that_is_not_of_the_state_is_not_sealed(simulated):
    environment = simulated("h100").env
    subprocess.run([sys.executable, "-c", CHANGES_WHILE_COPIED], env=environment, check=True)


def test_the_trainer_example_learns_on_a_gpu(inside):
    service = inside("rtx4090")
    job = service.train(example("trainer", 1))
    assert job.column("step") == list(range(1, 201))
    assert job.steps()[-1]["validation_loss"] < job.column("loss")[0] - 1
    assert "_fused_adamw_" in service.names(job)


def test_a_scripts_ranks_widen_a_step_to_what_the_oldest_card_has(inside):
    spec = {"command": ["python", "-c", WIDENS], "recovery": {"max_restarts": 0}}
    job = inside("h100", "v100", "h100").train(spec | {"resources": {"ranks": 3, "device": "cuda"}})
    assert "redone in fp32" in job.events("STEP_WIDENED")[0]
