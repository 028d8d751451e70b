"""Weighs a batch's passes, so that their sum is the mean over the whole batch's targets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ballast.train._batches import Batch
from ballast.train._ranks import Ranks

LossFunction = Callable[[Any], torch.Tensor]
TargetCounter = Callable[[Any], int | torch.Tensor]


@dataclass(frozen=True)
class Work:
    """This rank's part of a batch."""

    loss: LossFunction
    micro_batches: Sequence[Any]
    # Each one's part of the whole batch's targets. One with none only joins the collectives.
    shares: Sequence[float]
    # Each one's indices in the data set, where they are known.
    rows: Sequence[Sequence[int]]
    # Over all ranks; 0 if nobody has counted them.
    targets: int


def weigh(
    batch: Any, loss: LossFunction, targets: TargetCounter | None, ranks: Ranks
) -> Work | None:
    """`batch` is a Batch, or a loader's item. None if no rank has a target."""
    ours = isinstance(batch, Batch)
    passes, rows = (batch.micro_batches, batch.rows) if ours else ([batch], [[]])
    if targets is None and ours:
        return Work(loss, passes, [len(some) / batch.size for some in rows], rows, batch.size)
    if targets is None:
        return Work(loss, passes, [1 / ranks.count], rows, 0)

    found = [int(targets(inputs)) for inputs in passes]
    counts = [count if some or not ours else 0 for count, some in zip(found, rows, strict=True)]
    total, bare_ranks = ranks.sum(sum(counts), not any(found))
    if not total:
        return None
    # The mean over no targets is 0/0, which no share of 0 would keep out of the gradients.
    stand_ins = [inputs for inputs, count in zip(passes, found, strict=True) if count][:1]
    if bare_ranks:
        stand_ins += next(filter(None, ranks.gather(stand_ins)))
    passes = [inputs if n else stand_ins[0] for inputs, n in zip(passes, found, strict=True)]
    return Work(loss, passes, [count / total for count in counts], rows, int(total))
