"""A 4-bit base, against bitsandbytes and PEFT."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from ballast_transformers.bitsandbytes import dequantized
from bench import _qlora_peer
from tests.e2e import reference
from tests.e2e.service import merged
from tests.e2e.test_lora import load_adapter, save_adapter
from tests.e2e.test_models import GPT2, NO_DROPOUT, ROWS
from tests.e2e.test_transformers_engine import assert_a_kill_changes_nothing

# Matrices of several groups, whose last blocks are short.
WIDE = {"hidden_size": 136, "intermediate_size": 333}
SINGLE = {"bnb_4bit_use_double_quant": False, "bnb_4bit_quant_storage": "bfloat16"}
# By name: the family, its settings, the adapter's, and bitsandbytes'.
CASES = {
    "llama": ("llama", WIDE | {"dtype": torch.bfloat16}, {"target_modules": "all-linear"}, {}),
    "gpt2": ("gpt2", GPT2 | NO_DROPOUT, {"target_modules": ["c_attn"], "fan_in_fan_out": True}, {}),
    "gemma2": ("gemma2", {"head_dim": 16}, {"target_modules": ["q_proj"], "use_dora": True}, {}),
    "single": (
        "qwen2",
        {},
        {"target_modules": ["q_proj", "down_proj"]},
        SINGLE | {"llm_int8_skip_modules": ["k_proj"]},
    ),
}
STEPS = 6


@dataclass
class Peer:
    original: Path
    adapter: Path
    quantized: Path
    dequantized: dict
    history: list


@pytest.fixture(scope="module")
def peers(tmp_path_factory):
    folder, tasks = tmp_path_factory.mktemp("qlora"), []
    for name, (family, shape, lora, settings) in CASES.items():
        base = reference.save_model(folder / name / "original", family, **shape)
        adapter = save_adapter(base, folder / name / "adapter", **lora)
        paths = map(str, (base, adapter, folder / name))
        tasks.append(_qlora_peer.Task(*paths, ROWS, 4, STEPS, settings=settings, saves=True))
    return {
        name: Peer(
            *(folder / name / part for part in ("original", "adapter", "base")),
            load_file(folder / name / "dequantized.safetensors"),
            result["history"],
        )
        for name, result in zip(CASES, _qlora_peer.run(tasks), strict=True)
    }


@pytest.fixture
def qlora_spec(rows_spec):
    def make(peer, folder="original", **changes):
        model = {"adapter": peer.adapter, "quantize": "nf4" if folder == "original" else None}
        spec = rows_spec(getattr(peer, folder), ROWS, model=model, training={"steps": STEPS})
        return merged(spec, changes)

    return make


@pytest.mark.parametrize(
    ("case", "ranks", "training"),
    [
        ("llama", 3, {}),
        ("llama", 1, {"kernels": "libtorch", "recompute_activations": True}),
        ("llama", 2, {"engine": "transformers", "recompute_activations": True}),
        ("gpt2", 2, {"sharding": "optimizer"}),
        ("gemma2", 2, {"recompute_activations": True}),
    ],
)
def test_it_follows_peft_on_its_4_bit_base(ballast, qlora_spec, peers, case, ranks, training):
    job = ballast.train(qlora_spec(peers[case], resources={"ranks": ranks}, training=training))
    reference.assert_follows(job, peers[case].history)


@pytest.mark.parametrize("case", ["llama", "gpt2"])
def test_every_value_is_bitsandbytes_and_so_is_every_code_and_scale(
    ballast, rows_spec, peers, case
):
    peer = peers[case]
    model = {"lora": {"targets": ["lm_head"]}, "quantize": "nf4"}
    job = ballast.train(rows_spec(peer.original, ROWS, model=model, training={"steps": 1}))
    ours = load_file(job.export("--merge") / "model.safetensors")
    assert len(peer.dequantized) >= 8
    for name, original in load_file(peer.original / "model.safetensors").items():
        wanted = peer.dequantized.get(name, original.float())
        if name in peer.dequantized and case == "gpt2":
            wanted = wanted.t()
        assert name == "lm_head.weight" or ours[name].equal(wanted), name


@pytest.mark.parametrize("case", ["llama", "gpt2"])
def test_a_quantised_checkpoint_gives_the_run_that_quantising_does(
    ballast, qlora_spec, peers, case
):
    job = ballast.train(qlora_spec(peers[case], "quantized"))
    job.assert_same_run_as(ballast.train(qlora_spec(peers[case])))
    refused = ballast(
        "export", job.id, ballast.folder / case, "--merge", "--merge-base=original", status=2
    )
    assert "holds only the quantised weights" in refused.stderr


@pytest.mark.parametrize("engine", ["native", "transformers"])
def test_single_quantisation_other_storage_and_skipped_layers_are_read(
    ballast, qlora_spec, peers, engine
):
    peer = peers["single"]
    assert "lm_head.weight" in peer.dequantized
    assert not any("k_proj" in name for name in peer.dequantized)
    job = ballast.train(qlora_spec(peer, "quantized", training={"engine": engine}))
    reference.assert_follows(job, peer.history)


@pytest.mark.parametrize("case", ["llama", "single"])
def test_what_transformers_converts_or_exports_whole_is_dequantised_alike(peers, case):
    file = safe_open(peers[case].quantized / "model.safetensors", "pt")
    shown = dequantized(dict.fromkeys(file.keys(), file))
    assert shown.keys() == load_file(peers[case].original / "model.safetensors").keys()
    for name, wanted in peers[case].dequantized.items():
        assert shown[name].get_tensor(name).equal(wanted), name


def test_a_merge_says_its_base_and_by_default_keeps_trainings_loss(
    ballast, qlora_spec, peers, tmp_path
):
    peer, rows = peers["llama"], reference.write_rows(tmp_path / "held.jsonl", ROWS[:3])
    job = ballast.train(qlora_spec(peer, data={"validation": rows}))
    trained = job.steps()[-1]["validation_loss"]

    def merge(folder, *flags):
        said = ballast("export", job.id, folder, "--merge", *flags).stdout
        return said, reference.batch_loss(reference.load_model(folder), ROWS[:3]).item()

    said, loss = merge(tmp_path / "default")
    assert "merged into the 4-bit base" in said
    assert loss == pytest.approx(trained, rel=1e-6)
    said, loss = merge(tmp_path / "original", "--merge-base=original", "--dtype=fp32")
    assert "merged into the original weights" in said
    assert loss != pytest.approx(trained, rel=1e-5)
    on_original = load_adapter(peer.original, job.export())
    assert loss == pytest.approx(reference.batch_loss(on_original, ROWS[:3]).item(), rel=1e-6)


def test_a_merge_has_the_type_that_training_dequantised_to(ballast, qlora_spec, peers):
    changes = {"training": {"precision": "fp16"}, "optimizer": {"learning_rate": 1e-2}}
    folder = ballast.train(qlora_spec(peers["llama"], **changes)).export("--merge")
    types = {each.dtype for each in load_file(folder / "model.safetensors").values()}
    assert types == {torch.float16}


def test_a_killed_run_ends_bit_identical(ballast, rows_spec, llama):
    model = {"lora": {"dropout": 0.1}, "quantize": "nf4"}
    spec = rows_spec(llama, ROWS, model=model, training={"precision": "fp16"})
    assert_a_kill_changes_nothing(ballast, spec, proofs=0)


def test_a_weight_that_is_not_finite_is_named(ballast, rows_spec, tmp_path):
    folder, name = reference.save_model(tmp_path / "m"), "model.layers.1.mlp.up_proj.weight"
    reference.edit_weights(folder, lambda weights: weights[name][3, 5].fill_(torch.nan))
    job = ballast.submit(rows_spec(folder, ROWS, model={"lora": {}, "quantize": "nf4"}))
    assert f"The model holds NaN or infinity in {name}." in job.failure()


MATRIX = "model.layers.0.mlp.up_proj.weight"
DAMAGE = {
    "its absmax is missing": lambda all_: all_.pop(f"{MATRIX}.absmax"),
    "its quant_map is not that of NF4": lambda all_: all_[f"{MATRIX}.quant_map"].mul_(2),
    "it has not two codes in each byte": lambda all_: all_.update(
        {MATRIX: all_[MATRIX][1:].clone()}
    ),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_matrix_is_refused_by_name(ballast, rows_spec, peers, tmp_path, message):
    folder = shutil.copytree(peers["llama"].quantized, tmp_path / "m")
    reference.edit_weights(folder, DAMAGE[message])
    path = ballast.write(rows_spec(folder, ROWS, model={"lora": {}}))
    assert f"{MATRIX}: {message}" in ballast("check", path, status=2).stderr


def test_4_bit_weights_need_an_adapter_and_other_kinds_are_refused(
    ballast, rows_spec, peers, tmp_path
):
    def refusal(folder, **model):
        return ballast(
            "check", ballast.write(rows_spec(folder, ROWS, model=model)), status=2
        ).stderr

    peer = peers["llama"]
    assert "model.quantize needs model.lora" in refusal(peer.original, quantize="nf4")
    assert "Set model.lora, or use the original" in refusal(peer.quantized)
    folder = shutil.copytree(peer.quantized, tmp_path / "m")
    reference.edit_config(folder, quantization_config={"load_in_4bit": True})
    assert "only bitsandbytes' NF4 are read" in refusal(folder, lora={})
