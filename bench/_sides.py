"""The sides of the recovery benchmark, Ballast and its peer, behind one interface."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from bench._service import Record, Service, timestamp

RANKS = 2
SEQUENCE_LENGTH = 128
_BENCH = Path(__file__).resolve().parent
_STALL = "ballast_checkpoint_stall_seconds_sum"
_ENDLESS = 1_000_000


@dataclass(frozen=True)
class Workload:
    name: str
    text: Path
    batch_size: int
    micro_batch_size: int

    @property
    def model(self) -> Path:
        return _BENCH / "workloads" / self.name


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
        self, service: Service, workload: Workload, steps: int = _ENDLESS, **checkpoint: int
    ) -> None:
        self._service = service
        self._seen: dict[tuple[int, int], Step] = {}
        self._stalled_before = service.metrics()[_STALL]
        self._spec = {
            "resources": {"ranks": RANKS, "device": "cpu"},
            "model": {"path": workload.model, "init": "random"},
            "data": {
                "train": workload.text,
                "tokenizer": "bytes",
                "sequence_length": SEQUENCE_LENGTH,
            },
            "training": {
                "steps": steps,
                "batch_size": workload.batch_size,
                "micro_batch_size": workload.micro_batch_size,
                "precision": "fp32",
            },
            "checkpoint": checkpoint,
        }

    def __enter__(self) -> Self:
        self._id = self._service.submit(self._spec)
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error:
            return  # The service is about to stop, or has, and asking it would hide the error.
        job = self._service.show(self._id)
        if job["state"] != "SUCCEEDED":
            self._service.call("cancel", self._id)
        shutil.rmtree(job["folder"])

    def finish(self) -> list[Step]:
        self._service.call("wait", self._id)
        return self.steps()

    def stalled_seconds(self) -> float:
        """For checkpoints, so far."""
        return self._service.metrics()[_STALL] - self._stalled_before

    def steps(self) -> list[Step]:
        known = len(self._seen)
        for row in self._service.records("steps", self._id):
            attempt, number, end = row["attempt"], row["step"], timestamp(row["end_time"])
            before = self._seen.get((attempt, number - 1))
            begin = before.end if before else end - row["seconds"]
            self._seen[attempt, number] = Step(attempt, number, begin, end)
        if len(self._seen) == known:
            job = self._service.show(self._id)
            if job["state"] == "FAILED":
                raise RuntimeError(f"Ballast's job failed: {job['state_reason']}")
        return sorted(self._seen.values(), key=lambda step: step.end)

    def pids(self) -> list[int]:
        return [rank["pid"] for rank in self._attempts()[-1]["ranks"]]

    def restored_step(self) -> int:
        return int(self._attempts()[-1]["start_step"])

    def last_step_of(self, attempt: int) -> int:
        return int(self._attempts()[attempt - 1]["end_step"])

    def written_at(self, step: int) -> float | None:
        # An event has the job's step, which by then may be past the checkpoint's.
        for event in self._service.records("events", self._id):
            if event["kind"] == "CHECKPOINT_COMMITTED" and event["step"] >= step:
                return timestamp(event["time"])
        return None

    def _attempts(self) -> list[Record]:
        return list(self._service.show(self._id)["attempts"])


class Peer(Run):
    """torchrun and its ranks. They are slow to start, so between turns they are frozen."""

    def __init__(self, folder: Path, workload: Workload, launcher: str, kills: int = 0) -> None:
        self._folder = folder
        self._frozen: list[int] = []
        self._turn_began = 0.0
        self._command = [
            *(sys.executable, "-m", "bench._torchrun", launcher),
            f"--nproc-per-node={RANKS}",
            f"--max-restarts={kills}",  # So a restart that no kill caused fails the benchmark.
            "--monitor-interval=0.01",
            str(_BENCH / "_peer.py"),
            f"--folder={folder}",
            f"--model={workload.model}",
            f"--text={workload.text}",
            f"--sequence-length={SEQUENCE_LENGTH}",
            f"--batch-size={workload.batch_size}",
            f"--micro-batch-size={workload.micro_batch_size}",
        ]
        folder.mkdir()
        (folder / "log.jsonl").touch()

    def __enter__(self) -> Self:
        settings = {
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "HF_HUB_OFFLINE": "1",
            "TMPDIR": str(self._folder),
        }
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
        return [r["pid"] for r in sorted(self._log("started")[-RANKS:], key=lambda r: r["rank"])]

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
            raise RuntimeError(f"The peer failed:\n{output[-6000:]}")
        return [record for record in records if record["kind"] == kind]

    def _thaw(self) -> None:
        while self._frozen:
            os.kill(self._frozen.pop(), signal.SIGCONT)
