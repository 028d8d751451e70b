"""Trains a small language model on the bytes of a text, sharded by FSDP2, with ballast.train.

ballast run examples/scripts/fsdp2.yaml
torchrun --standalone --nproc-per-node 2 examples/scripts/fsdp2.py    # without Ballast
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from ballast.train import Run


class Model(nn.Module):
    def __init__(self, width: int, length: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, width)
        self.places = nn.Embedding(length, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 2 * width, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256, bias=False))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        length = tokens.shape[1]
        x = self.tokens(tokens) + self.places(torch.arange(length, device=tokens.device))
        mask = torch.ones(length, length, dtype=torch.bool, device=x.device).triu(1)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(x)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[2] / "docs/data.md")
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--length", type=int, default=32)
    options = parser.parse_args()

    run = Run(steps=200, batch_size=8, precision="fp16", seed=0)
    dist.init_process_group("nccl" if run.device.type == "cuda" else "gloo")

    text = torch.tensor(list(options.text.read_bytes()))
    rows = text.unfold(0, options.length + 1, options.length)
    validation, train = rows[:2], rows[2:]

    model = Model(options.width, options.length)
    mesh = init_device_mesh(run.device.type, (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(param_dtype=run.dtype, reduce_dtype=torch.float32)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, run.planned_steps(train))

    def loss(some_rows: torch.Tensor) -> torch.Tensor:
        some_rows = some_rows.to(run.device)
        logits = model(some_rows[:, :-1]).float()
        return nn.functional.cross_entropy(logits.flatten(0, 1), some_rows[:, 1:].flatten())

    run.restore(model, optimizer, schedule)
    for batch in run.batches(train):
        step = run.step(batch, loss, targets=lambda some: some[:, 1:].numel(), max_grad_norm=1.0)
        if step and step.number % 20 == 0:
            validation_loss = run.evaluate(lambda: loss(validation))
            if run.rank == 0:
                print(f"step {step.number}: loss {step.loss:.3f}, validation {validation_loss:.3f}")

    weights = {name: weight.full_tensor() for name, weight in model.state_dict().items()}
    if run.rank == 0:
        torch.save(weights, run.folder / "model.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
