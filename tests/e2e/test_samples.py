"""What an evaluation adds: completions, a baseline, token accuracy and early stopping."""

from datetime import datetime

import pytest
import torch

from bench._reference import padded_batch
from tests.e2e import reference
from tests.e2e.service import merged

PROMPTS = ["The ", "A small grüne "]
TRAIN = reference.random_rows([24] * 8)
VALIDATION = reference.random_rows(range(9, 30), seed=1, masked=True)


def greedy(model, prompt, count):
    ids = torch.tensor([list(prompt.encode())])
    tokens = model.generate(ids, max_new_tokens=count, do_sample=False, eos_token_id=None)
    return bytes(tokens[0, ids.shape[1] :].tolist()).decode(errors="replace")


@pytest.mark.parametrize("engine", ["native", "transformers"])
def test_completions_are_transformers_greedy_ones(ballast, text_spec, tmp_path, engine):
    model = reference.save_model(tmp_path, eos_token_id=None, bos_token_id=None)
    training = {
        "steps": 30,
        "precision": "fp32",
        "sharding": "full",
        "engine": engine,
        "samples": PROMPTS,
        "sample_tokens": 12,
        "evaluate_every": 0,
    }
    job = ballast.train(
        text_spec(
            model={"path": model, "init": "pretrained"},
            training=training,
            optimizer={"learning_rate": 1e-2},
        )
    )
    for evaluation, folder in zip(job.evaluations(), (model, job.export()), strict=True):
        loaded = reference.load_model(folder)
        said = [(each["prompt"], each["completion"]) for each in evaluation["samples"]]
        assert said == [(prompt, greedy(loaded, prompt, 12)) for prompt in PROMPTS]
    assert said[0][1].strip() in ballast("show", job.id).stdout


def test_they_change_no_bit_and_come_once_across_a_kill(ballast, moving_spec, calm_run):
    training = {"samples": PROMPTS, "sample_tokens": 4, "evaluate_every": 10}
    job = ballast.submit(merged(moving_spec, {"training": training}))
    job.attempt(1, step=11).kill(0)
    job.wait().assert_same_run_as(calm_run)
    assert [(each["step"], len(each["samples"])) for each in job.evaluations()] == [
        (step, 2) for step in range(0, 121, 10)
    ]


@pytest.fixture
def held_spec(rows_spec, llama, tmp_path):
    validation = reference.write_rows(tmp_path / "held.jsonl", VALIDATION)
    return lambda **changes: merged(
        rows_spec(llama, TRAIN, data={"validation": validation}), changes
    )


@pytest.mark.parametrize("engine", ["native", "transformers"])
def test_the_baseline_and_token_accuracy_are_transformers(ballast, held_spec, engine):
    data = {"train": held_spec()["data"]["validation"], "validation": None}
    teacher = ballast.train(
        held_spec(data=data, training={"steps": 40}, optimizer={"learning_rate": 1e-2})
    )
    start = teacher.export()
    job = ballast.train(held_spec(model={"path": start}, training={"steps": 2, "engine": engine}))
    batch = padded_batch(VALIDATION)
    labels = batch["labels"][:, 1:]
    for evaluation, folder in (
        (job.evaluations()[0], start),
        (job.evaluations()[-1], job.export()),
    ):
        output = reference.load_model(folder)(**batch)
        accuracy = (output.logits.argmax(-1)[:, :-1] == labels).sum() / (labels != -100).sum()
        assert 0.05 < accuracy < 0.95
        assert evaluation["loss"] == pytest.approx(output.loss.item(), rel=1e-5)
        assert evaluation["token_accuracy"] == pytest.approx(accuracy.item())


def test_early_stopping_ends_at_the_same_step_across_a_resume(ballast, held_spec):
    training = {"steps": 500, "evaluate_every": 2, "early_stopping": {"patience": 4}}
    job = ballast.train(held_spec(training=training))
    shown = job.show()
    assert shown["step"] == shown["results"]["best_step"] + 4 * 2 < 500
    assert "early" in shown["state_reason"]
    assert job.checkpoints()[-1]["step"] == shown["step"]
    cut = ballast.train(held_spec(training=training | {"steps": shown["step"] - 4}))
    cut.resume("training.steps=500")
    cut.wait().assert_same_run_as(job)
    job.resume("training.early_stopping=null", f"training.steps={shown['step'] + 3}")
    assert job.wait().show()["step"] == shown["step"] + 3


def test_evaluation_is_no_lost_time(ballast, held_spec):
    many = {"samples": ["abc"] * 4, "sample_tokens": 40, "steps": 3, "evaluate_every": 1}
    job = ballast.train(held_spec(data={"tokenizer": "bytes"}, training=many))
    training, evaluating = sum(job.column("seconds")), sum(job.column("evaluation_seconds"))
    [attempt] = job.show()["attempts"]
    whole = datetime.fromisoformat(attempt["end_time"]) - datetime.fromisoformat(
        attempt["start_time"]
    )
    assert evaluating > 0
    assert job.show()["goodput"] >= (training + evaluating) / whole.total_seconds()
