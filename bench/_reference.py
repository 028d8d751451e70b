"""Tiny models saved by transformers, and plain PyTorch training on the CPU to compare with."""

import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers

from bench._service import Record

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

# Each step's loss and gradient norm.
History = list[tuple[float, float]]


def save_model(
    folder: Path,
    model_type: str = "llama",
    dtype: Any = torch.float32,
    shard_size: str = "1GB",
    **settings: Any,
) -> Path:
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


def load_model(folder: Path) -> Any:
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def random_rows(lengths: Iterable[int], seed: int = 0, masked: bool = False) -> list[Record]:
    """Tokens 0 to 199, which leaves the rest for rows that a test wants to be odd."""
    rng = random.Random(seed)
    rows = [{"input_ids": [rng.randrange(200) for _ in range(n)]} for n in lengths]
    for row in rows if masked else ():
        prompt = rng.randrange(len(row["input_ids"]))
        row["labels"] = [-100] * prompt + row["input_ids"][prompt:]
    return rows


def padded_batch(rows: list[Record]) -> Record:
    width = max(len(row["input_ids"]) for row in rows)

    def padded(lists: list[list[int]], filler: int) -> Any:
        return torch.tensor([values + [filler] * (width - len(values)) for values in lists])

    return {
        "input_ids": padded([row["input_ids"] for row in rows], 0),
        "attention_mask": padded([[1] * len(row["input_ids"]) for row in rows], 0),
        "labels": padded([row.get("labels") or row["input_ids"] for row in rows], -100),
    }


def batch_loss(model: Any, rows: list[Record]) -> Any:
    return model(**padded_batch(rows), use_cache=False).loss


def train(
    model: Any,
    rows: list[Record],
    batch_size: int,
    steps: int,
    learning_rate: float = 1e-3,
    weight_decay: float = 0.0,
    **options: Any,
) -> History:
    """Trains on the rows in order."""
    max_norm = options.pop("max_grad_norm", 1) or float("inf")
    loss_of = options.pop("loss", batch_loss)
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
        loss = loss_of(model, batches[step % len(batches)])
        loss.backward()
        history.append((loss.item(), torch.nn.utils.clip_grad_norm_(trained, max_norm).item()))
        optimizer.step()
        optimizer.zero_grad()
    return history
