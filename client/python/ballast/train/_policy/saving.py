"""When a checkpoint is due, and when it expires."""

import bisect
import math
from collections.abc import Sequence

from ballast.train._settings import Checkpoint

_SNAPSHOT_SHARE = 0.02


def is_step_due(rules: Checkpoint, saved_step: int, step: int) -> bool:
    every = rules.every_steps
    return every is not None and step // every > saved_step // every


def remember_validation(
    rules: Checkpoint, loss: float, best: Sequence[float]
) -> tuple[bool, list[float]]:
    """Whether keep_best wants this loss's step, and the new `best`."""
    return bisect.bisect(best, loss) < rules.keep_best, sorted([*best, loss])[: rules.keep_best]


def next_retry_delay(before: float) -> float:
    """In seconds, after a save has failed. `before` is 0 if the one before it worked."""
    return min(max(2 * before, 1), 60)


def expired(rules: Checkpoint, losses: Sequence[float | None]) -> list[int]:
    """Places in `losses`, which has each checkpoint's validation loss, oldest first."""
    ranked = sorted((loss, place) for place, loss in enumerate(losses) if loss is not None)
    best = {place for _, place in ranked[: rules.keep_best]}
    return [place for place in range(len(losses) - rules.keep) if place not in best]


def steps_between_snapshots(snapshot_seconds: float, step_seconds: float) -> int:
    """The fewest that keep snapshots within their share of the time."""
    return max(1, math.ceil(snapshot_seconds / (_SNAPSHOT_SHARE * step_seconds)))
