"""fp16: no batch is lost in silence, and the user is told what overflowed."""

import math
import re

import pytest

from tests.e2e import reference

ODD_TOKEN = 255
FP16 = {"precision": "fp16", "batch_size": 2}


def rows_with_odd_token(count, *places):
    rows = reference.random_rows([24] * count)
    for place in places:
        rows[place]["input_ids"][0] = ODD_TOKEN
    return rows


def model_with_odd_embedding(folder, factor):
    reference.save_model(folder, rms_norm_eps=1e-14)
    reference.edit_weights(folder, lambda w: w["model.embed_tokens.weight"][ODD_TOKEN].mul_(factor))
    return folder


@pytest.fixture(scope="module")
def touchy(tmp_path_factory):
    """The norm divides by a token's size, so the odd token's gradient is huge."""
    return model_with_odd_embedding(tmp_path_factory.mktemp("touchy"), 1e-3)


def test_from_a_scale_of_2_to_the_40_no_batch_is_dropped(ballast, rows_spec, llama):
    rows = reference.random_rows([24] * 12)
    job = ballast.train(
        rows_spec(llama, rows, training=FP16 | {"steps": 6}, loss_scale={"initial": 2**40})
    )
    reference.assert_follows(job, reference.train(reference.load_model(llama), rows, 2, 6), 3e-3)
    first, second = job.steps()[:2]
    assert first["overflows"] > 15
    assert first["loss_scale"] == 2 ** (40 - first["overflows"])
    assert second["overflows"] <= 1, "step 1 adopts the scale that worked"
    total = sum(job.column("overflows"))
    assert job.show()["overflows"] == job.metric("ballast_job_overflows_total") == total
    assert job.show()["skipped_steps"] == job.metric("ballast_job_skipped_steps_total") == 0
    assert job.metric("ballast_job_loss_scale") == job.checkpoints()[-1]["scaler"]["scale"]
    assert re.search(
        r"first in the gradient of \S+\.weight on rank \d", job.events("OVERFLOWED")[0]
    )


def test_skipped_batches_are_counted_and_reported(ballast, rows_spec, llama):
    rows = reference.random_rows([24] * 80)
    spec = rows_spec(
        llama,
        rows,
        training=FP16 | {"steps": None, "epochs": 1},
        loss_scale={"initial": 2**40, "on_overflow": "skip"},
    )
    output = ballast("run", ballast.write(spec)).stdout
    job = ballast.job_in(output)
    record = job.show()
    skipped = record["skipped_steps"]
    assert skipped > 15
    assert record["step"] == record["total_steps"] == 40 - skipped
    assert skipped == record["overflows"] == len(job.events("BATCH_SKIPPED"))
    assert job.metric("ballast_job_skipped_steps_total") == skipped
    assert f"skipped {skipped} batches" in output
    # The first update is on the first batch that fit, with untouched weights.
    first = job.steps()[0]
    batch = rows[2 * first["overflows"] :][:2]
    loss = reference.batch_loss(reference.load_model(llama), batch).item()
    assert first["loss"] == pytest.approx(loss, rel=1e-4)


def test_a_job_that_skips_every_batch_fails(ballast, rows_spec, llama):
    spec = rows_spec(
        llama,
        reference.random_rows([24] * 6),
        training=FP16 | {"steps": None, "epochs": 1},
        loss_scale={"initial": 2**40, "on_overflow": "skip"},
    )
    assert "All 3 batches overflowed" in ballast.submit(spec).failure()


def test_one_ranks_odd_batch_is_learned_from_and_halves_the_scale_once(ballast, rows_spec, touchy):
    rows = rows_with_odd_token(10, 5)  # Step 3, rank 1.
    job = ballast.train(
        rows_spec(
            touchy,
            rows,
            training=FP16 | {"steps": 5},
            optimizer={"schedule": "linear", "learning_rate": 1e-5},
            loss_scale={"initial": 2**15},
        )
    )
    overflows = job.column("overflows")
    assert overflows[2] >= 3
    assert overflows == [0, 0, overflows[2], 0, 0]
    assert job.column("loss_scale") == [2**15, 2**15, 2 ** (15 - overflows[2]), 2**14, 2**14]
    assert job.column("learning_rate") == pytest.approx([1e-5, 8e-6, 6e-6, 4e-6, 2e-6])
    reference.assert_follows(
        job, reference.train(reference.load_model(touchy), rows, 2, 5, 1e-5), 0.02
    )
    (event,) = job.events("OVERFLOWED")
    assert "the gradient of model.embed_tokens.weight on rank 1" in event


@pytest.mark.parametrize(
    ("settings", "lasting"),
    [
        ({"hysteresis": 2}, 2**14),  # Halves at step 4 alone.
        ({"tolerance": 0.6}, 2**15),  # Never more than half of the steps.
        ({"tolerance": 0.5}, 2**13),
    ],
)
def test_hysteresis_and_tolerance_hold_the_scale(ballast, rows_spec, touchy, settings, lasting):
    job = ballast.train(
        rows_spec(
            touchy,
            rows_with_odd_token(8, 2, 6),  # Steps 2 and 4.
            training=FP16 | {"steps": 4},
            optimizer={"learning_rate": 0},
            loss_scale={"initial": 2**15} | settings,
        )
    )
    assert [count > 0 for count in job.column("overflows")] == [False, True, False, True]
    assert job.metric("ballast_job_loss_scale") == lasting


def test_a_batch_that_overflows_the_minimum_scale_is_widened(ballast, rows_spec, touchy):
    job = ballast.train(
        rows_spec(
            touchy,
            rows_with_odd_token(6, 2),
            training=FP16 | {"steps": 3},
            loss_scale={"initial": 2**15, "minimum": 2**14},
        )
    )
    assert job.column("overflows") == [0, 2, 0]
    assert job.column("loss_scale") == [2**15, 1, 2**14]
    assert job.show()["widened_steps"] == 1


def test_the_scale_stays_finite_when_gradients_vanish(ballast, rows_spec, tmp_path):
    # With one token to choose from, the loss and every gradient are exactly 0.
    model = reference.save_model(tmp_path / "m", vocab_size=1, bos_token_id=0, eos_token_id=0)
    job = ballast.train(
        rows_spec(
            model,
            [{"input_ids": [0] * 4}] * 2,
            training=FP16 | {"steps": 150},
            loss_scale={"growth_interval": 1},
        )
    )
    assert job.column("loss_scale") == [2.0 ** min(16 + step, 64) for step in range(150)]
    assert job.show()["overflows"] == 0


def test_a_weight_beyond_fp16_is_named_and_its_batch_is_learned_from(ballast, rows_spec, tmp_path):
    model = model_with_odd_embedding(tmp_path / "m", 1e7)
    rows = rows_with_odd_token(12, 3)
    spec = rows_spec(model, rows, training=FP16 | {"steps": 6}, loss_scale={"initial": 1024})
    job = ballast.train(spec)
    reference.assert_follows(job, reference.train(reference.load_model(model), rows, 2, 6), 3e-3)
    (warning,) = job.events("WARNING")
    assert "beyond fp16's range of 65504 in model.embed_tokens.weight" in warning
    assert "the weight model.embed_tokens.weight on rank 1" in job.events("OVERFLOWED")[0]
    assert job.column("loss_scale") == [1024, 1, 1024, 1024, 1024, 1024]
    assert job.show()["widened_steps"] == job.metric("ballast_job_widened_steps_total") == 1
    refusal = ballast("export", job.id, tmp_path / "out", "--dtype=fp16", status=2)
    assert "model.embed_tokens.weight has values beyond fp16's range" in refusal.stderr
    assert not list(tmp_path.glob("out*"))


def test_an_unused_weight_beyond_fp16_does_not_hide_a_scale_that_is_too_high(
    ballast, rows_spec, tmp_path
):
    model = model_with_odd_embedding(tmp_path / "m", 1e7)
    job = ballast.train(
        rows_spec(model, rows_with_odd_token(4), training=FP16, loss_scale={"initial": 2**40})
    )
    assert job.show()["widened_steps"] == 0
    assert "the gradient of" in job.events("OVERFLOWED")[0]


@pytest.mark.parametrize("on_overflow", ["replay", "skip"])
def test_activations_beyond_fp16_lose_no_batch(ballast, rows_spec, tmp_path, on_overflow):
    def amplify(weights):
        for layer in ("up_proj", "down_proj"):
            weights[f"model.layers.1.mlp.{layer}.weight"].mul_(2e4)

    model = reference.save_model(tmp_path / "m")
    reference.edit_weights(model, amplify)
    rows = reference.random_rows([24] * 8)
    held_out = reference.random_rows([24] * 2, seed=1)
    validation = reference.write_rows(tmp_path / "validation.jsonl", held_out)
    job = ballast.train(
        rows_spec(
            model,
            rows,
            data={"validation": validation},
            training=FP16 | {"steps": 4},
            loss_scale={"on_overflow": on_overflow},
        )
    )
    reference.assert_follows(job, reference.train(reference.load_model(model), rows, 2, 4))
    assert (job.show()["widened_steps"], job.show()["skipped_steps"]) == (4, 0)
    assert job.metric("ballast_job_loss_scale") == 65536
    assert "the output of model.layers.1 on rank 0" in job.events("OVERFLOWED")[0]
    (advice,) = job.events("WARNING")
    assert "should use training.precision: bf16" in advice
    assert math.isfinite(job.steps()[-1]["validation_loss"])


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_what_no_precision_cures_fails_by_name_and_keeps_the_checkpoint(
    ballast, rows_spec, tmp_path, precision
):
    model = reference.save_model(tmp_path / "m")
    # Each is finite in fp32, and their sum is not.
    reference.edit_weights(model, lambda w: w["model.embed_tokens.weight"][ODD_TOKEN].fill_(3e38))
    job = ballast.submit(
        rows_spec(
            model,
            rows_with_odd_token(8, 4),
            training=FP16 | {"precision": precision},
            checkpoint={"every_steps": 2},
        )
    )
    assert re.search(r"Step 3 diverged: .* on rank 0 is not finite in fp32", job.failure())
    assert job.causes() == ["DIVERGED"]
    assert [c["step"] for c in job.checkpoints()] == [2]
    assert all(p.isfinite().all() for p in reference.load_model(job.export()).parameters())
