"""State that rests on the host changes nothing but the memory, and the ladder finds it."""

import os
import re
from pathlib import Path

import pytest

from tests.e2e import reference
from tests.e2e.service import merged, until
from tests.e2e.test_transformers_engine import assert_a_kill_changes_nothing
from tests.gpu.test_recovery import MIB, ROWS

QLORA = {"lora": {"dropout": 0.1}, "quantize": "nf4"}


@pytest.mark.parametrize(
    ("ranks", "training"),
    [
        (1, {"offload": "optimizer", "micro_batch_size": 3}),
        (2, {"offload": "optimizer", "sharding": "optimizer", "kernels": "libtorch"}),
        (2, {"offload": "optimizer", "micro_batch_size": 1}),
        (3, {"offload": "all", "micro_batch_size": 1}),
        (1, {"offload": "all", "engine": "transformers"}),
    ],
)
def test_an_offloaded_run_follows_transformers(gpus, gpu_spec, tmp_path, ranks, training):
    model = reference.save_model(
        tmp_path / "m", tie_word_embeddings=ranks == 3, num_hidden_layers=3
    )
    job = gpus.train(gpu_spec(model, ROWS, ranks, training={"steps": 3} | training))
    assert job.attempts("offload") == [training["offload"]]
    plain = reference.load_model(model)
    reference.assert_follows(job, reference.train(plain, ROWS, 4, 3))
    reference.assert_same_weights(reference.load_model(job.export()), plain)
    moves = [each for each in gpus.work(job) if each["name"].endswith(", aside")]
    assert {each["name"] for each in moves} == {"copy to device, aside", "copy to host, aside"}


def test_a_streamed_4_bit_base_equals_a_resident_one_and_the_cpus(gpus, gpu_spec, llama):
    spec = gpu_spec(llama, ROWS, 2, model={"lora": {}, "quantize": "nf4"}, training={"steps": 3})
    on_cpus = gpus.train(merged(spec, {"resources": {"device": "cpu"}}))
    history = list(zip(on_cpus.column("loss"), on_cpus.column("grad_norm"), strict=True))
    for offload in ("none", "all"):
        job = gpus.train(merged(spec, {"training": {"offload": offload}}))
        reference.assert_follows(job, history, 1e-5)
        assert sum(each["launches"] for each in gpus.work(job) if "Dequantize" in each["name"]) > 50


def test_an_overflow_is_named_and_a_step_is_widened_from_the_hosts_masters(
    gpus, gpu_spec, tmp_path
):
    model = reference.save_model(tmp_path / "m", hidden_size=64)
    token = 250
    rows = [{"input_ids": [token, 1, 2]}, *ROWS[1:]]
    reference.edit_weights(model, lambda all_: all_["model.embed_tokens.weight"][token].mul_(1e7))
    training = {"steps": 2, "precision": "fp16", "offload": "all"}
    job = gpus.train(gpu_spec(model, rows, training=training, loss_scale={"initial": 2**22}))
    assert "redone in bf16" in job.events("STEP_WIDENED")[0]
    first, second = job.events("OVERFLOWED")
    assert "the weight model.embed_tokens.weight" in first
    assert "first in the gradient of" in second
    reference.assert_follows(job, reference.train(reference.load_model(model), rows, 4, 2), 3e-2)


def is_sealed(pid):
    """Of the slot that the rank's state lives in."""
    slots = [
        fd for fd in range(3, 10) if "ballast-snapshot" in os.path.realpath(f"/proc/{pid}/fd/{fd}")
    ]
    with Path(f"/proc/{pid}/fd/{slots[0]}").open("rb") as slot:
        return slot.read(8) != bytes(8)


@pytest.mark.parametrize(
    ("ranks", "offload", "optimizer"), [(1, "optimizer", "adamw"), (2, "all", "adamw_8bit")]
)
def test_a_kill_between_updates_or_within_one_changes_nothing(
    gpus, gpu_spec, tmp_path, ranks, offload, optimizer
):
    spec = gpu_spec(
        reference.save_model(tmp_path / "m", hidden_size=64, attention_dropout=0.1),
        ROWS,
        ranks,
        training={"steps": 10**6, "precision": "fp16", "offload": offload},
        optimizer={"type": optimizer},
        loss_scale={"initial": 2**18, "growth_interval": 2},
        checkpoint={"every_steps": 3},
        recovery={"max_restarts": 2},
    )
    job = gpus.submit(spec)
    for number, sealed in enumerate([True, False], start=1):
        until(lambda number=number: job.column("attempt").count(number) > 1, "two steps")
        attempt = job.attempt(number)
        attempt.freeze_when(lambda _, pid=attempt.pids[0], sealed=sealed: is_sealed(pid) == sealed)
        attempt.kill(0)
    until(lambda: job.column("attempt").count(3) > 1, "steps after the restart")
    gpus("pause", job.id)
    assert job.causes() == ["CRASH", "CRASH", "PAUSED"]
    assert job.attempts("restored_from")[1] == "SNAPSHOT"
    assert job.attempts("restored_from")[2] != "NOTHING"
    job.assert_same_run_as(gpus.train(merged(spec, {"training": {"steps": job.show()["step"]}})))


def test_a_kill_changes_nothing_for_transformers_on_a_streamed_4_bit_base(gpus, gpu_spec, llama):
    training = {"precision": "bf16", "offload": "all", "engine": "transformers"}
    spec = gpu_spec(llama, ROWS, model=QLORA, training=training, recovery={"max_restarts": 1})
    assert_a_kill_changes_nothing(gpus, spec)


@pytest.fixture(scope="module")
def heavy(tmp_path_factory):
    """Its state takes about 100 MiB."""
    shape = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 6}
    return reference.save_model(tmp_path_factory.mktemp("heavy"), **shape)


SHORT = reference.random_rows([4] * 4)


# The context, NCCL and the reserve, and then too little for that state.
LEFT = (520 + 300 + 768 + 110) * MIB


def test_a_job_offloads_while_another_process_holds_the_card_and_then_comes_back(
    gpus, gpu_spec, heavy
):
    training = {"steps": 10**6, "kernels": "libtorch"}
    spec = gpu_spec(heavy, SHORT, training=training, optimizer={"learning_rate": 1e-6})
    with gpus.hogged(LEFT):
        job = gpus.submit(spec)
        job.attempt(1, step=2)
    until(lambda: 2 in job.column("attempt"), "a step with the whole card", 0.2)
    gpus("pause", job.id)
    with gpus.hogged(LEFT):
        job.resume()
        until(lambda: 4 in job.column("attempt"), "a step after the fallback", 0.2)
    until(lambda: 5 in job.column("attempt"), "a step with the whole card again", 0.2)
    gpus("cancel", job.id)
    assert job.causes()[:4] == ["RESIZED", "PAUSED", "OUT_OF_MEMORY", "RESIZED"]
    assert job.attempts("offload") == ["optimizer", "none", "none", "optimizer", "none"]
    assert "Another process leaves a rank only" in job.events("WARNING")[0]
    assert "the job goes back once that is free" in job.attempts("action")[2]
    assert job.attempts("lost_steps")[0] == 0
    history = reference.train(reference.load_model(heavy), SHORT, 4, len(job.steps()), 1e-6)
    reference.assert_follows(job, history, 1e-3)


def test_when_nothing_fits_the_failure_lists_what_would(gpus, gpu_spec, heavy):
    spec = gpu_spec(
        heavy,
        SHORT,
        resources={"memory_per_rank": "100MiB"},
        training={"steps": 1, "offload": "none"},
    )
    job = gpus.submit(spec)
    reason = job.failure()
    assert re.search(r"model.lora: \{rank: 16\}, in a new job \([\d.]+ MiB a rank\)", reason), (
        reason
    )
    assert re.search(r"resume --set training.offload=auto \(.* of host memory\)", reason)
    job.resume("training.offload=auto")
    assert job.wait().attempts("offload")[-1] == "optimizer"
