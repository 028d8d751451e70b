"""Trains a small Llama on the bytes of a text with transformers' Trainer. One line is Ballast's.

ballast run examples/scripts/trainer.yaml
python examples/scripts/trainer.py    # without Ballast
"""

import argparse
import os
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

from ballast.train.callback import BallastCallback


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[2] / "docs/data.md")
    parser.add_argument("--output", default=os.environ.get("BALLAST_LASTING_FOLDER", "output"))
    options = parser.parse_args()

    text = torch.tensor(list(options.text.read_bytes()))
    rows = [{"input_ids": row, "labels": row} for row in text.unfold(0, 64, 64)]

    set_seed(0)
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        attention_dropout=0.1,
    )
    arguments = TrainingArguments(
        output_dir=options.output,
        max_steps=200,
        per_device_train_batch_size=4,
        learning_rate=3e-3,
        eval_strategy="steps",
        eval_steps=20,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=not torch.cuda.is_available(),
    )
    trainer = Trainer(
        LlamaForCausalLM(config), arguments, train_dataset=rows[4:], eval_dataset=rows[:4]
    )
    BallastCallback.attach(trainer)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
