"""Models of real size, with no values: their memory, their snapshots, and the counts of a step."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from bench._large_models import save_model
from tests.e2e import reference
from tests.e2e.service import ROOT, merged
from tests.e2e.test_memory import peak

GPU_MODEL = ROOT / "bench/workloads/gpu"
GIB = 1 << 30


@pytest.fixture
def wide_spec(text_spec, tmp_path):
    """The `gpu` workload with four blocks, and with any other settings."""

    def make(**settings):
        config = json.loads((GPU_MODEL / "config.json").read_text())
        config |= {"num_hidden_layers": 4, "max_position_embeddings": 1 << 15} | settings
        (tmp_path / "config.json").write_text(json.dumps(config))
        (text := tmp_path / "text.txt").write_text("abc " * 50_000)
        return text_spec(
            resources={"ranks": 1, "device": "cuda"},
            model={"path": tmp_path},
            data={"train": text, "sequence_length": 2048},
            training={"steps": 1, "batch_size": 8, "precision": "bf16"},
            checkpoint={"snapshots": False},
        )

    return make


def test_the_counts_of_a_step_meet_every_target(simulated):
    command = [sys.executable, "-m", "bench.gpu", "--simulated", "--micro-batch=4"]
    env = simulated("h100", dry=True).env
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count(", met |") == 5
    assert "| GB to and from the host | 18.5 |" in result.stdout, result.stdout


WINDOWS = {"use_sliding_window": True, "sliding_window": 512, "max_window_layers": 0}
CASES = {
    "libtorch": ({}, {"training": {"kernels": "libtorch"}}),
    "sharded": ({}, {"resources": {"ranks": 2}, "training": {"sharding": "full"}}),
    "lora": ({}, {"model": {"lora": {}}, "training": {"recompute_activations": True}}),
    "windows": (
        WINDOWS | {"vocab_size": 256},
        {
            "data": {"sequence_length": 1 << 15},
            "training": {"micro_batch_size": 1, "batch_size": 1},
        },
    ),
}


@pytest.mark.parametrize(
    ("card", "case"), [*(("h100", case) for case in CASES), ("v100", "libtorch")]
)
def test_the_estimate_is_within_a_twentieth_of_the_peak(simulated, wide_spec, card, case):
    settings, changes = CASES[case]
    spec = merged(wide_spec(**settings), changes)
    spec["training"] |= {"precision": "fp16"}
    service = simulated(card, card, dry=True).up()
    job = service.train(spec)
    estimate = int(service.check(spec)["memory_per_rank_bytes"])
    assert estimate == pytest.approx(peak(job), rel=0.05)


QLORA = {"lora": {"rank": 16}, "quantize": "nf4"}
LARGE = {
    "4-bit": ({"model": QLORA, "training": {"recompute_activations": True}}, 2048, "none"),
    "streamed": ({"model": QLORA, "training": {"offload": "all"}}, 2048, "all"),
    "long": ({"model": QLORA, "resources": {"memory_per_rank": "8GiB"}}, 32000, "none"),
    "trained": ({"resources": {"memory_per_rank": "8GiB"}}, 2048, "optimizer"),
}


@pytest.mark.parametrize(
    ("case", "engine"), [*((case, "native") for case in LARGE), ("streamed", "transformers")]
)
def test_wide_blocks_fit_at_once_as_check_foresees(simulated, tmp_path, case, engine):
    changes, tokens, offload = LARGE[case]
    rows = reference.write_rows(tmp_path / "rows.jsonl", [{"input_ids": [1] * tokens}])
    base = {
        "model": {"path": save_model(tmp_path / "m", "8B", num_hidden_layers=2, vocab_size=32000)},
        "data": {"train": rows, "sequence_length": tokens},
        "training": {"steps": 1, "precision": "bf16", "engine": engine},
        "checkpoint": {"snapshots": False},
    }
    service, spec = simulated("rtx4090", dry=True, host_gib=60).up(), merged(base, changes)
    job = service.train(spec)
    assert job.attempts("offload") == [offload]
    assert int(service.check(spec)["memory_per_rank_bytes"]) == pytest.approx(peak(job), rel=0.05)


def test_the_heads_logits_take_under_a_gibibyte_with_either_set_of_kernels(simulated, wide_spec):
    service = simulated("h100", dry=True).up()
    for kernels in ("fused", "libtorch"):
        spec = merged(wide_spec(num_hidden_layers=1), {"training": {"kernels": kernels}})
        job = service.train(spec)
        # Masters, gradients, moments and bf16 weights; and one block's activations.
        besides = 18 * int(service.check(spec)["parameters"]) + 8192 * 60_000
        assert 0 < peak(job) - besides < GIB


def test_a_snapshot_is_pinned_in_pieces_and_no_read_back_queues_behind_it(simulated, wide_spec):
    service = simulated("h100", dry=True).up()
    changes = {"training": {"steps": 4, "batch_size": 1}, "checkpoint": {"snapshots": True}}
    job = service.train(merged(wide_spec(vocab_size=256), changes))
    size = sum(int(file["bytes"]) for file in job.checkpoints()[-1]["files"])
    work = service.work(job)
    pins = [each for each in work if each["kind"] == "pinning"]
    assert sum(each["bytes"] for each in pins) == pytest.approx(2 * size, rel=1e-3)
    assert max(each["bytes"] / each["launches"] for each in pins) <= 32 << 20
    names = [each["name"] for each in work]
    updates = [place for place, name in enumerate(names) if name == "fused::CrossEntropy"]
    # From the second step to the last; the first of those places is the self-check's.
    assert "copy to host, aside" in names[updates[-4] : updates[-1]]
    assert "copy to host" not in names[updates[-4] : updates[-1]]


def test_check_and_show_say_when_a_job_has_no_snapshots_and_what_a_crash_costs(
    simulated, wide_spec
):
    service = simulated("h100", dry=True).up("--snapshot-memory=1GiB")
    spec = merged(wide_spec(vocab_size=256), {"checkpoint": {"snapshots": True}})
    cost = "Training waits for each checkpoint, and a crash costs up to 10m of training."
    assert f"No snapshots. {cost}" in service("show", service.train(spec).id).stdout
    assert service.check(spec)["warnings"] == []
    huge = wide_spec(num_hidden_layers=40, intermediate_size=1_000_000) | {"checkpoint": {}}
    [warning] = [w for w in service.check(huge)["warnings"] if "snapshots" in w]
    assert warning.startswith("There is no room for snapshots: they need 4.0 TiB")
    assert warning.endswith(cost)
    off = service.write(merged(spec, {"checkpoint": {"snapshots": False, "every_steps": 50}}))
    assert "off. Training waits for each checkpoint, and a crash costs up to 50 steps." in (
        service("check", off).stdout
    )


def test_a_checkpoint_of_zeros_takes_no_room(simulated, wide_spec):
    spec = merged(wide_spec(vocab_size=256), {"optimizer": {"type": "adamw_8bit"}})
    job = simulated("h100", dry=True).up().train(spec)
    last = job.checkpoints()[-1]
    shard = (Path(last["path"]) / last["files"][0]["path"]).stat()
    assert shard.st_size > GIB > 20 * shard.st_blocks * 512
