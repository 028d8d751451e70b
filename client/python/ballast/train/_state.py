"""A run's totals, and the file that makes a folder one of this package's checkpoints."""

import json
from dataclasses import dataclass, field
from typing import Any

from ballast.train._errors import SetupError
from ballast.train._policy.scaler import Scaler

FORMAT_VERSION = 1
HEADER_FILE = "ballast.json"


@dataclass
class Totals:
    """TrainState in state.proto. Its lists are replaced, never changed, as messages share them."""

    step: int = 0
    rows_seen: int = 0
    scaler: Scaler = field(default_factory=Scaler)
    overflows: int = 0
    skipped_steps: int = 0
    widened_steps: int = 0
    target_tokens: int = 0
    best_losses: list[float] = field(default_factory=list)
    recent_losses: list[float] = field(default_factory=list)

    def message(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "rows_seen": self.rows_seen,
            "scaler": vars(self.scaler),
            "overflows": self.overflows,
            "skipped_steps": self.skipped_steps,
            "widened_steps": self.widened_steps,
            "target_tokens": self.target_tokens,
        }


@dataclass(frozen=True)
class Header:
    """ballast.json."""

    # "run" or "trainer": which of the two wrote the other files.
    kind: str
    ranks: int
    totals: Totals
    # Those that no row has counted yet.
    loose_overflows: int
    # The writer's own.
    notes: dict[str, Any]

    def text(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **vars(self)}, default=vars)

    @staticmethod
    def parse(text: str, folder: str, kind: str) -> "Header":
        content = json.loads(text)
        if (version := content.pop("format_version")) > FORMAT_VERSION:
            raise SetupError(
                f"{folder} has format version {version}, and this ballast package reads up to "
                f"{FORMAT_VERSION}. Upgrade it."
            )
        if content["kind"] != kind:
            writer = "Run" if content["kind"] == "run" else "BallastCallback"
            raise SetupError(f"{folder} was written by {writer}, and only that can resume it.")
        totals = content.pop("totals")
        totals["scaler"] = Scaler(**totals["scaler"])
        return Header(totals=Totals(**totals), **content)
