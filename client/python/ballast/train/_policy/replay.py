"""What follows each run of a batch: an update, a replay, a skip, or a divergence."""

import math
from dataclasses import dataclass
from typing import Literal

from ballast.train._policy.batch_order import ceil_div
from ballast.train._policy.scaler import Scaler
from ballast.train._settings import LossScale, Recovery
from ballast.train._state import Totals

RECENT_LOSSES = 25
MOST_DIVERGED_IN_A_ROW = 10
_FEWEST_LOSSES = 5


@dataclass
class Verdict:
    """Of one forward and backward pass over a batch. Every rank has the same."""

    loss: float
    grad_norm: float
    # The first tensor that was not finite.
    where: str = ""

    @property
    def bad_forward(self) -> bool:
        return not math.isfinite(self.loss)

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


class Replays:
    """The runs of the batch that follows `totals`, which must not change meanwhile.

    While the outcome is "run", run the batch as `scale` and `widened` say, and call `take`.
    """

    def __init__(
        self, precision: str, wide: str, rules: tuple[LossScale, Recovery], totals: Totals
    ) -> None:
        self._precision, self._wide, self._totals = precision, wide, totals
        self._scaling, self._recovery = rules
        self.outcome: Literal["run", "update", "skip", "diverged"] = "run"
        self.scale = totals.scaler.scale
        self.widened = False
        self.overflows = 0
        self.first = self.last = Verdict(0, 0)

    @property
    def precision(self) -> str:
        return self._wide if self.widened else self._precision

    def take(self, verdict: Verdict) -> None:
        self.last = verdict
        if not self.overflows:
            self.first = verdict
        if verdict.finite:
            self.outcome = "diverged" if verdict.loss >= self.spike_limit() else "update"
            return
        if self.precision != "fp16":
            self.outcome = "diverged"
            return
        self.overflows += 1
        if verdict.bad_forward or self.scale <= self._scaling.minimum:
            self.widened, self.scale = True, 1.0
        elif self._scaling.on_overflow == "skip":
            self.outcome = "skip"
        else:
            self.scale = max(self.scale / 2, self._scaling.minimum)

    def spike_limit(self) -> float:
        losses, factor = sorted(self._totals.recent_losses), self._recovery.spike_factor
        if factor is None or len(losses) < _FEWEST_LOSSES or losses[len(losses) // 2] <= 0:
            return math.inf
        return factor * losses[len(losses) // 2]

    def divergence(self) -> str:
        loss, factor = self.last.loss, self._recovery.spike_factor
        if not self.last.finite or factor is None:
            return f"{self.last.where} is not finite in {self.precision}"
        return (
            f"its loss of {loss:.4g} is {loss / self.spike_limit() * factor:.3g} times the recent "
            f"median (recovery.spike_factor is {factor:g})"
        )

    def scaler_after(self) -> Scaler:
        # An overflow in the forward pass says nothing about the scale.
        if self._precision != "fp16" or self.first.bad_forward:
            return self._totals.scaler
        # The initial scale is only a guess, so step 1 adopts the one that worked.
        if self._totals.step == 0 and self.overflows and self._fit_in_fp16():
            return Scaler(self.scale)
        return self._totals.scaler.after(self._scaling, overflowed=self.overflows > 0)

    def events(self) -> list[tuple[str, str]]:
        """Each is a kind and a message."""
        if not self.overflows:
            return []
        step, scale = self._totals.step + 1, self._totals.scaler.scale
        story = f"Step {step} overflowed fp16 at scale {scale:.15g}, first in {self.first.where}."
        if self._fit_in_fp16():
            count = f"{self.overflows} replay{'s' if self.overflows > 1 else ''}"
            story += f" The batch fit at {self.scale:.15g} after {count}."
        events = [("OVERFLOWED", f"{story} The lasting scale is {self.scaler_after().scale:.15g}.")]
        if self.outcome == "skip":
            story = f"A batch was dropped before step {step}, as loss_scale.on_overflow is skip"
            events.append(("BATCH_SKIPPED", f"{story} ({self._totals.skipped_steps + 1} so far)."))
        elif self.widened and self.outcome == "update":
            story = f"No scale could help step {step}, so it was redone in {self._wide}."
            events.append(("STEP_WIDENED", story))
        return events

    def _fit_in_fp16(self) -> bool:
        return not self.widened and self.outcome != "skip"


def wide_micro_batch(micro_batch: int, wide: str) -> int:
    """Activations twice as wide must still fit."""
    return ceil_div(micro_batch, 2) if wide == "fp32" else micro_batch


def clip_factor(norm: float, limit: float | None) -> float:
    return min(1.0, limit / (norm + 1e-6)) if limit else 1.0
