"""`bench gpu --simulated`: what one step asks of a simulated card, beside PyTorch's.

These are counts, and no speeds. docs/simulator.md says how each is taken.
"""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from bench._service import Record, Service
from bench._sides import Job, Peer, Run, Setting
from bench._tables import print_table, say
from bench._workloads import Workload

_PEERS = {"FSDP2": Setting(), "Autocast": Setting(parallel="autocast")}
_GIB = 1 << 30


@dataclass(frozen=True)
class Counts:
    waits: int
    # A record for each name between two waits.
    work: list[Record]
    peak_bytes: int

    def total(self, field: str, *kinds: str) -> float:
        return float(sum(each[field] for each in self.work if each["kind"] in kinds))

    def on_card(self, field: str) -> float:
        return self.total(field, "matmul", "attention", "other")


def work_between(file: Path, begin: float, end: float) -> tuple[int, list[Record]]:
    """A process's waits in that time, and the work that it queued ahead of each."""
    *lines, _unfinished = file.read_text().split("\n")
    waits = [wait for wait in map(json.loads, lines) if begin < wait["time"] <= end]
    return len(waits), [each for wait in waits for each in wait["work"]]


def _count(run: Run, folder: Path, number: int) -> Counts:
    step = run.wait_for_steps(number)[number - 1]
    waits, work = work_between(folder / f"{run.pids()[0]}.jsonl", step.begin, step.end)
    return Counts(waits, work, run.peak_tensor_bytes())


def _count_peers(folder: Path, counts: Path, workload: Workload) -> tuple[dict[str, Counts], int]:
    """Unless it is given, at the largest power of two of rows that one of them has room for."""
    for rows in [workload.micro_batch_size] if workload.micro_batch_size else [8, 4, 2, 1]:
        found = {}
        for name, setting in _PEERS.items():
            try:
                with Peer(folder, replace(workload, micro_batch_size=rows), setting) as peer:
                    # The first step makes the optimizer's state.
                    found[name] = _count(peer, counts, 2)
            except RuntimeError as error:
                if "out of memory" not in str(error):
                    raise
                say(f"{name} has no room for a micro-batch of {rows}")
        if found:
            return found, rows
    raise RuntimeError("PyTorch has no room for that on this card.")


def _count_ballast(
    folder: Path, counts: Path, workload: Workload, changes: Record
) -> tuple[Counts, int]:
    """With what `ballast check` expects."""
    # As on a host with the memory for snapshots. A dry run takes none of it.
    with (
        Service(folder, "--snapshot-memory=1TiB") as service,
        Job(service, workload, changes) as job,
    ):
        if problems := service.records("nodes")[0]["gpu_problems"]:
            raise RuntimeError(problems[0])
        check = job.check()
        # The first use of each snapshot slot also pins it.
        for step in range(4, 100):
            counted = _count(job, counts, step)
            # A busy host puts a snapshot off, or spreads it over two steps. Count one that has all.
            share = counted.total("bytes", "transfer") / int(check["checkpoint_bytes"])
            if 0.999 < share < 1.1:
                break
        if len(job.attempts()) > 1 or not job.attempts()[0]["snapshots"]:
            raise RuntimeError(f"Ballast restarted, or took no snapshots: {job.attempts()}")
        return counted, int(check["memory_per_rank_bytes"])


def _print_operators(side: str, counts: Counts) -> None:
    rows = []
    for name in {each["name"] for each in counts.work}:
        own = [each for each in counts.work if each["name"] == name]
        rows.append([name, *(sum(e[key] for e in own) for key in ("launches", "bytes", "seconds"))])
    print_table(
        [side, "Launches", "GB", "Implied ms"],
        [
            [name, f"{launches:,}", f"{size / 1e9:,.1f}", f"{seconds * 1e3:,.1f}"]
            for name, launches, size, seconds in sorted(rows, key=lambda row: -row[3])
        ],
    )


def count_step(folder: Path, workload: Workload, changes: Record, by_operator: bool) -> bool:
    """Prints the table, and returns whether every target is met."""
    counts = folder / "counts"
    counts.mkdir()
    os.environ["SIMULATED_COUNTS"] = str(counts)
    peers, micro_batch = _count_peers(folder / "peer", counts, workload)
    workload = replace(workload, micro_batch_size=micro_batch)
    ours, expected = _count_ballast(folder / "service", counts, workload, changes)
    rows, verdicts = [], []

    def verdict(met: bool) -> str:
        verdicts.append(met)
        return "met" if met else "MISSED"

    def add(name: str, form: str, figure: Callable[[Counts], float], share: float = 0) -> None:
        figures = [figure(side) for side in (ours, *peers.values())]
        least = min(figures[1:])
        ratio = f"{figures[0] / least:.2f}" if least >= 0.1 else ""
        target = f"{share:g}, {verdict(figures[0] <= share * least)}" if share else ""
        rows.append([name, *(format(each, form) for each in figures), ratio, target])

    add("Waits for the device", ",", lambda c: c.waits)
    rows[-1][-2:] = "", f"1, {verdict(ours.waits == 1)}"
    add("Launches", ",.0f", lambda c: c.on_card("launches"), 0.5)
    add(
        "GB moved outside matmuls",
        ",.0f",
        lambda c: c.total("bytes", "attention", "other") / 1e9,
        0.4,
    )
    add("GB moved in matmuls", ",.0f", lambda c: c.total("bytes", "matmul") / 1e9)
    add("GB to and from the host", ".1f", lambda c: c.total("bytes", "transfer") / 1e9)
    add("TFLOP", ",.0f", lambda c: c.on_card("flops") / 1e12)
    add("Peak GiB", ".1f", lambda c: c.peak_bytes / _GIB, 0.6)
    error = expected / ours.peak_bytes - 1
    off = f"{expected / _GIB:.1f} ({error:+.1%})"
    rows.append(
        [
            "`ballast check`'s GiB",
            off,
            *[""] * (len(peers) + 1),
            f"5%, {verdict(abs(error) <= 0.05)}",
        ]
    )
    add("Seconds implied on the card", ".2f", lambda c: c.on_card("seconds"))
    add("Seconds implied on the link, meanwhile", ".2f", lambda c: c.total("seconds", "transfer"))

    print(
        f"One step of {workload.tokens_per_step:,} tokens in micro-batches of {micro_batch}, on a "
        f"simulated {os.environ['SIMULATED_CARDS']}. Nothing here is a measured speed.\n"
    )
    print_table(["Count", "Ballast", *peers, "Of the better", "Target"], rows)
    for side, counted in ({"Ballast": ours} | peers).items() if by_operator else ():
        _print_operators(side, counted)
    return all(verdicts)
