"""Command jobs on GPUs, with the helper and the callback."""

import pytest
import torch

from tests.e2e.service import ROOT, merged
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
