"""Runs MLPs on a chunk of the tokens at a time, so that a long row's inner values never exist."""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from .binding import Binding


def find_mlps(module: Any) -> Iterator[Any]:
    """Those that take each token by itself: linear layers and activations, or fused experts."""
    for part in module.modules():
        name, is_fused = type(part).__name__.upper(), bool(list(part.parameters(recurse=False)))
        if name.endswith("EXPERTS" if is_fused else "MLP") and all(
            isinstance(child, torch.nn.Linear | Conv1D) or not list(child.parameters())
            for child in part.children()
        ):
            yield part


def tokens_in(mlp: Any, arguments: Any) -> torch.Size | None:
    """The leading dimensions that its tensors share; None if it cannot be run in chunks."""
    tensors = [each for each in tree_leaves(arguments) if isinstance(each, torch.Tensor)]
    shapes = {each.shape[:-1] for each in tensors}
    # Experts that are given no routes take their tokens grouped by expert.
    is_grouped = len(tensors) < 3 and type(mlp).__name__.endswith("Experts")
    return shapes.pop() if len(shapes) == 1 and not is_grouped else None


class Mlps:
    def __init__(self, binding: Binding) -> None:
        self._binding = binding
        #: As in PassSettings.
        self.chunk = sys.maxsize
        for mlp in find_mlps(binding.module):
            mlp.forward = partial(self._run, mlp, mlp.forward)

    def _run(self, mlp: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        binding, unit, size = self._binding, self._binding.unit, self.chunk
        tokens = tokens_in(mlp, (args, kwargs)) if size < sys.maxsize else None
        if tokens is None or tokens.numel() <= size or unit in (0, binding.head):
            return forward(*args, **kwargs)

        def run(part: int, *tensors: torch.Tensor) -> Any:
            if not binding.is_within(unit):
                # What this saves is no part of the chunk that is being run again.
                with saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
                    binding.enter(unit)
            binding.engine.seed_dropout(unit, part)
            given = iter(tensors)
            some_args, some_kwargs = tree_map_only(torch.Tensor, lambda _: next(given), template)
            return forward(*some_args, **some_kwargs)

        # With as many dimensions as the model gave them.
        chunks = [
            each.reshape(*[1] * (len(tokens) - 1), -1, each.shape[-1]).split(size, -2)
            for each in tree_leaves((args, kwargs))
            if isinstance(each, torch.Tensor)
        ]
        # It must not keep the tensors alive.
        template = tree_map_only(torch.Tensor, lambda _: torch.empty(0), (args, kwargs))
        # Without gradients it only calls `run`.
        again = partial(checkpoint, run, use_reentrant=False, preserve_rng_state=False)
        results = [again(part, *some) for part, some in enumerate(zip(*chunks, strict=True), 1)]
        return torch.cat(results, -2).view(*tokens, -1)
