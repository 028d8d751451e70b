"""The job file's sections, from the node or the script. common/job/spec.cc has the same rules."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, TypeVar

from ballast.train._errors import SetupError

MAX_SCALE = 2.0**64

_Section = TypeVar("_Section", bound="Section")
_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_DURATION_PART = r"(\d+(?:\.\d+)?)(ms|s|m|h)"


@dataclass(frozen=True)
class Section:
    """Subclasses check themselves as they are made."""

    @classmethod
    def of_script(cls: type[_Section], values: Mapping[str, Any] | None) -> _Section:
        known = [field.name for field in fields(cls)]
        for key in values or {}:
            if key not in known:
                raise SetupError(f"{cls._name()} has no {key!r}. It has {', '.join(known)}.")
        return cls.of_job(values or {})

    @classmethod
    def of_job(cls: type[_Section], values: Mapping[str, Any]) -> _Section:
        known = {field.name for field in fields(cls)}
        return cls(**{k: v for k, v in values.items() if k in known and v is not None})

    @classmethod
    def _name(cls) -> str:
        return re.sub(r"(?<!^)([A-Z])", r"_\1", cls.__name__).lower()

    def _require(self, field: str, holds: object, wanted: str) -> None:
        if not holds:
            value = getattr(self, field)
            raise SetupError(f"{self._name()}.{field} is {value!r}; it must be {wanted}.")

    def _count(self, field: str, least: int = 1) -> None:
        value = getattr(self, field)
        holds = value is None or (type(value) is int and value >= least)
        self._require(field, holds, f"a whole number, at least {least}")

    def _between(self, field: str, low: float, high: float) -> None:
        value = getattr(self, field)
        holds = isinstance(value, int | float) and low <= value <= high
        self._require(field, holds, f"a number from {low:g} to {high:g}")

    def _one_of(self, field: str, *choices: str) -> None:
        self._require(field, getattr(self, field) in choices, f"one of {', '.join(choices)}")


@dataclass(frozen=True)
class Training(Section):
    steps: int | None = None
    epochs: int | None = None
    batch_size: int | None = None
    micro_batch_size: int | None = None
    precision: str = "fp32"
    seed: int | None = None
    deterministic: bool = False

    def __post_init__(self) -> None:
        if (self.steps is None) == (self.epochs is None):
            raise SetupError("Give exactly one of steps and epochs, to Run or in the job file.")
        for field in ("steps", "epochs", "batch_size", "micro_batch_size"):
            self._count(field)
        self._one_of("precision", "fp32", "bf16", "fp16")
        self._require("seed", self.seed is None or type(self.seed) is int, "a whole number")


@dataclass(frozen=True)
class LossScale(Section):
    initial: float = 65536.0
    growth_interval: int = 2000
    minimum: float = 1.0
    hysteresis: int = 1
    tolerance: float = 0.0
    on_overflow: str = "replay"

    def __post_init__(self) -> None:
        self._between("minimum", 1 / MAX_SCALE, MAX_SCALE)
        self._between("initial", self.minimum, MAX_SCALE)
        self._count("growth_interval")
        self._count("hysteresis")
        self._between("tolerance", 0, 1)
        self._one_of("on_overflow", "replay", "skip")


@dataclass(frozen=True)
class Checkpoint(Section):
    every: str = "10m"
    every_steps: int | None = None
    keep: int = 2
    keep_best: int = 1

    def __post_init__(self) -> None:
        written = re.fullmatch(f"({_DURATION_PART})+", str(self.every))
        self._require("every", written, "a duration such as '90s' or '1h30m'")
        self._count("every_steps")
        self._count("keep")
        self._count("keep_best", 0)

    def seconds(self) -> float:
        """Between saves, as far as the timer decides."""
        if self.every_steps:
            return math.inf
        return sum(float(n) * _UNITS[unit] for n, unit in re.findall(_DURATION_PART, self.every))


@dataclass(frozen=True)
class Recovery(Section):
    on_divergence: str = "fail"
    spike_factor: float | None = None

    def __post_init__(self) -> None:
        self._one_of("on_divergence", "fail", "skip", "rollback")
        factor = self.spike_factor
        holds = factor is None or (isinstance(factor, int | float) and factor > 1)
        self._require("spike_factor", holds, "above 1")
