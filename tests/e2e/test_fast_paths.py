"""The shortcuts of a step change no result. Other tests run the default, fused kernels."""

import pytest

from tests.e2e import reference
from tests.e2e.service import merged

ROWS = reference.random_rows([11, 101, 7, 33, 64, 2, 19, 19, 25], masked=True)


def peak(job):
    return max(int(rank["peak_memory_bytes"]) for rank in job.show()["attempts"][-1]["ranks"])


@pytest.mark.parametrize(
    ("family", "precision", "tolerance"),
    [("llama", "fp32", 1e-4), ("qwen3", "fp32", 1e-4), ("llama", "fp16", 3e-3)],
)
def test_libtorchs_kernels_match_pytorch(
    ballast, rows_spec, tmp_path, family, precision, tolerance
):
    model = reference.save_model(tmp_path / "m", family, tie_word_embeddings=family == "qwen3")
    spec = rows_spec(
        model,
        ROWS,
        training={"precision": precision, "micro_batch_size": 2},
        optimizer={"weight_decay": 0.1},
    )
    plain, fused = (
        ballast.train(merged(spec, {"training": {"kernels": name}}))
        for name in ("libtorch", "fused")
    )
    history = reference.train(reference.load_model(model), ROWS, 4, 10, weight_decay=0.1)
    for job in (plain, fused):
        reference.assert_follows(job, history, tolerance)
    assert plain.state_bytes() != fused.state_bytes(), "they round differently, if both ran"


def test_8_bit_state_passes_from_one_set_of_kernels_to_the_other(ballast, rows_spec, llama):
    spec = rows_spec(llama, ROWS, optimizer={"type": "adamw_8bit"})
    job = ballast.train(merged(spec, {"training": {"steps": 5, "kernels": "libtorch"}}))
    job.resume("training.steps=10", "training.kernels=fused")
    assert job.wait().column("loss") == pytest.approx(ballast.train(spec).column("loss"), rel=1e-4)


def test_short_rows_beside_a_long_one_are_not_padded(ballast, rows_spec, llama):
    training = {"steps": 2, "batch_size": 16, "micro_batch_size": 16}
    mixed = reference.random_rows([3] * 7 + [256] + [3] * 8)
    packed, full = (
        ballast.train(rows_spec(llama, rows, resources={"ranks": 1}, training=training))
        for rows in (mixed, reference.random_rows([256] * 16))
    )
    reference.assert_follows(packed, reference.train(reference.load_model(llama), mixed, 16, 2))
    assert peak(packed) < peak(full) / 4


@pytest.mark.parametrize("kernels", ["fused", "libtorch"])
def test_the_head_never_holds_all_the_logits(ballast, rows_spec, tmp_path, kernels):
    model = reference.save_model(tmp_path / "m", vocab_size=16384)
    rows = reference.random_rows([250] * 8)
    training = {"steps": 2, "batch_size": 8, "micro_batch_size": 8, "kernels": kernels}
    job = ballast.train(rows_spec(model, rows, resources={"ranks": 1}, training=training))
    expected = reference.load_model(model)
    # Not the norms: PyTorch's sums a head of this size in fp32, and loses the fourth digit.
    losses, _ = zip(*reference.train(expected, rows, 8, 2), strict=True)
    assert job.column("loss") == pytest.approx(losses, rel=1e-5)
    reference.assert_same_weights(reference.load_model(job.export()), expected)
    assert peak(job) < 0.7 * (8 * 249 * 16384 * 4)


def test_a_ranks_threads_share_its_work(ballast, rows_spec, tmp_path):
    model = reference.save_model(tmp_path / "m", hidden_size=128, intermediate_size=600)
    spec = rows_spec(
        model, ROWS, resources={"ranks": 1, "threads_per_rank": 2}, training={"steps": 3}
    )
    reference.assert_follows(
        ballast.train(spec), reference.train(reference.load_model(model), ROWS, 4, 3)
    )
