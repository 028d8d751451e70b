"""QLoRA by transformers, bitsandbytes and PEFT, in a process that alone has bitsandbytes."""

import json
import os
import subprocess
import sys
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from bench._service import Record


@dataclass(frozen=True)
class Task:
    """In `out` go result.json; and if it `saves`, base/ and dequantized.safetensors."""

    base: str
    adapter: str
    out: str
    rows: list[Record]
    batch_size: int
    steps: int
    learning_rate: float = 1e-3
    validation: list[Record] = field(default_factory=list)
    dtype: str = "float32"
    threads: int = 1
    # For BitsAndBytesConfig, over NF4 with double quantisation.
    settings: Record = field(default_factory=dict)
    saves: bool = False


def run(tasks: list[Task]) -> list[Record]:
    """For each: `history`, as _reference.train's; `seconds` at each step's start; `validation`."""
    paths = [os.environ["BITSANDBYTES_FOLDER"], str(Path(__file__).parents[1])]
    subprocess.run(
        [sys.executable, "-m", __name__],
        input=json.dumps([asdict(task) for task in tasks]),
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        stdout=sys.stderr.fileno(),
        text=True,
        check=True,
    )
    return [json.loads(Path(task.out, "result.json").read_text()) for task in tasks]


def _save(model: Any, out: Path) -> None:
    from bitsandbytes.functional import dequantize_4bit
    from safetensors.torch import save_file

    model.save_pretrained(out / "base")
    matrices = {
        name: dequantize_4bit(each.data, each.quant_state).contiguous()
        for name, each in model.named_parameters()
        if hasattr(each, "quant_state")
    }
    save_file(matrices, out / "dequantized.safetensors")


def _do(task: Task) -> None:
    import peft
    import torch
    import transformers

    from bench import _reference

    out, dtype = Path(task.out), getattr(torch, task.dtype)
    out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(task.threads)
    settings = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True} | task.settings
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_compute_dtype=dtype, **settings
    )
    base = transformers.AutoModelForCausalLM.from_pretrained(
        task.base, dtype=dtype, quantization_config=config, device_map="cpu"
    )
    if task.saves:
        _save(base, out)
    model = peft.PeftModel.from_pretrained(base, task.adapter, is_trainable=True)
    seconds = []

    def timed_loss(model: Any, rows: list[Record]) -> Any:
        seconds.append(time.monotonic())
        return _reference.batch_loss(model, rows)

    history = _reference.train(
        model, task.rows, task.batch_size, task.steps, task.learning_rate, loss=timed_loss
    )
    seconds.append(time.monotonic())
    # Still in training mode: in the other, some CPUs repack the weights and round their scales.
    with torch.no_grad():
        losses = [_reference.batch_loss(model, [row]).item() for row in task.validation]
    counts = [sum(label != -100 for label in row["labels"][1:]) for row in task.validation]
    validation = sum(a * b for a, b in zip(losses, counts, strict=True)) / max(1, sum(counts))
    result = {"history": history, "seconds": seconds, "validation": validation}
    (out / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    for each in json.load(sys.stdin):
        _do(Task(**each))
