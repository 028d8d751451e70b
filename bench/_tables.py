"""Progress on standard error, and Markdown tables on standard output."""

import os
import platform
import sys
from collections.abc import Sequence
from pathlib import Path


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def rotated(names: list[str], by: int) -> list[str]:
    """The order of a round's turns."""
    by %= len(names)
    return names[by:] + names[:by]


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.machine())}, {len(os.sched_getaffinity(0))} cores"


def print_table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for cells in heading, ["---"] * len(heading), *rows:
        print("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
    print(flush=True)
