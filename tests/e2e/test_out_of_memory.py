"""A job that runs out of memory climbs down to a layout that fits, with the same batch."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.e2e import reference
from tests.e2e.service import CRAMPED_BYTES, ROOT, merged, until


def limited(spec, mebibytes):
    return merged(spec, {"resources": {"memory_per_rank": f"{mebibytes}MiB"}})


def layouts(job):
    fields = ("micro_batch_size", "recompute_activations", "sharding")
    return list(zip(*map(job.attempts, fields), strict=True))


def assert_same_training(job, roomy):
    assert job.column("target_tokens") == roomy.column("target_tokens")
    assert job.column("loss") == pytest.approx(roomy.column("loss"), rel=1e-4)
    assert job.column("grad_norm") == pytest.approx(roomy.column("grad_norm"), rel=1e-3)


@pytest.fixture(scope="module")
def spec(text_spec, tmp_path_factory):
    # Deep enough that full sharding, which holds two blocks at a time, saves something.
    model = tmp_path_factory.mktemp("deep")
    shutil.copy(ROOT / "bench/workloads/small/config.json", model)
    reference.edit_config(model, num_hidden_layers=6)
    training = {
        "steps": 2,
        "batch_size": 16,
        "micro_batch_size": 8,
        "precision": "fp32",
        "sharding": "optimizer",
    }
    return text_spec(
        model={"path": model},
        training=training,
        optimizer={"learning_rate": 1e-4},
        recovery={"max_restarts": 0},
    )


@pytest.fixture(scope="module")
def roomy(ballast, spec):
    return ballast.train(spec)


@pytest.mark.parametrize(
    ("mebibytes", "layout"),
    [
        (110, (4, False, "optimizer")),
        (65, (1, False, "optimizer")),
        (60, (2, True, "optimizer")),
        (54, (2, True, "full")),
    ],
)
def test_one_restart_goes_straight_to_the_first_layout_that_fits(
    ballast, spec, roomy, mebibytes, layout
):
    job = ballast.train(limited(spec, mebibytes))
    assert job.causes() == ["OUT_OF_MEMORY", "COMPLETED"]
    assert layouts(job) == [(8, False, "optimizer"), layout]
    assert_same_training(job, roomy)
    assert re.search(r"ran out of memory in step 1: asked for", job.attempts("detail")[0])
    assert "the batch is still 16" in job.attempts("action")[0]
    assert job.metric("ballast_job_restarts_total", cause="OUT_OF_MEMORY") == 1


def test_out_of_fallbacks_it_fails_with_the_bytes_and_skips_what_is_hopeless(ballast, spec):
    job = ballast.submit(limited(spec, 10))
    assert re.search(r"a rank needs about [\d.]+ MiB and has 10.0 MiB", job.failure())
    assert job.causes() == ["OUT_OF_MEMORY"]


def test_fallbacks_last_until_the_user_sets_the_field_again(ballast, spec):
    job = ballast.train(limited(spec, 110))
    job.resume("training.steps=3")
    assert job.wait().attempts("micro_batch_size") == [8, 4, 4]
    job.resume("training.steps=4", "training.micro_batch_size=8")
    assert job.wait().attempts("micro_batch_size") == [8, 4, 4, 8, 4]


def test_a_late_long_batch_costs_no_more_than_its_own_step(ballast, rows_spec, llama):
    rows = reference.random_rows([16] * 48 + [256] * 8 + [16] * 8)
    spec = rows_spec(llama, rows, training={"steps": 8, "batch_size": 8, "micro_batch_size": 4})
    job = ballast.train(limited(spec, 4))
    reference.assert_follows(job, reference.train(reference.load_model(llama), rows, 8, 8))
    assert job.causes() == ["OUT_OF_MEMORY", "COMPLETED"]
    assert "in step 7" in job.attempts("detail")[0]
    assert job.attempts("restored_from") == ["NOTHING", "SNAPSHOT"]


def test_an_evaluation_shrinks_only_its_own_batch(ballast, rows_spec, llama, tmp_path):
    validation = reference.write_rows(tmp_path / "long.jsonl", reference.random_rows([256] * 16))
    spec = rows_spec(
        llama,
        reference.random_rows([8] * 64),
        data={"validation": validation},
        training={"steps": 6, "batch_size": 16, "micro_batch_size": 8, "evaluate_every": 3},
    )
    job, roomy = ballast.train(limited(spec, 3)), ballast.train(spec)
    assert "ran out of memory in an evaluation" in job.attempts("detail")[0]
    assert set(layouts(job)) == {(8, False, "full")}
    assert job.attempts("evaluation_micro_batch_size")[-1] < 8
    assert job.state_bytes() == roomy.state_bytes()
    assert job.steps()[-1]["validation_loss"] == pytest.approx(
        roomy.steps()[-1]["validation_loss"], rel=1e-5
    )


def test_after_the_kernels_kill_snapshots_go_first(cramped, alone, text_spec, tmp_path):
    # 300 MiB of state fits, with its gradients; two more copies do not.
    model = reference.save_model(
        tmp_path / "m", hidden_size=512, intermediate_size=2048, num_hidden_layers=6
    )
    spec = text_spec(
        model={"path": model},
        data={"sequence_length": 16},
        training={
            "steps": 2,
            "batch_size": 4,
            "micro_batch_size": 2,
            "precision": "fp32",
            "sharding": "full",
        },
    )
    job = alone.up("--snapshot-memory=2GiB", prefix=cramped).train(spec)
    assert job.causes() == ["OUT_OF_MEMORY", "COMPLETED"]
    assert "killed by the kernel" in job.attempts("detail")[0]
    assert "with snapshots off" in job.attempts("action")[0]
    assert layouts(job) == [(2, False, "full")] * 2
    job.discard_files()


def test_the_kernels_kill_then_shrinks_the_micro_batch_and_keeps_the_steps(
    cramped, alone, ballast, rows_spec, tmp_path
):
    model = reference.save_model(
        tmp_path / "m", intermediate_size=8192, max_position_embeddings=640
    )
    rows = reference.random_rows([4] * 48 + [640] * 16)
    spec = rows_spec(model, rows, training={"steps": 4, "batch_size": 16, "micro_batch_size": 8})
    job, roomy = alone.up(prefix=cramped).train(spec), ballast.train(spec)
    # Ranks need not peak together, so only a rank that is too large alone is sure to be killed.
    assert int(roomy.attempts("ranks")[0][0]["peak_memory_bytes"]) > CRAMPED_BYTES
    assert_same_training(job, roomy)
    *failed, last = job.show()["attempts"]
    assert {attempt["cause"] for attempt in failed} == {"OUT_OF_MEMORY"}
    assert [attempt["micro_batch_size"] for attempt in failed[:2]] == [8, 8]
    assert last["micro_batch_size"] < 8
    assert last["start_step"] > 0, "the snapshot was saved before its slots were given up"


def test_a_job_goes_back_up_once_the_process_that_starved_it_has_gone(
    cramped, alone, rows_spec, tmp_path
):
    model = reference.save_model(
        tmp_path / "m", intermediate_size=8192, max_position_embeddings=640
    )
    spec = rows_spec(
        model,
        reference.random_rows([640] * 4),
        resources={"ranks": 1, "threads_per_rank": 1},
        training={"steps": 10**6, "batch_size": 4, "micro_batch_size": 4},
        checkpoint={"snapshots": False},
    )
    alone.up(prefix=cramped)
    command = [*cramped, sys.executable, "-S", "-c", "held = bytes([1]) * (400 << 20); input('.')"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as hog:
        assert hog.stdout.read(1)
        job = alone.submit(spec)
        first = until(job.steps, "a step in what is left", 0.2)[0]["attempt"]
        assert first > 1
        assert hog.poll() is None
        hog.kill()
    until(lambda: first + 1 in job.column("attempt"), "a step with all the memory", 0.2)
    alone("cancel", job.id)
    assert job.causes() == ["OUT_OF_MEMORY"] * (first - 1) + ["RESIZED", "CANCELLED"]
    sizes = job.attempts("micro_batch_size")
    assert sizes[0] == sizes[-1] == 4 > sizes[-2]
    assert job.attempts("lost_steps")[-2] == 0


def test_an_ordinary_sigkill_is_no_oom_even_after_anothers(cramped, alone, moving_spec):
    job = alone.up(prefix=cramped).submit(merged(moving_spec, {"training": {"steps": 10**6}}))
    attempt = job.attempt(1, step=2)
    hog = "import pathlib; pathlib.Path('/proc/self/oom_score_adj').write_text('1000')"
    hog += "; bytes([1]) * (1 << 30)"
    assert subprocess.run([*cramped, sys.executable, "-c", hog]).returncode == -9
    job.attempt(1, step=job.show()["step"] + 40)
    attempt.kill(1)
    job.attempt(2)
    assert job.causes()[0] == "CRASH"
