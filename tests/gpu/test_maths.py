"""The update on GPUs is transformers' on the CPU."""

import subprocess

import pytest
import torch

from tests.e2e import reference
from tests.e2e.service import ROOT, merged
from tests.e2e.test_8bit import whole_state
from tests.e2e.test_lora import load_adapter, save_adapter
from tests.e2e.test_models import FAMILIES, SHARP

# Batches of 4, 4 and 1 rows: the last leaves all ranks but one with nothing.
ROWS = reference.random_rows([11, 61, 7, 33, 24, 2, 19, 19, 25], masked=True)
STEPS = 4
TOLERANCE = {"fp32": 1e-4, "fp16": 3e-3, "bf16": 3e-2}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """With heads that flash attention takes."""
    folder = tmp_path_factory.mktemp("qwen")
    return reference.save_model(folder, "qwen2", hidden_size=64, tie_word_embeddings=True)


@pytest.mark.parametrize(
    ("card", "device", "fused"),
    [("h100", "cuda", "CUDA"), ("v100", "cuda", "CUDA"), ("h100", "cpu", "baseline")],
)
def test_every_set_of_kernels_follows_the_plain_formulas(simulated, card, device, fused):
    command = [ROOT / "build/cuda/bin/ballast-kernel-tests", device]
    result = subprocess.run(command, env=simulated(card).env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    for kernels in ("libtorch", f"fused, {fused}"):
        assert f"ok {kernels}: SwiGLU." in result.stdout


@pytest.mark.parametrize(
    ("ranks", "sharding", "kernels", "precision"),
    [
        (1, "optimizer", "auto", "fp32"),
        (1, "full", "libtorch", "bf16"),
        (2, "full", "fused", "fp16"),
        (2, "optimizer", "libtorch", "fp32"),
        (3, "full", "libtorch", "fp16"),
        (3, "optimizer", "auto", "bf16"),
        (3, "full", "fused", "fp32"),
    ],
)
def test_training_evaluation_and_export_match_transformers(
    gpus, gpu_spec, qwen, tmp_path, ranks, sharding, kernels, precision
):
    validation = reference.random_rows([12, 30, 7], seed=1, masked=True)
    training = {"sharding": sharding, "kernels": kernels, "precision": precision}
    job = gpus.train(
        gpu_spec(
            qwen,
            ROWS,
            ranks,
            data={"validation": reference.write_rows(tmp_path / "v.jsonl", validation)},
            training=training | {"steps": STEPS, "micro_batch_size": 1 if ranks == 2 else 3},
            optimizer={"weight_decay": 0.1},
        )
    )
    model = reference.load_model(qwen)
    history = reference.train(model, ROWS, 4, STEPS, weight_decay=0.1)
    reference.assert_follows(job, history, TOLERANCE[precision])
    expected = reference.batch_loss(model, validation).item()
    assert job.steps()[-1]["validation_loss"] == pytest.approx(expected, rel=TOLERANCE[precision])
    if precision == "fp32":
        reference.assert_same_weights(reference.load_model(job.export()), model)
    names = gpus.names(job)
    assert ("_fused_adamw_" in names) == (kernels != "fused"), "in training, or in the self-check"
    updates = sum(each["name"] == "fused::AdamW" for each in gpus.work(job))
    assert (updates >= STEPS) == (kernels != "libtorch")
    assert ("_flash_attention_backward" in names) == (precision != "fp32")
    assert ({"AllGather", "ReduceScatter"} <= names) == (ranks > 1)


@pytest.mark.parametrize(
    "family", ["llama-biases", "mistral", "qwen3", "gpt2", "gemma3", "phi4-mini", "olmo2"]
)
def test_a_family_with_awkward_settings_follows_transformers(gpus, gpu_spec, tmp_path, family):
    model_type, settings = FAMILIES[family]
    model = reference.save_model(tmp_path / "m", model_type, **settings | SHARP)
    history = reference.train(reference.load_model(model), ROWS, 4, 2)
    for precision in ("fp32", "fp16"):
        job = gpus.train(gpu_spec(model, ROWS, training={"steps": 2, "precision": precision}))
        reference.assert_follows(job, history, TOLERANCE[precision])


def test_rows_of_one_length_take_dense_flash_attention_and_match(gpus, gpu_spec, qwen):
    rows = reference.random_rows([128] * 4)
    job = gpus.train(gpu_spec(qwen, rows, training={"steps": 2, "precision": "fp16"}))
    history = reference.train(reference.load_model(qwen), rows, 4, 2)
    reference.assert_follows(job, history, TOLERANCE["fp16"])


@pytest.mark.parametrize(
    ("ranks", "kernels", "settings"),
    [
        (1, "libtorch", {}),
        (2, "fused", {}),
        (3, "fused", {}),
        (2, "fused", {"target_modules": ["embed_tokens", "lm_head"], "modules_to_save": ["norm"]}),
        (3, "fused", {"trainable_token_indices": list(range(0, 200, 7))}),
    ],
)
def test_lora_follows_peft(gpus, gpu_spec, qwen, tmp_path, ranks, kernels, settings):
    settings = {"target_modules": "all-linear"} | settings
    adapter = save_adapter(qwen, tmp_path / "adapter", **settings)
    precision = "fp16" if ranks == 2 else "fp32"
    training = {"steps": STEPS, "kernels": kernels, "precision": precision}
    job = gpus.train(gpu_spec(qwen, ROWS, ranks, model={"adapter": adapter}, training=training))
    history = reference.train(load_adapter(qwen, adapter, trainable=True), ROWS, 4, STEPS)
    reference.assert_follows(job, history, TOLERANCE[precision])


@pytest.mark.parametrize("kernels", ["fused", "libtorch"])
def test_8_bit_state_follows_the_cpus_and_reshards_with_no_requantisation(
    gpus, gpu_spec, qwen, kernels
):
    # With one row in a batch only rank 0 computes, so the rank count changes no rounding.
    spec = gpu_spec(
        qwen,
        ROWS,
        2,
        training={"batch_size": 1, "steps": 6, "kernels": kernels},
        optimizer={"type": "adamw_8bit", "max_grad_norm": 0},
    )
    job = gpus.train(merged(spec, {"training": {"steps": 2}}))
    for ranks, steps in [(3, 4), (1, 6)]:
        job.resume(f"resources.ranks={ranks}", f"training.steps={steps}")
        assert job.wait().checkpoints()[-1]["rank_count"] == ranks
    expected = whole_state(gpus.train(spec).checkpoints()[-1])
    assert any(tensor.dtype == torch.uint8 for tensor in expected.values())
    torch.testing.assert_close(whole_state(job.checkpoints()[-1]), expected, atol=0, rtol=0)
    on_cpus = gpus.train(merged(spec, {"resources": {"device": "cpu"}}))
    assert job.column("loss") == pytest.approx(on_cpus.column("loss"), rel=1e-4)


@pytest.mark.parametrize(("ranks", "precision"), [(1, "fp32"), (3, "bf16")])
def test_recomputation_drops_the_same_values_and_changes_no_bit(
    gpus, gpu_spec, tmp_path, ranks, precision
):
    folder = reference.save_model(tmp_path / "m", hidden_size=64, attention_dropout=0.2)
    training = {"steps": 2, "precision": precision}
    spec = gpu_spec(folder, ROWS, ranks, model={"lora": {"dropout": 0.1}}, training=training)
    plain = gpus.train(spec)
    lean = gpus.train(merged(spec, {"training": {"recompute_activations": True}}))
    lean.assert_same_run_as(plain)
    without = reference.batch_loss(reference.load_model(folder).eval(), ROWS[:4]).item()
    assert plain.column("loss")[0] != pytest.approx(without, rel=1e-6)
