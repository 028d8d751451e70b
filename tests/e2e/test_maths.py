"""The update is PyTorch's, however the batch is cut up."""

import math

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.e2e import reference
from tests.e2e.service import ROOT, merged

# Batches of 4, 4 and 1 rows: the last leaves all ranks but one with nothing.
ROWS = reference.random_rows([11, 101, 7, 33, 64, 2, 19, 50, 25], masked=True)
OPTIMIZER = {"weight_decay": 0.1, "betas": [0.8, 0.95], "max_grad_norm": 1.5}


@pytest.fixture(scope="module")
def expected(llama):
    model = reference.load_model(llama)
    history = reference.train(model, ROWS, 4, 10, **OPTIMIZER)
    norms = [norm for _, norm in history]
    assert min(norms) < OPTIMIZER["max_grad_norm"] < max(norms), "some steps must clip, not all"
    return model, history


@pytest.mark.parametrize("sharding", ["full", "optimizer"])
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_training_and_export_match_pytorch(ballast, rows_spec, llama, expected, ranks, sharding):
    job = ballast.train(
        rows_spec(
            llama,
            ROWS,
            resources={"ranks": ranks},
            training={"sharding": sharding, "micro_batch_size": 3 if ranks == 1 else 1},
            optimizer=OPTIMIZER,
        )
    )
    model, history = expected
    reference.assert_follows(job, history)
    reference.assert_same_weights(reference.load_model(job.export()), model)
    assert job.show()["attempts"][0]["sharding"] == sharding


def test_unequal_rows_weigh_the_same_in_one_pass_two_passes_or_two_ranks(ballast, rows_spec, llama):
    rows = reference.random_rows([11, 101])
    model = reference.load_model(llama)
    history = reference.train(model, rows, 2, 2, max_grad_norm=0)
    for ranks, micro_batch in [(1, 2), (1, 1), (2, 1)]:
        job = ballast.train(
            rows_spec(
                llama,
                rows,
                resources={"ranks": ranks},
                training={"steps": 2, "batch_size": 2, "micro_batch_size": micro_batch},
                optimizer={"max_grad_norm": 0},
            )
        )
        reference.assert_follows(job, history, tolerance=1e-5)
        reference.assert_same_weights(reference.load_model(job.export()), model)
        assert job.column("target_tokens") == ["110", "110"]


def test_tied_embeddings_stay_tied_through_sharding_resume_and_export(ballast, rows_spec, tmp_path):
    tied = reference.save_model(tmp_path / "tied", tie_word_embeddings=True)
    job = ballast.train(rows_spec(tied, ROWS, resources={"ranks": 3}, training={"steps": 5}))
    job.resume("training.steps=10")
    model = reference.load_model(tied)
    reference.assert_follows(job.wait(), reference.train(model, ROWS, 4, 10))
    folder = job.export()
    assert "lm_head.weight" not in load_file(folder / "model.safetensors")
    exported = reference.load_model(folder)
    assert exported.lm_head.weight is exported.model.embed_tokens.weight
    reference.assert_same_weights(exported, model)


@pytest.mark.parametrize(("count", "batch_size"), [(3, 8), (7, 3)])
def test_each_row_is_used_once_an_epoch_with_one_update_a_step(
    ballast, rows_spec, llama, count, batch_size
):
    # Row i has 2^i targets, so a step's count of targets spells out its rows.
    rows = reference.random_rows([2**i + 1 for i in range(count)])
    training = {"steps": None, "epochs": 3, "batch_size": batch_size, "micro_batch_size": 1}
    job = ballast.train(
        rows_spec(llama, rows, data={"shuffle": True}, training=training | {"precision": "fp16"})
    )
    per_epoch = math.ceil(count / batch_size)
    assert job.column("step") == list(range(1, 3 * per_epoch + 1))
    batches = [int(tokens) for tokens in job.column("target_tokens")]
    epochs = [tuple(batches[i : i + per_epoch]) for i in range(0, len(batches), per_epoch)]
    for epoch in epochs:
        assert sum(epoch) == 2**count - 1
        assert sum(batch.bit_count() for batch in epoch) == count
    assert per_epoch == 1 or len(set(epochs)) > 1


@pytest.mark.parametrize(
    ("settings", "name", "options"),
    [
        ({"schedule": "constant"}, "constant_with_warmup", {}),
        ({"schedule": "linear", "warmup_steps": 0, "warmup_ratio": 0.2}, "linear", {}),
        ({"schedule": "cosine"}, "cosine", {}),
        (
            {"schedule": "cosine", "min_learning_rate_ratio": 0.1},
            "cosine_with_min_lr",
            {"min_lr_rate": 0.1},
        ),
        (
            {"schedule": "cosine_with_restarts", "cycles": 2},
            "cosine_with_restarts",
            {"num_cycles": 2},
        ),
        (
            {"schedule": "warmup_stable_decay", "decay_steps": 5, "min_learning_rate_ratio": 0.2},
            "warmup_stable_decay",
            {"num_decay_steps": 5, "min_lr_ratio": 0.2},
        ),
    ],
)
def test_schedules_match_transformers(ballast, rows_spec, llama, settings, name, options):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1e-3)
    schedule = transformers.get_scheduler(name, optimizer, 3, 13, options)
    rates = []
    for _ in range(13):
        rates.append(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()
    spec = rows_spec(llama, ROWS, resources={"ranks": 1}, training={"steps": 13})
    job = ballast.train(merged(spec, {"optimizer": {"warmup_steps": 3} | settings}))
    assert job.column("learning_rate") == pytest.approx(rates, abs=1e-15)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 3e-3), ("bf16", 3e-2)])
def test_half_precision_follows_fp32_but_is_not_fp32(
    ballast, rows_spec, llama, precision, tolerance
):
    job = ballast.train(rows_spec(llama, ROWS, training={"precision": precision}))
    history = reference.train(reference.load_model(llama), ROWS, 4, 10)
    reference.assert_follows(job, history, tolerance)
    assert job.column("grad_norm") != pytest.approx([norm for _, norm in history], rel=1e-5)


def test_updates_too_small_for_bf16_reach_the_master_weights(ballast, rows_spec, llama):
    spec = rows_spec(llama, ROWS, training={"precision": "bf16"}, optimizer={"learning_rate": 1e-6})
    name = "model.norm.weight"
    before = load_file(llama / "model.safetensors")[name]
    moved = (load_file(ballast.train(spec).export() / "model.safetensors")[name] - before).abs()
    assert 1e-6 < moved.max() < 2e-5


def test_random_weights_depend_on_the_seed_and_not_on_the_ranks(ballast, text_spec):
    def weights(ranks, seed):
        spec = text_spec(
            resources={"ranks": ranks},
            training={"steps": 1, "seed": seed},
            optimizer={"learning_rate": 0},
        )
        return load_file(ballast.train(spec).export() / "model.safetensors")

    one, three, other = weights(1, 0), weights(3, 0), weights(1, 1)
    assert all(torch.equal(one[name], three[name]) for name in one)
    up, gate = "model.layers.0.mlp.up_proj.weight", "model.layers.0.mlp.gate_proj.weight"
    assert one[up].std().item() == pytest.approx(0.02, rel=0.05)
    assert not torch.equal(one[up], other[up])
    assert not torch.equal(one[up], one[gate])


def test_recomputing_activations_changes_memory_and_nothing_else(ballast, text_spec, tmp_path):
    (tmp_path / "config.json").write_text((ROOT / "bench/workloads/small/config.json").read_text())
    reference.edit_config(tmp_path, attention_dropout=0.2)
    plain, lean = (
        ballast.train(
            text_spec(
                model={"path": tmp_path}, training={"steps": 2, "recompute_activations": recompute}
            )
        )
        for recompute in (False, True)
    )
    lean.assert_same_run_as(plain)
    peaks = [int(j.show()["attempts"][0]["ranks"][0]["peak_memory_bytes"]) for j in (plain, lean)]
    assert peaks[1] < 0.8 * peaks[0]
