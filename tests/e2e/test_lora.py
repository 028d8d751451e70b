"""LoRA, against PEFT."""

import json
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file

from tests.e2e import reference
from tests.e2e.service import merged
from tests.e2e.test_models import GPT2, NO_DROPOUT, ROWS


def save_adapter(base, folder, **settings):
    torch.manual_seed(1)
    # Not PEFT's usual zeros, with which the first step would not test the adapter at all.
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **settings)
    peft.get_peft_model(reference.load_model(base), config).save_pretrained(folder)
    return folder


def load_adapter(base, folder, trainable=False):
    return peft.PeftModel.from_pretrained(
        reference.load_model(base), folder, is_trainable=trainable
    )


@pytest.mark.parametrize(
    ("family", "model_settings", "settings", "sharding"),
    [
        ("llama", {"dtype": torch.bfloat16}, {"target_modules": "all-linear"}, "full"),
        (
            "qwen3",
            {"tie_word_embeddings": True},
            {"target_modules": r".*\.1\.self_attn\.[qv]_proj", "r": 3, "use_rslora": True},
            "optimizer",
        ),
        (
            "gpt2",
            GPT2 | NO_DROPOUT,
            {"target_modules": ["c_attn", "mlp.c_proj"], "lora_alpha": 5, "fan_in_fan_out": True},
            "full",
        ),
        (
            "llama",
            {},
            {"target_modules": ["embed_tokens", "lm_head", "v_proj"]}
            | {"modules_to_save": ["k_proj", "norm"]},
            "full",
        ),
        (
            "llama",
            {},
            {
                "target_modules": ["q_proj", "v_proj", "up_proj"],
                "layers_to_transform": [1],
                "exclude_modules": ["up_proj"],
                "rank_pattern": {"q_proj": 2},
                "alpha_pattern": {"1.self_attn.v_proj": 3},
            },
            "full",
        ),
        ("gemma3_text", {"head_dim": 16}, {"target_modules": "all-linear"}, "full"),
        ("gpt2", GPT2 | NO_DROPOUT, {"target_modules": ["wte", "wpe", "lm_head"]}, "optimizer"),
        (
            "qwen2",
            {},
            {
                "target_modules": ["k_proj"],
                "modules_to_save": ["embed_tokens", "lm_head", "q_proj"],
            },
            "optimizer",
        ),
        (
            "llama",
            {"tie_word_embeddings": True},
            {"target_modules": ["q_proj"], "trainable_token_indices": list(range(0, 200, 7))},
            "full",
        ),
    ],
)
def test_lora_follows_peft_step_for_step_and_exports(
    ballast, rows_spec, tmp_path, family, model_settings, settings, sharding
):
    base = reference.save_model(tmp_path / "base", family, **model_settings)
    adapter = save_adapter(base, tmp_path / "adapter", **settings)
    job = ballast.train(
        rows_spec(
            base,
            ROWS,
            resources={"ranks": 3},
            model={"adapter": adapter},
            training={"sharding": sharding},
            optimizer={"weight_decay": 0.1},
        )
    )
    model = load_adapter(base, adapter, trainable=True)
    reference.assert_follows(job, reference.train(model, ROWS, 4, 10, weight_decay=0.1))

    exported = load_adapter(base, job.export())
    ours, theirs = (peft.get_peft_model_state_dict(each) for each in (exported, model))
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=0)
    loss = reference.batch_loss(model.eval(), ROWS).item()
    for result in (exported, reference.load_model(job.export("--merge"))):
        assert reference.batch_loss(result, ROWS).item() == pytest.approx(loss, rel=1e-5)


def test_a_new_adapter_starts_as_the_base_and_only_it_is_saved(ballast, rows_spec, llama):
    lora = {"rank": 4, "alpha": 8, "dropout": 0.1, "targets": ["q_proj", "v_proj"]}
    spec = rows_spec(llama, ROWS, model={"lora": lora}, training={"precision": "fp16"})
    job = ballast.train(merged(spec, {"training": {"steps": 5}}))
    base_loss = reference.batch_loss(reference.load_model(llama), ROWS[:4]).item()
    assert job.column("loss")[0] == pytest.approx(base_loss, rel=1e-4)
    job.resume("training.steps=10")
    job.wait().assert_same_run_as(ballast.train(spec))

    for shard in Path(job.checkpoints()[-1]["path"]).glob("*.safetensors"):
        assert all(".lora_" in n and t.dtype == torch.float32 for n, t in load_file(shard).items())
    folder = job.export()
    config = json.loads((folder / "adapter_config.json").read_text())
    assert (config["target_modules"], config["lora_dropout"]) == (["q_proj", "v_proj"], 0.1)
    tensors = load_file(folder / "adapter_model.safetensors")
    assert len(tensors) == 8
    assert all(4 in tensor.shape and tensor.all() for tensor in tensors.values())


@pytest.mark.parametrize(
    "lora",
    [
        {"targets": ["all-linear", "embed_tokens", "lm_head"], "dropout": 0.1},
        {"modules_to_save": ["lm_head", "model.norm"]},
        {
            "use_rslora": True,
            "layers_to_transform": [0],
            "exclude_modules": ["o_proj"],
            "rank_pattern": {"up_proj": 3},
            "alpha_pattern": {"up_proj": 40},
        },
    ],
)
def test_new_adapters_on_a_tied_table_load_in_peft_and_here(ballast, rows_spec, tmp_path, lora):
    base = reference.save_model(tmp_path / "base", tie_word_embeddings=True)
    spec = rows_spec(base, ROWS, optimizer={"learning_rate": 1e-2})
    job = ballast.train(merged(spec, {"model": {"lora": lora}}))
    untouched = reference.batch_loss(reference.load_model(base), ROWS[:4]).item()
    assert job.column("loss")[0] == pytest.approx(untouched, rel=1e-5)
    folder = job.export()
    loss = reference.batch_loss(load_adapter(base, folder), ROWS[:4]).item()
    assert loss < untouched - 0.1
    whole = reference.load_model(job.export("--merge"))
    assert reference.batch_loss(whole, ROWS[:4]).item() == pytest.approx(loss, rel=1e-5)
    reference.edit_config(folder, name="adapter_config.json", lora_dropout=0)
    again = ballast.train(merged(spec, {"model": {"adapter": folder}, "training": {"steps": 1}}))
    assert again.column("loss") == [pytest.approx(loss, rel=1e-5)]


def test_a_base_that_has_changed_is_refused_by_name(ballast, rows_spec, tmp_path):
    base = reference.save_model(tmp_path / "base")
    job = ballast.train(rows_spec(base, ROWS, model={"lora": {}}, training={"steps": 2}))
    reference.edit_weights(base, lambda weights: weights["model.norm.weight"].add_(1))
    job.resume("training.steps=4")
    assert f"has changed since the job was prepared: {base}/model.safetensors" in job.failure()
    assert job.causes() == ["COMPLETED", "INVALID"]
    assert "has changed" in ballast("export", job.id, tmp_path / "out", "--merge", status=2).stderr


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora_bias": True}, "lora_bias is true"),
        ({"rank_pattern": {"q_proj": 8, "0.self_attn.q_proj": 4}}, "several values"),
        ({"modules_to_save": ["lm_head"]}, "lacks the tensor base_model.model.lm_head.weight"),
        ({"r": 5}, "lora_A.weight has the shape [8, 48]"),
        ({"target_modules": ["q_proj", "k_proj"]}, "lacks the tensor"),
    ],
)
def test_an_adapter_that_would_train_differently_is_refused(
    ballast, rows_spec, llama, tmp_path, settings, message
):
    adapter = save_adapter(llama, tmp_path / "adapter", target_modules=["q_proj"])
    reference.edit_config(adapter, name="adapter_config.json", **settings)
    spec = rows_spec(llama, ROWS, model={"adapter": adapter})
    assert message in ballast("check", ballast.write(spec), status=2).stderr
