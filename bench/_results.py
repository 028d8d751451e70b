"""What the sides of a comparison measured in each round, and the verdicts on that."""

import math
from dataclasses import dataclass, field
from statistics import median

from bench._sides import LOSS_TOLERANCE, loss_gap
from bench._tables import print_table


@dataclass(frozen=True)
class Figure:
    name: str
    format: str


@dataclass(frozen=True)
class Measured:
    """By one side, in one turn."""

    figures: dict[Figure, float]
    # From step 1 on.
    losses: list[float] = field(default_factory=list)

    def __str__(self) -> str:
        return "; ".join(f"{f.name}: {value:{f.format}}" for f, value in self.figures.items())


class Results:
    def __init__(self, turns: dict[str, list[Measured]]) -> None:
        self.turns = turns
        self.title = ""
        self.same_work = True
        self._verdicts: list[list[str]] = []

    def of(self, side: str, figure: Figure) -> list[float]:
        return [turn.figures[figure] for turn in self.turns[side]]

    def compare(self, figure: Figure, side: str, other: str, **bound: float) -> None:
        """By the ratios within each round, since the machine's speed drifts between rounds."""
        pairs = zip(self.of(side, figure), self.of(other, figure), strict=True)
        self.judge(f"{figure.name}: {side} over {other}", [a / b for a, b in pairs], **bound)

    def judge(
        self, what: str, ratios: list[float], least: float = 0, most: float = math.inf
    ) -> None:
        ratio = median(ratios)
        target = f"at least {least:g}" if least else f"at most {most:g}" if most < math.inf else ""
        verdict = target and ("met" if least <= ratio <= most else "MISSED")
        spread = f"{min(ratios):.3f} to {max(ratios):.3f}"
        self._verdicts.append([what, f"{ratio:.3f}", spread, target, verdict])

    def compare_losses(self, side: str, other: str, precision: str = "fp32") -> None:
        gap, steps = loss_gap(self.turns[side][-1].losses, self.turns[other][-1].losses)
        limit = LOSS_TOLERANCE[precision]
        self.same_work &= gap <= limit
        what = f"Largest gap in {steps} losses: {side} and {other}"
        verdict = "same work" if gap <= limit else "DIFFERENT WORK"
        self._verdicts.append([what, f"{gap:.0e}", "", f"at most {limit:.0e}", verdict])

    def print(self) -> None:
        print(f"{self.title}\n")
        figures = list(next(iter(self.turns.values()))[0].figures)
        rows = [
            [side, *(format(median(self.of(side, figure)), figure.format) for figure in figures)]
            for side in self.turns
        ]
        print_table(["Side", *(figure.name for figure in figures)], rows)
        if self._verdicts:
            print_table(["Ratio", "Median", "Range", "Target", "Verdict"], self._verdicts)
