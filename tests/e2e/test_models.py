"""Every family, with its awkward settings on, trains as transformers does."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.e2e import reference
from tests.e2e.test_8bit import whole_state

ROWS = reference.random_rows([40, 9, 64, 23, 51, 17], masked=True)
# At the usual 0.02 attention is nearly uniform, and a wrong position or window would not show.
SHARP = {"initializer_range": 0.15}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
GPT2 = {"vocab_size": 256, "n_embd": 48, "n_layer": 2, "n_head": 4, "n_positions": 64}
NO_DROPOUT = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
GEMMA3 = {"head_dim": 16, "sliding_window": 6, "query_pre_attn_scalar": 20}
PHI3 = {"pad_token_id": 3, "eos_token_id": 3}


def long_rope(context):
    factors = {"short_factor": [1.0, 1.5, 2.0], "long_factor": [1.2, 4.0, 9.0]}
    return {
        "original_max_position_embeddings": context,
        "rope_parameters": {"rope_type": "longrope", "partial_rotary_factor": 0.5} | factors,
    }


FAMILIES = {
    "llama2": ("llama", {"num_key_value_heads": 4, "pad_token_id": 7, "shard_size": "60KB"}),
    "llama3": ("llama", {"head_dim": 20, "rope_parameters": LLAMA3 | {"rope_theta": 500.0}}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
    "smollm2": ("llama", {"tie_word_embeddings": True, "pad_token_id": 2, "dtype": torch.bfloat16}),
    "mistral": ("mistral", {"sliding_window": 8, "head_dim": 16, "dtype": torch.float16}),
    "qwen2": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    ),
    "qwen2.5": ("qwen2", {"tie_word_embeddings": True, "rope_parameters": YARN}),
    "qwen3": ("qwen3", {"head_dim": 32, "attention_bias": True, "tie_word_embeddings": True}),
    "gemma3": (
        "gemma3_text",
        GEMMA3
        | {"sliding_window_pattern": 2, "attention_bias": True}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "phi3": ("phi3", PHI3 | {"sliding_window": 7}),
    "phi4-mini": ("phi3", PHI3 | long_rope(64) | {"tie_word_embeddings": True}),
    "olmo2": ("olmo2", {"attention_bias": True}),
    "gpt2": ("gpt2", GPT2 | NO_DROPOUT),
    "gpt2-untied": (
        "gpt2",
        GPT2
        | NO_DROPOUT
        | {"tie_word_embeddings": False, "n_inner": 72, "scale_attn_by_inverse_layer_idx": True},
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_family_trains_and_exports_as_transformers_does(ballast, rows_spec, tmp_path, family):
    model_type, settings = FAMILIES[family]
    folder = reference.save_model(tmp_path / "m", model_type, **SHARP, **settings)
    job = ballast.train(rows_spec(folder, ROWS, optimizer={"weight_decay": 0.1}))
    model = reference.load_model(folder)
    reference.assert_follows(job, reference.train(model, ROWS, 4, 10, weight_decay=0.1))
    reference.assert_same_weights(reference.load_model(job.export()), model)


def test_every_registered_family_has_autograds_gradients(ballast, rows_spec, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "none"}')
    refusal = ballast(
        "check", ballast.write(rows_spec(tmp_path, ROWS, training={"engine": "native"})), status=2
    ).stderr
    registered = re.search(r"the native ones are (.*)\.", refusal)[1].split(", ")
    examples = dict(FAMILIES.values())
    assert set(registered) == set(examples), "each needs an entry in FAMILIES"
    for model_type in registered:
        settings = SHARP | examples[model_type]
        folder = reference.save_model(tmp_path / model_type, model_type, **settings)
        # With these, AdamW's first moment is the gradient.
        plain = {"betas": [0, 0.9], "max_grad_norm": 0}
        job = ballast.train(rows_spec(folder, ROWS, training={"steps": 1}, optimizer=plain))
        state = whole_state(job.checkpoints()[-1])
        model = reference.load_model(folder)
        reference.batch_loss(model, ROWS[:4]).backward()
        for name, parameter in model.named_parameters():
            error = (state[f"exp_avg/{name}"] - parameter.grad.flatten()).norm()
            assert error < 1e-4 * parameter.grad.norm() + 1e-7, f"{model_type}: {name}"


def first_loss(ballast, rows_spec, folder, **changes):
    spec = rows_spec(folder, ROWS, resources={"ranks": 1}, training={"steps": 1} | changes)
    return ballast.train(spec).column("loss")[0]


def expected_loss(folder):
    return reference.batch_loss(reference.load_model(folder), ROWS[:4]).item()


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_theta": 50.0},
        {"rope_theta": 50.0, "rope_scaling": None},
        {"rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_theta": 50.0, "rope_scaling": LLAMA3},
        {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}},
        {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0}},
        {"rope_parameters": YARN | {"beta_fast": 4, "truncate": False, "attention_factor": 1.3}},
        {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}, "rope_theta": 50.0},
    ],
    ids=lambda spelling: json.dumps(spelling)[:70],
)
def test_every_spelling_of_rope_gives_transformers_loss(ballast, rows_spec, tmp_path, spelling):
    folder = reference.save_model(tmp_path / "m", **SHARP)
    plain = expected_loss(folder)
    reference.edit_config(folder, drop={"rope_parameters", "dtype", "head_dim"})
    reference.edit_config(folder, torch_dtype="float32", **spelling)
    assert expected_loss(folder) != pytest.approx(plain, rel=1e-4)
    assert first_loss(ballast, rows_spec, folder) == pytest.approx(expected_loss(folder), rel=1e-5)


def test_gemmas_two_ropes_are_read_as_transformers_4_wrote_them(ballast, rows_spec, tmp_path):
    folder = reference.save_model(tmp_path / "m", "gemma3_text", **SHARP, **GEMMA3)
    reference.edit_config(
        folder,
        drop={"rope_parameters", "layer_types", "_sliding_window_pattern"},
        sliding_window_pattern=2,
        rope_theta=50.0,
        rope_local_base_freq=3.0,
        rope_scaling={"rope_type": "linear", "factor": 2.0},
    )
    assert first_loss(ballast, rows_spec, folder) == pytest.approx(expected_loss(folder), rel=1e-5)


def test_longrope_stretches_each_row_by_its_own_length(ballast, rows_spec, tmp_path):
    folder = reference.save_model(tmp_path / "m", "phi3", **SHARP, **PHI3, **long_rope(23))
    model = reference.load_model(folder)
    targets = [sum(label != -100 for label in row["labels"][1:]) for row in ROWS[:4]]
    alone = [reference.batch_loss(model, [row]).item() for row in ROWS[:4]]
    expected = sum(n * loss for n, loss in zip(targets, alone, strict=True)) / sum(targets)
    assert expected != pytest.approx(expected_loss(folder), rel=1e-4)
    # Microsoft's checkpoints still name the code that transformers has taken in.
    code = {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}
    reference.edit_config(folder, auto_map=code)
    assert first_loss(ballast, rows_spec, folder) == pytest.approx(expected, rel=1e-5)


def test_a_transformers_4_window_needs_no_layer_types(ballast, rows_spec, tmp_path):
    folder = reference.save_model(tmp_path / "m", "qwen2", **SHARP, **FAMILIES["qwen2"][1])
    reference.edit_config(folder, drop={"layer_types"})
    windowed = first_loss(ballast, rows_spec, folder)
    assert windowed == pytest.approx(expected_loss(folder), rel=1e-5)
    # Qwen2.5's own configs name a window and turn it off.
    reference.edit_config(folder, use_sliding_window=False)
    assert first_loss(ballast, rows_spec, folder) == pytest.approx(expected_loss(folder), rel=1e-5)
    assert windowed != pytest.approx(expected_loss(folder), rel=1e-4)


@pytest.mark.parametrize("setting", [*NO_DROPOUT, "attention_dropout"])
def test_dropout_acts_in_training_as_much_as_in_transformers_and_not_in_evaluation(
    ballast, rows_spec, tmp_path, setting
):
    family, settings = ("gpt2", GPT2 | NO_DROPOUT) if setting in NO_DROPOUT else ("llama", {})
    folder = reference.save_model(tmp_path / "m", family, **SHARP, **settings | {setting: 0.4})
    rows = ROWS[:4]
    spec = rows_spec(folder, rows, training={"steps": 30}, optimizer={"learning_rate": 0})
    spec["data"]["validation"] = reference.write_rows(tmp_path / "v.jsonl", ROWS[4:])
    job = ballast.train(spec)
    expected = reference.batch_loss(reference.load_model(folder), ROWS[4:]).item()
    assert job.steps()[-1]["validation_loss"] == pytest.approx(expected, rel=1e-5)
    # The same rows and weights at every step, so only the masks differ.
    ours = torch.tensor(job.column("grad_norm"))
    theirs = torch.tensor(reference.train(reference.load_model(folder), rows, 4, 30, 0))[:, 1]
    assert len(set(ours.tolist())) == 30
    assert abs(ours.mean() - theirs.mean()) < theirs.std()


@pytest.mark.parametrize(("flag", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_export_rounds_to_the_type_asked_for(ballast, rows_spec, llama, flag, dtype):
    job = ballast.train(rows_spec(llama, ROWS, training={"steps": 1}))
    exact = load_file(job.export() / "model.safetensors")
    folder = job.export("--dtype", flag)
    rounded = load_file(folder / "model.safetensors")
    assert all(torch.equal(rounded[name], exact[name].to(dtype)) for name in exact)
    assert transformers.AutoModelForCausalLM.from_pretrained(folder).dtype == dtype


@pytest.mark.parametrize("precision", ["fp16", "bf16", "fp32"])
@pytest.mark.parametrize("lora", [None, {}], ids=["whole", "lora"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16-file", "bf16-file"])
def test_half_precision_files_train_in_every_precision(
    ballast, rows_spec, tmp_path, dtype, lora, precision
):
    folder = reference.save_model(tmp_path / "m", dtype=dtype)
    job = ballast.train(
        rows_spec(
            folder,
            ROWS[:4],
            model={"lora": lora},
            training={"precision": precision},
            optimizer={"learning_rate": 5e-3},
        )
    )
    losses = job.column("loss")
    assert losses[0] == pytest.approx(expected_loss(folder), rel=2e-3)
    assert losses[-1] < losses[0] - 0.1
    assert job.show()["skipped_steps"] == job.show()["widened_steps"] == 0
