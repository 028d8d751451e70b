"""The loss scale, as a value with a pure transition."""

from dataclasses import dataclass, replace

from ballast.train._settings import MAX_SCALE, LossScale


@dataclass(frozen=True)
class Scaler:
    """The message of that name in records.proto."""

    scale: float = 1.0
    clean_steps: int = 0
    overflows_since_growth: int = 0
    steps_since_change: int = 0
    overflows_since_change: int = 0

    def after(self, rules: LossScale, *, overflowed: bool) -> "Scaler":
        """The state after one more step."""
        new = replace(
            self,
            clean_steps=0 if overflowed else self.clean_steps + 1,
            overflows_since_growth=self.overflows_since_growth + overflowed,
            steps_since_change=self.steps_since_change + 1,
            overflows_since_change=self.overflows_since_change + overflowed,
        )
        if new.clean_steps >= rules.growth_interval:
            return Scaler(min(2 * self.scale, MAX_SCALE))
        if (
            overflowed
            and new.overflows_since_growth >= rules.hysteresis
            and new.overflows_since_change / new.steps_since_change >= rules.tolerance
        ):
            halved = max(self.scale / 2, rules.minimum)
            return Scaler(halved, overflows_since_growth=new.overflows_since_growth)
        return new
