"""Drives the real programs through the `ballast` command."""

import contextlib
import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import time
import urllib.request
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
STOPPED = {"SUCCEEDED", "FAILED", "CANCELLED", "PAUSED"}
CRAMPED_BYTES = 800 << 20
# Only ever reached by a test that is failing.
PATIENCE = int(os.environ.get("BALLAST_PATIENCE", "300"))


def until(condition, what, interval=0.02):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(interval)
    return value


def process_state(pid):
    """As in ps: R, S, T, Z..., or None once it is gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return None


def listening_port(pid, descriptor=None):
    """The TCP port that a process has bound on IPv4, or None."""
    sockets = descriptors(pid)
    if descriptor is not None:
        sockets = [str(Path(f"/proc/{pid}/fd/{descriptor}").readlink())]
    for fields in map(str.split, Path(f"/proc/{pid}/net/tcp").read_text().splitlines()[1:]):
        if fields[3] == "0A" and f"socket:[{fields[9]}]" in sockets:
            return int(fields[1].partition(":")[2], 16)
    return None


def children(pid):
    return [int(word) for word in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def snapshot_slots(pid):
    """How many a process has open."""
    return sum("ballast-snapshot" in name for name in descriptors(pid))


def descriptors(pid):
    names = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            names.append(str(link.readlink()))
    return names


def is_dead(pid):
    return process_state(pid) in (None, "Z")


def shared_file(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"{path} is not here")
    return path


def merged(base, changes):
    """`base` with `changes` laid over it, section by section."""
    result = dict(base)
    for key, value in changes.items():
        both = isinstance(value, dict) and isinstance(result.get(key), dict)
        result[key] = merged(result[key], value) if both else value
    return result


class Ballast:
    """One $BALLAST_HOME, and whatever runs in it."""

    def __init__(self, folder):
        self.folder = folder
        self.home = folder / "home"
        self.env = {k: v for k, v in os.environ.items() if k != "BALLAST_SERVER"}
        self.env["BALLAST_HOME"] = str(self.home)
        self.process = None
        # Goes before every command, to enter a network namespace.
        self.prefix = []
        self.numbers = itertools.count()

    def up(self, *flags, cpu_slots=4, prefix=()):
        command = [
            *prefix,
            "ballast",
            "up",
            "--port=0",
            "--http-port=0",
            f"--cpu-slots={cpu_slots}",
        ]
        # One that was killed leaves its file. A command given too soon would start a rival.
        stale = (None, self.endpoint())
        with (self.folder / "up.log").open("a") as log:
            self.process = subprocess.Popen(
                [*command, *flags], env=self.env, stdout=log, stderr=log
            )
        until(lambda: self.process.poll() is not None or self.endpoint() not in stale, "ballast up")
        assert self.process.poll() is None, (self.folder / "up.log").read_text()
        return self

    def close(self):
        if self.process:
            self.process.kill()  # Its children, and theirs, die with it.
            self.process.wait()
        self("down")

    def endpoint(self):
        try:
            return json.loads((self.home / "endpoint.json").read_text())
        except FileNotFoundError:
            return None

    def __call__(self, *words, status=0, env=None, **options):
        result = subprocess.run(
            [*self.prefix, "ballast", *map(str, words)],
            env=self.env | (env or {}),
            **({} if "input" in options else {"stdin": options.pop("stdin", subprocess.DEVNULL)}),
            capture_output=True,
            text=True,
            timeout=PATIENCE,
            **options,
        )
        assert status in (None, result.returncode), result.stdout + result.stderr
        return result

    def as_role(self, role):
        """Variables with which a command reaches this server as a remote one."""
        token = self("token", "create", "--user=other", f"--role={role}").stdout.strip()
        return {"BALLAST_SERVER": self.endpoint()["grpc"], "BALLAST_TOKEN": token}

    def records(self, *words):
        return [json.loads(line) for line in self(*words, "--json").stdout.splitlines()]

    def write(self, spec):
        path = self.folder / f"job{next(self.numbers)}.json"
        path.write_text(json.dumps(spec, default=str))
        return path

    def check(self, spec):
        return self.records("check", self.write(spec))[0]

    def submit(self, spec):
        return Job(self, self("submit", self.write(spec)).stdout.removesuffix("\n"))

    def job_in(self, output):
        return Job(self, re.search(r"job-[0-9a-f]{8}", output)[0])

    def train(self, spec):
        return self.submit(spec).wait()

    def metrics(self):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self.endpoint()['http']}/metrics") as response:
            lines = response.read().decode().splitlines()
        samples = (line.rpartition(" ") for line in lines if not line.startswith("#"))
        return {series: float(value) for series, _, value in samples}


class Job:
    def __init__(self, ballast, job_id):
        self.ballast = ballast
        self.id = job_id

    def show(self):
        return self.ballast.records("show", self.id)[0]

    def wait(self, state="SUCCEEDED"):
        self.ballast("wait", self.id, status=0 if state == "SUCCEEDED" else 1)
        assert self.show()["state"] == state, self.show()["state_reason"]
        return self

    def failure(self):
        """Waits for it to fail, and returns why."""
        return self.wait("FAILED").show()["state_reason"]

    def resume(self, *settings, status=0):
        return self.ballast("resume", self.id, *(f"--set={s}" for s in settings), status=status)

    def fork(self, step, *settings):
        made = self.ballast("fork", self.id, f"--step={step}", *(f"--set={s}" for s in settings))
        return Job(self.ballast, made.stdout.removesuffix("\n"))

    def evaluations(self):
        return self.ballast.records("evaluations", self.id)

    def steps(self):
        return self.ballast.records("steps", self.id)

    def column(self, name):
        return [row[name] for row in self.steps()]

    def rows(self):
        """The step rows, less what differs between two runs of one job."""
        timing = {"seconds", "evaluation_seconds", "end_time", "attempt"}
        return [{k: v for k, v in row.items() if k not in timing} for row in self.steps()]

    def events(self, kind):
        return [e["message"] for e in self.ballast.records("events", self.id) if e["kind"] == kind]

    def checkpoints(self):
        return self.ballast.records("checkpoints", self.id)

    def causes(self):
        return self.attempts("cause")

    def metric(self, name, **labels):
        pairs = sorted({"job_id": self.id, **labels}.items())
        return self.ballast.metrics()[name + "{" + ",".join(f'{k}="{v}"' for k, v in pairs) + "}"]

    def export(self, *flags):
        folder = self.ballast.folder / f"export{next(self.ballast.numbers)}"
        self.ballast("export", self.id, folder, *flags)
        return folder

    def discard_files(self):
        """For jobs whose checkpoints are large: pytest keeps its folders for three runs."""
        # The server may be deleting an old checkpoint too.
        shutil.rmtree(self.show()["folder"], ignore_errors=True)

    def state_bytes(self):
        """The last checkpoint's shards: weights and moments."""
        last = self.checkpoints()[-1]
        return [(Path(last["path"]) / file["path"]).read_bytes() for file in last["files"]]

    def assert_same_run_as(self, other):
        assert self.rows() == other.rows()
        assert self.checkpoints()[-1]["scaler"] == other.checkpoints()[-1]["scaler"]
        assert self.state_bytes() == other.state_bytes()
        mine, theirs = self.show(), other.show()
        for total in ("step", "overflows", "skipped_steps", "widened_steps"):
            assert mine[total] == theirs[total]

    def attempts(self, field):
        return [attempt.get(field) for attempt in self.show()["attempts"]]

    def attempt(self, number, step=0):
        """Waits until that attempt has ranks and the job has reached `step`."""

        def running():
            job = self.show()
            assert job["state"] not in STOPPED, job["state_reason"]
            attempts = job["attempts"]
            if len(attempts) >= number and all(r["pid"] for r in attempts[number - 1]["ranks"]):
                return job["step"] >= step and Attempt(job, attempts[number - 1])
            return None

        return until(running, f"attempt {number} to reach step {step}")

    def pause_after(self, step, number=1):
        """The ranks stand still during each command, or a short job could end before its pause."""
        attempt = self.attempt(number)
        attempt.freeze()

        def advanced():
            attempt.thaw()
            time.sleep(0.05)
            attempt.freeze()
            return self.show()["step"] >= step

        until(advanced, f"step {step}", 0)
        command = [*self.ballast.prefix, "ballast", "pause", self.id]
        with subprocess.Popen(command, env=self.ballast.env, stdout=subprocess.DEVNULL) as pause:
            try:
                until(lambda: ", to pause." in self.show()["state_reason"], "the order to pause")
            finally:
                attempt.thaw()
        assert pause.returncode == 0
        return attempt


class Attempt:
    def __init__(self, job, record):
        self.folder = Path(job["folder"]) / f"attempt-{record['number']}"
        self.nodes = [rank["node"] for rank in record["ranks"]]
        self.pids = [rank["pid"] for rank in record["ranks"]]

    def saves(self):
        """By step, whether each checkpoint folder on disk has its manifest."""
        return {
            int(re.sub(r"\D", "", path.name)): (path / "manifest.json").exists()
            for path in self.folder.glob("step-*")
        }

    def freeze(self):
        for pid in self.pids:
            os.kill(pid, signal.SIGSTOP)
        until(lambda: all(process_state(pid) == "T" for pid in self.pids), "a stop", 0.001)

    def thaw(self):
        for pid in self.pids:
            os.kill(pid, signal.SIGCONT)

    def freeze_when(self, condition):
        """Stops the ranks at a moment when `condition` holds of their saves, and returns those."""
        while True:
            until(lambda: condition(self.saves()), "the moment to strike", 0.0002)
            self.freeze()
            if condition(saves := self.saves()):
                return saves
            self.thaw()

    def kill(self, rank):
        os.kill(self.pids[rank], signal.SIGKILL)
        until(lambda: all(map(is_dead, self.pids)), "the agent to end the other ranks")
