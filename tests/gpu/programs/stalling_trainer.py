"""A Trainer whose first attempt stalls after the step `stall`; without one, a plain Trainer."""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import transformers

from ballast.train.callback import BallastCallback

settings = json.loads(sys.argv[1])
stall = settings.pop("stall", None)
folder = Path(os.environ["BALLAST_LASTING_FOLDER"])


class Stall(transformers.TrainerCallback):
    def on_optimizer_step(self, args, state, control, **_):
        # The Trainer's own step counts the batches that overflowed too.
        if (os.environ["BALLAST_ATTEMPT"], callback._loop.totals.step) == ("1", stall):
            (folder / f"stalled-{stall}").touch()
            signal.pause()


transformers.set_seed(0)
# Each rank's share of the embedding is large enough to be copied beside a step.
shape = {"vocab_size": 16384, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
config = transformers.LlamaConfig(**shape, num_attention_heads=4, attention_dropout=0.1)
model = transformers.LlamaForCausalLM(config)
arguments = transformers.TrainingArguments(
    folder, max_steps=10, per_device_train_batch_size=2, learning_rate=1e-2, **settings
)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(999, (16, 8))]
trainer = transformers.Trainer(model, arguments, train_dataset=rows)
if trainer.accelerator.scaler:
    trainer.accelerator.scaler.set_growth_interval(2)
if stall:
    trainer.add_callback(Stall)
    callback = BallastCallback.attach(trainer)
trainer.train()
trainer.save_model(folder / "model")
