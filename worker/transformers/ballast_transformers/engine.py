"""What the C++ engine gives. worker/trainer/python/extension.cc is the other side."""

import sys
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

Json = dict[str, Any]


class RefusalError(Exception):
    """The model cannot be trained rightly. The message is for the user."""


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300].rstrip('.')}"


@dataclass(frozen=True)
class Parameter:
    """As in worker/trainer/model/model.h."""

    index: int
    name: str
    shape: list[int]
    unit: int
    shared: bool
    trainable: bool = True
    adapts: str = ""
    scale: float = 1


class MicroBatch(NamedTuple):
    """Rows that lie end to end, as in worker/trainer/data/micro_batch.h."""

    ids: torch.Tensor
    positions: torch.Tensor
    places: torch.Tensor
    targets: torch.Tensor
    lengths: list[int]


class PassSettings(NamedTuple):
    dtype: torch.dtype
    drops: bool = False
    loss_factor: float | None = None
    recomputes: bool = False
    mlp_chunk: int = sys.maxsize


class Engine(Protocol):
    """The first seven are UnitHooks' in worker/trainer/model/network.h."""

    def forward_to(self, unit: int) -> None: ...
    def backward_to(self, unit: int) -> None: ...
    def seed_dropout(self, unit: int, part: int) -> None: ...
    def keep_input(self, unit: int, hidden: torch.Tensor) -> None: ...
    def take_input(self, unit: int) -> torch.Tensor: ...
    def note_output(self, unit: int, output: torch.Tensor) -> None: ...

    def note_logits(self, logits: torch.Tensor) -> None: ...

    def value(self, index: int) -> torch.Tensor | None:
        """The whole parameter, in the compute type, while it is gathered.

        One that is quantised is dequantised at each call.
        """

    def gradient(self, index: int) -> tuple[torch.Tensor, bool]:
        """Its fp32 gradient, which the caller must write, and whether to add to what is there."""

    def multiply(self, out: torch.Tensor, a: torch.Tensor, b: torch.Tensor, adds: bool) -> None: ...

    def cross_entropy(
        self, logits: torch.Tensor, targets: torch.Tensor, factor: float | None
    ) -> torch.Tensor:
        """Each row's loss. Given a factor, the logits become that times their gradient."""

    def head_chunk(self, vocabulary: int, trained: bool) -> int:
        """How many tokens' logits may exist at once."""
