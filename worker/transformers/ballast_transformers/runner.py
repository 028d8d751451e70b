"""One module's forward and backward pass over a micro-batch."""

from typing import Any

import torch

from . import attention
from .binding import Binding
from .engine import MicroBatch, PassSettings
from .head import Head
from .mlps import Mlps
from .routers import Routers


class Runner:
    def __init__(self, binding: Binding, *, packs: bool, balances: bool) -> None:
        """Unless it `packs` rows end to end, it pads them on the right."""
        self.binding, self._packs, self._balances = binding, packs, balances
        self._head, self._mlps = Head(binding), Mlps(binding)
        self._outputs: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.routers: Routers | None = None
        self._training: bool | None = None
        self._factor = 0.0
        saved = binding.module.state_dict().keys()
        self._state = [
            (name, each) for name, each in binding.module.named_buffers() if name in saved
        ]
        binding.module.get_input_embeddings().register_forward_hook(
            lambda _layer, _ids, rows: binding.engine.note_output(0, rows.detach())
        )

    def forward(self, batch: MicroBatch, settings: PassSettings) -> torch.Tensor | None:
        """Returns each target's loss; None for a pass that is only to find the routes."""
        binding, module = self.binding, self.binding.module
        if settings.drops != self._training:
            module.train(settings.drops)
            self._training = settings.drops
        # The blocks of one that does not support it may change what they are given.
        binding.recomputes = settings.recomputes and module.supports_gradient_checkpointing
        self._mlps.chunk = settings.mlp_chunk
        factor = settings.loss_factor
        inputs, tokens = self._lay_out(batch)
        versions = [each._version for _, each in self._state]
        losses = None
        with torch.set_grad_enabled(factor is not None), binding.forward_pass():
            output = module(**inputs, use_cache=False, return_dict=True)
            hidden = self._head.take_input()
            self.routers = Routers(module, output.router_logits, tokens) if self._balances else None
            if factor is not None or not settings.drops:
                hidden = hidden[batch.places if tokens is None else tokens[batch.places]]
                losses, gradient = self._head.losses(hidden, batch.targets, output.logits, factor)
                binding.engine.note_output(binding.head, losses)
        for (name, each), version in zip(self._state, versions, strict=True):
            if each._version != version:
                raise RuntimeError(f"it changes its buffer {name}, which no checkpoint holds")
        if factor is None:
            binding.end()
        else:
            self._outputs, self._factor = [(hidden, gradient)], factor
        return losses

    def backward(self, counts: list[float], targets: int) -> None:
        outputs, routers = self._outputs, self.routers
        self._outputs, self.routers = [], None
        if routers:
            # The engine divides the sum of the losses by the batch's targets.
            loss = routers.loss(counts) * (routers.coefficient * targets)
            self.binding.engine.note_output(self.binding.head, loss.detach())
            outputs.append((loss, torch.full_like(loss, self._factor)))
        outputs = [pair for pair in outputs if pair[0].requires_grad]
        self.binding.backward([each for each, _ in outputs], [each for _, each in outputs])
        self.binding.end()

    def _lay_out(self, batch: MicroBatch) -> tuple[dict[str, Any], torch.Tensor | None]:
        """The module's inputs, and where each token lies among them if there is padding."""
        if self._packs:
            attention.Rows.lengths = batch.lengths
            attention.Rows.fuses = self.binding.module._supports_sdpa
            return {"input_ids": batch.ids[None], "position_ids": batch.positions[None]}, None
        shape = len(batch.lengths), max(batch.lengths)
        tokens = ((batch.positions == 0).cumsum(0) - 1) * shape[1] + batch.positions

        def padded(values: torch.Tensor) -> torch.Tensor:
            return values.new_zeros(shape[0] * shape[1]).index_copy_(0, tokens, values).view(shape)

        # Without a mask, some models make none at all, not even for a window.
        mask = padded(torch.ones_like(batch.ids))
        return {"input_ids": padded(batch.ids), "attention_mask": mask}, tokens
