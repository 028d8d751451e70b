"""checkpoint.resume_from: another job's checkpoint, on any number of ranks."""

import shutil
from pathlib import Path

import pytest
import torch

from tests.e2e import reference
from tests.e2e.service import merged
from tests.e2e.test_8bit import whole_state
from tests.e2e.test_storage import DAMAGE


def source_of(job):
    return Path(job.checkpoints()[-1]["path"])


def test_it_goes_on_exactly_after_every_file_has_moved(
    ballast, alone, moving_spec, calm_run, tmp_path
):
    source = shutil.copytree(calm_run.checkpoints()[19]["path"], tmp_path / "source")
    moved = {
        "model": {"path": shutil.copytree(moving_spec["model"]["path"], tmp_path / "model")},
        "data": {"train": shutil.copy(moving_spec["data"]["train"], tmp_path / "moved.md")},
        "checkpoint": {"resume_from": "source", "keep": 9},
    }
    job = alone.up().train(merged(moving_spec, moved))
    assert job.rows() == calm_run.rows()[100:]
    assert job.state_bytes() == calm_run.state_bytes()
    assert job.show()["overflows"] == calm_run.show()["overflows"]
    assert (job.attempts("start_step"), job.attempts("restored_from")) == ([100], ["CHECKPOINT"])
    shutil.rmtree(source)
    assert (job.export("--step=100") / "model.safetensors").exists(), "it has its own copy"


@pytest.mark.parametrize("optimizer", ["adamw", "adamw_8bit"])
@pytest.mark.parametrize("ranks", [1, 3])
def test_moments_scaler_and_position_survive_another_rank_count(
    ballast, rows_spec, llama, optimizer, ranks
):
    spec = rows_spec(
        llama,
        reference.random_rows([20] * 22),
        training={"steps": 4, "precision": "fp16"},
        optimizer={"type": optimizer},
        loss_scale={"growth_interval": 3, "initial": 1024},
    )
    first = ballast.train(spec)
    longer = merged(spec, {"training": {"steps": 9}})
    # With betas of almost 1 and no learning rate, a step hardly depends on its gradients.
    still = {"training": {"steps": 5}, "optimizer": {"learning_rate": 0, "betas": [1 - 1e-12] * 2}}
    moved = {"resources": {"ranks": ranks}, "checkpoint": {"resume_from": source_of(first)}}
    unmoved = merged(moved, {"resources": {"ranks": 2}})
    before = whole_state(ballast.train(merged(merged(spec, unmoved), still)).checkpoints()[-1])
    saved = whole_state(first.checkpoints()[-1])
    after = whole_state(ballast.train(merged(merged(spec, moved), still)).checkpoints()[-1])
    assert before.keys() == after.keys()
    for name, expected in before.items():
        # A moment of exactly 0 does move, by a hair, and that gives it another code.
        kept = saved[name] != (127 if name.startswith("exp_avg_codes") else 0)
        assert torch.allclose(after[name][kept].float(), expected[kept].float(), atol=1e-9), name
        assert not name.startswith("weights") or torch.equal(after[name], saved[name])

    job, whole = ballast.train(merged(longer, moved)), ballast.train(longer)
    for column in ("loss_scale", "target_tokens", "learning_rate"):
        assert job.column(column) == whole.column(column)[4:]
    assert job.column("loss") == pytest.approx(whole.column("loss")[4:], rel=1e-3)
    assert job.checkpoints()[-1]["rank_count"] == ranks


def test_what_does_not_fit_the_checkpoint_is_refused_by_name(ballast, rows_spec, llama, tmp_path):
    spec = rows_spec(llama, reference.random_rows([20] * 8), training={"steps": 2})
    source = shutil.copytree(source_of(ballast.train(spec)), tmp_path / "source")
    spec = merged(spec, {"training": {"steps": 4}, "checkpoint": {"resume_from": source}})
    other_model = shutil.copytree(llama, tmp_path / "other")
    reference.edit_weights(other_model, lambda weights: weights["model.norm.weight"].add_(1))
    other_rows = reference.write_rows(
        tmp_path / "other.jsonl", reference.random_rows([20] * 8, seed=1)
    )
    for changes, message in [
        ({"training": {"seed": 1}}, "training.seed cannot change"),
        ({"optimizer": {"type": "adamw_8bit"}}, "optimizer.type cannot change"),
        ({"model": {"path": other_model}}, "model.path cannot change"),
        ({"data": {"train": other_rows}}, "data.train cannot change"),
        ({"training": {"steps": 2}}, "nothing is left to do"),
        ({"training": {"steps": 1}}, "It is the total"),
        ({"checkpoint": {"resume_from": tmp_path}}, "has no manifest.json"),
    ]:
        assert message in ballast.submit(merged(spec, changes)).failure()
    assert ballast.check(spec)["total_steps"] == 4
    DAMAGE["flipped bit"](source)
    job = ballast.submit(spec)
    assert f"{source}/rank-1.safetensors does not match its checksum" in job.failure()
    assert job.causes() == []
