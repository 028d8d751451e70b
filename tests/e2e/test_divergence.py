"""A batch that no scale or precision cures: fail, skip or roll back, with its rows named."""

import pytest

from tests.e2e import reference
from tests.e2e.service import merged, until

POISON = 250
# Step 11 of a job that takes four rows at a time.
BAD_ROW = 42


@pytest.fixture(scope="module")
def poisoned(tmp_path_factory):
    model = reference.save_model(tmp_path_factory.mktemp("poisoned"))
    # Each is finite in fp32, and their sum is not.
    reference.edit_weights(model, lambda w: w["model.embed_tokens.weight"][POISON].fill_(3e38))
    return model


def rows_with_poison(*bad):
    rows = reference.random_rows([12] * 400)
    for number in bad:
        rows[number - 1]["input_ids"][3] = POISON
    return rows


@pytest.fixture
def spec(rows_spec, poisoned):
    return rows_spec(
        poisoned,
        rows_with_poison(BAD_ROW),
        training={"steps": 16},
        checkpoint={"every_steps": 2, "keep": 9},
    )


@pytest.fixture
def without_the_batch(ballast, rows_spec, poisoned):
    rows = rows_with_poison()
    return ballast.train(rows_spec(poisoned, rows[:40] + rows[44:], training={"steps": 16}))


def assert_learned_the_same(job, other):
    assert [row | {"rows_seen": 0} for row in job.rows()] == [
        row | {"rows_seen": 0} for row in other.rows()
    ]
    assert int(job.column("rows_seen")[-1]) == int(other.column("rows_seen")[-1]) + 4
    assert job.state_bytes() == other.state_bytes()
    assert job.show()["skipped_steps"] == job.metric("ballast_job_skipped_steps_total") == 1


def test_by_default_it_fails_names_the_row_and_can_be_resumed(ballast, spec, without_the_batch):
    job = ballast.submit(merged(spec, {"checkpoint": {"every_steps": None}}))
    reason = job.failure()
    assert "Step 11 diverged" in reason
    assert f"It comes from row {BAD_ROW} of the training data." in reason
    assert job.causes() == ["DIVERGED"]
    assert len(job.checkpoints()) == 1, "the snapshot is saved"
    job.resume("recovery.on_divergence=skip")
    assert_learned_the_same(job.wait(), without_the_batch)


def test_skip_drops_that_batch_alone(ballast, spec, without_the_batch):
    job = ballast.train(merged(spec, {"recovery": {"on_divergence": "skip"}}))
    assert_learned_the_same(job, without_the_batch)
    (event,) = job.events("BATCH_SKIPPED")
    assert f"row {BAD_ROW} of" in event
    assert job.causes() == ["COMPLETED"]


def test_a_rollback_goes_back_far_enough_and_leaves_the_batch_out(ballast, spec, without_the_batch):
    job = ballast.train(
        merged(spec, {"recovery": {"on_divergence": "rollback", "rollback_steps": 6}})
    )
    assert_learned_the_same(job, without_the_batch)
    assert job.causes() == ["DIVERGED", "COMPLETED"]
    assert job.attempts("start_step") == [0, 4]
    assert job.attempts("lost_steps")[0] == 6
    assert [(c["step"], c["attempt"]) for c in job.checkpoints()][:3] == [(2, 1), (4, 1), (6, 2)]


@pytest.mark.parametrize("snapshots", [True, False])
def test_a_crash_after_a_rollback_follows_the_new_history(ballast, rows_spec, poisoned, snapshots):
    # Step 91 diverges, and all but the first checkpoint is abandoned.
    spec = rows_spec(
        poisoned,
        rows_with_poison(362),
        training={"steps": 95},
        checkpoint={"every_steps": 10, "keep": 9, "snapshots": snapshots},
        recovery={"on_divergence": "rollback"},
    )
    job = ballast.submit(spec)
    attempt = job.attempt(2)
    attempt.freeze_when(lambda saves: 20 in saves)
    attempt.kill(1)
    job.wait().assert_same_run_as(ballast.train(spec))
    assert job.causes() == ["DIVERGED", "CRASH", "COMPLETED"]
    _, second, third = job.show()["attempts"]
    assert second["start_step"] == 10
    assert third["start_step"] <= second["end_step"] < 90
    assert 1 not in {checkpoint["attempt"] for checkpoint in job.checkpoints()[1:]}
    first = attempt.folder.with_name("attempt-1")
    until(
        lambda: {path.name for path in first.glob("step-*")} <= {"step-10"}, "the abandoned to go"
    )


@pytest.mark.parametrize(
    ("action", "bound"),
    [("skip", "10 batches in a row"), ("rollback", "Giving up after 1 restart")],
)
def test_data_that_always_diverges_ends_the_job(ballast, rows_spec, poisoned, action, bound):
    spec = rows_spec(
        poisoned,
        rows_with_poison(*range(9, 401)),
        recovery={"on_divergence": action, "max_restarts": 1},
    )
    job = ballast.submit(spec)
    assert bound in job.failure()
    assert "the whole batch" in job.show()["state_reason"]


def test_a_spike_counts_only_with_spike_factor_and_its_row_is_named(ballast, rows_spec, llama):
    rows = [{"input_ids": [7] * 12} for _ in range(240)]
    rows[221] = reference.random_rows([12])[0]
    spec = rows_spec(llama, rows, training={"steps": 58}, optimizer={"learning_rate": 1e-2})
    losses = ballast.train(spec).column("loss")
    assert losses[55] > 10 * max(losses[30:55])

    job = ballast.train(merged(spec, {"recovery": {"spike_factor": 10, "on_divergence": "skip"}}))
    (event,) = job.events("BATCH_SKIPPED")
    assert "Step 56 diverged: its loss of" in event
    assert "It comes from row 222 of" in event
    assert job.column("loss")[:55] == losses[:55]
    assert max(job.column("loss")[55:]) < losses[55] / 10
