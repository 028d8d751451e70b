"""Training speed and memory on CPUs, beside FSDP2, DDP and torch.compile with transformers.

The sides take short turns in a rotating order. A figure is the median over the rounds, and a ratio
is the median of those taken within a round. The status is 1 if the sides' losses disagree; a missed
target is no failure. docs/performance.md gives the method.

tiny       fp32 against every peer, and against the machine's matmul peak
small      the same, with targets
precision  fp16 and bf16 against Ballast's own fp32
large      speed and memory against FSDP2, with snapshots off
large-ddp  the same against DDP, plain and compiled
engines    the transformers engine against the native one and default FSDP2, on small
engines-large  the same on large, with memory
start      submit to first finished step, against torchrun's launch to first step
scale      ten times the steps, and ten times the data
packing    rows of unequal length, against the padded peer and against full rows
"""

import argparse
import math
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from statistics import mean, median

from bench import _rows
from bench._peak import MatrixPeak
from bench._results import Figure, Measured, Results
from bench._service import Service, memory_of, until
from bench._sides import Job, Peer, Run, Setting, Step, starting_from
from bench._tables import machine, rotated, say
from bench._workloads import (
    Workload,
    add_parts,
    add_text_option,
    at_least,
    filled_file,
    repeat_text,
    workload_named,
)

_PEERS = {
    "default FSDP2": Setting(parallel="fsdp2"),
    "tuned FSDP2": Setting(tuned_malloc=True),
    "DDP": Setting(parallel="ddp", tuned_malloc=True),
    "DDP with torch.compile": Setting(parallel="ddp", compiled=True, tuned_malloc=True),
}
# Waiting peers stay in memory, so `large` meets them two at a time.
_FSDP2 = ["default FSDP2", "tuned FSDP2"]
_DDP = ["DDP", "DDP with torch.compile"]
_MIB = 1 << 20

_SPEED = Figure("Tokens a second", ",.0f")
_MEMORY = Figure("Peak resident MiB a rank", ",.0f")
_SHARE = Figure("MFU", ".0%")
_SECONDS = Figure("Seconds", ".2f")
_PACE = Figure("Milliseconds a step", ".1f")
_OWN_MEMORY = Figure("A rank's MiB, mapped files aside", ".1f")
_SERVICE_MEMORY = Figure("Server's and agent's MiB", ".1f")

Turn = Callable[[], Measured]


def _speed(run: Run, steps: list[Step], tokens_per_step: float | None) -> Measured:
    tokens = tokens_per_step or run.workload.tokens_per_step
    speed = tokens / mean(step.seconds for step in steps)
    return Measured({_SPEED: speed, _MEMORY: run.peak_bytes() / _MIB}, run.losses())


@dataclass(frozen=True)
class Bench:
    service: Service
    text: Path
    options: argparse.Namespace

    def workload(self, name: str) -> Workload:
        return workload_named(name, self.text)

    def steps(self, usual: int) -> int:
        return self.options.steps or usual

    @property
    def weights(self) -> Path:
        """Where the newest peers left their initial weights."""
        return self.service.folder / "weights"

    @property
    def like_peers(self) -> dict[str, object]:
        return {} if self.options.no_peers else starting_from(self.weights)

    def job(self, workload: Workload, changes: Mapping[str, object] | None = None) -> Job:
        return Job(self.service, workload, {**(changes or {}), **dict(self.options.set)})

    def ballast(
        self,
        workload: Workload,
        steps: int,
        changes: Mapping[str, object] | None = None,
        tokens_per_step: float | None = None,
        after: int = Job.warm_up,
    ) -> Turn:
        def turn() -> Measured:
            with self.job(workload, changes) as job:
                return _speed(job, job.measure(steps, after), tokens_per_step)

        return turn

    @contextmanager
    def peers(
        self, names: list[str], workload: Workload, steps: int, tokens_per_step: float | None = None
    ) -> Iterator[dict[str, Turn]]:
        """Started and warmed up, one after another."""

        def turn_of(peer: Peer) -> Turn:
            def turn() -> Measured:
                with peer.turn():
                    return _speed(peer, peer.measure(steps), tokens_per_step)

            return turn

        with ExitStack() as stack:
            turns: dict[str, Turn] = {}
            for name in [] if self.options.no_peers else names:
                say(f"Starting {name}")
                # torch.compile cannot work in a folder with a space in its name.
                folder = self.service.folder / name.replace(" ", "-")
                weights = None if turns else self.weights
                peer = Peer(folder, workload, _PEERS[name], weights_to=weights)
                with stack.enter_context(peer).turn():
                    peer.wait_for_steps(1)  # The second, frozen part-way, is not counted either.
                turns[name] = turn_of(peer)
            yield turns

    def interleave(self, sides: dict[str, Turn], usual_rounds: int, rotate: bool = True) -> Results:
        turns: dict[str, list[Measured]] = {side: [] for side in sides}
        rounds = self.options.rounds or usual_rounds
        for number in range(rounds):
            for side in rotated(list(sides), number if rotate else 0):
                turns[side].append(sides[side]())
                say(f"Round {number + 1} of {rounds}, {side}. {turns[side][-1]}")
        return Results(turns)


def _against_peak(bench: Bench, workload: Workload, sides: dict[str, Turn], rounds: int) -> Results:
    """Interleaves the sides with the matmul peak, and prints that."""
    with MatrixPeak(workload.device, workload.ranks) as peak:
        peak.measure()  # Or the workers would still be importing during the first turn.

        def turn() -> Measured:
            return Measured({Figure(way, ".0f"): v / 1e9 for way, v in peak.measure().items()})

        results = bench.interleave(sides | {"GFLOP/s": turn}, rounds)
    rates = [turn.figures for turn in results.turns.pop("GFLOP/s")]
    medians = {way: median(of_round[way] for of_round in rates) for way in rates[0]}
    best = max(medians, key=medians.__getitem__)
    for turns in results.turns.values():
        for measured, of_round in zip(turns, rates, strict=True):
            flops = measured.figures[_SPEED] * workload.flops_per_token
            measured.figures[_SHARE] = flops / 1e9 / of_round[best]
    methods = "; ".join(f"{way.name}: {rate:.0f}" for way, rate in medians.items())
    print(
        f"A token of `{workload.model.name}` counts as {workload.flops_per_token / 1e6:.1f} MFLOP. "
        f"The matmul peak is the best of these fp32 GFLOP/s, with {workload.ranks} cores busy, "
        f"by library and size. {methods}.\n"
    )
    return results


def _beside_peers(
    bench: Bench,
    name: str,
    peers: list[str],
    steps: int,
    rounds: int,
    snapshots: bool = True,
    after: int = Job.warm_up,
) -> tuple[Results, list[str]]:
    """Also returns the peers that ran."""
    workload, steps = bench.workload(name), bench.steps(steps)
    changes = bench.like_peers | ({} if snapshots else {"checkpoint.snapshots": False})
    with bench.peers(peers, workload, steps) as turns:
        sides = {"Ballast": bench.ballast(workload, steps, changes, after=after), **turns}
        results = _against_peak(bench, workload, sides, rounds)
    for peer in turns:
        results.compare_losses("Ballast", peer)
    results.title = f"`{name}` in fp32 on 2 ranks{'' if snapshots else ', with snapshots off'}."
    return results, list(turns)


def _tiny(bench: Bench) -> Results:
    results, peers = _beside_peers(bench, "tiny", list(_PEERS), steps=30, rounds=5)
    for peer in peers:
        results.compare(_SPEED, "Ballast", peer)
    return results


def _small(bench: Bench) -> Results:
    results, peers = _beside_peers(bench, "small", list(_PEERS), steps=6, rounds=5)
    if peers:
        results.compare(_SPEED, "Ballast", "default FSDP2", least=1.4)
        fastest = max(peers, key=lambda side: median(results.of(side, _SPEED)))
        results.compare(_SPEED, "Ballast", fastest, least=1.15)
        results.title += f" The fastest peer is {fastest}."
    results.judge(f"{_SHARE.name}: Ballast", results.of("Ballast", _SHARE), least=0.75)
    return results


def _precision(bench: Bench) -> Results:
    sides = {
        name: bench.ballast(replace(bench.workload("small"), precision=name), bench.steps(6))
        for name in ("fp32", "fp16", "bf16")
    }
    results = bench.interleave(sides, 5)
    for name in "fp16", "bf16":
        results.compare(_SPEED, name, "fp32", least=0.8)
        results.compare_losses(name, "fp32", name)
    results.title = "Ballast on `small` in each precision."
    return results


def _large(bench: Bench, names: list[str], least: float = 0, most: float = math.inf) -> Results:
    """The bounds are on speed and on memory."""
    results, peers = _beside_peers(
        bench, "large", names, steps=2, rounds=3, snapshots=False, after=2
    )
    for peer in peers:
        results.compare(_SPEED, "Ballast", peer, least=least)
        results.compare(_MEMORY, "Ballast", peer, most=most)
    return results


def _engines(bench: Bench, name: str, steps: int, rounds: int) -> Results:
    workload, steps, large = bench.workload(name), bench.steps(steps), name == "large"
    changes = bench.like_peers | {"checkpoint.snapshots": not large}
    after = 2 if large else Job.warm_up
    with bench.peers(["default FSDP2"], workload, steps) as peers:
        ours = {
            engine: bench.ballast(
                workload, steps, changes | {"training.engine": engine}, after=after
            )
            for engine in ("transformers", "native")
        }
        results = _against_peak(bench, workload, ours | peers, rounds)
    results.compare(_SPEED, "transformers", "native", least=0.8)
    results.compare_losses("transformers", "native")
    for peer in peers:
        results.compare(_SPEED, "transformers", peer, least=1.15)
        results.compare(_SPEED, "native", peer)
        results.compare_losses("transformers", peer)
        if large:
            results.compare(_MEMORY, "transformers", peer, most=0.7)
    results.title = f"Both engines on `{name}`, in fp32 on 2 ranks."
    return results


def _start(bench: Bench) -> Results:
    workload = bench.workload("small")

    def submit(data: Path) -> Measured:
        job = bench.job(replace(workload, data=data), {"training.steps": 1})
        began = time.time()
        with job:
            return Measured({_SECONDS: job.finish()[0].end - began})

    def with_new_data() -> Measured:
        data = bench.service.folder / "new.txt"
        data.write_bytes(f"{time.time()}\n".encode() + bench.text.read_bytes())
        return submit(data)

    def launch() -> Measured:
        peer = Peer(bench.service.folder / "launch", workload, _PEERS["default FSDP2"])
        began = time.time()
        with peer:
            return Measured({_SECONDS: peer.wait_for_steps(1)[0].end - began})

    ours: dict[str, Turn] = {
        "Ballast with new data": with_new_data,
        "Ballast with prepared data": lambda: submit(bench.text),
    }
    theirs: dict[str, Turn] = {} if bench.options.no_peers else {"torchrun": launch}
    submit(bench.text)
    results = bench.interleave(ours | theirs, 3)
    for peer in theirs:
        for side in ours:
            results.compare(_SECONDS, side, peer, most=0.1)
    results.title = "From submitting or launching `small` to the end of its first step."
    return results


def _scale(bench: Bench) -> Results:
    # The less a step computes, the more plainly anything that grows beside it shows.
    workload, steps = bench.workload("tiny"), bench.steps(50)
    more = repeat_text(
        bench.text, bench.service.folder / "more.txt", 10 * bench.text.stat().st_size
    )

    def turn(data: Path, after: int) -> Measured:
        # Each has a service of its own, whose memory no earlier job has grown.
        with (
            tempfile.TemporaryDirectory(dir=bench.service.folder) as folder,
            Service(Path(folder)) as service,
            replace(bench, service=service).job(replace(workload, data=data)) as job,
        ):
            pace = median(step.seconds for step in job.measure(steps, after))
            endpoint = until(service.endpoint, "the server")
            programs = endpoint["server_pid"], endpoint["agent_pid"]
            figures = {
                _PACE: 1000 * pace,
                _MEMORY: job.peak_bytes() / _MIB,
                _OWN_MEMORY: max(memory_of(p, "RssAnon", "RssShmem") for p in job.pids()) / _MIB,
                _SERVICE_MEMORY: sum(memory_of(pid, "VmHWM") for pid in programs) / _MIB,
            }
            return Measured(figures)

    # In this order, the plain run's steps lie next to those that each of the others measures.
    sides: dict[str, Turn] = {
        "ten times the steps": lambda: turn(bench.text, 10 * steps),
        "the plain run": lambda: turn(bench.text, steps),
        "ten times the data": lambda: turn(more, steps),
    }
    results = bench.interleave(sides, 3, rotate=False)
    for side in "ten times the steps", "ten times the data":
        results.compare(_PACE, side, "the plain run", most=1.05)
        results.compare(_OWN_MEMORY, side, "the plain run", most=1.05)
        results.compare(_SERVICE_MEMORY, side, "the plain run", most=1.05)
    megabytes = bench.text.stat().st_size / 1e6
    results.title = f"Ballast on `tiny`. The plain run does {steps} steps on {megabytes:.1f} MB."
    return results


def _packing(bench: Bench) -> Results:
    small, steps = bench.workload("small"), bench.steps(2)
    pairs = bench.options.pairs or _rows.cut_pairs(bench.text.read_bytes())
    # An epoch is as long as a turn, so every turn has the same batches.
    rows = _rows.sample_rows(pairs, steps * small.batch_size)
    lengths = [len(row["input_ids"]) for row in rows]
    data = _rows.write_rows(bench.service.folder / "rows.jsonl", rows)
    ragged = replace(small, data=data, sequence_length=max(lengths))
    full = replace(small, sequence_length=round(mean(lengths)))
    tokens = sum(lengths) / steps
    with bench.peers(["DDP"], ragged, steps, tokens) as peers:
        changes = bench.like_peers | {"data.shuffle": False}
        sides = {
            "Ballast": bench.ballast(ragged, steps, changes, tokens, after=1),
            "Ballast on full rows": bench.ballast(full, steps, after=1),
            **peers,
        }
        results = bench.interleave(sides, 3)
    for side in list(sides)[1:]:
        results.compare(_SPEED, "Ballast", side)
    for peer in peers:
        results.compare_losses("Ballast", peer)
    size = small.micro_batch_size or 1
    padded = sum(size * max(lengths[i : i + size]) for i in range(0, len(lengths), size))
    results.title = (
        f"`small` on {len(rows)} rows of {min(lengths)} to {max(lengths)} tokens, from "
        f"{bench.options.rows.name if bench.options.rows else 'made-up pairs'}. Only real tokens "
        f"count. Of the peer's, {1 - sum(lengths) / padded:.0%} are padding. Full rows have the "
        f"mean length, {full.sequence_length}."
    )
    return results


_PARTS: dict[str, Callable[[Bench], Results]] = {
    "tiny": _tiny,
    "small": _small,
    "precision": _precision,
    "large": lambda bench: _large(bench, _FSDP2, least=1.5, most=0.6),
    "large-ddp": lambda bench: _large(bench, _DDP),
    "engines": lambda bench: _engines(bench, "small", steps=6, rounds=5),
    "engines-large": lambda bench: _engines(bench, "large", steps=2, rounds=3),
    "start": _start,
    "scale": _scale,
    "packing": _packing,
}


def _change(text: str) -> tuple[str, str]:
    field, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError("expected FIELD=VALUE")
    return field, value


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "./dev bench train", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add_parts(parser, list(_PARTS))
    add_text_option(parser)
    add("--rows", type=filled_file, metavar="FILE", help="prompts and completions, in JSONL")
    add("--rounds", type=at_least(1), metavar="N", help="default: 3 or 5, by the part")
    add("--steps", type=at_least(1), metavar="N", help="measured in a turn; default: by the part")
    add("--no-peers", action="store_true", help="measure only Ballast")
    add("--set", type=_change, action="append", default=[], help="FIELD=VALUE, for Ballast's jobs")
    options = parser.parse_intermixed_args()
    try:
        options.pairs = options.rows and _rows.read_pairs(options.rows)
    except ValueError as error:
        parser.error(str(error))
    return options


def main() -> int:
    options = _parse_options()
    # Unwinding is what ends the frozen peers and deletes the jobs' files.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    changes = "".join(f" Ballast has {field}={value}." for field, value in options.set)
    print(
        f"{machine()}; PyTorch {version('torch')}, transformers {version('transformers')}."
        f"{changes}\n"
    )
    same_work = True
    with tempfile.TemporaryDirectory() as folder, Service(Path(folder)) as service:
        bench = Bench(service, repeat_text(options.text, service.folder / "train.txt"), options)
        for part in options.parts or _PARTS:
            print(f"### {part}\n", flush=True)
            began = time.monotonic()
            results = _PARTS[part](bench)
            results.print()
            same_work &= results.same_work
            say(f"{part} took {time.monotonic() - began:.0f} s")
    return int(not same_work)


if __name__ == "__main__":
    sys.exit(main())
