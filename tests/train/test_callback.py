"""The callback, against a Trainer that has none."""

import os
import signal

import pytest
import torch
import transformers

from ballast.train import SetupError, Stopped
from ballast.train.callback import BallastCallback
from tests.e2e.reference import SHAPE
from tests.train import toy
from tests.train.node import Node
from tests.train.ranks import on_ranks


class Model(toy.Model):
    def forward(self, x, labels, mask):
        return {"loss": toy.loss_of(super().forward, {"x": x, "labels": labels, "mask": mask})}


class Terminator(transformers.TrainerCallback):
    def __init__(self, step, stop):
        self.step, self.stop = step, stop

    def on_optimizer_step(self, args, state, control, **_):
        if state.global_step + 1 == self.step:
            self.stop()


def terminate():
    if torch.distributed.get_rank() == 0:
        os.kill(os.getpid(), signal.SIGTERM)


def fit(folder, attach=True, stop_at=None, stop=terminate, dropout=0.3, evaluates=8, **more):
    """Three epochs of three steps, the last of them short. Returns the step and the weights."""
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=0.01,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
        **more,
    )
    trainer = transformers.Trainer(
        Model(dropout),
        arguments,
        train_dataset=toy.dataset(20),
        callbacks=[Terminator(stop_at, stop)],
    )
    assert arguments.world_size == 2
    if attach:
        BallastCallback.attach(trainer, checkpoint={"every_steps": 1})
    try:
        trainer.train()
    except Stopped:
        return trainer.state.global_step, None
    assert arguments.per_device_eval_batch_size == evaluates
    return trainer.state.global_step, toy.flat(trainer.model)


def stop_and_go(folder):
    _, expected = fit(folder / "plain", attach=False)
    stops = [fit(folder, stop_at=step)[0] for step in (1, 5, 6)]
    # The second finds the run finished, and must not take another step.
    for step, weights in (fit(folder), fit(folder)):
        assert step == 9
        assert torch.equal(weights, expected)
    return stops


def test_a_trainer_that_is_stopped_ends_as_a_plain_one(tmp_path):
    assert on_ranks(2, stop_and_go, tmp_path) == [[1, 5, 6]] * 2


def shrunk(folder):
    _, expected = fit(folder / "plain", attach=False, dropout=0)
    node = Node(folder)
    node.start["max_micro_batch_size"] = 1
    node.awake.set()
    os.environ["BALLAST_SOCKET"] = f"@{node.name}"
    torch.testing.assert_close(fit(folder, dropout=0, evaluates=1), (9, expected))
    return node.all("started")


def test_a_smaller_micro_batch_leaves_the_updates_as_they_were(tmp_path):
    (started,) = on_ranks(2, shrunk, tmp_path)[0]
    assert (started["batch_size"], started["micro_batch_size"]) == (8, 1)


def test_a_trainer_whose_labels_are_all_ignored_fails_by_name(tmp_path):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE))
    arguments = transformers.TrainingArguments(tmp_path, max_steps=9, use_cpu=True)
    rows = [{"input_ids": torch.arange(4), "labels": torch.full([4], -100)}] * 16
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    BallastCallback.attach(trainer)
    with pytest.raises(SetupError, match="no targets"):
        trainer.train()


def test_one_batch_without_targets_does_not_end_a_stream(tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            for label in [1] * 8 + [-100] * 8 + [1] * 8:
                yield {"input_ids": torch.arange(4), "labels": torch.full([4], label)}

    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE))
    arguments = transformers.TrainingArguments(tmp_path, max_steps=3, use_cpu=True)
    trainer = transformers.Trainer(model, arguments, train_dataset=Stream())
    BallastCallback.attach(trainer)
    assert trainer.train().global_step == 3


def test_what_a_trainer_logs_besides_reaches_its_steps(tmp_path, monkeypatch):
    (node := Node(tmp_path)).awake.set()
    monkeypatch.setenv("BALLAST_SOCKET", f"@{node.name}")
    often = {"eval_strategy": "steps", "eval_steps": 2, "logging_steps": 1}
    trainer = transformers.Trainer(
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE)),
        transformers.TrainingArguments(tmp_path, max_steps=2, use_cpu=True, **often),
        train_dataset=(rows := [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 16),
        eval_dataset=rows,
        compute_metrics=lambda _: {"accuracy": 0.5},
    )
    BallastCallback.attach(trainer)
    trainer.train()
    newest = {each["state"]["step"]: each["step"] for each in node.all("progress")}
    assert [row["logged"] for row in newest.values()] == [{}, {"eval_accuracy": 0.5}]
