"""8-bit AdamW: its quality, its size, and that its state survives."""

import statistics
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.e2e.service import ROOT, merged, shared_file

EIGHT_BIT = {"type": "adamw_8bit"}


def whole_state(checkpoint):
    shards = [load_file(Path(checkpoint["path"]) / file["path"]) for file in checkpoint["files"]]
    names = {name for shard in shards for name in shard}
    return {name: torch.cat([s[name] for s in shards if name in s]) for name in names}


def test_it_ends_within_a_percent_of_32_bit_adamw_on_real_text(ballast, text_spec):
    spec = text_spec(
        data={"train": shared_file("tinyshakespeare.txt")},
        training={"steps": 200, "precision": "fp32", "micro_batch_size": 8},
        optimizer={"learning_rate": 2e-3},
    )
    wide = ballast.train(spec).column("loss")
    narrow = ballast.train(merged(spec, {"optimizer": EIGHT_BIT})).column("loss")
    assert narrow[:2] == wide[:2], "the first update uses unrounded moments"
    assert narrow[2:] != wide[2:]
    assert wide[-1] < 2.5
    ends = [statistics.mean(losses[-20:]) for losses in (narrow, wide)]
    print(f"mean loss of the last 20 steps: {ends[0]:.4f} in 8 bits, {ends[1]:.4f} in 32")
    assert ends[0] == pytest.approx(ends[1], rel=0.01)


def test_codes_are_the_nearest_to_the_true_moments_at_two_bytes_a_parameter(ballast, text_spec):
    spec = text_spec(model={"path": ROOT / "bench/workloads/small"}, training={"steps": 1})
    true = whole_state(ballast.train(spec).checkpoints()[-1])
    state = whole_state(ballast.train(merged(spec, {"optimizer": EIGHT_BIT})).checkpoints()[-1])
    weights = sum(t.numel() for name, t in state.items() if name.startswith("weights/"))
    moments = sum(t.nbytes for name, t in state.items() if not name.startswith("weights/"))
    assert 2 < moments / weights < 2.05
    assert torch.equal(state["exp_avg/model.norm.weight"], true["exp_avg/model.norm.weight"])

    name = "model.layers.1.self_attn.k_proj.weight"
    for kind, signs, bins in [("exp_avg", (1, -1), 1), ("exp_avg_sq", (1,), 2)]:
        book = [0, 1] + [
            sign * (0.1 + 0.9 * (i + 0.5) / (bins << decade)) * 10 ** (decade - 6)
            for sign in signs
            for decade in range(7)
            for i in range(bins << decade)
        ]
        book = torch.tensor(sorted(book))
        blocks = true[f"{kind}/{name}"].view(-1, 256)
        scales = blocks.abs().amax(1)
        assert torch.equal(state[f"{kind}_scales/{name}"], scales)
        fractions = (blocks / scales[:, None]).flatten()
        errors = (book[state[f"{kind}_codes/{name}"].long()] - fractions).abs()
        least = (book - fractions[:, None]).abs().amin(1)
        assert (errors <= least + 4e-7).all()
    assert (state[f"exp_avg_sq_codes/{name}"][fractions > 0] > 0).all()


def test_sharded_bf16_state_saves_and_resumes_bit_identically(ballast, text_spec):
    spec = text_spec(training={"precision": "bf16", "sharding": "full"}, optimizer=EIGHT_BIT)
    job = ballast.train(merged(spec, {"training": {"steps": 4}}))
    job.resume("training.steps=10")
    job.wait().assert_same_run_as(ballast.train(spec))


def test_state_reshards_with_no_requantisation(ballast, text_spec):
    # With one row in a batch only rank 0 computes, so the rank count changes no rounding,
    # and any change to a code on the way through 3 ranks and 1 would show.
    spec = text_spec(
        training={"precision": "bf16", "batch_size": 1, "sharding": "full", "steps": 9},
        optimizer=EIGHT_BIT | {"max_grad_norm": 0},
    )
    job = ballast.train(merged(spec, {"training": {"steps": 3}}))
    for ranks, steps in [(3, 6), (1, 9)]:
        job.resume(f"resources.ranks={ranks}", f"training.steps={steps}")
        assert job.wait().checkpoints()[-1]["rank_count"] == ranks
    expected = whole_state(ballast.train(spec).checkpoints()[-1])
    assert any(tensor.dtype == torch.uint8 for tensor in expected.values())
    torch.testing.assert_close(whole_state(job.checkpoints()[-1]), expected, atol=0, rtol=0)
