"""A Delivery, as the values that any tracker takes."""

import re
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

Json = dict[str, Any]


@dataclass
class Point:
    """All that is known of one step."""

    step: int
    # In seconds since 1970. It is the same at every delivery.
    time: float
    # Under the names that transformers' Trainer gives them.
    values: dict[str, float] = field(default_factory=dict)
    # Prompts and their completions.
    samples: list[list[str]] = field(default_factory=list)


def points_in(delivery: Json) -> list[Point]:
    points = {row["step"]: _point_of(row) for row in delivery["steps"]}
    for each in delivery["evaluations"]:
        time = _seconds(delivery["job"]["create_time"])
        point = points.setdefault(each["step"], Point(each["step"], time))
        point.samples = [[sample["prompt"], sample["completion"]] for sample in each["samples"]]
        found = {"loss": each.get("loss"), "token_accuracy": each.get("token_accuracy")}
        found |= {f"{source}_loss": loss for source, loss in each["source_losses"].items()}
        point.values |= {
            f"eval/{name}": value for name, value in found.items() if value is not None
        }
    return [points[step] for step in sorted(points)]


def _point_of(row: Json) -> Point:
    names = ("loss", "grad_norm", "learning_rate", "loss_scale", "overflows")
    values = {f"train/{name}": row[name] for name in names}
    if int(row["tokens"]) and row["seconds"]:
        values["train/tokens_per_second"] = int(row["tokens"]) / row["seconds"]
    if "validation_loss" in row:
        values["eval/loss"] = row["validation_loss"]
    # Only a script has values of its own. The trainer's come with its evaluations.
    if not row["rows"]:
        values |= {
            "logged/" + re.sub(r"[^\w -]", "_", name): v for name, v in row["logged"].items()
        }
    return Point(row["step"], _seconds(row["end_time"]), values)


def _seconds(time: str) -> float:
    return datetime.fromisoformat(time).timestamp()
