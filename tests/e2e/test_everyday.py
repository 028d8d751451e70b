"""What a new user types and reads in a day: defaults, messages and shortcuts."""

import json
import os
import sys

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file

from tests.e2e import reference
from tests.e2e.service import merged

ROWS = reference.random_rows([12] * 16, masked=True)


def test_a_resume_says_what_changed_and_show_says_what_was_trained(ballast, rows_spec, llama):
    spec = rows_spec(
        llama,
        ROWS,
        model={"lora": {"rank": 4}},
        training={"steps": 4, "precision": "fp16"},
        optimizer={"schedule": "cosine"},
    )
    job = ballast.train(spec)
    followed = ballast(
        "resume", job.id, "--set=training.precision=fp32", "--set=training.steps=8", "--follow"
    ).stdout
    [event] = job.events("SETTINGS_CHANGED")
    for words in ("training.precision fp16 -> fp32", "training.steps 4 -> 8", "0.0005"):
        assert words in event
    assert job.column("learning_rate")[4] == pytest.approx(0.0005)
    assert event in followed
    assert "SUCCEEDED" in followed
    shown = ballast("show", job.id).stdout
    for words in (
        "fp16 to step 4, then fp32",
        "LoRA of rank 4, alpha 8",
        "rate of 0.001",
        spec["data"]["train"].name,
    ):
        assert words in shown


def test_a_rank_takes_the_machines_cores_and_keeps_that_number_on_a_resume(alone, rows_spec, llama):
    spec = rows_spec(llama, ROWS, resources={"ranks": 1})
    whole, job = alone.up().train(spec), alone.train(merged(spec, {"training": {"steps": 4}}))
    cores = os.sched_getaffinity(0)
    assert 1 <= whole.attempts("threads")[0] <= len(cores)
    assert (whole.attempts("threads")[0] > 1) == (len(cores) > 1)
    alone.close()
    alone.up(prefix=["taskset", "-c", str(min(cores))])
    job.resume("training.steps=10")
    job.wait().assert_same_run_as(whole)
    assert job.attempts("threads") == whole.attempts("threads") * 2
    assert alone.train(spec).attempts("threads") == [1]


def test_check_leads_with_warnings_and_counts_tokens_as_steps_do(ballast, rows_spec, llama):
    spec = rows_spec(llama, ROWS, model={"lora": {"rank": 32}}, optimizer={"learning_rate": None})
    text = ballast("check", ballast.write(spec)).stdout
    assert "alpha 64" in text
    assert "rate of 0.0002" in text
    assert "48 tokens" in text
    job = ballast.train(spec)
    assert set(job.column("tokens")) == {"48"}
    assert max(map(int, job.column("target_tokens"))) < 48
    odd = merged(
        spec, {"resources": {"ranks": 8}, "optimizer": {"learning_rate": 2, "warmup_steps": 50}}
    )
    top = ballast("check", ballast.write(odd), status=None).stdout.partition("The job file")[0]
    for words in ("warm-up takes 50 steps", "optimizer.learning_rate is 2", "needs 8 ranks"):
        assert words in top


def test_check_sees_a_mistyped_script(ballast, scripts):
    spec = scripts("pass") | {"command": [sys.executable, "scirpt0.py"]}
    top = ballast("check", ballast.write(spec)).stdout.partition("The job file")[0]
    assert "scirpt0.py. Did you mean script0.py?" in top


def test_other_tools_names_are_all_answered_at_once(ballast, tmp_path):
    file = tmp_path / "job.yaml"
    file.write_text(
        "base_model: org/name\n"
        "model: {lora: {r: 8, lora_alpha: 16, target_modules: [q_proj]}}\n"
        "training: {num_epochs: 1, max_steps: 5, gradient_checkpointing: true}\n"
        "gradient_accumulation_steps: 4\n"
        "optimizer: {lr: 1e-4}\n"
    )
    lines = ballast("check", file, status=2).stderr.splitlines()
    ours = [
        "model.path",
        "model.lora.rank",
        "model.lora.alpha",
        "model.lora.targets",
        "training.epochs",
        "training.steps",
    ]
    ours += [
        "training.recompute_activations",
        "training.batch_size",
        "optimizer.learning_rate",
    ]
    for name, line in zip(ours, lines, strict=True):
        assert name in line


def test_train_takes_a_part_of_an_epoch_and_steps_replace_epochs(ballast, rows_spec, llama):
    file = ballast.write(rows_spec(llama, ROWS, training={"steps": None, "epochs": 0.5}))
    assert ballast.job_in(ballast("train", file).stdout).show()["step"] == 2
    assert (
        ballast.job_in(ballast("train", file, "--set=training.steps=5").stdout).show()["step"] == 5
    )
    assert "Did you mean fork?" in ballast("frok", status=2).stderr


def test_run_shows_a_scripts_output_and_the_same_error_twice_ends_it(ballast, scripts):
    spec = scripts(
        r"print('10%\r\x1b[A\x1b[32mloading\x1b[0m', flush=True)" "\nimport nothing_at_all"
    )
    result = ballast("run", ballast.write(spec), status=1)
    job = ballast.job_in(result.stdout)
    assert job.causes() == ["CRASH", "CRASH"]
    assert "nothing_at_all" in job.show()["state_reason"]
    for text in (result.stdout, ballast("logs", job.id).stdout):
        assert "loading\n" in text
        assert "[A" not in text


@pytest.mark.parametrize(("rate", "dtype"), [(1e-2, torch.bfloat16), (1e-6, torch.float32)])
def test_a_merge_has_its_bases_type_unless_that_would_lose_the_adapter(
    ballast, rows_spec, tmp_path, rate, dtype
):
    base = reference.save_model(tmp_path / "base", dtype=torch.bfloat16)
    job = ballast.train(
        rows_spec(base, ROWS, model={"lora": {}}, optimizer={"learning_rate": rate})
    )
    folder = job.export("--merge")
    assert {each.dtype for each in load_file(folder / "model.safetensors").values()} == {dtype}
    assert json.loads((folder / "config.json").read_text())["dtype"] == str(dtype).removeprefix(
        "torch."
    )
    before, exact, ours = (
        reference.batch_loss(reference.load_model(each), ROWS).item()
        for each in (base, job.export("--merge", "--dtype=fp32"), folder)
    )
    assert before - ours == pytest.approx(before - exact, rel=0.02)


def test_an_export_has_a_model_card(ballast, rows_spec, llama):
    name = "a | b <img src=x> [c](d)"
    spec = rows_spec(llama, ROWS, name=name, model={"lora": {}}, data={"validation_fraction": 0.25})
    job = ballast.train(spec)
    for flags, library in (((), "peft"), (("--merge",), "transformers")):
        card = ModelCard.load(job.export(*flags) / "README.md")
        assert card.data.library_name == library
        for words in (
            llama.name,
            spec["data"]["train"].name,
            "0.001",
            f"{job.show()['results']['validation_loss']:.4f}",
        ):
            assert words in card.text
        assert str(llama.parent) not in card.content
        assert name not in card.text.partition("```")[0]
