"""The head and the loss, for a chunk of the targets at a time, so that whole logits never exist.

Models go on to scale, cap or shift their logits. So the head first gives the model a stand-in,
and what the model does to that is done again to each chunk.
"""

from typing import Any, ClassVar

import torch
from torch.utils._pytree import tree_map_only

from .binding import Binding


class _StandIn(torch.Tensor):  # type: ignore[misc]
    # Each is a function, its arguments and keywords, and its result.
    calls: ClassVar[list[tuple[Any, Any, Any]]] = []

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch.no_grad():
            result = super().__torch_function__(function, types, args, kwargs or {})
        if isinstance(result, cls) or function is torch.Tensor.__setitem__:
            cls.calls.append((function, (args, kwargs or {}), result))
        return result


class Head:
    def __init__(self, binding: Binding) -> None:
        self._binding = binding
        self._layer = binding.module.get_output_embeddings()
        self._forward, self._layer.forward = self._layer.forward, self._stand_in
        self._input: torch.Tensor | None = None

    def _stand_in(self, hidden: torch.Tensor) -> torch.Tensor:
        self._binding.enter(self._binding.head)
        self._input = hidden
        self._first = hidden.new_zeros((1, 1, self._layer.weight.shape[0])).as_subclass(_StandIn)
        _StandIn.calls.clear()
        return self._first

    def take_input(self) -> torch.Tensor:
        """What the model gave the head, with a row for each token."""
        hidden, self._input = self._input, None
        if hidden is None or hidden.dim() != 3:
            raise RuntimeError("its logits do not come from its head, a token at a time")
        return hidden.flatten(0, 1)

    def losses(
        self, hidden: torch.Tensor, targets: torch.Tensor, last: torch.Tensor, factor: float | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each target's loss and, given a factor, the gradient of `hidden`.

        `last` is what the model has made of the stand-in.
        """
        engine, gradient, losses = self._binding.engine, hidden.detach().clone(), []
        size = engine.head_chunk(self._layer.weight.shape[0], self._layer.weight.requires_grad)
        for rows, wanted in zip(gradient.split(size), targets.split(size), strict=True):
            x = rows.detach().requires_grad_(factor is not None)
            first = self._forward(x.unsqueeze(0))
            logits = self._replay(first, last)
            values = logits.detach().squeeze(0).contiguous()
            # It is overwritten, and the last step may have kept its result.
            if logits is not first and factor is not None:
                values = values.clone()
            if factor is None:
                engine.note_logits(values)
            losses.append(engine.cross_entropy(values, wanted, factor))
            if factor is not None:
                with torch.autograd.set_multithreading_enabled(False):
                    logits.backward(values.unsqueeze(0))
                rows.copy_(x.grad)
        return torch.cat(losses), gradient

    def _replay(self, logits: torch.Tensor, last: torch.Tensor) -> torch.Tensor:
        real = {id(self._first): logits}
        for function, arguments, result in _StandIn.calls:
            args, kwargs = tree_map_only(_StandIn, lambda each: real[id(each)], arguments)
            real[id(result)] = function(*args, **kwargs)
        return real[id(last)]
