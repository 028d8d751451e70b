"""The whole promise, for a model that transformers' own module computes."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file

from bench._tiny_models import load_tiny_model, save_tiny_model
from tests.e2e import reference
from tests.e2e.service import ROOT, merged, until
from tests.e2e.test_lora import load_adapter, save_adapter
from tests.e2e.test_memory import assert_foreseen
from tests.e2e.test_models import ROWS
from tests.e2e.test_out_of_memory import assert_same_training, layouts


def assert_a_kill_changes_nothing(service, spec, proofs=1):
    """`spec` has a constant rate, so the job can be made longer."""
    job = service.submit(merged(spec, {"training": {"steps": 10**6}}))
    job.attempt(1, step=3).kill(-1)
    job.attempt(2, step=job.attempts("end_step")[0] + 2)
    service("pause", job.id)
    steps = job.wait("PAUSED").show()["step"]
    assert job.attempts("restored_from")[1] == "SNAPSHOT"
    assert sum("On a sample" in each for each in job.events("PREPARED")) == proofs
    job.assert_same_run_as(service.train(merged(spec, {"training": {"steps": steps}})))
    return job


def test_a_killed_run_of_experts_ends_bit_identical(ballast, rows_spec, tmp_path):
    folder = save_tiny_model(tmp_path / "m", "mixtral", attention_dropout=0.1, hidden_size=64)
    spec = rows_spec(
        folder,
        ROWS,
        model={"init": "random"},
        training={"precision": "fp16", "micro_batch_size": 1, "recompute_activations": True},
        optimizer={"type": "adamw_8bit"},
        loss_scale={"initial": 2**24, "growth_interval": 2},
    )
    job = assert_a_kill_changes_nothing(ballast, spec)
    assert "first in the gradient of " in job.events("OVERFLOWED")[0]
    shown = ballast("show", job.id).stdout
    assert 'Engine     transformers. config.json: model_type is "mixtral"' in shown
    exported = load_file(job.export() / "model.safetensors")
    assert exported.keys() == load_file(folder / "model.safetensors").keys()
    assert "model.layers.0.block_sparse_moe.experts.3.w1.weight" in exported


def test_a_checkpoint_goes_on_under_the_other_engine_and_rank_count(ballast, rows_spec, tmp_path):
    folder = reference.save_model(tmp_path / "m", tie_word_embeddings=True)
    spec = rows_spec(folder, ROWS, training={"steps": 3}, optimizer={"weight_decay": 0.1})
    spec["data"]["validation"] = reference.write_rows(
        tmp_path / "v.jsonl", other := reference.random_rows([9, 30, 4], seed=1)
    )
    job = ballast.train(spec)
    assert job.show()["engine"] == "native"
    job.resume(
        "training.steps=6",
        "training.engine=transformers",
        "resources.ranks=3",
        "resources.min_ranks=3",
        "training.sharding=optimizer",
    )
    assert job.wait().show()["engine"] == "transformers"
    job.resume("training.steps=9", "training.engine=native")
    assert job.wait().show()["engine"] == "native"
    model = reference.load_model(folder)
    reference.assert_follows(job, reference.train(model, ROWS, 4, 9, weight_decay=0.1))
    reference.train(midway := reference.load_model(folder), ROWS, 4, 6, weight_decay=0.1)
    assert job.steps()[5]["validation_loss"] == pytest.approx(
        reference.batch_loss(midway, other).item(), rel=1e-5
    )


def test_a_step_that_overflows_in_a_block_is_redone_wider(ballast, rows_spec, tmp_path):
    folder = reference.save_model(tmp_path / "m", "granite")
    for layer in ("up", "gate"):
        name = f"model.layers.1.mlp.{layer}_proj.weight"
        reference.edit_weights(folder, lambda weights, name=name: weights[name].mul_(1e4))
    job = ballast.train(rows_spec(folder, ROWS, training={"steps": 1, "precision": "fp16"}))
    assert "first in the output of model.layers.1 on rank" in job.events("OVERFLOWED")[0]
    assert job.show()["widened_steps"] == 1
    reference.assert_follows(job, reference.train(reference.load_model(folder), ROWS, 4, 1))


def test_memory_is_foreseen_and_a_job_that_runs_out_falls_back(ballast, text_spec, tmp_path):
    shutil.copy(ROOT / "bench/workloads/small/config.json", tmp_path)
    training = {"steps": 2, "batch_size": 16, "micro_batch_size": 8, "precision": "fp32"}
    spec = text_spec(
        model={"path": tmp_path},
        training=training | {"engine": "transformers"},
        optimizer={"learning_rate": 1e-4},
    )
    roomy = ballast.train(spec)
    assert_foreseen(ballast, spec, roomy)
    job = ballast.train(merged(spec, {"resources": {"memory_per_rank": "60MiB"}}))
    assert job.causes() == ["OUT_OF_MEMORY", "COMPLETED"]
    assert layouts(job)[1] != layouts(job)[0]
    assert_same_training(job, roomy)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        (
            "llama",
            {
                "target_modules": ["q_proj", "down_proj"],
                "use_dora": True,
                "rank_pattern": {"q_proj": 2},
            },
        ),
        (
            "qwen3_moe",
            {
                "target_modules": ["embed_tokens", "v_proj"],
                "target_parameters": ["gate_up_proj", "experts.down_proj"],
                "trainable_token_indices": {"lm_head": [3, 50, 199]},
                "r": 2,
            },
        ),
    ],
    ids=["dora", "experts"],
)
def test_adapters_follow_peft_and_export(ballast, rows_spec, tmp_path, model_type, settings):
    base = save_tiny_model(tmp_path / "base", model_type)
    adapter = save_adapter(base, tmp_path / "adapter", **settings)
    job = ballast.train(
        rows_spec(
            base,
            ROWS,
            model={"adapter": adapter},
            training={"steps": 4},
            optimizer={"epsilon": 1e-4},
        )
    )
    assert job.show()["engine"] == "transformers"
    model = load_adapter(base, adapter, trainable=True)
    reference.assert_follows(job, reference.train(model, ROWS, 4, 4, eps=1e-4))
    exported = load_adapter(base, job.export())
    ours, theirs = (peft.get_peft_model_state_dict(each) for each in (exported, model))
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=0)
    loss = reference.batch_loss(model.eval(), ROWS).item()
    for result in (exported, load_tiny_model(job.export("--merge"))):
        assert reference.batch_loss(result, ROWS).item() == pytest.approx(loss, rel=1e-5)


def test_a_models_own_code_runs_only_if_trusted_and_where_commands_may(team, rows_spec, tmp_path):
    folder = reference.save_model(tmp_path / "m")
    (folder / "own.py").write_text(
        "import transformers\n"
        "class Own(transformers.LlamaForCausalLM):\n"
        "    def forward(self, **inputs):\n"
        "        output = super().forward(**inputs)\n"
        "        output.logits = output.logits * 9\n"
        "        return output\n"
    )
    reference.edit_config(folder, auto_map={"AutoModelForCausalLM": "own.Own"})
    spec = rows_spec(
        folder,
        ROWS,
        resources={"ranks": 1},
        training={"steps": 1},
        model={"lora": {"use_dora": True}},
    )
    team.env["HF_MODULES_CACHE"] = str(tmp_path / "modules")
    team.serve().join("closed")
    assert "Set model.trust_remote_code" in team.submit(spec).failure()
    job = team.submit(merged(spec, {"model": {"trust_remote_code": True}}))
    until(lambda: "allows commands" in job.show()["state_reason"], "the job to wait")
    team.join("open", flags=["--allow-commands"])
    model = reference.load_model(folder)
    model.lm_head.weight.data *= 9
    assert job.wait().column("loss") == [
        pytest.approx(reference.batch_loss(model, ROWS[:4]).item(), rel=1e-5)
    ]
    assert job.attempts("ranks")[0][0]["node"] == "open"
    assert (
        "--trust-remote-code" in team("export", job.id, tmp_path / "no", "--merge", status=2).stderr
    )
    whole = job.export("--merge", "--trust-remote-code")
    assert (whole / "own.py").exists()
    assert "auto_map" in json.loads((whole / "config.json").read_text())
    (folder / "own.py").write_text("# Edited.")
    job.resume("training.steps=2")
    assert f"has changed since the job was prepared: {folder}/own.py" in job.failure()


def test_a_routers_bias_is_not_rounded(ballast, rows_spec, tmp_path):
    folder = save_tiny_model(tmp_path / "m", "deepseek_v3", routed_scaling_factor=30.0)
    # In bf16 these are all 1024, and the tokens would choose for themselves.
    bias = torch.tensor([1024.0, 1024.0, 1026.0, 1026.0])
    reference.edit_weights(
        folder,
        lambda weights: [
            each.copy_(bias) for name, each in weights.items() if "correction" in name
        ],
    )
    job = ballast.train(
        rows_spec(folder, ROWS, model={"lora": {}}, training={"steps": 1, "precision": "bf16"})
    )
    expected = reference.batch_loss(load_tiny_model(folder), ROWS[:4]).item()
    assert job.column("loss") == [pytest.approx(expected, rel=3e-3)]
