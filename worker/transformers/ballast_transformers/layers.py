"""Linear layers and embeddings that write their gradients straight into the engine's buffers.

Autograd would first make each as a new tensor in the compute type.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from .binding import Binding
from .engine import Parameter


class _Matmul(torch.autograd.Function):  # type: ignore[misc]
    """x times a weight that is stored as [out, in], unless it is `transposed`."""

    @staticmethod
    def forward(
        context: Any, x: torch.Tensor, weight: torch.Tensor, facts: tuple[Binding, Parameter, bool]
    ) -> torch.Tensor:
        binding, parameter, transposed = context.facts = facts
        context.unit, context.shape = binding.unit, x.shape
        matrix = weight if transposed else weight.t()
        rows = x.contiguous().view(-1, x.shape[-1])
        result = x.new_empty((*x.shape[:-1], matrix.shape[1]))
        binding.engine.multiply(result.view(-1, matrix.shape[1]), rows, matrix, False)
        if parameter.trainable:
            context.save_for_backward(rows)
        return result

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, None, None]:
        binding, parameter, transposed = context.facts
        binding.reach(context.unit)
        rows = gradient.contiguous().view(-1, gradient.shape[-1])
        if parameter.trainable:
            (x,) = context.saved_tensors
            out, adds = binding.engine.gradient(parameter.index)
            binding.engine.multiply(out.t() if transposed else out, rows.t(), x, adds)
        if not context.needs_input_grad[0]:
            return None, None, None
        matrix = binding.value(parameter).t() if transposed else binding.value(parameter)
        of_x = rows.new_empty(context.shape)
        binding.engine.multiply(of_x.view(-1, matrix.shape[1]), rows, matrix, False)
        return of_x, None, None


def matmul(
    binding: Binding, x: torch.Tensor, weight: torch.Tensor, transposed: bool = False
) -> torch.Tensor:
    parameter = binding.parameter_of(weight)
    if parameter is None or x.dtype != weight.dtype or x.numel() == 0:
        return x @ (weight if transposed else weight.t())
    return _Matmul.apply(x, weight, (binding, parameter, transposed))


class _Lookup(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, ids: torch.Tensor, weight: torch.Tensor, facts: Any) -> torch.Tensor:
        context.facts, context.unit, context.ids = facts, facts[0].unit, ids
        return functional.embedding(ids, weight)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[None, None, None]:
        binding, parameter, padding = context.facts
        binding.reach(context.unit)
        ids, rows = context.ids.flatten(), gradient.reshape(-1, gradient.shape[-1]).float()
        if padding is not None:
            rows = rows.masked_fill((ids == padding).unsqueeze(1), 0)
        out, adds = binding.engine.gradient(parameter.index)
        (out if adds else out.zero_()).index_add_(0, ids, rows)
        return None, None, None


class _InEmbedding(TorchFunctionMode):  # type: ignore[misc]
    """Models subclass the embedding, to scale its rows or shift its ids, so this goes inside."""

    def __init__(self, binding: Binding, adapt: Callable[..., torch.Tensor] | None) -> None:
        super().__init__()
        self._binding, self._adapt = binding, adapt

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        parameter = function is functional.embedding and self._binding.parameter_of(args[1])
        if not parameter or options.get("max_norm") or options.get("scale_grad_by_freq"):
            return function(*args, **options)
        padding = options.get("padding_idx")
        rows = _Lookup.apply(*args, (self._binding, parameter, padding))
        return self._adapt(rows, args[0], padding) if self._adapt else rows


def _linear(binding: Binding, layer: Any, x: torch.Tensor) -> torch.Tensor:
    result = matmul(binding, x, layer.weight, isinstance(layer, Conv1D))
    return result if layer.bias is None else result.add_(layer.bias)


def _embed(mode: _InEmbedding, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    with mode:
        return forward(*args, **kwargs)


def take_over(binding: Binding, adapt_embedding: Callable[..., torch.Tensor] | None) -> None:
    """`adapt_embedding` takes the input embedding's rows, their ids and the padding's id."""
    for layer in binding.module.modules():
        if type(layer).forward in (torch.nn.Linear.forward, Conv1D.forward):
            layer.forward = partial(_linear, binding, layer)
        elif isinstance(layer, torch.nn.Embedding):
            adapt = adapt_embedding if layer is binding.module.get_input_embeddings() else None
            layer.forward = partial(_embed, _InEmbedding(binding, adapt), layer.forward)
