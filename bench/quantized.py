"""LoRA on a real model's 4-bit base: beside its 16-bit one, and beside PEFT with bitsandbytes."""

import argparse
import os
import tempfile
from pathlib import Path

import peft
import torch
import transformers

from bench import _qlora_peer
from bench._rows import read_pairs, write_rows
from bench._service import Record, Service
from bench._tables import machine, print_table, say

_DTYPES = {"fp32": "float32", "bf16": "bfloat16"}
_BATCH = 4
_LEARNING_RATE = 5e-4


def _tokenize(model: str, file: Path) -> list[Record]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    rows = []
    for pair in read_pairs(file):
        prompt, answer = (tokenizer.encode(text.decode() + "\n") for text in pair)
        rows.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    return rows


def _save_adapter(model: str, folder: Path) -> None:
    """So that every side starts from the same one."""
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=16, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    base = transformers.AutoModelForCausalLM.from_pretrained(model)
    peft.get_peft_model(base, config).save_pretrained(str(folder))


def main() -> None:
    parser = argparse.ArgumentParser("./dev bench quantized", description=__doc__)
    parser.add_argument("--rows", type=Path, required=True, help="JSON lines, such as GSM8K's")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--precision", choices=list(_DTYPES), default="bf16")
    parser.add_argument("--steps", type=int, default=16)
    options = parser.parse_args()
    rows, threads = _tokenize(options.model, options.rows), len(os.sched_getaffinity(0))
    train, validation = rows[: _BATCH * options.steps], rows[-32:]
    if options.steps < 2 or len(train) + len(validation) > len(rows):
        parser.error(f"--steps must be from 2 to {(len(rows) - len(validation)) // _BATCH}")
    # The first step warms up.
    tokens = sum(len(row["input_ids"]) for row in train[_BATCH:])
    sides: dict[str, tuple[list[float], float, float]] = {}
    with tempfile.TemporaryDirectory() as scratch, Service(folder := Path(scratch)) as service:
        _save_adapter(options.model, folder / "adapter")
        spec = {
            "resources": {"ranks": 1, "device": "cpu", "threads_per_rank": threads},
            "model": {"path": options.model, "adapter": folder / "adapter"},
            "data": {
                "train": write_rows(folder / "train.jsonl", train),
                "validation": write_rows(folder / "validation.jsonl", validation),
                "shuffle": False,
            },
            "training": {
                "steps": options.steps,
                "batch_size": _BATCH,
                "precision": options.precision,
            },
            "optimizer": {"learning_rate": _LEARNING_RATE},
        }
        for name, quantize in {
            "Ballast, 16-bit base": "none",
            "Ballast, 4-bit base": "nf4",
        }.items():
            say(name)
            service.call("wait", job := service.submit(spec, {"model.quantize": quantize}))
            steps = service.records("steps", job)
            seconds = sum(row["seconds"] for row in steps[1:])
            sides[name] = [row["loss"] for row in steps], steps[-1]["validation_loss"], seconds
        say(name := "PEFT with bitsandbytes")
        task = _qlora_peer.Task(
            options.model,
            str(folder / "adapter"),
            str(folder / "peer"),
            train,
            _BATCH,
            options.steps,
            _LEARNING_RATE,
            validation,
            _DTYPES[options.precision],
            threads,
        )
        [peer] = _qlora_peer.run([task])
        seconds = peer["seconds"][-1] - peer["seconds"][1]
        sides[name] = [loss for loss, _ in peer["history"]], peer["validation"], seconds
    print(f"{options.model}, {options.steps} steps in {options.precision}, on {machine()}\n")
    print_table(
        ["Side", "First loss", "Last loss", "Validation loss", "Tokens a second", "Over PEFT's"],
        [
            [
                name,
                *(f"{loss:.4f}" for loss in (losses[0], losses[-1], held_out)),
                f"{tokens / took:.0f}",
                f"{seconds / took:.2f}",
            ]
            for name, (losses, held_out, took) in sides.items()
        ],
    )


if __name__ == "__main__":
    main()
