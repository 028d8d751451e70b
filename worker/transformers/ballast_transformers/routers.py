"""The routers' auxiliary loss, as transformers defines it for a whole batch.

It is the number of experts, times the sum over them of the share of tokens that each got and its
mean probability. Given the first over the whole batch, it is a sum over tokens, so each pass adds
its own part.
"""

from collections.abc import Sequence
from typing import Any

import torch


class Routers:
    def __init__(
        self, module: Any, logits: Sequence[torch.Tensor], tokens: torch.Tensor | None
    ) -> None:
        """`logits` has each layer's. `tokens` picks those that are no padding."""
        self.coefficient = _setting(module, "router_aux_loss_coef", "aux_loss_coef")
        self._top = _setting(module, "num_experts_per_tok")
        rows = (each.flatten(0, -2) for each in logits)
        self._probabilities = torch.cat(
            [each if tokens is None else each[tokens] for each in rows]
        ).softmax(-1)

    def counts(self) -> list[float]:
        """As Routing::counts in worker/trainer/model/network.h."""
        chances = self._probabilities.detach()
        chosen = torch.zeros_like(chances, dtype=torch.bool).scatter_(
            1, chances.topk(self._top).indices, True
        )
        return [*chosen.sum(0).tolist(), len(chances)]

    def loss(self, counts: Sequence[float]) -> torch.Tensor:
        """This pass's part, given the whole batch's counts."""
        *sent, tokens = counts
        sums = self._probabilities.sum(0, dtype=torch.float32)
        return sums @ sums.new_tensor([len(sent) * each / tokens**2 for each in sent])


def _setting(module: Any, *names: str) -> Any:
    for owner in (module, module.config.get_text_config(decoder=True)):
        for name in names:
            if (value := getattr(owner, name, None)) is not None:
                return value
    raise RuntimeError(f"its auxiliary loss has no {names[0]}")
