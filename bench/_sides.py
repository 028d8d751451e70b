"""The sides of a benchmark, Ballast and its peer, behind one interface."""

import getpass
import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, median
from typing import Self

from bench._service import Record, Service, memory_of, timestamp
from bench._workloads import Workload

_BENCH = Path(__file__).resolve().parent
_STALL = "ballast_checkpoint_stall_seconds_sum"
_ENDLESS = 1_000_000
# Freed tensors' pages are kept for the next step, as Ballast's ranks keep theirs.
_THRIFTY_MALLOC = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TOP_PAD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    "THP_MEM_ALLOC_ENABLE": "1",
}
# Rounding differences grow as a run goes on, so only its first steps are compared.
_COMPARED_STEPS = 8
# For a loss, relative to the other side's, by the narrower side's precision.
LOSS_TOLERANCE = {"fp32": 1e-4, "fp16": 3e-3, "bf16": 1e-2}


def loss_gap(ours: list[float], theirs: list[float]) -> tuple[float, int]:
    """The largest relative difference in the first steps of two runs, and how many steps."""
    gaps = [abs(a / b - 1) for a, b in zip(ours[:_COMPARED_STEPS], theirs, strict=False)]
    return max(gap if math.isfinite(gap) else math.inf for gap in gaps), len(gaps)


def starting_from(weights: Path) -> Record:
    """The changes that give a job a peer's weights, and its rows in the same order."""
    return {"model.path": weights, "model.init": "pretrained", "data.shuffle": False}


@dataclass(frozen=True)
class Setting:
    """How the peer is launched and how it trains."""

    launcher: str = "plain"
    parallel: str = "tuned-fsdp2"
    compiled: bool = False
    tuned_malloc: bool = False


@dataclass(frozen=True)
class Step:
    """It begins where the one before ended, so no time falls between steps."""

    attempt: int
    number: int
    begin: float
    end: float
    # The part of it spent standing still for a checkpoint, where the side reports that.
    blocked: float = 0.0

    @property
    def seconds(self) -> float:
        return self.end - self.begin


class Run(ABC):
    """Ranks in training."""

    # Steps at the start of a turn that may be slower than the rest.
    warm_up = 0
    # What a kill goes back to is saved every so many steps, and a save blocks for this long.
    save_interval = 1
    save_seconds = 0.0

    def __init__(self, workload: Workload) -> None:
        self.workload = workload

    @abstractmethod
    def measure(self, count: int) -> list[Step]:
        """That many steps in a row, taken at full speed and undisturbed by our looking."""

    @abstractmethod
    def peak_tensor_bytes(self) -> int: ...

    @abstractmethod
    def losses(self) -> list[float]:
        """Of the whole batch, from step 1 on."""

    @abstractmethod
    def steps(self) -> list[Step]:
        """Those of this turn, oldest first, with any that a restart undid."""

    @abstractmethod
    def pids(self) -> list[int]:
        """Of the newest attempt, by rank."""

    @abstractmethod
    def restored_step(self) -> int:
        """The steps already done when the newest attempt began."""

    @abstractmethod
    def last_step_of(self, attempt: int) -> int: ...

    @abstractmethod
    def written_at(self, step: int) -> float | None:
        """When that step's checkpoint was complete, if it is."""

    def peak_bytes(self) -> int:
        """The most that a rank has held: resident memory on CPUs, and tensors on a GPU."""
        if self.workload.device == "cuda":
            return self.peak_tensor_bytes()
        return max(memory_of(pid, "VmHWM") for pid in self.pids())

    def wait_for_steps(self, count: int, since: float = 0.0) -> list[Step]:
        """Returns the steps that began after `since`, once there are `count` of them."""
        while len(steps := [step for step in self.steps() if step.begin >= since]) < count:
            # Looking takes a core from the ranks, so look only when the steps should be there.
            due = 0.0
            if steps:
                due = steps[-1].end + (count - len(steps)) * min(s.seconds for s in steps)
            time.sleep(max(due - time.time(), 0.5))
        return steps


class Job(Run):
    """A Ballast job. Each turn has a new one, since a frozen job would misjudge its own pace."""

    warm_up = 3

    def __init__(
        self,
        service: Service,
        workload: Workload,
        changes: Mapping[str, object] | None = None,
    ) -> None:
        """It has no end, and default settings, but for `changes`, which are as for --set."""
        super().__init__(workload)
        self._service = service
        self._changes = changes or {}
        self._seen: dict[tuple[int, int], Step] = {}
        self._stalled_before = service.metrics()[_STALL]
        self._spec = {
            "resources": {
                "ranks": workload.ranks,
                "device": workload.device,
                "threads_per_rank": 1,
            },
            "model": {"path": workload.model, "init": "random"},
            "data": {
                "train": workload.data,
                "tokenizer": "bytes",
                "sequence_length": workload.sequence_length,
            },
            "training": {
                "steps": _ENDLESS,
                "batch_size": workload.batch_size,
                "micro_batch_size": workload.micro_batch_size,
                "precision": workload.precision,
            },
        }

    def __enter__(self) -> Self:
        self.id = self._service.submit(self._spec, self._changes)
        return self

    def __exit__(self, error: object, *_: object) -> None:
        # After an error the service may be gone, and saying so would hide that error.
        with suppress(*([RuntimeError] if error else [])):
            job = self._service.show(self.id)
            if job["state"] not in ("SUCCEEDED", "FAILED"):
                self._service.call("cancel", self.id)
            # The server may be deleting an old checkpoint too.
            shutil.rmtree(job["folder"], ignore_errors=True)

    def measure(self, count: int, after: int = warm_up) -> list[Step]:
        # Looking takes a core from the ranks, so the steps are those between two looks.
        pace = median(step.seconds for step in self.wait_for_steps(after)[-count:])
        since = time.time()
        time.sleep(1.1 * (count + 1) * pace)
        steps = self.wait_for_steps(count, since)[:count]
        if steps[0].attempt != steps[-1].attempt:
            raise RuntimeError(f"Ballast's job restarted: {self.attempts()[-2]['detail']}")
        return steps

    def peak_tensor_bytes(self) -> int:
        return max(int(rank["peak_memory_bytes"]) for rank in self.attempts()[-1]["ranks"])

    def losses(self) -> list[float]:
        return [float(row["loss"]) for row in self.rows()]

    def rows(self) -> list[Record]:
        return self._service.records("steps", self.id)

    def check(self) -> Record:
        return self._service.check(self._spec, self._changes)

    def finish(self) -> list[Step]:
        self._service.call("wait", self.id)
        return self.steps()

    def stalled_seconds(self) -> float:
        """For checkpoints, so far."""
        return self._service.metrics()[_STALL] - self._stalled_before

    def steps(self) -> list[Step]:
        known = len(self._seen)
        for row in self.rows():
            attempt, number, end = row["attempt"], row["step"], timestamp(row["end_time"])
            before = self._seen.get((attempt, number - 1))
            begin = before.end if before else end - row["seconds"]
            self._seen[attempt, number] = Step(attempt, number, begin, end)
        if len(self._seen) == known:
            job = self._service.show(self.id)
            if job["state"] == "FAILED":
                raise RuntimeError(f"Ballast's job failed: {job['state_reason']}")
        return sorted(self._seen.values(), key=lambda step: step.end)

    def pids(self) -> list[int]:
        return [rank["pid"] for rank in self.attempts()[-1]["ranks"]]

    def restored_step(self) -> int:
        return int(self.attempts()[-1]["start_step"])

    def last_step_of(self, attempt: int) -> int:
        return int(self.attempts()[attempt - 1]["end_step"])

    def written_at(self, step: int) -> float | None:
        # An event has the job's step, which by then may be past the checkpoint's.
        for event in self._service.records("events", self.id):
            if event["kind"] == "CHECKPOINT_COMMITTED" and event["step"] >= step:
                return timestamp(event["time"])
        return None

    def attempts(self) -> list[Record]:
        return list(self._service.show(self.id)["attempts"])


class Peer(Run):
    """torchrun and its ranks. They are slow to start, so between turns they are frozen."""

    def __init__(
        self,
        folder: Path,
        workload: Workload,
        setting: Setting,
        kills: int = 0,
        weights_to: Path | None = None,
    ) -> None:
        """Every peer starts from the same weights, which one may leave in `weights_to`."""
        super().__init__(workload)
        self._folder = folder
        self._setting = setting
        self._frozen: list[int] = []
        self._turn_began = 0.0
        self._command = [
            *(sys.executable, "-m", "bench._torchrun", setting.launcher),
            f"--nproc-per-node={workload.ranks}",
            f"--max-restarts={kills}",  # So a restart that no kill caused fails the benchmark.
            # Watching closely speeds a restart up, and takes time from the ranks.
            *(["--monitor-interval=0.01"] if kills else []),
            str(_BENCH / "_peer.py"),
            f"--folder={folder}",
            f"--model={workload.model}",
            f"--data={workload.data}",
            f"--sequence-length={workload.sequence_length}",
            f"--batch-size={workload.batch_size}",
            f"--micro-batch-size={workload.micro_batch_size}",
            f"--device={workload.device}",
            f"--precision={workload.precision}",
            f"--parallel={setting.parallel}",
            *(["--compile"] if setting.compiled else []),
            *([f"--weights-to={weights_to}"] if weights_to else []),
        ]
        folder.mkdir()
        (folder / "log.jsonl").touch()

    def __enter__(self) -> Self:
        settings = {
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "HF_HUB_OFFLINE": "1",
            "TMPDIR": str(self._folder),
            # Its usual place, so that what was compiled outlasts this folder.
            "TORCHINDUCTOR_CACHE_DIR": f"{tempfile.gettempdir()}/torchinductor_{getpass.getuser()}",
        }
        if self._setting.tuned_malloc:
            settings |= _THRIFTY_MALLOC
        with (self._folder / "output.txt").open("w") as output:
            self._process = subprocess.Popen(
                self._command,
                cwd=_BENCH.parent,
                env=os.environ | settings,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        return self

    def __exit__(self, *_: object) -> None:
        self._thaw()
        self._process.terminate()  # torchrun ends its ranks, by force if it must.
        self._process.wait()
        shutil.rmtree(self._folder)

    @contextmanager
    def turn(self) -> Iterator[Self]:
        self._turn_began = time.time()
        self._thaw()
        yield self
        self._frozen = [self._process.pid, *self.pids()]
        for pid in self._frozen:
            os.kill(pid, signal.SIGSTOP)
        # Done for it here, so that it does not pay for pruning.
        saves = sorted(self._folder.glob("saves/*/.metadata"), key=lambda p: int(p.parent.name))
        for metadata in saves[: -1 if (self._folder / "interval").exists() else None]:
            shutil.rmtree(metadata.parent)

    def measure(self, count: int) -> list[Step]:
        return self.wait_for_steps(count)[-count:]

    def peak_tensor_bytes(self) -> int:
        return int(self._log("step")[-1]["peak"])

    def losses(self) -> list[float]:
        by_step = defaultdict(list)
        for record in self._log("loss"):
            by_step[record["step"]].append(record["loss"])
        return [mean(losses) for losses in by_step.values() if len(losses) == self.workload.ranks]

    def save_every(self, steps: int) -> None:
        """From the next attempt on."""
        self.save_interval = steps
        (self._folder / "interval").write_text(str(steps))

    def request_async_save(self, step: int, method: str) -> None:
        """The step must be far enough ahead for every rank to find the request."""
        (self._folder / f"request-{step}").write_text(method)

    def steps(self) -> list[Step]:
        return [
            Step(r["attempt"], r["step"], r["began"], r["ended"], r["blocked"])
            for r in self._log("step")
            if r["began"] >= self._turn_began
        ]

    def pids(self) -> list[int]:
        newest = self._log("started")[-self.workload.ranks :]
        return [r["pid"] for r in sorted(newest, key=lambda r: r["rank"])]

    def restored_step(self) -> int:
        return int(self._log("started")[-1]["step"])

    def last_step_of(self, attempt: int) -> int:
        return max(int(r["step"]) for r in self._log("step") if r["attempt"] == attempt)

    def written_at(self, step: int) -> float | None:
        return next((r["time"] for r in self._log("written") if r["step"] == step), None)

    def _log(self, kind: str) -> list[Record]:
        *lines, _unfinished = (self._folder / "log.jsonl").read_text().split("\n")
        records = [json.loads(line) for line in lines]
        if self._process.poll() is not None or any(r["kind"] == "failed" for r in records):
            output = (self._folder / "output.txt").read_text()
            # torchrun's own report comes last, and does not say why.
            cause = re.search(r"\w+(Error|Exception|Compiler): .*", output)
            raise RuntimeError(f"The peer failed: {cause[0] if cause else ''}\n\n{output[-6000:]}")
        return [record for record in records if record["kind"] == kind]

    def _thaw(self) -> None:
        while self._frozen:
            os.kill(self._frozen.pop(), signal.SIGCONT)
