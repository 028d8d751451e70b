"""Saving and resuming, on a local folder."""

import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.optim import lr_scheduler
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler

from ballast.train import CheckpointError, Run, SetupError, Stopped
from tests.train import toy
from tests.train.ranks import die, on_ranks
from tests.train.toy import KILLED, Result, dataset, train

JOB = {"batch_size": 5, "micro_batch_size": 2, "checkpoint": {"every_steps": 2}}


@pytest.mark.parametrize(("layout", "count"), [("plain", 1), ("ddp", 3), ("fsdp2", 2)])
def test_kills_within_and_between_epochs_leave_no_trace(tmp_path, layout, count):
    model = {"dropout": 0.3, "stored": torch.float16, "lora": layout == "fsdp2"}
    job = JOB | {"epochs": 3, "precision": "fp16", "model": {"dropout": 0.3}}
    job |= {} if layout == "ddp" else {"model": model}
    calm = on_ranks(count, train, tmp_path / "calm", layout, **job)[0]
    for step in (4, 7):
        on_ranks(count, train, tmp_path / "hit", layout, die_at=step, status=KILLED, **job)
    resumed = on_ranks(count, train, tmp_path / "hit", layout, **job)[0]
    assert (resumed.steps, resumed.rows) == (calm.steps[6:], calm.rows[6:])
    assert torch.equal(resumed.weights, calm.weights)


def test_a_checkpoint_loads_on_other_ranks_and_in_another_layout(tmp_path):
    whole = Result()
    for steps, layout, count in [(2, "fsdp2", 2), (4, "fsdp2", 3), (5, "plain", 1), (7, "ddp", 2)]:
        ranks = on_ranks(count, train, tmp_path, layout, steps=steps, **JOB)
        whole.steps += ranks[0].steps
        whole.rows += toy.batches_of(*ranks)
        whole.weights = ranks[0].weights
    assert whole.rows == train(tmp_path / "calm", steps=7, **JOB).rows
    toy.assert_follows_pytorch([whole])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_pytorch_alone_reads_the_weights(tmp_path):
    trained, model = on_ranks(2, train, tmp_path, "fsdp2", steps=2, **JOB)[0], toy.Model()
    dcp.load({"model": model.state_dict()}, checkpoint_id=tmp_path / "step-2")
    assert torch.equal(toy.flat(model), trained.weights)


def test_settings_changed_for_a_resume_apply(tmp_path):
    train(tmp_path, steps=2, **JOB)
    run, model = Run(steps=4, folder=tmp_path), toy.Model()
    optimizer, schedule = toy.optimizer_for(model, rate=0.001, betas=(0.5, 0.6))
    run.restore(model, optimizer, schedule)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.001 * 0.9**2)
    assert optimizer.param_groups[0]["betas"] == (0.5, 0.6)
    assert (schedule.last_epoch, optimizer.state[model.last.bias]["step"]) == (2, 2)


def trained_with(folder, steps, make_schedule):
    """Trains a model, a head whose names are the model's, and a weight that has no module."""
    run = Run(steps=steps, folder=folder, seed=0)
    model, head = torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)
    weights = [*model.parameters(), *head.parameters(), gain := torch.nn.Parameter(torch.ones(()))]
    optimizer = torch.optim.AdamW(weights, 0.01)
    run.restore(model, optimizer, make_schedule(optimizer, steps), extra={"head": head})
    rates = [
        run.step(batch, lambda x: (head(model(x)) * gain).square().mean()).learning_rate
        for batch in run.batches(torch.eye(3))
    ]
    return rates, torch.cat([weight.detach().flatten() for weight in weights])


def test_weights_outside_the_model_and_rates_from_numpy_resume_exactly(tmp_path):
    def schedule(optimizer, _):
        return lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step / 9) if step else 1.0)

    _, calm = trained_with(tmp_path / "calm", 6, schedule)
    trained_with(tmp_path / "hit", 3, schedule)
    rates, resumed = trained_with(tmp_path / "hit", 6, schedule)
    assert len(rates) == 3
    assert torch.equal(resumed, calm)


def warm_cosine(optimizer, steps):
    warm = lr_scheduler.LinearLR(optimizer, total_iters=2)
    cosine = lr_scheduler.CosineAnnealingLR(optimizer, steps - 2)
    return lr_scheduler.SequentialLR(optimizer, [warm, cosine], [2])


@pytest.mark.parametrize("schedule", [lr_scheduler.CosineAnnealingLR, warm_cosine])
def test_a_run_that_is_extended_goes_on_along_the_longer_curve(tmp_path, schedule):
    whole, _ = trained_with(tmp_path / "calm", 9, schedule)
    trained_with(tmp_path / "extended", 4, schedule)
    assert trained_with(tmp_path / "extended", 9, schedule)[0] == whole[4:]


def followed(folder, size, **length):
    """The rows of a loader whose batch size and generator are its samplers'."""
    rows, model = range(16), toy.Model()
    sampler = RandomSampler(rows, generator=torch.Generator().manual_seed(0))
    run = Run(folder=folder, **length)
    run.restore(model, *toy.optimizer_for(model))
    seen = []
    for some in run.follow(DataLoader(rows, batch_sampler=BatchSampler(sampler, size, False))):
        seen += some.tolist()
        run.report(0.0)
    return seen


@pytest.mark.parametrize("first", [{"steps": 6}, {"epochs": 1}])
def test_a_loader_with_samplers_of_its_own_gives_each_row_once(tmp_path, first):
    before = followed(tmp_path / "hit", 4, **first)
    after = followed(tmp_path / "hit", 2, epochs=3)
    assert before + after == followed(tmp_path / "calm", 4, epochs=3)


class Noisy(list):
    def __getitem__(self, index):
        row = super().__getitem__(index)
        return row | {"x": row["x"] + random.random()}


def own_loop(folder, die_at=None, managed=True):
    """A script that keeps its DataLoader, its accumulation and its GradScaler."""
    model = torch.nn.parallel.DistributedDataParallel(toy.Model(dropout=0.3))
    optimizer, schedule = toy.optimizer_for(model)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, growth_interval=2)
    data = Noisy(dataset(24))
    loader = DataLoader(data, 2, sampler=DistributedSampler(data))
    random.seed(0)

    def epochs():
        for epoch in range(4):
            loader.sampler.set_epoch(epoch)
            yield from loader

    if managed:
        run = Run(epochs=4, batch_size=8, folder=folder, checkpoint={"every_steps": 1})
        run.restore(model, optimizer, schedule, scaler=scaler)
    for number, inputs in enumerate(run.follow(loader) if managed else epochs()):
        if die_at and run.steps_done + 1 == die_at and number % 2:
            die()
        with torch.autocast("cpu", torch.float16):
            loss = toy.loss_of(model, inputs)
        scaler.scale(loss / 2).backward()
        if number % 2:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            schedule.step()
            if managed:
                run.report(loss)
    return toy.flat(model), scaler.state_dict()


def test_a_script_with_its_own_loader_and_scaler_resumes_as_plain_pytorch_runs(tmp_path):
    weights, scaler = on_ranks(2, own_loop, None, managed=False)[0]
    on_ranks(2, own_loop, tmp_path, die_at=4, status=KILLED)
    resumed = on_ranks(2, own_loop, tmp_path)[0]
    assert torch.equal(resumed[0], weights)
    assert resumed[1] == scaler
    last = max(tmp_path.glob("step-*"), key=lambda path: int(path.name[5:]))
    totals = json.loads((last / "ballast.json").read_text())["totals"]
    assert totals["skipped_steps"] == totals["overflows"] == 12 - totals["step"] > 0


def test_a_restored_scaler_can_unscale_before_it_has_scaled(tmp_path):
    def script(steps):
        model, scaler = toy.Model(), torch.amp.GradScaler("cpu", 4.0, growth_interval=1)
        run, (optimizer, _) = Run(steps=steps, folder=tmp_path), toy.optimizer_for(model)
        run.restore(model, optimizer, scaler=scaler)
        for _ in run.batches(dataset(4)):
            # As on a rank that has no rows, and gets its gradients from the others.
            model.last.bias.grad = gradient = torch.ones(5)
            scaler.step(optimizer)
            scaler.update()
            run.report(0.0)
        return gradient[0]

    assert (script(2), script(3)) == (1 / 8, 1 / 16)


def terminated(folder):
    run, model = Run(steps=9, folder=folder), toy.Model()
    run.restore(model, *toy.optimizer_for(model))
    try:
        for batch in run.batches(dataset(12)):
            if (run.rank, run.steps_done) == (1, 2):
                os.kill(os.getpid(), signal.SIGTERM)
            run.step(batch, lambda inputs: toy.loss_of(model, inputs))
    except Stopped as stop:
        return stop.code, run.steps_done


def test_sigterm_to_one_rank_saves_and_stops_them_all(tmp_path):
    assert on_ranks(2, terminated, tmp_path) == [(143, 3)] * 2
    assert [path.name for path in tmp_path.glob("step-*")] == ["step-3"]


def terminated_with_workers(folder):
    run, model = Run(steps=9, folder=folder), toy.Model()
    run.restore(model, *toy.optimizer_for(model))
    try:
        for batch in run.batches(dataset(12), num_workers=1, multiprocessing_context="fork"):
            (worker,) = multiprocessing.active_children()
            if run.steps_done == 1:
                # From another process: a worker takes its own parent's for the end of the data.
                subprocess.run([sys.executable, "-c", f"import os; os.kill({worker.pid}, 15)"])
            if run.steps_done == 6:
                os.kill(os.getpid(), signal.SIGTERM)
            run.step(batch, lambda inputs: toy.loss_of(model, inputs))
    except Stopped as stop:
        return stop.code, run.steps_done


def test_loader_workers_outlive_a_sigterm_that_goes_to_every_process(tmp_path):
    assert on_ranks(1, terminated_with_workers, tmp_path) == [(143, 7)]


def test_a_damaged_checkpoint_is_passed_over_but_never_the_last(tmp_path):
    def flip(step):
        file = tmp_path / f"step-{step}/__0_0.distcp"
        data = bytearray(file.read_bytes())
        data[len(data) // 2] ^= 1
        file.write_bytes(data)

    calm = train(tmp_path, steps=6, **JOB)
    assert sorted(path.name for path in tmp_path.glob("step-*")) == ["step-4", "step-6"]
    flip(6)
    again = train(tmp_path, steps=6, **JOB)
    assert "step-6 is damaged: __0_0.distcp has changed" in again.told[0]
    assert again.steps == calm.steps[4:]
    flip(4)
    flip(6)
    with pytest.raises(CheckpointError, match="Every checkpoint"):
        train(tmp_path, steps=6, **JOB)


def test_the_best_checkpoint_is_kept_and_evaluating_draws_nothing(tmp_path):
    run = Run(steps=5, folder=tmp_path, checkpoint={"keep": 1, "keep_best": 1})
    model, losses = toy.Model(), iter([3.0, 1.0, 2.0, 4.0, 5.0])
    run.restore(model, *toy.optimizer_for(model))
    for batch in run.batches(dataset(12)):
        run.step(batch, lambda inputs: toy.loss_of(model, inputs))
        before = torch.get_rng_state()
        run.evaluate(lambda: 0 * torch.rand(()) + next(losses))
        assert torch.equal(torch.get_rng_state(), before)
        assert model.training
    assert sorted(path.name for path in tmp_path.glob("step-*")) == ["step-2", "step-5"]


def test_a_checkpoint_that_does_not_fit_the_script_is_refused(tmp_path):
    train(tmp_path, steps=2, **JOB)
    with pytest.raises(SetupError, match="the position in it would be wrong"):
        train(tmp_path, data=dataset(13), steps=4, **JOB)
    with pytest.raises(SetupError, match=r"model.adapter.0.weight is \(2, 6\) in the script"):
        train(tmp_path, model={"lora": True}, steps=4, **JOB)

    header, listing = tmp_path / "step-2/ballast.json", tmp_path / "step-2/checksums.json"
    header.write_text(json.dumps(json.loads(header.read_text()) | {"format_version": 2}))
    listing.write_text(json.dumps({"files": {}, "validation_loss": None}))
    with pytest.raises(SetupError, match="has format version 2"):
        train(tmp_path, steps=4, **JOB)


def refusal(folder):
    with pytest.raises(SetupError) as caught:
        train(folder, steps=1)
    return str(caught.value)


def test_two_runs_cannot_share_a_folder(tmp_path):
    model = toy.Model()
    Run(steps=1, folder=tmp_path).restore(model, *toy.optimizer_for(model))
    assert "Another run is using" in on_ranks(1, refusal, tmp_path)[0]


ONLY_TORCH = """
import sys
sys.modules |= dict.fromkeys(["numpy", "grpc", "google", "yaml", "transformers", "safetensors"])
import torch
from ballast.train import Run

for steps in (1, 2):
    run, model = Run(steps=steps), torch.nn.Linear(2, 1)
    run.restore(model, torch.optim.AdamW(model.parameters()))
    for batch in run.batches(torch.ones(4, 2)):
        print(run.step(batch, lambda rows: model(rows).mean()).number)
"""


def test_the_helper_needs_only_pytorch(tmp_path):
    command = [sys.executable, "-c", ONLY_TORCH]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.split() == ["1", "2"], result.stderr
