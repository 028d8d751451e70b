"""A Trainer that knows nothing of Ballast. Attempt 1 is killed after the step in argv[1]."""

import os
import signal
import sys

import torch
import transformers


class Model(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(torch.dropout(x, 0.1, True)).square().mean()}


class Killer(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if os.environ["BALLAST_ATTEMPT"] == "1" and state.global_step == int(sys.argv[1]):
            os.kill(os.getpid(), signal.SIGKILL)


def train(output, **settings):
    transformers.set_seed(0)
    settings["learning_rate"] = float(os.environ.get("RATE", "5e-5"))
    arguments = transformers.TrainingArguments(
        output, max_steps=40, save_steps=5, save_total_limit=2, use_cpu=True, **settings
    )
    rows = [{"x": row} for row in torch.randn(40, 4)]
    trainer = transformers.Trainer(Model(4, 2), arguments, train_dataset=rows, callbacks=[Killer])
    trainer.train()
    print(output, weights := trainer.model.weight.tolist())
    if "AGAIN" in os.environ:
        trainer.train()
        print(output, "stood still" if trainer.model.weight.tolist() == weights else "trained on")


for name in sys.argv[2:]:
    train(name, save_only_model=name == "weights_only")
