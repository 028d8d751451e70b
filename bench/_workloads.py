"""What the benchmarks train: the models in workloads/, their batch sizes, and the data."""

import argparse
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

_BENCH = Path(__file__).resolve().parent
# More than a turn reads: an epoch's last batch is short, and would pass for a fast step.
_TEXT_BYTES = 1_000_000


@dataclass(frozen=True)
class Workload:
    model: Path
    # Text, whose tokens are its bytes; or a .jsonl file of `input_ids` and `labels`.
    data: Path
    batch_size: int = 16
    # None leaves the choice to Ballast.
    micro_batch_size: int | None = 4
    sequence_length: int = 128
    ranks: int = 2
    device: str = "cpu"
    precision: str = "fp32"

    @property
    def tokens_per_step(self) -> int:
        return self.batch_size * self.sequence_length

    @property
    def flops_per_token(self) -> int:
        """Of the matmuls, forwards and backwards, with the causal half of attention."""
        config = json.loads((self.model / "config.json").read_text())
        hidden = config["hidden_size"]
        keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
        block = 2 * hidden + 2 * keys + 3 * config["intermediate_size"] + self.sequence_length
        return int(6 * hidden * (config["num_hidden_layers"] * block + config["vocab_size"]))


def workload_named(name: str, data: Path) -> Workload:
    model = _BENCH / "workloads" / name
    return {
        "tiny": Workload(model, data),
        "small": Workload(model, data),
        "large": Workload(model, data, batch_size=2, micro_batch_size=1),
        "gpu": Workload(model, data, 64, None, 2048, ranks=1, device="cuda", precision="bf16"),
    }[name]


def repeat_text(source: Path, to: Path, least_bytes: int = _TEXT_BYTES) -> Path:
    content = source.read_bytes()
    to.write_bytes(content * math.ceil(least_bytes / len(content)))
    return to


def filled_file(name: str) -> Path:
    """An argument's type."""
    path = Path(name)
    if not path.is_file() or path.stat().st_size == 0:
        raise argparse.ArgumentTypeError(f"{path} is not a file with text in it")
    return path


def at_least(least: int) -> Callable[[str], int]:
    """An argument's type."""

    def count(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return count


def add_parts(parser: argparse.ArgumentParser, names: list[str]) -> None:
    def part(name: str) -> str:
        if name not in names:
            raise argparse.ArgumentTypeError(f"{name} is none of {', '.join(names)}")
        return name

    parser.add_argument("parts", nargs="*", type=part, metavar="PART", help="default: all")


def add_text_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--text",
        type=filled_file,
        default=_BENCH / "workloads/text.txt",
        metavar="FILE",
        help="to train on; a short one is repeated (default: bench/workloads/text.txt)",
    )
