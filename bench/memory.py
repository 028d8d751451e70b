"""Large models on one simulated RTX 4090: their peaks, and what crosses the bus in a step.

These are counts, and no speeds. docs/simulator.md says how each is taken.
"""

import argparse
import math
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from bench._counts import Counts, work_between
from bench._large_models import save_model
from bench._rows import write_rows
from bench._service import Record, Service, timestamp
from bench._tables import print_table, say
from tests.simulator.launch import Machine

_GIB = 1 << 30


@dataclass(frozen=True)
class Case:
    model: str
    settings: Record
    tokens: int = 2048
    host_gib: int = 60
    # Besides fitting the card at the first attempt.
    most_gib: float = math.inf
    offload: str | None = None


_QLORA = {"model.quantize": "nf4", "model.lora.rank": 16, "training.precision": "bf16"}
_ONE_ROW = {"training.batch_size": 1}
_WIDE_LORA = {
    "model.lora.rank": 256,
    "model.lora.targets": "[q_proj, v_proj]",
    "training.precision": "fp16",
}
CASES = {
    "8B-nf4": Case(
        "8B",
        _QLORA | _ONE_ROW | {"training.recompute_activations": "true"},
        most_gib=7,
        offload="none",
    ),
    "8B-nf4-all": Case("8B", _QLORA | _ONE_ROW | {"training.offload": "all"}, most_gib=4),
    "8B-nf4-long": Case("8B", _QLORA | _ONE_ROW, tokens=32000),
    "13B-lora": Case("13B", _WIDE_LORA, tokens=512),
    "13B-nf4": Case("13B", _WIDE_LORA | {"model.quantize": "nf4"}, tokens=512, offload="none"),
    "8B-full": Case("8B", {}, host_gib=180),
    "70B-nf4": Case("70B", _QLORA),
}


def _bus(counts: Counts, rows: int) -> list[str]:
    """The bytes each way, and the micro-batch whose arithmetic outlasts both ways in turn."""
    ways = [
        [each for each in counts.work if each["name"].startswith(way)]
        for way in ("copy to device", "copy to host")
    ]
    sizes = [sum(each["bytes"] for each in way) for way in ways]
    seconds = sum(each["seconds"] for way in ways for each in way)
    ratio = seconds / counts.on_card("seconds")
    return [*(f"{size / 1e9:.1f}" for size in sizes), str(math.ceil(rows * ratio))]


def _measure(folder: Path, case: Case, engine: str) -> tuple[list[str], bool]:
    machine = Machine(("rtx4090",), dry=True, host_gib=case.host_gib)
    spec = {
        "model": {"path": save_model(folder / "model", case.model)},
        "data": {
            "train": write_rows(folder / "rows.jsonl", [{"input_ids": [1] * case.tokens}] * 8),
            "sequence_length": case.tokens,
        },
        "training": {"steps": 1, "engine": engine},
    }
    with Service(folder, **machine.environment(folder, folder / "counts")) as service:
        expected = int(service.check(spec, case.settings)["memory_per_rank_bytes"])
        job = service.submit(spec, case.settings)
        service.call("wait", job, timeout=None)
        attempts, [step] = service.show(job)["attempts"], service.records("steps", job)
    last = attempts[-1]
    [rank] = last["ranks"]
    end, peak = timestamp(step["end_time"]), int(rank["peak_memory_bytes"])
    waits, work = work_between(folder / f"counts/{rank['pid']}.jsonl", end - step["seconds"], end)
    met = (
        len(attempts) == 1
        and peak <= case.most_gib * _GIB
        and abs(expected / peak - 1) <= 0.05
        and case.offload in (None, last["offload"])
    )
    return [
        f"{last['micro_batch_size']}{', recomputed' * last['recompute_activations']}",
        last["offload"],
        f"{peak / _GIB:.2f}",
        f"{expected / peak:.3f}",
        *_bus(Counts(waits, work, peak), last["micro_batch_size"]),
        "met" if met else "MISSED",
    ], met


def main() -> int:
    parser = argparse.ArgumentParser("./dev bench memory", description=__doc__)
    parser.add_argument("--simulated", action="store_true", required=True)
    parser.add_argument("cases", nargs="*", help=f"default: {', '.join(CASES)}")
    parser.add_argument("--engine", choices=["native", "transformers"], default="native")
    options = parser.parse_args()
    names = options.cases or list(CASES)
    if unknown := set(names) - set(CASES):
        parser.error(f"there is no case {unknown.pop()}")
    rows, all_met = [], True
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            cells, met = _measure(Path(scratch), CASES[name], options.engine)
        rows.append([name, *cells])
        all_met &= met
        say(" ".join(rows[-1]))
    heading = [
        "Case",
        "Micro-batch",
        "Offload",
        "Peak, GiB",
        "`check` over peak",
        "GB to the card",
        "GB to the host",
        "Hidden from micro-batch",
        "Targets",
    ]
    print_table(heading, rows)
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
