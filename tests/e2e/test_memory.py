"""What a rank's tensors take, and how well `ballast check` foresees it."""

import pytest

from tests.e2e import reference
from tests.e2e.service import ROOT, merged

SMALL = {"path": ROOT / "bench/workloads/small"}


def peak(job):
    return max(int(rank["peak_memory_bytes"]) for rank in job.show()["attempts"][-1]["ranks"])


def assert_foreseen(ballast, spec, job):
    estimate = int(ballast.check(spec)["memory_per_rank_bytes"])
    print(f"peak {peak(job) / 2**20:.1f} MiB; the estimate is {estimate / peak(job):.3f} of it")
    assert estimate == pytest.approx(peak(job), rel=0.2)


def test_four_ranks_each_need_under_half_of_what_one_does(ballast, text_spec):
    peaks = {}
    for ranks in (1, 4):
        spec = text_spec(
            resources={"ranks": ranks},
            model={"path": ROOT / "bench/workloads/large"},
            training={
                "steps": 1,
                "batch_size": 2,
                "micro_batch_size": 1,
                "precision": "fp32",
                "sharding": "full",
            },
        )
        job = ballast.train(spec)
        peaks[ranks] = peak(job)
        assert_foreseen(ballast, spec, job)
        job.discard_files()
    assert peaks[1] > 16 * 134e6, "weights, gradients and two moments, at least"
    assert peaks[4] < peaks[1] / 2


CASES = {
    "fp32": {"training": {"precision": "fp32", "sharding": "full"}},
    "resident": {"training": {"sharding": "optimizer"}},
    "activations": {"training": {"micro_batch_size": 8}, "data": {"sequence_length": 256}},
    "recomputed": {"training": {"micro_batch_size": 8, "recompute_activations": True}},
    "8-bit": {"training": {"micro_batch_size": 1}, "optimizer": {"type": "adamw_8bit"}},
    "lora": {"model": {"lora": {}}, "training": {"precision": "bf16"}},
    "lora-dropout": {
        "model": {"lora": {"targets": ["q_proj", "v_proj"], "dropout": 0.1}},
        "training": {"precision": "fp32"},
    },
}
FAMILIES = {
    "llama": None,
    "qwen3": {"vocab_size": 8192, "hidden_size": 128, "head_dim": 64, "tie_word_embeddings": True},
    "gpt2": {"vocab_size": 512, "n_embd": 128, "n_layer": 4, "n_head": 4, "n_positions": 256},
    "gemma3_text": {"hidden_size": 128, "intermediate_size": 512, "head_dim": 32},
    "olmo2": {"hidden_size": 128, "intermediate_size": 512},
}


@pytest.mark.parametrize(
    ("family", "case"),
    [
        *(("llama", case) for case in CASES),
        *((family, case) for family in ("qwen3", "gpt2") for case in ("fp32", "lora", "resident")),
        *((family, case) for family in ("gemma3_text", "olmo2") for case in ("fp32", "lora")),
    ],
)
def test_the_estimate_is_within_a_fifth_of_the_peak(ballast, text_spec, tmp_path, family, case):
    model = SMALL
    if FAMILIES[family]:
        model = {"path": reference.save_model(tmp_path, family, **FAMILIES[family])}
    spec = merged(text_spec(model=model, training={"steps": 1, "sharding": "full"}), CASES[case])
    assert_foreseen(ballast, spec, ballast.train(spec))


def test_the_default_layout_is_the_fastest_that_fits(ballast, text_spec):
    layouts = []
    for mebibytes in (None, 65, 47):
        limit = mebibytes and f"{mebibytes}MiB"
        spec = text_spec(
            resources={"memory_per_rank": limit},
            model=SMALL,
            training={"steps": 1, "micro_batch_size": None},
        )
        (attempt,) = ballast.train(spec).show()["attempts"]
        layouts.append((attempt["sharding"], attempt["micro_batch_size"]))
        foreseen = ballast.check(spec)["spec"]["training"]
        assert layouts[-1] == (foreseen["sharding"], foreseen["micro_batch_size"])
    assert layouts[0] == ("optimizer", 8)
    assert layouts[1][0] == "optimizer"
    assert 1 < layouts[1][1] < 8
    assert layouts[2][0] == "full"


def test_the_estimate_counts_sliding_windows(ballast, text_spec, tmp_path):
    model = reference.save_model(tmp_path, "mistral", sliding_window=64, num_hidden_layers=4)
    spec = text_spec(
        model={"path": model},
        data={"sequence_length": 2048},
        training={"steps": 1, "batch_size": 2},
    )
    assert_foreseen(ballast, spec, ballast.train(spec))


def test_the_default_layout_leaves_room_for_a_widened_step(ballast, text_spec, tmp_path):
    model = reference.save_model(
        tmp_path, hidden_size=512, intermediate_size=1024, num_hidden_layers=6
    )
    reference.edit_weights(model, lambda weights: weights["model.norm.weight"].fill_(1e5))
    spec = text_spec(
        model={"path": model, "init": "pretrained", "lora": {}},
        data={"sequence_length": 8},
        training={"steps": 1, "batch_size": 2, "micro_batch_size": None},
    )
    # Ample for fp16 with whole weights on each rank, and too little for that in fp32.
    limit = f"{int(1.2 * int(ballast.check(spec)['memory_per_rank_bytes']))}B"
    job = ballast.train(merged(spec, {"resources": {"memory_per_rank": limit}}))
    assert job.show()["widened_steps"] == 1


def test_the_estimate_counts_a_mask_for_each_length_of_row(ballast, rows_spec, tmp_path):
    model = reference.save_model(
        tmp_path, "mistral", sliding_window=64, num_hidden_layers=4, max_position_embeddings=1024
    )
    rows = reference.random_rows([1024, 1020, 1016, 1012, *[2] * 4])
    spec = rows_spec(model, rows, resources={"ranks": 1}, training={"steps": 1})
    assert_foreseen(ballast, spec, ballast.train(spec))
