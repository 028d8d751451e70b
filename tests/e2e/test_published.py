"""Published models and data, and the examples that use them."""

import json

import peft
import pytest
import torch
import transformers

from tests.e2e import reference
from tests.e2e.service import ROOT, shared_file

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "distilbert/distilgpt2"


def generate(model, folder, prompt):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(prompt, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=6, do_sample=False)
    return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :])


def run_example(ballast, name, *settings):
    common = ["resources.device=cpu", "training.precision=fp32", "data.shuffle=false"]
    flags = [f"--set={setting}" for setting in [*common, *settings]]
    return ballast.job_in(ballast("run", ROOT / "examples" / name, *flags).stdout)


def test_smollm2_gives_transformers_loss_on_chats_and_its_exports_generate(ballast):
    job = run_example(
        ballast,
        "smollm2-lora.yaml",
        "training.epochs=null",
        "training.steps=2",
        "training.batch_size=2",
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    rows = []
    for line in (ROOT / "examples/data/ballast-chat.jsonl").read_text().splitlines()[:2]:
        turns = json.loads(line)["messages"]
        prompt = tokenizer.apply_chat_template(
            turns[:1], add_generation_prompt=True, tokenize=False
        )
        reply = tokenizer.encode(turns[1]["content"] + "<|im_end|>")
        ids = tokenizer.encode(prompt)
        rows.append({"input_ids": ids + reply, "labels": [-100] * len(ids) + reply})
    base = reference.load_model(SMOL)
    with torch.no_grad():
        base_loss = reference.batch_loss(base, rows).item()
    assert job.column("loss")[0] == pytest.approx(base_loss, rel=1e-4)
    assert len(job.show()["model_revision"]) == 40

    adapter, whole = job.export(), job.export("--merge")
    assert (
        transformers.AutoTokenizer.from_pretrained(whole).chat_template == tokenizer.chat_template
    )
    adapted = peft.PeftModel.from_pretrained(base, adapter)
    merged = reference.load_model(whole)
    with torch.no_grad():
        losses = [reference.batch_loss(model, rows).item() for model in (adapted, merged)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    assert losses[0] < base_loss - 0.01
    assert generate(adapted, adapter, prompt) == generate(merged, whole, prompt) != ""
    (whole / "model.safetensors").unlink()


def test_distilgpt2_gives_transformers_loss_on_text_and_its_export_generates(ballast, tmp_path):
    text = tmp_path / "play.txt"
    text.write_text(shared_file("tinyshakespeare.txt").read_text()[:600])
    job = run_example(
        ballast,
        "distilgpt2.yaml",
        f"data.train={ROOT / 'README.md'}",
        f"data.validation={text}",
        "data.validation_fraction=null",
        "training.steps=1",  # Its warm-up makes step 1's rate 0, so the weights stay the hub's.
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2)
    ids = [*tokenizer.encode(text.read_text()), tokenizer.eos_token_id]
    rows = [{"input_ids": ids[:128]}, {"input_ids": ids[128:]}]
    base = reference.load_model(GPT2)
    with torch.no_grad():
        loss = reference.batch_loss(base, rows).item()
    assert job.steps()[0]["validation_loss"] == pytest.approx(loss, rel=1e-4)
    folder = job.export("--best")
    prompt = "The capital of France"
    assert generate(reference.load_model(folder), folder, prompt) == generate(base, GPT2, prompt)
    (folder / "model.safetensors").unlink()
    job.discard_files()


@pytest.mark.parametrize(
    ("name", "columns", "rows"),
    [
        ("tinyshakespeare.txt", None, None),
        ("gsm8k_test.jsonl", {"prompt": "question", "completion": "answer"}, 1319),
        ("alpaca_identity.json", None, 91),
        ("openai_toy_chat.jsonl", None, 5),
        ("sharegpt_dummy_conversation.json", None, 500),
    ],
)
def test_public_data_prepares_and_trains(ballast, tmp_path, name, columns, rows):
    config = transformers.LlamaConfig(**reference.SHAPE | {"vocab_size": 49152, "hidden_size": 16})
    config.save_pretrained(tmp_path)
    spec = {
        "resources": {"device": "cpu"},
        "model": {"path": tmp_path, "init": "random"},
        "data": {
            "train": shared_file(name),
            "tokenizer": SMOL,
            "columns": columns,
            "sequence_length": 256,
        },
        "training": {"steps": 8, "batch_size": 2, "precision": "fp32"},
        "optimizer": {"learning_rate": 3e-2},
    }
    prepared = ballast.check(spec)["train"]
    assert rows in (None, int(prepared["rows"]) + int(prepared["rows_without_targets"]))
    job = ballast.train(spec)
    assert job.column("loss")[-1] < job.column("loss")[0] - 0.3
    assert any("truncated" in w for w in job.events("WARNING")) == (
        prepared["truncated_rows"] != "0"
    )


def test_check_sizes_qwen3_8b_for_four_gpus_from_its_config_alone(ballast):
    (result,) = ballast.records(
        "check",
        ROOT / "examples/qwen3-8b.yaml",
        f"--set=model.path={ROOT / 'examples/qwen3-8b'}",
        "--set=data.tokenizer=bytes",
    )
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(ROOT / "examples/qwen3-8b")
        parameters = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    assert int(result["parameters"]) == parameters
    assert result["train"]["longest_row"] == 8192
    assert result["spec"]["training"]["sharding"] == "optimizer"
    assert parameters * 10 / 4 < int(result["memory_per_rank_bytes"]) < 72 << 30
    assert int(result["snapshot_bytes"]) == pytest.approx(2 * 6 * parameters, rel=0.01)
    has_no_room = int(result["snapshot_bytes"]) > int(result["snapshot_budget_bytes"])
    assert result["warnings"][has_no_room:] == [
        "The model's weights are not here, so only its config was checked.",
        "It needs 4 ranks, and there are only 0 GPUs, so it would wait for more nodes.",
    ]
