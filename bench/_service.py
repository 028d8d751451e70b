"""Drives a private Ballast service through the real `ballast` command."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, Self, TypeVar

Record = dict[str, Any]
_T = TypeVar("_T")

# Only ever reached when something is broken.
_PATIENCE = 300.0
_SHUTDOWN_SECONDS = 30.0


def until(condition: Callable[[], _T | None], what: str, interval: float = 0.05) -> _T:
    """Returns the condition's first true value."""
    deadline = time.monotonic() + _PATIENCE
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Gave up waiting for {what}.")
        time.sleep(interval)
    return value


def timestamp(text: str) -> float:
    """A record's time, on the clock of time.time()."""
    return datetime.fromisoformat(text).timestamp()


def memory_of(pid: int, *fields: str) -> int:
    """The sum, in bytes, of those fields of the process's status."""
    lines = (line.split() for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return sum(int(words[1]) << 10 for words in lines if words[0].rstrip(":") in fields)


class Service:
    """`ballast up` on free ports, with its state under `folder`, for the length of a `with`."""

    # Goes before the `ballast` command.
    prefix: Sequence[str] = ()

    def __init__(self, folder: Path, *flags: str, **environment: str) -> None:
        self._flags = flags
        self.folder = folder.resolve()
        self.home = self.folder / "home"
        self._env = {k: v for k, v in os.environ.items() if k != "BALLAST_SERVER"}
        self._env |= environment | {"BALLAST_HOME": str(self.home)}
        self._job_numbers = itertools.count(1)

    def __enter__(self) -> Self:
        self.folder.mkdir(parents=True, exist_ok=True)
        log = self.folder / "up.log"
        with log.open("a") as output:
            self._process = subprocess.Popen(
                ["ballast", "up", "--port=0", "--http-port=0", *self._flags],
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        try:
            until(lambda: self._process.poll() is not None or self.endpoint(), "ballast up")
            if self._process.poll() is not None:
                raise RuntimeError(f"ballast up failed:\n{log.read_text()}")
        except BaseException:
            self._stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Meanwhile, neither the server nor the agent is started again."""
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def call(self, *words: object, timeout: float | None = _PATIENCE) -> str:
        """Runs `ballast WORDS` and returns its output. Any status but 0 is a RuntimeError."""
        # The command would start a detached service, which would outlive the benchmark.
        if self._process.poll() is not None:
            log = self.folder / "up.log"
            raise RuntimeError(f"Ballast has ended.\n{log.read_text() if log.exists() else ''}")
        command = ["ballast", *map(str, words)]
        result = subprocess.run(
            [*self.prefix, *command],
            env=self._env,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        if result.returncode != 0:
            raise RuntimeError(
                f"{' '.join(command)} ended with status {result.returncode}: {result.stderr}"
            )
        return result.stdout

    def records(self, *words: object) -> list[Record]:
        return [json.loads(line) for line in self.call(*words, "--json").splitlines()]

    def submit(self, spec: Record, changes: Mapping[str, object] | None = None) -> str:
        """Returns the new job's id. The spec may hold Paths, and `changes` are as for --set."""
        return self.call("submit", *self._job_words(spec, changes)).strip()

    def check(self, spec: Record, changes: Mapping[str, object]) -> Record:
        return self.records("check", *self._job_words(spec, changes))[0]

    def show(self, job_id: str) -> Record:
        return self.records("show", job_id)[0]

    def outcome(self, job_id: str) -> Record:
        """All that two runs of one job must have in common, once they have stopped."""
        job, last = self.show(job_id), self.records("checkpoints", job_id)[-1]
        timing = {"seconds", "end_time", "attempt"}
        return {
            "totals": [job[k] for k in ("step", "overflows", "skipped_steps", "widened_steps")],
            "steps": [
                {k: v for k, v in row.items() if k not in timing}
                for row in self.records("steps", job_id)
            ],
            "scaler": last["scaler"],
            "shards": self._shards(last),
        }

    def _shards(self, checkpoint: Record) -> list[object]:
        return [
            (Path(checkpoint["path"]) / file["path"]).read_bytes() for file in checkpoint["files"]
        ]

    def endpoint(self) -> Record | None:
        """The addresses and process ids of the server and agent, once they are ready."""
        try:
            endpoint: Record = json.loads((self.home / "endpoint.json").read_text())
        except FileNotFoundError:
            return None
        return endpoint

    def metrics(self) -> dict[str, float]:
        """By series, with its labels as /metrics writes them."""
        lines = self._scrape().splitlines()
        samples = (line.rpartition(" ") for line in lines if line and not line.startswith("#"))
        return {series: float(value) for series, _, value in samples}

    def _scrape(self) -> str:
        address = until(self.endpoint, "the server's address")["http"]
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{address}/metrics", timeout=_PATIENCE) as response:
            return str(response.read().decode())

    def _job_words(self, spec: Record, changes: Mapping[str, object] | None) -> list[str]:
        path = self.folder / f"job{next(self._job_numbers)}.json"
        path.write_text(json.dumps(spec, default=str))
        return [str(path), *(f"--set={field}={value}" for field, value in (changes or {}).items())]

    def _stop(self) -> None:
        self._process.terminate()
        try:
            self._process.wait(_SHUTDOWN_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()  # Its children, and theirs, die with it.
            self._process.wait()
