"""Snapshots of the helper and the callback, in slots that outlive an attempt."""

import contextlib
import errno
import json
import os
import threading

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers

from ballast.train import Run
from ballast.train._policy.saving import steps_between_snapshots
from ballast.train._slot import RECORD_BYTES
from ballast.train.callback import BallastCallback
from tests.train import toy
from tests.train.node import Node
from tests.train.ranks import on_ranks
from tests.train.test_callback import Model, fit


class Agent:
    """Keeps one rank's slots from one attempt to the next."""

    def __init__(self, folder):
        self.folder, self.attempts = folder, 0
        self.slots = [os.open(folder, os.O_TMPFILE | os.O_RDWR) for _ in range(2)]

    def attempt(self, **start):
        self.attempts += 1
        (folder := self.folder / f"attempt-{self.attempts}").mkdir(exist_ok=True)
        node = Node(folder, self.slots)
        node.start |= {"attempt": self.attempts, **start}
        if "snapshot" in start:
            node.start |= {"checkpoint_step": 0, "unsaved_seconds": 0} | start
        node.awake.set()
        os.environ["BALLAST_SOCKET"] = f"@{node.name}"
        return node

    def sealed(self):
        """By step: the slot and its record."""
        found = {}
        for slot in self.slots:
            if length := int.from_bytes(os.pread(slot, 8, 0), "little"):
                record = json.loads(os.pread(slot, length, 8))
                found[record["state"]["step"]] = slot, record
        return found

    def rescue(self, step):
        (folder := self.folder / "rescued").mkdir(exist_ok=True)
        shard = os.pread(self.sealed()[step][0], 1 << 30, RECORD_BYTES)
        (folder / f"rank-{dist.get_rank()}.safetensors").write_bytes(shard)
        return folder


class CutShortError(BaseException):
    """Like a kill, it leaves the run no say."""


@pytest.fixture
def agent(tmp_path, monkeypatch):
    monkeypatch.setenv("BALLAST_SOCKET", "")
    return Agent(tmp_path)


def cut_short():
    raise CutShortError


def train(folder, layout, **more):
    settings = {"epochs": 2, "batch_size": 4, "model": {"dropout": 0.3}, "precision": "fp16"}
    return toy.train(folder, layout, **settings | more)


def goes_on_in_memory(folder, layout):
    toy.die = cut_short
    calm, agent = train(folder / "calm", layout), Agent(folder)
    start = {}
    # The second is at the end of an epoch, and the third overwrites a slot of the first attempt.
    for step in (2, 3, 5):
        agent.attempt(**start)
        with contextlib.suppress(CutShortError):
            train(folder, layout, die_at=step + 1)
        start = {"snapshot": agent.sealed()[step][1]}
    node = agent.attempt(**start)
    rest = train(folder, layout)
    assert rest.steps == calm.steps[5:]
    assert torch.equal(rest.weights, calm.weights)
    assert not agent.sealed(), "the memory goes back at the end"
    return node.all("save")


@pytest.mark.parametrize("layout", toy.LAYOUTS)
def test_a_run_goes_on_from_its_last_step_to_the_bit(tmp_path, layout):
    (save,) = on_ranks(2, goes_on_in_memory, tmp_path, layout)[0]
    assert save["state"]["step"] == 6


EXACT = {"model": {}, "precision": "fp32"}


def rescued(folder, layout):
    toy.die = cut_short
    calm, agent = train(folder / "calm", layout, **EXACT), Agent(folder)
    agent.attempt()
    with contextlib.suppress(CutShortError):
        train(folder, layout, die_at=3, **EXACT)
    return agent.rescue(2), calm.weights


def resumed(folder, layout):
    Agent(folder.parent).attempt(resume_folder=str(folder))
    return train(folder, layout, **EXACT)


@pytest.mark.parametrize(("before", "after"), [("fsdp2", "ddp"), ("ddp", "fsdp2")])
def test_a_snapshot_that_was_saved_loads_on_other_ranks(tmp_path, before, after):
    folder, expected = on_ranks(2, rescued, tmp_path, before)[0]
    result = on_ranks(3, resumed, folder, after)[0]
    assert [step.number for step in result.steps] == [3, 4, 5, 6]
    torch.testing.assert_close(result.weights, expected)

    # As docs/scripts.md loads the weights alone.
    model, reader = toy.Model(), dcp.HuggingFaceStorageReader(str(folder))
    dcp.load({"model": model.state_dict()}, storage_reader=reader, no_dist=True)
    two_steps = toy.train(tmp_path / "short", steps=2, batch_size=4)
    torch.testing.assert_close(toy.flat(model), two_steps.weights)


def shares_of(folder):
    toy.die = cut_short
    (agent := Agent(folder)).attempt()
    with contextlib.suppress(CutShortError):
        train(folder, "ddp", die_at=2)
    shard = os.pread(agent.sealed()[1][0], 1 << 30, RECORD_BYTES)
    return json.loads(shard[8 : 8 + int.from_bytes(shard[:8], "little")]).keys() - {"__metadata__"}


def test_what_every_rank_has_is_held_once(tmp_path):
    first, second = on_ranks(2, shares_of, tmp_path)
    assert not first & second
    assert all(any(key.startswith(("model", "optimizer")) for key in s) for s in (first, second))


def trainer_goes_on(folder, precision):
    _, expected = fit(folder / "plain", attach=False, **precision)
    agent, start = Agent(folder), {}
    for step in (2, 3, 5):
        agent.attempt(**start)
        with contextlib.suppress(CutShortError):
            fit(folder, stop_at=step + 1, stop=cut_short, **precision)
        start = {"snapshot": agent.sealed()[step][1]}
    saved = {"resume_folder": str(agent.rescue(5))}
    dist.barrier()
    for restore_point in (start, saved):
        node = agent.attempt(**restore_point)
        step, weights = fit(folder, **precision)
        assert step == 9
        assert torch.equal(weights, expected)
    return node.all("started")


@pytest.mark.parametrize("precision", [{}, {"bf16": True}], ids=["fp32", "bf16"])
def test_a_trainer_goes_on_from_its_last_step_to_the_bit(tmp_path, precision):
    (started,) = on_ranks(2, trainer_goes_on, tmp_path, precision)[0]
    assert started["state"]["step"] == 5


def test_a_trainer_that_loads_more_from_its_checkpoints_has_no_snapshots(agent):
    class Averaging(transformers.Trainer):
        def _load_from_checkpoint(self, *_):
            pass

    node = agent.attempt()
    arguments = transformers.TrainingArguments(agent.folder, max_steps=2, use_cpu=True)
    trainer = Averaging(Model(), arguments, train_dataset=toy.dataset(20))
    BallastCallback.attach(trainer)
    trainer.train()
    assert "Averaging has a _load_from_checkpoint of its own" in node.all("event")[0]["message"]
    assert not node.all("slot_bytes")


def test_time_before_a_restart_counts_towards_the_next_checkpoint(agent, monkeypatch):
    monkeypatch.setattr(toy, "die", cut_short)
    agent.attempt()
    with contextlib.suppress(CutShortError):
        train(agent.folder, "plain", die_at=3)
    node = agent.attempt(snapshot=agent.sealed()[2][1], unsaved_seconds=3600)
    train(agent.folder, "plain")
    assert [save["state"]["step"] for save in node.all("save")] == [3, 6]


def test_with_no_room_it_trains_on_and_asks_once(agent):
    node = agent.attempt()
    node.grants = False
    assert len(train(agent.folder, "plain").steps) == 6
    assert sum(map(bool, node.all("slot_bytes"))) == 1


def test_memory_that_the_system_refuses_costs_only_the_snapshots(agent, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))

    monkeypatch.setattr(os, "posix_fallocate", refuse)
    node = agent.attempt()
    assert len(train(agent.folder, "plain", precision="fp32").steps) == 6
    assert "There are no snapshots" in node.all("event")[0]["message"]


def test_state_that_a_snapshot_cannot_hold_is_named_and_training_goes_on(agent):
    node, model = agent.attempt(), torch.nn.Linear(1, 1)
    model.register_buffer("phase", torch.zeros(1, dtype=torch.complex128))
    run = Run(steps=3)
    run.restore(model, torch.optim.SGD(model.parameters()))
    for batch in run.batches(torch.ones(8, 1)):
        run.step(batch, lambda rows: model(rows).mean())
    (event,) = node.all("event")
    assert "There are no snapshots" in event["message"]
    assert "model.phase" in event["message"]
    assert node.all("save")[0]["state"]["step"] == 3


def test_a_snapshot_whose_step_the_node_has_not_heard_of_pushes_no_other_out(agent):
    agent.attempt()
    run, model, stall = Run(steps=9), torch.nn.Linear(1, 1), threading.Event()
    run.restore(model, torch.optim.SGD(model.parameters()))
    for batch in run.batches(torch.ones(8, 1)):
        if run.steps_done == 1:
            run._host.link.flush()
            run._host.link.offer(lambda: stall.wait() and {})
        if run.steps_done == 3:
            break
        run.step(batch, lambda rows: model(rows).mean())
    sealed = agent.sealed()
    stall.set()
    assert sealed.keys() == {1, 3}


@pytest.mark.parametrize(("cost", "steps"), [(0, 1), (0.02, 1), (0.021, 2), (1, 50)])
def test_snapshots_take_a_fiftieth_of_the_time_at_most(cost, steps):
    assert steps_between_snapshots(cost, 1.0) == steps
