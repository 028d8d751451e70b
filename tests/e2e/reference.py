"""Tiny models and plain PyTorch training, shared with `./dev bench gpu`, and checks on them."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from bench._reference import SHAPE as SHAPE
from bench._reference import batch_loss as batch_loss
from bench._reference import load_model as load_model
from bench._reference import random_rows as random_rows
from bench._reference import save_model as save_model
from bench._reference import train as train
from bench._rows import write_rows as write_rows


def edit_weights(folder, edit, name="model.safetensors"):
    tensors = {key: value.clone() for key, value in load_file(folder / name).items()}
    edit(tensors)
    save_file(tensors, folder / name, {"format": "pt"})


def edit_config(folder, drop=(), name="config.json", **settings):
    config = json.loads((folder / name).read_text()) | settings
    (folder / name).write_text(json.dumps({k: v for k, v in config.items() if k not in drop}))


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
