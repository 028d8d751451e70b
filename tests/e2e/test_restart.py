"""A run that is killed, paused or starved ends as the undisturbed run does."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from tests.e2e import reference
from tests.e2e.service import is_dead, merged, until


def newest(saves):
    return max((step for step, whole in saves.items() if whole), default=0)


def test_three_kills_one_during_a_save_end_bit_identical(ballast, moving_spec, calm_run):
    job = ballast.submit(merged(moving_spec, {"checkpoint": {"snapshots": False}}))
    moments = [
        lambda saves: newest(saves) >= 4,
        lambda saves: newest(saves) > 0 and not saves[max(saves)],
        lambda saves: newest(saves) >= 40,
    ]
    restart_points, counted = [], []
    for number, (moment, rank) in enumerate(zip(moments, [1, 0, 1], strict=True), start=1):
        attempt = job.attempt(number)
        restart_points.append(newest(attempt.freeze_when(moment)))
        counted.append(job.metric("ballast_job_overflows_total"))
        attempt.kill(rank)
    job.wait().assert_same_run_as(calm_run)

    record = job.show()
    attempts = record["attempts"]
    assert job.causes() == ["CRASH", "CRASH", "CRASH", "COMPLETED"]
    assert [a["start_step"] for a in attempts] == [0, *restart_points]
    assert [a["restored_from"] for a in attempts] == ["NOTHING", *["CHECKPOINT"] * 3]
    assert [a.get("culprit_rank") for a in attempts] == [1, 0, 1, None]
    assert "Rank 1 was killed by SIGKILL" in ballast("show", job.id).stdout
    assert record["restarts"] == job.metric("ballast_job_restarts_total", cause="CRASH") == 3
    assert 0 < record["goodput"] < 1
    counted.append(job.metric("ballast_job_overflows_total"))
    assert counted == sorted(counted)
    assert counted[-1] == record["overflows"]
    assert job.metric("ballast_job_tokens_total") == sum(map(int, job.column("target_tokens")))

    # Retention keeps two, and the half-written one goes as well.
    kept = {Path(checkpoint["path"]) for checkpoint in job.checkpoints()}
    assert {path.name for path in kept} == {"step-116", "step-120"}
    until(lambda: set(Path(record["folder"]).glob("*/step-*")) == kept, "old checkpoints to go")
    shards = [file for path in kept for file in path.glob("*.safetensors")]
    assert int(record["stored_bytes"]) == sum(file.stat().st_size for file in shards)


def test_pause_saves_the_last_step_and_frees_the_slots(ballast, moving_spec, calm_run):
    job = ballast.submit(merged(moving_spec, {"checkpoint": {"every_steps": None}}))
    attempt = job.pause_after(1)
    paused = job.wait("PAUSED").show()
    assert [c["step"] for c in job.checkpoints()] == [paused["step"]]
    assert all(map(is_dead, attempt.pids))
    assert ballast.records("nodes")[0]["used_cpu_slots"] == 0
    job.resume()
    job.wait().assert_same_run_as(calm_run)
    assert job.causes() == ["PAUSED", "COMPLETED"]
    assert job.show()["restarts"] == 0


def test_a_checkpoint_that_was_published_but_never_reported_is_used(ballast, moving_spec, calm_run):
    job = ballast.submit(
        merged(moving_spec, {"checkpoint": {"every_steps": None, "snapshots": False}})
    )
    attempt = job.attempt(1, step=5)
    attempt.freeze()
    shutil.copytree(calm_run.checkpoints()[0]["path"], attempt.folder / "step-5")
    attempt.kill(0)
    job.wait().assert_same_run_as(calm_run)
    assert job.show()["attempts"][1]["start_step"] == 5


def test_a_killed_agent_leaves_no_orphans_and_the_job_finishes(alone, moving_spec, calm_run):
    job = alone.up().submit(moving_spec)
    attempt = job.attempt(1, step=8)
    attempt.freeze()  # So that they cannot have left by themselves.
    os.kill(alone.endpoint()["agent_pid"], signal.SIGKILL)
    until(lambda: all(map(is_dead, attempt.pids)), "the ranks to die with their agent")
    job.wait().assert_same_run_as(calm_run)
    assert job.causes() == ["NODE_LOST", "COMPLETED"]


@pytest.mark.service
def test_sigterm_saves_jobs_and_the_next_start_finishes_them(alone, moving_spec, calm_run):
    job = alone.up().submit(merged(moving_spec, {"checkpoint": {"every_steps": None}}))
    attempt = job.attempt(1, step=1)
    pids = [*attempt.pids, alone.endpoint()["agent_pid"], alone.endpoint()["server_pid"]]
    alone.process.terminate()
    assert alone.process.wait() == 0
    assert all(map(is_dead, pids))
    alone.up()
    job.wait().assert_same_run_as(calm_run)
    first, second = job.show()["attempts"]
    assert (first["cause"], job.show()["restarts"]) == ("PREEMPTED", 0)
    assert second["start_step"] == first["end_step"] > 0


def test_a_crash_loop_ends_at_the_restart_limit(ballast, moving_spec):
    job = ballast.submit(merged(moving_spec, {"recovery": {"max_restarts": 0}}))
    job.attempt(1).kill(0)
    assert "recovery.max_restarts is 0" in job.failure()
    assert job.causes() == ["CRASH"]


def test_resume_after_out_of_memory_into_a_step_where_a_rank_has_no_rows(ballast, rows_spec, llama):
    # Step 3 is the epoch's last: one row, far longer than the rest.
    spec = rows_spec(
        llama,
        reference.random_rows([8, 8, 8, 8, 1000]),
        data={"sequence_length": 1000},
        training={"steps": 9, "batch_size": 2, "micro_batch_size": 1, "precision": "fp16"},
        loss_scale={"initial": 2**19, "growth_interval": 3},
        checkpoint={"every_steps": 2},
    )
    job = ballast.submit(merged(spec, {"resources": {"memory_per_rank": "3MiB"}}))
    reason = job.failure()
    assert "Rank 0 ran out of memory in step 3" in reason
    assert "memory_per_rank is 3.0 MiB" in reason
    attempt = job.show()["attempts"][0]
    assert (attempt["cause"], attempt["culprit_rank"]) == ("OUT_OF_MEMORY", 0)
    assert 0 < int(attempt["ranks"][0]["peak_memory_bytes"]) <= 3 << 20
    (saved,) = job.checkpoints()
    assert saved["scaler"]["scale"] < 2**19

    job.resume("resources.memory_per_rank=null")
    job.wait().assert_same_run_as(ballast.train(spec))
    assert job.show()["attempts"][-1]["start_step"] == 2


def test_a_resume_takes_new_settings_and_another_rank_count(ballast, rows_spec, llama):
    rows = reference.random_rows([20] * 16)
    job = ballast.train(rows_spec(llama, rows, training={"steps": 4}))
    for field in ["training.seed=1", "optimizer.type=adamw_8bit", "data.sequence_length=9"]:
        assert f"{field.split('=')[0]} cannot change" in job.resume(field, status=2).stderr
    assert "model.path cannot change" in job.resume("model.path=/", status=2).stderr
    assert "is raised" in job.resume(status=2).stderr
    assert "has done 4" in job.resume("training.steps=2", status=2).stderr

    job.resume("training.steps=8", "resources.ranks=3")
    reference.assert_follows(job.wait(), reference.train(reference.load_model(llama), rows, 4, 8))
    before = job.state_bytes()
    job.resume("training.steps=9", "optimizer.learning_rate=0", "training.precision=fp16")
    last = job.wait().steps()[-1]
    assert (last["learning_rate"], last["loss_scale"] * 2 ** last["overflows"]) == (0, 65536)
    assert job.state_bytes() != before, "the moments move"
    still = [job.export(f"--step={step}") / "model.safetensors" for step in (8, 9)]
    assert still[0].read_bytes() == still[1].read_bytes()


def test_later_edits_to_the_data_or_the_model_change_nothing(ballast, rows_spec, tmp_path):
    model = reference.save_model(tmp_path / "model")
    spec = rows_spec(model, reference.random_rows([20] * 16))
    whole = ballast.train(spec)
    job = ballast.train(merged(spec, {"training": {"steps": 5}}))
    spec["data"]["train"].write_text(json.dumps({"input_ids": [1, 2, 3]}))
    shutil.rmtree(model)
    job.resume("training.steps=10")
    job.wait().assert_same_run_as(whole)
