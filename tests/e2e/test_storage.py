"""Checkpoints that are damaged, or cannot be written."""

import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.e2e.service import merged, until


def flip_a_bit(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "flipped bit": lambda folder: flip_a_bit(folder / "rank-1.safetensors", -100),
    "cut shard": lambda folder: (path := folder / "rank-0.safetensors").write_bytes(
        path.read_bytes()[:-1]
    ),
    "lost shard": lambda folder: (folder / "rank-1.safetensors").unlink(),
    "edited manifest": lambda folder: (path := folder / "manifest.json").write_text(
        path.read_text().replace('"step": 6', '"step": 7')
    ),
}


@pytest.fixture(scope="module")
def spec(text_spec):
    return text_spec(training={"steps": 6}, checkpoint={"every_steps": 3})


@pytest.fixture(scope="module")
def undisturbed(ballast, spec):
    return ballast.train(merged(spec, {"training": {"steps": 8}}))


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_reported_and_passed_over(ballast, spec, undisturbed, damage):
    job = ballast.train(spec)
    folder = Path(job.checkpoints()[-1]["path"])
    DAMAGE[damage](folder)
    assert str(folder) in ballast("export", job.id, folder.parent / "out", status=1).stderr
    job.resume("training.steps=8")
    job.wait().assert_same_run_as(undisturbed)
    assert job.causes() == ["COMPLETED", "STORAGE", "COMPLETED"]
    assert job.show()["attempts"][-1]["start_step"] == 3
    (event,) = job.events("CHECKPOINT_DAMAGED")
    assert str(folder) in event
    assert [c["path"] for c in job.checkpoints() if c["state"] == "DAMAGED"] == [str(folder)]


def test_with_every_checkpoint_damaged_the_job_does_not_start_over(ballast, spec):
    job = ballast.train(spec)
    for checkpoint in job.checkpoints():
        DAMAGE["flipped bit"](Path(checkpoint["path"]))
    job.resume("training.steps=8")
    assert "No undamaged checkpoint is left" in job.failure()
    assert "is damaged" in job.resume(status=2).stderr


def test_a_checkpoint_can_be_read_as_its_page_says(undisturbed):
    folder = Path(undisturbed.checkpoints()[-1]["path"])
    manifest = json.loads((folder / "manifest.json").read_text())
    assert (manifest["format_version"], manifest["state"]["step"]) == (1, 8)
    shards = [load_file(folder / file["path"]) for file in manifest["files"]]
    for name, weight in load_file(undisturbed.export() / "model.safetensors").items():
        whole = {
            kind: np.concatenate([s[f"{kind}/{name}"] for s in shards if f"{kind}/{name}" in s])
            for kind in ("weights", "exp_avg", "exp_avg_sq")
        }
        assert np.array_equal(whole["weights"], weight.flatten())
        assert whole["exp_avg"].size == whole["exp_avg_sq"].size == weight.size


@pytest.fixture
def small_disk(alone):
    """Starts Ballast with its storage on 6 MiB of its own, and returns a way into that."""
    storage = alone.folder / "storage"
    storage.mkdir()
    script = 'mount -t tmpfs -o size=6m tmpfs "$0" && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, str(storage)]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode != 0:
        pytest.skip("this user may not mount a tmpfs in a namespace")
    alone.up("--storage", storage, prefix=prefix)
    return Path(f"/proc/{alone.process.pid}/root{storage}")


def test_a_job_with_no_room_to_save_fails_before_step_1(alone, small_disk, text_spec):
    (small_disk / "filler").write_bytes(bytes(2 << 20))
    job = alone.submit(text_spec())  # Two checkpoints would fit, and the third never.
    assert re.search("cannot save: .* hold 3 checkpoints of 1.4 MiB", job.failure())
    assert job.causes() == ["STORAGE"]
    assert job.steps() == []


def test_a_preemption_is_called_off_if_the_save_fails(alone, small_disk, text_spec):
    low = alone.submit(
        text_spec(resources={"ranks": 4}, training={"steps": 10**6}, checkpoint={"keep": 1})
    )
    low.attempt(1, step=1)
    (small_disk / "filler").write_bytes(bytes(5 << 20))
    high = alone.submit(text_spec(priority=1))
    assert "That is called off" in until(lambda: low.events("WARNING"), "the warning")[0]
    low.attempt(1, step=low.show()["step"] + 2)
    assert (low.causes(), high.causes()) == (["CAUSE_UNSPECIFIED"], [])


def test_a_full_disk_keeps_the_good_checkpoint_and_the_last_save_waits(alone, small_disk, spec):
    job = alone.train(merged(spec, {"checkpoint": {"keep": 1}}))
    (good,) = job.checkpoints()
    until(lambda: len(list(small_disk.glob("*/*/step-*"))) == 1, "the old checkpoint to go")
    (small_disk / "filler").write_bytes(bytes(4 << 20))
    job.resume("training.steps=10")
    until(lambda: job.show()["state"] == "RECOVERING", "the last save to fail")
    assert job.show()["step"] == 10
    assert "Step 9 could not be saved" in job.events("CHECKPOINT_FAILED")[0]
    assert "No space left on device" in job.show()["state_reason"]
    assert job.checkpoints() == [good]

    (small_disk / "filler").unlink()
    assert [c["step"] for c in job.wait().checkpoints()] == [10]
