"""LoRA's arithmetic, as PEFT does it. worker/trainer/model/lora.cc has chosen the adapters."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from .binding import Binding
from .engine import Parameter
from .layers import matmul

_A, _B = ".lora_A.weight", ".lora_B.weight"
_MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2")
_MAGNITUDE = ".lora_magnitude_vector"
_TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"


def takes_adapter(module: Any, name: str) -> bool:
    """Whether that layer is a plain linear one. Routers subclass those, and return more."""
    kind = type(module.get_submodule(name))
    # PEFT refuses it, since Mamba's kernels read its weight without calling it.
    if name.endswith(".out_proj") and module.config.model_type in _MAMBAS:
        return False
    return (
        kind.forward in (torch.nn.Linear.forward, Conv1D.forward) or kind.__name__ == "FalconLinear"
    )


class Adapters:
    def __init__(
        self, binding: Binding, units: Sequence[str], dropout: float, tokens: torch.Tensor
    ) -> None:
        self._binding, self._tensors = binding, binding.tensors
        self._embedding, self._head = units[0], units[-1]
        self._dropout, self._tokens = dropout, tokens

    def attach(self) -> None:
        """After the layers have been taken over."""
        module = self._binding.module
        for down in self._binding.parameters.values():
            if not down.name.endswith(_A):
                continue
            owner, _, leaf = down.adapts.rpartition(".")
            layer = module.get_submodule(owner)
            if leaf == "weight" and takes_adapter(module, owner):
                layer.forward = partial(self._adapt_layer, down, layer, layer.forward)
            else:
                self._binding.on_entry[down.unit].append(
                    partial(self._adapt_weight, down, layer, leaf)
                )
        head = module.get_output_embeddings()
        rows = self._tensors.get(self._head + _TOKEN_ROWS)
        if rows is None and head.weight is module.get_input_embeddings().weight:
            rows = self._tensors.get(self._embedding + _TOKEN_ROWS)
        if rows is not None:
            head.forward = partial(self._adapt_logits, rows, head, head.forward)

    def adapt_embedding(
        self, rows: torch.Tensor, ids: torch.Tensor, padding: int | None
    ) -> torch.Tensor:
        if down := self._binding.parameters.get(self._embedding + ".lora_embedding_A"):
            narrow = functional.embedding(ids, self._tensors[down.name].t(), padding)
            up = self._tensors[self._embedding + ".lora_embedding_B"]
            rows = rows + matmul(self._binding, narrow, up) * down.scale
        if (trained := self._tensors.get(self._embedding + _TOKEN_ROWS)) is not None:
            matches = ids.unsqueeze(-1) == self._tokens
            own = matches.to(rows.dtype) @ trained
            if padding is not None:
                own = torch.where((ids == padding).unsqueeze(-1), own.detach(), own)
            rows = torch.where(matches.any(-1, keepdim=True), own, rows)
        return rows

    def _adapt_logits(
        self, rows: torch.Tensor, head: Any, forward: Any, x: torch.Tensor
    ) -> torch.Tensor:
        own = matmul(self._binding, x, rows)
        if head.bias is not None:
            own = own + head.bias[self._tokens]
        return forward(x).index_copy(-1, self._tokens, own)

    def _adapt_layer(
        self, down: Parameter, layer: Any, forward: Any, x: torch.Tensor
    ) -> torch.Tensor:
        prefix, transposed = down.name.removesuffix(_A), isinstance(layer, Conv1D)
        a, b = self._tensors[down.name], self._tensors[prefix + _B]
        result = forward(x)
        drops = layer.training and self._dropout > 0
        seen = functional.dropout(x, self._dropout) if drops else x
        change = matmul(self._binding, matmul(self._binding, seen, a), b) * down.scale
        if (magnitude := self._tensors.get(prefix + _MAGNITUDE)) is None:
            return result + change
        # DoRA takes the norm for a constant.
        with torch.no_grad():
            weight = layer.weight.t() if transposed else layer.weight
            norm = torch.linalg.vector_norm(
                torch.addmm(weight, b, a, alpha=down.scale), dim=1, dtype=torch.float32
            )
        ratio = magnitude.float() / norm
        if drops:
            plain = matmul(self._binding, seen, layer.weight, transposed)
        else:
            plain = result if layer.bias is None else result - layer.bias
        return result + (ratio - 1).to(x.dtype) * plain + ratio.to(x.dtype) * change

    def _adapt_weight(self, down: Parameter, layer: Any, leaf: str) -> Callable[[], None]:
        binding = self._binding
        parts = [
            binding.parameters[name]
            for name in (down.adapts, down.name, down.name.removesuffix(_A) + _B)
        ]
        base = layer._parameters[leaf]
        merged = layer._parameters[leaf] = _merged(
            down.scale, *(self._tensors[each.name] for each in parts)
        )
        # Otherwise every block's would be kept, and the rank would hold the whole model.
        binding.recompute_by(merged, lambda: _merged(down.scale, *map(binding.value, parts)))
        return partial(layer._parameters.__setitem__, leaf, base)


def _merged(scale: float, weight: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if weight.dim() == 2:
        return torch.addmm(weight, b, a, alpha=scale)
    experts = weight.shape[0]
    down = a.unflatten(0, (experts, -1)).transpose(1, 2)
    return torch.baddbmm(
        weight, down, b.unflatten(1, (-1, experts)).permute(2, 1, 0).contiguous(), alpha=scale
    )
