"""Runs a module on weights of zero that take no memory, to see its wiring and what it keeps."""

import contextlib
import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from . import layers
from .binding import Binding
from .building import names_of
from .engine import Json, Parameter
from .mlps import find_mlps, tokens_in

_LENGTHS = (128, 256)
# For each block, the elements of each tensor.
_Sizes = dict[str, list[float]]


class _IdleEngine:
    def __init__(self, parameters: Sequence[Parameter], like: torch.Tensor) -> None:
        # A model may clamp its small weights in place.
        self._values = [
            like.new_zeros(each.shape if math.prod(each.shape) <= 4096 else ()).expand(each.shape)
            for each in parameters
        ]

    def value(self, index: int) -> torch.Tensor:
        return self._values[index]

    def multiply(self, out: torch.Tensor, *_: Any) -> None:
        out.zero_()

    def __getattr__(self, _name: str) -> Any:
        return lambda *_: None


class _EnoughError(Exception):
    pass


class Probe:
    def __init__(self, module: Any, dtype: torch.dtype, trains_all: bool) -> None:
        self._module, like = module, torch.empty(0, dtype=dtype)
        parameters = [
            Parameter(index, name, list(module.get_parameter(name).shape), 0, True, trains_all)
            for index, name in enumerate(names_of(module))
        ]
        engine: Any = _IdleEngine(parameters, like)
        self._binding = Binding(module, engine, parameters, ["", ""], like)
        self._element_bytes = like.element_size()
        self._weights = {engine.value(each.index).untyped_storage()._cdata for each in parameters}
        layers.take_over(self._binding, None)
        module.get_input_embeddings().register_forward_hook(
            lambda _layer, _ids, rows: rows.requires_grad_().clone()
        )

    def _run(self, length: int) -> Any:
        vocabulary = self._module.get_input_embeddings().weight.shape[0]
        ids = torch.full((1, length), vocabulary // 3)
        return self._module.train()(
            input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, return_dict=True
        )

    def trace(self, blocks: Sequence[str]) -> tuple[list[str], Any]:
        """The calls of those modules in order, and the model's output."""
        calls: list[str] = []
        with contextlib.ExitStack() as hooks, torch.no_grad(), self._binding.forward_pass():
            for name in blocks:
                block = self._module.get_submodule(name)
                hooks.enter_context(
                    block.register_forward_pre_hook(
                        partial(lambda name, *_: calls.append(name), name)
                    )
                )
            return calls, self._run(8)

    def measure(self, blocks: Sequence[str], longest: int) -> Json:
        """ModuleDescription's fields of what is saved. One block stands for all of its kind."""
        kinds: dict[Any, list[str]] = {}
        for name in blocks:
            shapes = tuple(
                (key, each.shape)
                for key, each in self._module.get_submodule(name).named_parameters()
            )
            kinds.setdefault(shapes, []).append(name)
        short, long = (
            max(1, length * min(longest, _LENGTHS[-1]) // _LENGTHS[-1]) for length in _LENGTHS
        )
        firsts = [names[0] for names in kinds.values()]

        def mean(saved: _Sizes, length: int) -> float:
            total = sum(len(names) * sum(saved[names[0]]) for names in kinds.values())
            return total / len(blocks) / length

        def widest(saved: _Sizes) -> float:
            return max(itertools.chain([0], *saved.values())) / long

        if_short = mean(self._saved(firsts, short)[0], short)
        saved, outside_mlps = self._saved(firsts, long)
        per_pair = max(0, mean(saved, long) - if_short) / (long - short)
        return {
            "saved_per_token": max(0, mean(saved, long) - per_pair * long),
            "saved_per_pair": per_pair,
            "widest_saved": widest(saved),
            "saved_in_mlps": mean(saved, long) - mean(outside_mlps, long),
            "widest_outside_mlps": widest(outside_mlps),
        }

    def _saved(self, blocks: Sequence[str], length: int) -> tuple[_Sizes, _Sizes]:
        """All that autograd keeps, and the part of that outside the MLPs."""
        sizes: _Sizes = {}
        outside_mlps: _Sizes = {}
        kept: dict[int, Any] = {}
        in_mlps: set[int] = set()
        before_mlp: set[int] = set()

        def pack(tensor: torch.Tensor) -> None:
            if (storage := tensor.untyped_storage())._cdata not in self._weights:
                kept[storage._cdata] = storage

        def enter_mlp(*_: Any) -> None:
            before_mlp.update(kept)

        def leave_mlp(mlp: Any, args: Any, kwargs: Any, _result: Any) -> None:
            if tokens_in(mlp, (args, kwargs)) is not None:
                in_mlps.update(kept.keys() - before_mlp)

        def enter(*_: Any) -> None:
            for each in (kept, in_mlps, before_mlp):
                each.clear()

        def leave(name: str, *_: Any) -> None:
            elements = {key: each.nbytes() / self._element_bytes for key, each in kept.items()}
            sizes[name] = list(elements.values())
            outside_mlps[name] = [size for key, size in elements.items() if key not in in_mlps]
            if len(sizes) == len(blocks):
                raise _EnoughError

        with contextlib.ExitStack() as stack, contextlib.suppress(_EnoughError):
            for name in blocks:
                block = self._module.get_submodule(name)
                stack.enter_context(block.register_forward_pre_hook(enter))
                for mlp in find_mlps(block):
                    stack.enter_context(mlp.register_forward_pre_hook(enter_mlp))
                    stack.enter_context(mlp.register_forward_hook(leave_mlp, with_kwargs=True))
                stack.enter_context(block.register_forward_hook(partial(leave, name)))
            stack.enter_context(self._binding.forward_pass())
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, lambda _: None))
            self._run(length)
        return sizes, outside_mlps
