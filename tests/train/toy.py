"""A small model, trained by the helper or by plain PyTorch."""

import logging.handlers
import signal
import warnings
from dataclasses import dataclass, field

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from ballast.train import Run
from tests.train.ranks import die

LAYOUTS = ["plain", "ddp", "fsdp2"]
KILLED = -signal.SIGKILL
# Of losses, norms and the distance that the weights move, against fp32.
TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2, "bf16": 8e-2}


class Model(nn.Module):
    def __init__(self, dropout=0.0, lora=False, gain=1.0, outlier=None, stored=torch.float32):
        """`gain` magnifies one activation, and `outlier` is the value of one weight."""
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(6, 15), nn.Linear(15, 5)
        self.dropout, self.gain = nn.Dropout(dropout), gain
        with torch.no_grad():
            self.first.weight *= gain
            if outlier:
                self.first.weight[0, 0] = outlier
        self.requires_grad_(not lora)
        self.adapter = nn.Sequential(nn.Linear(6, 2), nn.Linear(2, 15)) if lora else None
        self.to(stored)

    def forward(self, x):
        hidden = self.first(x) / self.gain
        if self.adapter:
            hidden = hidden + self.adapter(x)
        # Unlike tanh, it does not hide an infinity.
        return self.last(self.dropout(nn.functional.softsign(hidden)))


def dataset(rows, sparse=False):
    """Each row has 3 targets; if `sparse`, only rows 0, 1 and 9 have any."""
    generator = torch.Generator().manual_seed(1)
    x, y = torch.randn(rows, 3, 6, generator=generator), torch.ones(rows, 3)
    if sparse:
        y[2:9] = y[10:] = y[1, 1:] = 0
    labels = torch.randint(5, (rows, 3), generator=generator)
    return [{"x": x[row], "labels": labels[row], "mask": y[row]} for row in range(rows)]


def loss_of(model, inputs):
    # Popped, as many scripts do, so a replay needs the inputs afresh.
    labels, mask = inputs.pop("labels"), inputs["mask"]
    logits = model(inputs["x"]).float().transpose(1, 2)
    return (nn.functional.cross_entropy(logits, labels, reduction="none") * mask).sum() / mask.sum()


def optimizer_for(model, rate=0.01, betas=(0.9, 0.99)):
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    # A large epsilon keeps Adam from turning rounding noise into whole steps.
    optimizer = torch.optim.AdamW(trained, rate, betas, eps=1e-2)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def laid_out(model, layout, dtype):
    if layout == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if layout == "fsdp2":
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
        for module in (model.first, model):
            fully_shard(module, mesh=mesh, mp_policy=policy)
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
    return model


def flat(model):
    whole = (w.full_tensor() if isinstance(w, DTensor) else w for w in model.parameters())
    return torch.cat([weight.detach().float().flatten() for weight in whole])


@dataclass
class Result:
    steps: list = field(default_factory=list)
    # For each batch: the epoch, and this rank's rows.
    epochs: list = field(default_factory=list)
    rows: list = field(default_factory=list)
    weights: torch.Tensor = None
    told: list = field(default_factory=list)


def train(folder, layout="plain", data=None, model=None, adam=None, die_at=None, **settings):
    """A script. It is killed as step `die_at` is about to begin."""
    logging.getLogger("ballast").handlers = [log := logging.handlers.BufferingHandler(10**6)]
    run = Run(folder=folder, seed=0, **settings)
    network = laid_out(Model(**model or {}), layout, run.dtype)
    run.restore(network, *optimizer_for(network, **adam or {}))
    result = Result()
    for batch in run.batches(data or dataset(12)):
        if run.steps_done + 1 == die_at:
            die()
        result.epochs.append(batch.epoch)
        result.rows.append([row for some in batch.rows for row in some])
        step = run.step(
            batch,
            lambda inputs: loss_of(network, inputs),
            targets=lambda inputs: inputs["mask"].sum(),
            max_grad_norm=0.5,
        )
        result.steps.append(step)
    result.weights = flat(network)
    result.told = [record.getMessage() for record in log.buffer]
    return result


def batches_of(*ranks):
    """Each batch's rows, over all ranks."""
    return [
        [r for some in each for r in some] for each in zip(*(r.rows for r in ranks), strict=True)
    ]


def assert_follows_pytorch(ranks, data=None, model=None, precision="fp32"):
    """As if one process had taken each batch whole, in fp32, with one update for each."""
    network, data = Model(**model or {}).float(), data or dataset(12)
    optimizer, schedule = optimizer_for(network)
    start, history = flat(network), []
    for rows in batches_of(*ranks):
        loss = loss_of(network, torch.utils.data.default_collate([data[row] for row in rows]))
        loss.backward()
        norm = nn.utils.clip_grad_norm_(network.parameters(), 0.5)
        history += [len(history) // 4 + 1, loss.item(), norm.item(), schedule.get_last_lr()[0]]
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    tolerance, end = TOLERANCES[precision], flat(network)
    for rank in ranks:
        ours = [n for s in rank.steps for n in (s.number, s.loss, s.grad_norm, s.learning_rate)]
        assert ours == pytest.approx(history, rel=tolerance)
        assert (rank.weights - end).norm() < tolerance * (end - start).norm()
        assert torch.equal(rank.weights, ranks[0].weights)
