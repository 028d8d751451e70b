"""Validation loss, and the checkpoints that it keeps."""

import pytest

from tests.e2e import reference
from tests.e2e.service import merged

TRAIN = reference.random_rows([30] * 4)
VALIDATION = reference.random_rows([12, 60, 7, 33, 21], seed=1, masked=True)


def validation_losses(job):
    return {row["step"]: row["validation_loss"] for row in job.steps() if "validation_loss" in row}


def test_evaluation_is_transformers_loss_and_leaves_training_alone(ballast, rows_spec, tmp_path):
    model = reference.save_model(tmp_path / "m", attention_dropout=0.2)
    spec = rows_spec(model, TRAIN, training={"precision": "fp16"})
    validation = {"validation": reference.write_rows(tmp_path / "v.jsonl", VALIDATION)}
    job = ballast.train(merged(spec, {"data": validation, "training": {"evaluate_every": 4}}))
    plain = ballast.train(spec)
    assert job.state_bytes() == plain.state_bytes()
    assert job.column("loss") == plain.column("loss")

    losses = validation_losses(job)
    assert list(losses) == [4, 8, 10]
    expected = reference.batch_loss(reference.load_model(job.export()), VALIDATION).item()
    assert losses[10] == pytest.approx(expected, rel=1e-4)
    assert job.metric("ballast_job_validation_loss") == losses[10]


def test_keep_best_keeps_the_best_steps_of_a_run_that_overfits(ballast, rows_spec, llama, tmp_path):
    job = ballast.train(
        rows_spec(
            llama,
            TRAIN,
            data={"validation": reference.write_rows(tmp_path / "v.jsonl", VALIDATION)},
            training={"steps": 24, "evaluate_every": 2},
            optimizer={"learning_rate": 1e-2},
            checkpoint={"keep": 1, "keep_best": 2},
        )
    )
    losses = validation_losses(job)
    best = sorted(losses, key=losses.get)[:2]
    assert 24 not in best
    assert [checkpoint["step"] for checkpoint in job.checkpoints()] == [*sorted(best), 24]
    exported = reference.load_model(job.export("--best"))
    loss = reference.batch_loss(exported, VALIDATION).item()
    assert loss == pytest.approx(losses[best[0]], rel=1e-5)


def test_a_resume_can_add_validation_data_and_keeps_the_training_data(
    ballast, rows_spec, llama, tmp_path
):
    spec = rows_spec(llama, TRAIN, training={"steps": 4})
    whole = ballast.train(spec)
    job = ballast.train(merged(spec, {"training": {"steps": 2}}))
    spec["data"]["train"].unlink()
    validation = reference.write_rows(tmp_path / "v.jsonl", VALIDATION)
    job.resume("training.steps=4", f"data.validation={validation}")
    assert job.wait().state_bytes() == whole.state_bytes()
    assert list(validation_losses(job)) == [4]


def test_a_broken_validation_file_costs_no_best_checkpoint(ballast, rows_spec, llama, tmp_path):
    validation = reference.write_rows(tmp_path / "v.jsonl", VALIDATION)
    spec = rows_spec(llama, TRAIN, data={"validation": validation}, checkpoint={"keep_best": 1})
    job = ballast.train(merged(spec, {"training": {"evaluate_every": 0}}))
    (best,) = job.checkpoints()
    (tmp_path / "typo.jsonl").write_text("{")
    job.resume("training.steps=11", f"data.validation={tmp_path}/typo.jsonl")
    assert "typo.jsonl" in job.failure()
    job.resume(f"data.validation={validation.rename(tmp_path / 'renamed.jsonl')}")
    assert job.wait().checkpoints()[0] == best


def test_a_job_cut_short_at_its_checkpoint_is_still_evaluated(ballast, rows_spec, llama, tmp_path):
    validation = reference.write_rows(tmp_path / "v.jsonl", VALIDATION)
    job = ballast.submit(
        rows_spec(llama, TRAIN, data={"validation": validation}, training={"steps": 1_000_000})
    )
    job.pause_after(1)
    last = job.rows()[-1]
    job.resume(f"training.steps={last['step']}")
    expected = reference.batch_loss(reference.load_model(job.wait().export("--best")), VALIDATION)
    assert job.rows()[-1] == last | {
        "validation_loss": pytest.approx(expected.item(), rel=1e-5),
        "logged": {"token_accuracy": job.show()["results"]["token_accuracy"]},
    }
