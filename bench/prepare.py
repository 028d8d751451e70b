"""Data preparation: does time grow with the input, and memory not at all?

Each case runs the real program on made-up text of two sizes, with an empty cache.
"""

import argparse
import json
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_PACKAGES = Path(__file__).resolve().parents[1] / "worker/prepare"
_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_GROWTH = 4
_SYLLABLES = ["the", "an", "ing", "er", "to", "re", "con", "st", "al", "is", "on", "de", "ment"]

# The file, the tokenizer, and the larger size in megabytes of text.
_CASES = {
    "bytes": ("data.txt", "bytes", 200),
    "text": ("data.txt", _TOKENIZER, 40),
    "json": ("data.json", "bytes", 200),
    "parquet": ("data.parquet", "bytes", 200),
    "chat": ("chat.jsonl", _TOKENIZER, 16),
}


@dataclass
class Run:
    seconds: float
    peak_megabytes: float
    tokens: int


def _paragraphs(megabytes: float) -> Iterator[str]:
    rng = random.Random(0)
    words = ["".join(rng.choices(_SYLLABLES, k=rng.randint(1, 4))) for _ in range(20_000)]
    sentences = [" ".join(rng.choices(words, k=14)).capitalize() + "." for _ in range(20_000)]
    left = megabytes * 1e6
    while left > 0:
        paragraph = " ".join(rng.choices(sentences, k=8)) + "\n"
        left -= len(paragraph)
        yield paragraph


def _write(path: Path, megabytes: float) -> None:
    paragraphs = _paragraphs(megabytes)
    if path.suffix == ".parquet":
        import polars

        polars.DataFrame({"text": list(paragraphs)}).write_parquet(path, row_group_size=10_000)
        return
    with path.open("w", encoding="utf-8") as file:
        if path.suffix == ".txt":
            file.writelines(paragraphs)
        elif path.suffix == ".json":
            file.write("[" + json.dumps({"text": next(paragraphs)}))
            file.writelines("," + json.dumps({"text": text}) for text in paragraphs)
            file.write("]")
        else:
            for text in paragraphs:
                file.write(json.dumps({"prompt": text[:300], "completion": text[300:]}) + "\n")


def _prepare(path: Path, tokenizer: str) -> Run:
    data = {"train": [str(path)], "tokenizer": tokenizer, "sequence_length": 1024}
    request = {
        "spec": {"model": {"path": str(path.parent), "init": "random"}, "data": data},
        "cache_folder": str(path.parent / "cache"),
    }
    start = time.monotonic()
    with subprocess.Popen(
        [sys.executable, "-m", "ballast_prepare"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": str(_PACKAGES)},
    ) as process:
        assert process.stdin
        assert process.stdout
        process.stdin.write(json.dumps(request).encode() + b"\n")
        process.stdin.close()
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.monotonic() - start
    if status != 0:
        raise SystemExit(f"Preparation failed: {output.decode()[-500:]}")
    tokens = int(json.loads(output.splitlines()[-1])["plan"]["train"]["tokens"])
    return Run(seconds, usage.ru_maxrss * 1024 / 1e6, tokens)


def _measure(name: str, tokenizer: str, megabytes: float) -> tuple[Run, Run]:
    """With an empty cache, then with a full one."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, name)
        # A child's peak memory starts from its parent's, so this process has to stay small.
        writer = multiprocessing.get_context("spawn").Process(target=_write, args=(path, megabytes))
        writer.start()
        writer.join()
        if writer.exitcode != 0:
            raise SystemExit(f"Could not write {path}.")
        return _prepare(path, tokenizer), _prepare(path, tokenizer)


def _report(cases: list[str], megabytes: float | None) -> None:
    for case in cases:
        name, tokenizer, default_size = _CASES[case]
        largest = megabytes or default_size
        print(f"{case}: {name} with {tokenizer}")
        _measure(name, tokenizer, 0.01)  # Downloads the tokenizer and warms the page cache.
        runs = []
        for size in largest / _GROWTH, largest:
            run, hit = _measure(name, tokenizer, size)
            runs.append(run)
            print(
                f"  {size:6g} MB  {run.tokens:13,} tokens  {run.seconds:6.1f} s  "
                f"peak {run.peak_megabytes:4.0f} MB  cached {hit.seconds:.1f} s"
            )
        small, large = runs
        print(
            f"  {_GROWTH}x the input: {large.seconds / small.seconds:.2f}x the time, "
            f"{large.peak_megabytes / small.peak_megabytes:.2f}x the memory",
            flush=True,
        )


def main() -> None:
    _report(list(_CASES), None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", choices=list(_CASES), action="append", help="default: all")
    parser.add_argument("--megabytes", type=float, help="the larger of the two sizes")
    arguments = parser.parse_args()
    _report(arguments.case or list(_CASES), arguments.megabytes)
