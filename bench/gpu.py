"""Everything that needs a GPU, through the real server, as one table.

kernels   ballast-kernel-tests
parity    fp32 and bf16 against transformers on the CPU; and that NCCL carries the collectives
overflow  fp16 from a scale of 2^40, and with a weight beyond its range
kill      SIGKILL to a rank, then the same bytes as an undisturbed run
oom       a micro-batch that overfills the device
features  LoRA, 8-bit moments, recomputation and evaluation
models    a mixture of experts and a hybrid on the transformers engine, as in `bench models`
speed     the `gpu` workload against PyTorch eager, with snapshots on; then what a kill costs
compile   the same against torch.compile
variants  the same with LoRA, with 8-bit moments, and with recomputation

A row that fails says why, and the rest go on. The status is 1 if any failed. A missed target for
speed is no failure. docs/performance.md gives the method.
"""

import argparse
import math
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import mean

from transformers.utils import logging

from bench._checks import Checks, kernel_tests, save_miniature
from bench._counts import count_step
from bench._peak import MatrixPeak
from bench._service import Record, Service, until
from bench._sides import LOSS_TOLERANCE, Job, Peer, Run, Setting, Step, loss_gap, starting_from
from bench._tables import machine, print_table, say
from bench._workloads import (
    Workload,
    add_parts,
    add_text_option,
    at_least,
    repeat_text,
    workload_named,
)

_PARTS = [
    "kernels",
    "parity",
    "overflow",
    "kill",
    "oom",
    "features",
    "models",
    "speed",
    "compile",
    "variants",
]
_KERNELS = ["libtorch", "fused"]
# By part: the peer's name, its setting, and how many times its speed Ballast should reach.
_PEERS = {
    "speed": ("PyTorch eager", Setting(), 1.3),
    "compile": ("torch.compile", Setting(compiled=True), 1.0),
}
_VARIANTS: dict[str, Record] = {
    "LoRA": {"model.lora.rank": 16},
    "8-bit moments": {"optimizer.type": "adamw_8bit"},
    "recomputation": {"training.recompute_activations": True},
}
# On an H100.
_TOKENS_A_SECOND = 58_000
_KILL_SECONDS = 10
_WARM_UP = 3
_MEASURED_STEPS = 3
_REHEARSAL_MEMORY = 48 << 20
_GIB = 1 << 30


class OutOfTimeError(Exception):
    pass


class Table:
    """Runs checks and keeps a row for each, whatever becomes of it."""

    def __init__(self, seconds: float) -> None:
        self.rows: list[list[str]] = []
        self.failed = False
        self._deadline = time.monotonic() + seconds
        # So that one which hangs leaves time for the others.
        self._longest = seconds / 3

    def add(self, name: str, kernels: str, result: str, detail: str, seconds: str = "") -> None:
        self.rows.append([name, kernels, result, detail, seconds])
        say(" | ".join(self.rows[-1]))

    def run(self, name: str, kernels: str, check: Callable[[], str], done: str = "passed") -> None:
        began = time.monotonic()
        allowed = int(min(self._longest, self._deadline - began))

        def give_up(*_: object) -> None:
            raise OutOfTimeError(f"out of time after {max(allowed, 0)} s; see --seconds")

        signal.signal(signal.SIGALRM, give_up)
        try:
            if allowed < 1:
                give_up()
            signal.alarm(allowed)
            result, detail = done, check()
        except Exception as error:
            traceback.print_exc()
            self.failed = True
            reason = " ".join(str(error).partition("\n\n")[0].split())
            result, detail = "FAILED", reason[:400] or repr(error)
        finally:
            signal.alarm(0)
        self.add(name, kernels, result, detail, f"{time.monotonic() - began:.0f}")


class Speeds:
    """The sides run one after another, since each wants the whole of the GPU's memory."""

    def __init__(self, service: Service, workload: Workload, memory_bytes: int) -> None:
        self.tokens_a_second: dict[str, float] = {}
        self.kill_seconds: float | None = None
        self._service = service
        self._workload = workload
        self._memory_bytes = memory_bytes
        self._peak: float | None = None
        self._weights = service.folder / "weights"
        # Of the first peer that ran, whose weights Ballast then starts from.
        self._losses: list[float] = []

    def peak(self) -> str:
        with MatrixPeak(self._workload.device, 1) as peak:
            rates = peak.measure()
        method, self._peak = max(rates.items(), key=lambda item: item[1])
        return (
            f"{self._peak / 1e9:,.0f} GFLOP/s ({method}); "
            f"a token counts as {self._workload.flops_per_token / 1e6:,.0f} MFLOP"
        )

    def ballast(self, kernels: str) -> str:
        """The default set runs as users run it, with snapshots, and is then killed."""
        as_users_run = kernels == "fused"
        changes = {"training.kernels": kernels, "checkpoint.snapshots": as_users_run}
        with self._job(changes) as job:
            detail = self._note(kernels, job, *_settled_job(job))
            if as_users_run and job.attempts()[-1]["snapshots"]:
                self.kill_seconds = _cost_of_a_kill(job)
            return detail

    def variant(self, name: str) -> str:
        with self._job(_VARIANTS[name] | {"checkpoint.snapshots": False}) as job:
            return self._note(name, job, *_settled_job(job), compares=name == "recomputation")

    def _job(self, changes: Record) -> Job:
        # No checkpoint falls due, but a job starts only with room for one more than it keeps.
        changes = changes | {"checkpoint.keep": 1}
        if self._losses:
            changes |= starting_from(self._weights)
        return Job(self._service, self._workload, changes)

    def peer(self, name: str, setting: Setting) -> str:
        # From a row for each 16 GiB, which is about the most that it can fit, downwards.
        rows = 1 << int(math.log2(max(self._memory_bytes / (16 * _GIB), 2)))
        while True:
            workload = replace(self._workload, micro_batch_size=rows)
            folder, weights = self._service.folder / "peer", None if self._losses else self._weights
            try:
                with Peer(folder, workload, setting, weights_to=weights) as peer:
                    detail = self._note(name, peer, _settled_steps(peer), f"micro-batch {rows}")
                    self._losses = self._losses or peer.losses()
                    return detail
            except RuntimeError as error:
                if rows == 1 or "out of memory" not in str(error):
                    raise
                say(f"{name} has no room for a micro-batch of {rows}")
                rows //= 2

    def _note(
        self, side: str, run: Run, steps: list[Step], layout: str, compares: bool = True
    ) -> str:
        speed = self._workload.tokens_per_step / mean(step.seconds for step in steps)
        share = self._peak and speed * self._workload.flops_per_token / self._peak
        detail = (
            f"{speed:,.0f} tokens a second{f', {share:.0%} of the peak' if share else ''}; "
            f"{layout}; {run.peak_bytes() / _GIB:.1f} GiB"
        )
        first, *later = losses = run.losses()
        if not min(later) < first or not math.isfinite(sum(later)):
            raise RuntimeError(f"{detail}; but it is not learning: {losses}")
        if self._losses and compares:
            gap, count = loss_gap(losses, self._losses)
            detail += f"; {count} losses within {gap:.0e} of the first peer's"
            if gap > LOSS_TOLERANCE[self._workload.precision]:
                raise RuntimeError(f"{detail}, which is too far\n\n{losses}\n{self._losses}")
        self.tokens_a_second[side] = speed
        return detail


def _settled_steps(run: Run) -> list[Step]:
    """Of one attempt, after those that compile or tune."""
    seen = run.wait_for_steps(1)
    while sum(step.attempt == seen[-1].attempt for step in seen) < _WARM_UP + _MEASURED_STEPS:
        seen = run.wait_for_steps(len(seen) + 1)
    return seen[-_MEASURED_STEPS:]


def _settled_job(job: Job) -> tuple[list[Step], str]:
    steps, attempt = _settled_steps(job), job.attempts()[-1]
    snapshots = "on" if attempt["snapshots"] else "off"
    return steps, f"micro-batch {attempt['micro_batch_size']}; snapshots {snapshots}"


def _cost_of_a_kill(job: Job) -> float:
    """How much later than otherwise the step after the kill ends."""
    *_, before, last = job.steps()
    os.kill(job.pids()[0], signal.SIGKILL)

    def next_new_step() -> Step | None:
        steps = job.steps()
        done = max(step.number for step in steps if step.attempt == last.attempt)
        return next((s for s in steps if s.attempt > last.attempt and s.number > done), None)

    after = until(next_new_step, "the restart", 0.5)
    if (source := job.attempts()[-1]["restored_from"]) != "SNAPSHOT":
        raise RuntimeError(f"the killed job was restored from {source}")
    return after.end - last.end - (after.number - last.number) * (last.end - before.end)


def _check(table: Table, checks: Checks, parts: list[str]) -> None:
    if "kernels" in parts:
        table.run("Kernel tests", "", partial(kernel_tests, checks.device))
    if "parity" in parts and checks.device == "cuda":
        table.run("NCCL", "", checks.nccl)
    for model_type in ("qwen3_moe", "lfm2") if "models" in parts else ():
        table.run(f"{model_type} on transformers", "auto", partial(checks.model, model_type))
    for kernels in _KERNELS:
        for part, name, check in [
            ("parity", "Parity in fp32", lambda kernels: checks.parity(kernels, "fp32")),
            ("parity", "Parity in bf16", lambda kernels: checks.parity(kernels, "bf16")),
            ("overflow", "fp16 overflow", checks.overflow),
            ("overflow", "fp16 out of range", checks.widening),
            ("kill", "Kill and resume", checks.kill),
            ("oom", "Out of memory", checks.out_of_memory),
            ("features", "LoRA", checks.lora),
            ("features", "8-bit moments", checks.eight_bit),
            ("features", "Recomputation", checks.recomputation),
            ("features", "Evaluation", checks.evaluation),
        ]:
            if part in parts:
                table.run(name, kernels, partial(check, kernels))


def _measure(table: Table, speeds: Speeds, parts: list[str], judged: bool) -> None:
    table.run("Matrix peak", "", speeds.peak, "measured")
    peers = [peer for part, peer in _PEERS.items() if part in parts]
    sides = [(name, "", partial(speeds.peer, name, setting)) for name, setting, _ in peers]
    # After one peer, for its weights, and before a compiler can use up the time.
    sides[1:1] = [("Ballast", kernels, partial(speeds.ballast, kernels)) for kernels in _KERNELS]
    if "variants" in parts:
        sides += [(f"With {name}", "auto", partial(speeds.variant, name)) for name in _VARIANTS]
    for side in sides:
        table.run(*side, "measured")

    def judge(name: str, kernels: str, met: bool, figure: str, target: str) -> None:
        result = ("met" if met else "MISSED") if judged else "measured"
        table.add(name, kernels, result, f"{figure}; the target on an H100 is {target}")

    known = speeds.tokens_a_second
    for kernels in _KERNELS:
        for peer, _, target in peers:
            if kernels in known and peer in known:
                ratio = known[kernels] / known[peer]
                name = f"Ballast over {peer}"
                judge(name, kernels, ratio >= target, f"{ratio:.2f} times", f"{target:g}")
    if speed := known.get("fused"):
        met = speed >= _TOKENS_A_SECOND
        judge("Tokens a second", "fused", met, f"{speed:,.0f}", f"{_TOKENS_A_SECOND:,}")
    if (cost := speeds.kill_seconds) is not None:
        judge("A kill costs", "fused", cost < _KILL_SECONDS, f"{cost:.1f} s", f"{_KILL_SECONDS} s")


def _speed_workload(folder: Path, text: Path, device: str) -> Workload:
    workload = workload_named("gpu", folder / "train.txt")
    if device == "cpu":
        model = save_miniature(folder / "miniature")
        workload = replace(workload, model=model, batch_size=4, sequence_length=64, device="cpu")
    repeat_text(text, workload.data, max(32 * workload.tokens_per_step, 1 << 20))
    return workload


def _setting(text: str) -> tuple[str, str]:
    field, value = text.split("=", 1)
    return field, value


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "./dev bench gpu", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add_parts(parser, _PARTS)
    add_text_option(parser)
    add = parser.add_argument
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu is a small rehearsal")
    add("--seconds", type=at_least(1), default=560, metavar="N", help="for all rows (default: 560)")
    add("--simulated", action="store_true", help="count one step on a simulated H100 instead")
    add("--micro-batch", type=at_least(1), metavar="N", help="with --simulated: for all sides")
    add("--operators", action="store_true", help="with --simulated: list the counts by operator")
    add(
        "--set",
        action="append",
        default=[],
        type=_setting,
        metavar="FIELD=VALUE",
        help="with --simulated: changes Ballast's job",
    )
    return parser.parse_intermixed_args()


def main() -> int:
    options = _parse_options()
    parts, device = options.parts or _PARTS, options.device
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    logging.disable_progress_bar()
    table = Table(options.seconds)
    real = device == "cuda" and "SIMULATED_CARDS" not in os.environ
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if options.simulated:
            workload = _speed_workload(folder, options.text, "cuda")
            workload = replace(workload, micro_batch_size=options.micro_batch)
            return int(not count_step(folder, workload, dict(options.set), options.operators))
        with Service(folder / "checks") as service:
            hardware, ranks, memory = "A rehearsal without a GPU", 1, _REHEARSAL_MEMORY
            if device == "cuda":
                [node] = service.records("nodes")
                if not (gpus := node["gpus"]):
                    why = " ".join(node["gpu_problems"]) or "--device cpu rehearses without one."
                    say(f"Ballast finds no GPU here. {why}")
                    return 2
                hardware = f"{len(gpus)} x {'' if real else 'simulated '}{gpus[0]['name']}"
                ranks, memory = min(len(gpus), 2), int(gpus[0]["memory_bytes"])
            _check(table, Checks(service, device, ranks, memory, options.text), parts)
        if {*_PEERS, "variants"} & {*parts}:
            with Service(folder / "speed") as service:
                speeds = Speeds(service, _speed_workload(folder, options.text, device), memory)
                _measure(table, speeds, parts, judged=real)
    versions = f"PyTorch {version('torch')}, transformers {version('transformers')}"
    print(f"{hardware}; {machine()}; {versions}.\n")
    print_table(["Check", "Kernels", "Result", "Detail", "Seconds"], table.rows)
    return int(table.failed)


if __name__ == "__main__":
    sys.exit(main())
