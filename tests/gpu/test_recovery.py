"""A run on GPUs that overflows, is killed or runs out of memory ends as it would have."""

import pytest

from tests.e2e import reference
from tests.e2e.service import merged, until

ROWS = reference.random_rows([11, 41, 7, 33, 24, 2, 19, 19, 25], masked=True)
MIB = 1 << 20


@pytest.mark.parametrize(("ranks", "kernels"), [(1, "fused"), (2, "libtorch"), (3, "fused")])
def test_fp16_replays_what_overflows_and_names_the_tensor(gpus, gpu_spec, llama, ranks, kernels):
    training = {"steps": 3, "precision": "fp16", "kernels": kernels}
    job = gpus.train(gpu_spec(llama, ROWS, ranks, training=training, loss_scale={"initial": 2**26}))
    assert job.show()["overflows"] > 5
    assert job.show()["skipped_steps"] == 0
    assert "first in the gradient of lm_head.weight on rank" in job.events("OVERFLOWED")[0]
    reference.assert_follows(job, reference.train(reference.load_model(llama), ROWS, 4, 3), 3e-3)


@pytest.mark.parametrize(
    ("ranks", "source", "kernels"),
    [
        (1, "SNAPSHOT", "libtorch"),
        (2, "SNAPSHOT", "auto"),
        (3, "SNAPSHOT", "auto"),
        (1, "CHECKPOINT", "auto"),
        (2, "CHECKPOINT", "libtorch"),
        (3, "CHECKPOINT", "auto"),
    ],
)
def test_a_killed_run_ends_bit_identical(gpus, gpu_spec, tmp_path, ranks, source, kernels):
    spec = gpu_spec(
        reference.save_model(tmp_path / "m", hidden_size=64, attention_dropout=0.1),
        ROWS,
        ranks,
        # With no end, so the kill cannot come too late.
        training={"steps": 10**6, "precision": "fp16", "kernels": kernels},
        optimizer={"type": "adamw_8bit" if ranks == 2 else "adamw"},
        loss_scale={"initial": 2**18, "growth_interval": 2},
        checkpoint={"every_steps": 3, "snapshots": source == "SNAPSHOT"},
        recovery={"max_restarts": 1},
    )
    job = gpus.submit(spec)
    first = job.attempt(1, step=4)
    until(job.checkpoints, "a checkpoint")
    first.kill(ranks - 1)
    until(lambda: job.column("attempt").count(2) > 2, "steps after the restart")
    gpus("pause", job.id)
    assert job.causes() == ["CRASH", "PAUSED"]
    assert job.attempts("restored_from")[1] == source
    assert job.show()["overflows"] > 0
    job.assert_same_run_as(gpus.train(merged(spec, {"training": {"steps": job.show()["step"]}})))


@pytest.fixture
def hungry(gpu_spec, tmp_path):
    """A job whose activations take about 12 MiB a row."""
    shape = {"hidden_size": 16, "intermediate_size": 8192, "num_attention_heads": 2}
    model = reference.save_model(tmp_path / "m", **shape)
    rows = reference.random_rows([64] * 24)
    training = {"steps": 2, "batch_size": 24, "kernels": "libtorch"}
    return model, rows, lambda ranks: gpu_spec(model, rows, ranks, training=training)


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_cudas_own_refusal_sends_a_job_down_the_ladder(gpus, hungry, ranks):
    model, rows, spec = hungry
    whole = 24 // ranks
    # The context, NCCL and the reserve, then room for about four rows.
    with gpus.hogged((520 + 300 + (200 if ranks > 1 else 0) + 768 + 110) * MIB, device=ranks - 1):
        job = gpus.train(merged(spec(ranks), {"training": {"micro_batch_size": whole}}))
    *refused, last = job.show()["attempts"]
    assert {attempt["cause"] for attempt in refused} == {"OUT_OF_MEMORY"}
    assert refused[0]["culprit_rank"] == ranks - 1
    assert "CUDA out of memory. Tried to allocate" in refused[0]["detail"]
    assert last["micro_batch_size"] < whole
    reference.assert_follows(job, reference.train(reference.load_model(model), rows, 24, 2))


def test_the_default_layout_fits_in_what_the_context_nccl_and_others_leave(gpus, hungry):
    *_, spec = hungry
    with gpus.hogged((520 + 500 + 768 + 130) * MIB):
        job = gpus.train(spec(2))
    assert job.causes() == ["COMPLETED"]
    assert 1 < job.attempts("micro_batch_size")[0] < 12


@pytest.mark.parametrize("left", [600, 970], ids=["as it starts", "at its first reduction"])
def test_nccl_out_of_memory_is_called_so_and_is_outwaited(gpus, gpu_spec, llama, left):
    spec = gpu_spec(llama, ROWS, 2, training={"steps": 1}, recovery={"max_restarts": 9})
    with gpus.hogged(left * MIB, device=1):
        job = gpus.submit(spec)
        until(lambda: any(a.get("end_time") for a in job.show()["attempts"]), "an attempt to end")
    first = job.wait().show()["attempts"][0]
    assert (first["cause"], first["culprit_rank"]) == ("OUT_OF_MEMORY", 1)
    assert "Failed to CUDA calloc" in first["detail"]


@pytest.mark.parametrize(
    ("cards", "wide", "tolerance"),
    [(["rtx4090", "h100"], "bf16", 3e-2), (["h100", "v100"], "fp32", 3e-3)],
)
def test_ranks_widen_a_step_to_what_the_oldest_card_has(
    simulated, gpu_spec, tmp_path, cards, wide, tolerance
):
    model = reference.save_model(tmp_path / "m", hidden_size=64)
    token = ROWS[0]["input_ids"][0]
    reference.edit_weights(model, lambda all_: all_["model.embed_tokens.weight"][token].mul_(1e7))
    spec = gpu_spec(model, ROWS, 2, training={"steps": 2, "precision": "fp16"})
    job = simulated(*cards).up().train(spec)
    assert f"redone in {wide}" in job.events("STEP_WIDENED")[0]
    history = reference.train(reference.load_model(model), ROWS, 4, 2)
    reference.assert_follows(job, history, tolerance)


def test_by_default_no_kernel_adds_in_an_order_that_varies(gpus, gpu_spec, tmp_path):
    model = reference.save_model(tmp_path / "m", hidden_size=64)

    def unordered(**training):
        job = gpus.train(gpu_spec(model, ROWS, training={"steps": 1} | training))
        return {each["name"] for each in gpus.work(job) if each["unordered"]}

    assert unordered(precision="bf16") == unordered(precision="fp32") == set()
    loose = unordered(precision="bf16", deterministic=False)
    assert loose == {"index_add_", "_flash_attention_backward"}
