"""Runs MLPs on a chunk of the tokens at a time, so that a long row's inner values never exist."""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from .binding import Binding


def find_mlps(module: Any) -> Iterator[Any]:
    """Those with only linear layers and activations, which take each token by itself."""
    for part in module.modules():
        if (
            type(part).__name__.upper().endswith("MLP")
            and not list(part.parameters(recurse=False))
            and all(
                isinstance(child, torch.nn.Linear | Conv1D) or not list(child.parameters())
                for child in part.children()
            )
        ):
            yield part


class Mlps:
    def __init__(self, binding: Binding) -> None:
        self._binding = binding
        #: As in PassSettings.
        self.chunk = sys.maxsize
        for mlp in find_mlps(binding.module):
            mlp.forward = partial(self._run, mlp.forward)

    def _run(self, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        binding, unit = self._binding, self._binding.unit
        x = args[0] if len(args) == 1 and not kwargs else None
        if not isinstance(x, torch.Tensor) or x.shape[:-1].numel() <= self.chunk or unit == 0:
            return forward(*args, **kwargs)

        def run(rows: torch.Tensor, part: int) -> Any:
            if not binding.is_within(unit):
                binding.enter(unit)
            binding.engine.seed_dropout(unit, part)
            return forward(rows)

        # Without gradients it only calls `run`.
        again = partial(checkpoint, run, use_reentrant=False, preserve_rng_state=False)
        # With as many dimensions as the model gave it.
        rows = x.reshape(*[1] * (x.dim() - 2), -1, x.shape[-1])
        chunks = enumerate(rows.split(self.chunk, -2), start=1)
        return torch.cat([again(some, part) for part, some in chunks], -2).view(*x.shape[:-1], -1)
