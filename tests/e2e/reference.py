"""Tiny models saved by transformers, and plain PyTorch training to compare with."""

import json
import random

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

torch.set_num_threads(1)

SHAPE = {
    "vocab_size": 256,
    "hidden_size": 48,
    "intermediate_size": 88,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}


def save_model(folder, model_type="llama", dtype=torch.float32, shard_size="1GB", **settings):
    shape = {} if model_type == "gpt2" else SHAPE
    config = transformers.AutoConfig.for_model(model_type, **(shape | settings))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    # Biases of 0 and norm weights of 1 would hide their being left out.
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return folder


def load_model(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def edit_weights(folder, edit, name="model.safetensors"):
    tensors = {key: value.clone() for key, value in load_file(folder / name).items()}
    edit(tensors)
    save_file(tensors, folder / name, {"format": "pt"})


def edit_config(folder, drop=(), name="config.json", **settings):
    config = json.loads((folder / name).read_text()) | settings
    (folder / name).write_text(json.dumps({k: v for k, v in config.items() if k not in drop}))


def random_rows(lengths, seed=0, masked=False):
    """Tokens 0 to 199, which leaves the rest for rows that a test wants to be odd."""
    rng = random.Random(seed)
    rows = [{"input_ids": [rng.randrange(200) for _ in range(n)]} for n in lengths]
    for row in rows if masked else ():
        prompt = rng.randrange(len(row["input_ids"]))
        row["labels"] = [-100] * prompt + row["input_ids"][prompt:]
    return rows


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def batch_loss(model, rows):
    width = max(len(row["input_ids"]) for row in rows)

    def padded(lists, filler):
        return torch.tensor([values + [filler] * (width - len(values)) for values in lists])

    return model(
        input_ids=padded([row["input_ids"] for row in rows], 0),
        attention_mask=padded([[1] * len(row["input_ids"]) for row in rows], 0),
        labels=padded([row.get("labels", row["input_ids"]) for row in rows], -100),
    ).loss


def train(model, rows, batch_size, steps, learning_rate=1e-3, weight_decay=0.0, **options):
    """Trains on the rows in order, and returns each step's loss and gradient norm."""
    max_norm = options.pop("max_grad_norm", 1) or float("inf")
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": weight_decay},
        {"params": [p for p in trained if p.ndim == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=learning_rate, **options)
    batches = [rows[i : i + batch_size] for i in range(0, len(rows), batch_size)]
    history = []
    model.train()
    for step in range(steps):
        loss = batch_loss(model, batches[step % len(batches)])
        loss.backward()
        history.append((loss.item(), torch.nn.utils.clip_grad_norm_(trained, max_norm).item()))
        optimizer.step()
        optimizer.zero_grad()
    return history


def assert_follows(job, history, tolerance=1e-4):
    losses, norms = zip(*history, strict=True)
    assert job.column("loss") == pytest.approx(losses, rel=tolerance)
    assert job.column("grad_norm") == pytest.approx(norms, rel=tolerance)


def assert_same_weights(model, expected):
    # Adam turns rounding noise in a gradient near 0 into a whole step, so a few may stray.
    ours, theirs = model.state_dict(), expected.state_dict()
    assert ours.keys() == theirs.keys()
    errors = torch.cat([(ours[name] - theirs[name]).abs().flatten() for name in ours])
    assert (errors > 1e-5).float().mean() < 0.005
