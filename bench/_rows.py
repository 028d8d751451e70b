"""Rows of unequal length, for the benchmark of packing. A token is a byte."""

import json
import random
from pathlib import Path

from bench._service import Record

_COLUMNS = [("prompt", "completion"), ("question", "answer")]
_LONGEST = 2048

Pair = tuple[bytes, bytes]


def read_pairs(path: Path) -> list[Pair]:
    pairs = []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            prompt, completion = next((row[p], row[c]) for p, c in _COLUMNS if p in row)
            pairs.append((prompt.encode(), completion.encode()))
        except (ValueError, LookupError, TypeError, AttributeError, StopIteration):
            raise ValueError(
                f"{path}:{number}: expected a JSON object with text in prompt and completion, "
                "or in question and answer."
            ) from None
    usable = [(p, c) for p, c in pairs if c and 0 < len(p) < _LONGEST]
    if not usable:
        raise ValueError(f"{path}: no row has a completion and a prompt under {_LONGEST} bytes.")
    return usable


def cut_pairs(text: bytes) -> list[Pair]:
    """Made-up rows of about 500 bytes, with a long tail as real ones have."""
    rng = random.Random(0)

    def piece() -> bytes:
        start = rng.randrange(len(text) // 2)
        return text[start : start + 1 + int(min(rng.lognormvariate(5.4, 0.5), _LONGEST / 2))]

    return [(piece(), piece()) for _ in range(1000)]


def sample_rows(pairs: list[Pair], count: int) -> list[Record]:
    """At evenly spaced quantiles of the length, so a few stand for all; in a seeded order."""
    by_length = sorted(pairs, key=lambda pair: len(pair[0]) + len(pair[1]))
    chosen = [by_length[int((i + 0.5) * len(pairs) / count)] for i in range(count)]
    random.Random(0).shuffle(chosen)
    return [
        {
            "input_ids": [*prompt, *completion][:_LONGEST],
            "labels": [*[-100] * len(prompt), *completion][:_LONGEST],
        }
        for prompt, completion in chosen
    ]


def write_rows(path: Path, rows: list[Record]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
