"""Nodes that share no folder, and that die with their disks or get a cloud's notice."""

import re
import signal
import sys

import pytest

from tests.e2e.apart import (
    ENDLESS,
    NO_CHECKPOINTS,
    after_more_steps,
    assert_same_run,
    nodes_of,
    once_copied,
)
from tests.e2e.service import merged, until


@pytest.fixture
def endless(moving_spec):
    """No step of it depends on where it ends, and it saves only when it stops."""
    return merged(moving_spec, ENDLESS | NO_CHECKPOINTS | {"optimizer": {"schedule": "constant"}})


@pytest.fixture
def assert_undisturbed(ballast, endless):
    def check(job, attempt):
        """Pauses it in that attempt, and runs as many steps on one machine."""
        after_more_steps(job, attempt)
        job.ballast("pause", job.id)
        assert_same_run(
            job, ballast.train(merged(endless, {"training": {"steps": job.show()["step"]}}))
        )

    return check


@pytest.mark.service
@pytest.mark.parametrize("in_bucket", [False, True], ids=["server", "bucket"])
def test_either_node_dies_and_a_spare_goes_on_from_the_copies(
    apart, in_bucket, endless, assert_undisturbed
):
    # So only a clear death can be acted on.
    laptop = apart("--node-timeout=1h", in_bucket=in_bucket).join("a", "b", "c", "d")
    assert laptop.node("a")["storage_access"] == ("BUCKET" if in_bucket else "SERVER")
    job = laptop.submit(laptop.own(endless))
    laptop.site.destroy(once_copied(job, 1).nodes[0])
    laptop.site.destroy(once_copied(job, 2).nodes[1])
    assert_undisturbed(job, 3)
    assert job.causes() == ["NODE_LOST", "NODE_LOST", "PAUSED"]
    assert job.attempts("restored_from") == ["NOTHING", "SNAPSHOT", "SNAPSHOT"]
    assert "a died: its connections to the server and" in job.attempts("detail")[0]
    assert "Training from step" in laptop("logs", job.id, "--attempt=3", "--rank=1").stdout


def test_it_goes_on_with_fewer_ranks_and_grows_back(apart, ballast, text_spec):
    laptop = apart("--node-timeout=1h").join("a", "b", "c")
    spec = text_spec(
        resources={"ranks": 3, "min_ranks": 2},
        training={"steps": 10**6, "batch_size": 6, "micro_batch_size": 2, "precision": "fp32"},
        optimizer={"learning_rate": 1e-5},
    )
    job = laptop.submit(laptop.own(spec))
    once_copied(job, 1)
    laptop.site.destroy("b")
    after_more_steps(job, 2)
    laptop("pause", job.id)
    calm = ballast.train(merged(spec, {"training": {"steps": job.show()["step"]}}))
    assert job.column("loss") == pytest.approx(calm.column("loss"), rel=1e-4)
    assert job.attempts("restored_from") == ["NOTHING", "SNAPSHOT"]
    job.resume()
    job.attempt(3)
    laptop.join("b")
    after_more_steps(job, 4)
    assert nodes_of(job) == [["a", "b", "c"], ["a", "c"], ["a", "c"], ["a", "b", "c"]]
    assert job.causes()[:3] == ["NODE_LOST", "PAUSED", "RESIZED"]


def test_with_no_spare_the_copies_are_stored_and_with_no_node_left_the_cost_is_said(
    apart, endless, assert_undisturbed
):
    laptop = apart().join("a", "b")
    job = laptop.submit(laptop.own(endless))
    once_copied(job, 1)
    assert re.search(
        r"Safe +nothing in the storage yet; step \d+ on two nodes, .* old",
        laptop("show", job.id).stdout,
    )
    laptop.site.destroy("a")
    (saved,) = until(job.checkpoints, "the survivor to save both shards")
    assert saved["rank_count"] == 2
    laptop.join("a")
    once_copied(job, 2).freeze()
    # The second dies with its copies, after the server has counted on them and before they are up.
    laptop.site.machines.limit("b", "800kbit")
    laptop.site.destroy("a")
    until(lambda: job.causes().count("NODE_LOST") == 2, "the first death to be seen")
    laptop.site.destroy("b")
    laptop.site.machines.mend()
    laptop.join("a", "b")
    assert_undisturbed(job, 3)
    first, second, third = job.show()["attempts"]
    assert (second["start_step"], third["start_step"]) == (saved["step"], saved["step"])
    assert (
        f"no snapshot outlasted the loss, which costs {second['lost_steps']} step"
        in second["action"]
    )
    assert "the snapshot of step" in first["action"]


def test_a_silent_node_is_left_behind_and_harms_nothing_when_it_returns(
    apart, endless, assert_undisturbed
):
    laptop = apart("--node-timeout=4s", in_bucket=True).join("a", "b", "c")
    job = laptop.submit(laptop.own(endless, {"checkpoint": {"every_steps": 50}}))
    once_copied(job, 1)
    laptop.site.machines.set_cable("a", up=False)
    job.attempt(2)
    laptop.site.machines.set_cable("a", up=True)
    until(lambda: laptop.node("a")["state"] == "READY", "it to return")
    assert_undisturbed(job, 2)
    assert job.attempts("detail")[0] == "a was silent for 4.0s."
    assert job.attempts("restored_from")[1] == "SNAPSHOT"


def test_without_room_for_copies_training_goes_on_and_says_so(apart, moving_spec):
    laptop = apart()
    spec = laptop.own(moving_spec, ENDLESS, NO_CHECKPOINTS)
    own_slots = int(laptop.check(spec)["snapshot_bytes"]) // 2
    job = laptop.join("a", "b", flags=[f"--snapshot-memory={own_slots + 1000}B"]).submit(spec)
    (warning, *_) = until(
        lambda: [each for each in job.events("WARNING") if "copied" in each], "a warning"
    )
    assert "--snapshot-memory is free. Meanwhile the loss of a node goes back" in warning
    warned = job.show()["step"]
    job.attempt(1, step=warned + 40).kill(0)
    job.attempt(2)
    assert job.attempts("restored_from")[1] == "SNAPSHOT"
    assert job.attempts("start_step")[1] > warned


def test_a_spot_machine_hands_over_or_says_by_how_much_it_missed(
    apart, endless, assert_undisturbed
):
    laptop = apart("--node-timeout=1h").join("a").join("b", flags=["--notice=1s"])
    job = laptop.submit(laptop.own(endless))
    for attempt, (leaving, next_node) in enumerate(["ac", "bd"], start=1):
        after_more_steps(job, attempt)
        if leaving == "b":
            laptop.site.machines.limit("b", "4mbit")
        laptop.site.agents[leaving].send_signal(signal.SIGTERM)
        assert laptop.site.agents[leaving].wait() == 0
        laptop.site.destroy(leaving)
        laptop.join(next_node)
    assert_undisturbed(job, 3)
    assert job.causes() == ["PREEMPTED", "PREEMPTED", "PAUSED"]
    assert set(job.attempts("lost_steps")) == {0}
    early, late = job.events("WARNING")
    assert early.startswith("b is about to run out of its notice of 1.0s: ")
    assert re.fullmatch(r"b took \S+ to hand over, \S+ more than its notice of 1.0s.", late)
    assert "more than its notice" in laptop.site.log("b").read_text()
    assert "more than its notice" not in laptop.site.log("a").read_text()


def test_a_spot_machine_that_goes_before_its_upload_has_left_its_last_step_on_a_peer(
    apart, endless, assert_undisturbed
):
    laptop = apart("--node-timeout=1h", in_bucket=True).join("a", "b", "c")
    job = laptop.submit(laptop.own(endless))
    once_copied(job, 1)
    laptop.site.machines.set_bucket_fault("503")
    laptop.site.agents["b"].send_signal(signal.SIGTERM)
    until(lambda: job.show()["save_error"], "the upload to fail")
    laptop.site.destroy("b")
    until(lambda: job.causes() == ["NODE_LOST"], "the death to be noticed")
    laptop.site.machines.set_bucket_fault("")
    assert_undisturbed(job, 2)
    assert re.match(
        r"b died \S+ after its SIGTERM, before it had handed over", job.attempts("detail")[0]
    )
    assert job.attempts("lost_steps") == [0, 0]


SCRIPT = """
import os, signal, sys, torch, torch.distributed as dist
from ballast.train import Run

run = Run(steps=9, batch_size=2, precision="fp16", seed=0)
dist.init_process_group("gloo")
model = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))
model = torch.nn.parallel.DistributedDataParallel(model)
run.restore(model, torch.optim.AdamW(model.parameters()))
for batch in run.batches(torch.arange(40.0).view(10, 4) / 9):
    if f"{os.environ['BALLAST_ATTEMPT']}:{run.steps_done}" in sys.argv:
        while not os.path.exists("go"):
            dist.barrier()
            signal.sigtimedwait([], 0.02)
    run.step(batch, lambda rows: model(rows).float().square().mean())
if run.rank == 0:
    print([weight.tolist() for weight in model.parameters()], file=open(run.folder / "model", "w"))
"""


def test_a_scripts_snapshot_and_checkpoint_follow_it_to_other_nodes(apart, ballast):
    laptop = apart("--node-timeout=1h").join("a", "b", "c", flags=["--allow-commands"])
    (code := laptop.folder / "code").mkdir()
    (code / "train.py").write_text(SCRIPT)
    spec = {
        "command": [sys.executable, "train.py"],
        "workdir": code,
        "resources": {"ranks": 2, "device": "cpu"},
    }
    job = laptop.submit(
        merged(
            spec, {"command": [*spec["command"], "1:1", "2:6"], "checkpoint": {"every_steps": 5}}
        )
    )
    calm = ballast.submit(spec)
    once_copied(job, 1)
    laptop.site.destroy("b")
    until(job.checkpoints, "the checkpoint of step 5")
    laptop("cancel", job.id)
    laptop.site.destroy("a")
    laptop.join("d", flags=["--allow-commands"])
    job.resume()
    assert job.wait().attempts("restored_from") == ["NOTHING", "SNAPSHOT", "CHECKPOINT"]
    assert job.attempts("start_step")[1] == 1
    assert job.rows() == calm.wait().rows()
    ours, theirs = ((each.export() / "lasting/model").read_text() for each in (job, calm))
    assert ours == theirs
