"""Kills ranks, the agent and the server at seeded random moments, and demands the same bytes.

It also takes the storage away as a rank dies, kills the server and the agent together, and puts
back an older copy of the database.

The job is fp16 with a moving scale, dropout and many short epochs, and saves every few steps.
Some kills wait for a save or a restore. Jobs follow one another until the faults are spent,
and none may restart from before a checkpoint that was complete. Each must end with the undisturbed
run's step rows, scaler, weights and moments.

With --apart the job's two ranks lie on two of three nodes that share no folder, with S3 as the
storage. Nodes are destroyed with their disks, cut off and given notice, and the store fails.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from ._machines import Machines
from ._service import Record, Service, until
from ._site import Site

_ROOT = Path(__file__).resolve().parents[1]
_VICTIMS = {"rank": 6, "agent": 2, "server": 2, "both": 1, "storage": 1, "database": 1}
_APART_VICTIMS = {
    "node": 4,
    "two nodes": 1,
    "notice": 1,
    "partition": 1,
    "store": 2,
    "rank": 1,
    "server": 1,
}
_NODE_TIMEOUT = 4
_MOMENTS = {"at random": 2, "in a save": 1, "in a restore": 1}
_STOPPED = {"SUCCEEDED", "FAILED", "CANCELLED", "PAUSED"}


def _spec(folder: Path, steps: int) -> Record:
    config = json.loads((_ROOT / "bench/workloads/tiny/config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"attention_dropout": 0.1}))
    return {
        "resources": {"ranks": 2, "device": "cpu"},
        "model": {"path": folder, "init": "random"},
        "data": {
            "train": _ROOT / "bench/workloads/text.txt",
            "tokenizer": "bytes",
            "sequence_length": 128,
        },
        "training": {
            "steps": steps,
            "batch_size": 6,
            "micro_batch_size": 2,
            "precision": "fp16",
            "sharding": "full",
        },
        "optimizer": {"learning_rate": 3e-3, "schedule": "cosine", "warmup_steps": 10},
        "loss_scale": {"initial": 2**20, "growth_interval": 3, "hysteresis": 2},
        "checkpoint": {"every_steps": 3},
        "recovery": {"max_restarts": 1000},
    }


def _outcome(service: Service, job_id: str) -> object:
    service.call("wait", job_id)
    return service.outcome(job_id)


def _descends_from(pid: int, ancestor: int) -> bool:
    """Guards against a number that has been given to another process since we read it."""
    with contextlib.suppress(OSError):
        while pid > 1 and pid != ancestor:
            pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
    return pid == ancestor


def _is_alive(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def _kill(pid: int) -> bool:
    with contextlib.suppress(OSError):
        if _is_alive(pid) and _descends_from(pid, os.getpid()):
            os.kill(pid, signal.SIGKILL)
            return True
    return False


def _newest_save(attempt: Path) -> int:
    with contextlib.suppress(OSError):
        manifests = attempt.glob("step-*/manifest.json")
        return max((int(path.parent.name.removeprefix("step-")) for path in manifests), default=0)
    return 0


def _is_saving(attempt: Path) -> bool:
    with contextlib.suppress(OSError):
        return any(not (save / "manifest.json").exists() for save in attempt.glob("step-*"))
    return False


def _watch_for(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if condition():
            return True
        time.sleep(0.0005)
    return False


def _moving(service: Service, job_id: str) -> Record | None:
    """The job, once it has got further than ever, so that back-offs stay short."""
    job = service.show(job_id)
    *earlier, last = job["attempts"] or [{"end_step": 0}]
    further = last["end_step"] > max((each["end_step"] for each in earlier), default=0)
    return job if job["state"] in _STOPPED or (job["state"] == "RUNNING" and further) else None


class _Striker:
    def __init__(self, service: Service, rng: random.Random) -> None:
        self._service = service
        self._rng = rng
        self.dealt: Counter[tuple[str, str]] = Counter()
        # By job and attempt: the newest checkpoint that was complete when it was struck.
        self.saves: dict[tuple[str, int], int] = {}

    def strike(self, job_id: str) -> bool:
        """Deals a fault, or two if the second is to hit the restore. False once the job is over."""
        victim, moment = (
            self._rng.choices([*table], [*table.values()])[0] for table in (_VICTIMS, _MOMENTS)
        )
        rank, delay = self._rng.randrange(2), self._rng.random()
        job = until(lambda: _moving(self._service, job_id), "the job to go on", 0.02)
        if job["state"] in _STOPPED:
            return False
        attempt = job["attempts"][-1]
        folder = Path(job["folder"]) / f"attempt-{attempt['number']}"
        pids = [each["pid"] for each in attempt["ranks"]]
        if moment == "in a save":
            moment = moment if _watch_for(lambda: _is_saving(folder), 1) else "at random"
        elif moment == "in a restore":
            self.dealt["rank", "at random"] += _kill(pids[rank])
            following = folder.with_name(f"attempt-{attempt['number'] + 1}")
            moment = moment if _watch_for((following / "rank-1.log").exists, 1) else "at random"
            time.sleep(0.03 * delay)
            pids = self._ranks() or pids
        else:
            time.sleep(0.3 * delay)
        saved = _newest_save(folder)
        if self._hit(victim, pids[rank % len(pids)], folder):
            self.dealt[victim, moment] += 1
        self.saves[job_id, attempt["number"]] = saved
        return True

    def _hit(self, victim: str, rank: int, attempt: Path) -> bool:
        endpoint = self._service.endpoint() or {}
        server, agent = endpoint.get("server_pid", 0), endpoint.get("agent_pid", 0)
        if victim == "storage":
            storage = attempt.parents[1]
            aside = storage.rename(storage.with_name("away"))
            _kill(rank)
            time.sleep(0.3)
            aside.rename(storage)
            return True
        if victim == "database":
            return self._put_back_database(server, attempt)
        victims = {"rank": [rank], "agent": [agent], "server": [server], "both": [server, agent]}
        return any([_kill(pid) for pid in victims[victim]])  # noqa: C419 (all are to be killed)

    def _put_back_database(self, server: int, attempt: Path) -> bool:
        """One from before the attempt's next checkpoint."""
        home, copy = self._service.home, self._service.folder / "older.db"
        self._service.call("backup", copy)
        before = _newest_save(attempt)
        _watch_for(lambda: _newest_save(attempt) > before + 3, 1)
        with self._service.paused():
            if struck := _kill(server):
                until(lambda: not _is_alive(server), "the server to die", 0.001)
                for suffix in ("-wal", "-shm"):
                    (home / f"ballast.db{suffix}").unlink(missing_ok=True)
                copy.replace(home / "ballast.db")
        copy.unlink(missing_ok=True)
        return struck

    def _ranks(self) -> list[int]:
        """Sooner than the records have them."""
        agent = (self._service.endpoint() or {}).get("agent_pid")
        ranks = []
        with contextlib.suppress(OSError):
            for pid in Path(f"/proc/{agent}/task/{agent}/children").read_text().split():
                if Path(f"/proc/{pid}/comm").read_text() == "ballast-rank\n":
                    ranks.append(int(pid))
        return ranks


class _NodeStriker:
    """For a site apart."""

    def __init__(self, site: Site, rng: random.Random) -> None:
        self._site = site
        self._rng = rng
        self.dealt: Counter[tuple[str, str]] = Counter()
        # By job and attempt: the newest checkpoint that was committed when it was struck.
        self.saves: dict[tuple[str, int], int] = {}
        self._deck: list[str] = []
        for name in "abc":
            self._join(name)

    def strike(self, job_id: str) -> bool:
        job = until(lambda: _moving(self._site, job_id), "the job to go on", 0.02)
        if job["state"] in _STOPPED:
            return False
        # From a deck, so that a short run has every kind.
        if not self._deck:
            self._deck = [victim for victim, count in _APART_VICTIMS.items() for _ in range(count)]
            self._rng.shuffle(self._deck)
        victim, attempt = self._deck.pop(), job["attempts"][-1]
        self.saves[job_id, attempt["number"]] = job.get("checkpointed", {}).get("step", 0)
        time.sleep(0.3 * self._rng.random())
        rank = self._rng.choice(attempt["ranks"])
        self._hit(victim, rank, [each["node"] for each in attempt["ranks"]])
        self.dealt[victim, "at random"] += 1
        return True

    def _hit(self, victim: str, rank: Record, nodes: list[str]) -> None:
        site, machines, node = self._site, self._site.machines, rank["node"]
        if victim == "rank":
            _kill(rank["pid"])
        elif victim == "server":
            site.server.kill()
            site.server.wait()
            site.serve()
        elif victim == "partition":
            machines.set_cable(node, up=False)
            time.sleep(self._rng.choice([0.5, _NODE_TIMEOUT + 1]))
            machines.set_cable(node, up=True)
        elif victim == "store":
            machines.set_bucket_fault(self._rng.choice(["503", "403", "cut", "down"]))
            time.sleep(self._rng.random())
            if self._rng.random() < 0.5:
                self._replace(node)
            machines.set_bucket_fault("")
        elif victim == "notice":
            site.agents[node].terminate()
            time.sleep(2 * self._rng.random())
            self._replace(node)
        elif victim == "two nodes":
            site.destroy(node)
            time.sleep(0.2 * self._rng.random())
            self._replace(next(each for each in nodes if each != node))
            self._join(node)
        else:
            self._replace(node)

    def _replace(self, node: str) -> None:
        self._site.destroy(node)
        time.sleep(0.3 * self._rng.random())
        self._site.machines.set_bucket_fault("")
        self._join(node)

    def _join(self, node: str) -> None:
        # One has no key, and so goes through the server.
        self._site.join(node, environment={} if node == "b" else None)
        # A node that keeps dying is set aside.
        self._site.call("undrain", node)


def run_apart(machines: Machines, faults: int, seed: int, steps: int) -> Counter[tuple[str, str]]:
    """As `run`."""
    with Site(machines, "chaos", f"--node-timeout={_NODE_TIMEOUT}s", in_bucket=True) as site:
        spec = _spec(site.folder, steps)
        spec["data"]["train"] = site.bring(spec["data"]["train"])
        spec["model"]["path"] = site.folder / "model"
        spec["model"]["path"].mkdir()
        (site.folder / "config.json").rename(site.folder / "model/config.json")
        spec["checkpoint"]["every_steps"] = 20
        return _run_jobs(site, spec, _NodeStriker(site, random.Random(seed)), faults)


def run(folder: Path, faults: int, seed: int, steps: int) -> Counter[tuple[str, str]]:
    """Returns the faults dealt, by victim and moment. Raises if a job ends differently."""
    with Service(folder) as service:
        return _run_jobs(
            service, _spec(folder, steps), _Striker(service, random.Random(seed)), faults
        )


def _run_jobs(
    service: Service, spec: Record, striker: _Striker | _NodeStriker, faults: int
) -> Counter[tuple[str, str]]:
    expected = _outcome(service, service.submit(spec))
    while striker.dealt.total() < faults:
        job_id = service.submit(spec)
        while striker.dealt.total() < faults and striker.strike(job_id):
            pass
        if _outcome(service, job_id) != expected:
            raise AssertionError(f"{job_id} differs.\n{service.call('show', job_id)}")
        attempts = service.show(job_id)["attempts"]
        for attempt in attempts:
            saved = striker.saves.get((job_id, attempt["number"] - 1), 0)
            if attempt["ranks"][0]["pid"] and attempt["start_step"] < saved:
                raise AssertionError(f"{job_id} lost step {saved}: {attempt}")
        causes = Counter(attempt["cause"] for attempt in attempts)
        sources = Counter(attempt["restored_from"] for attempt in attempts[1:])
        print(
            f"{striker.dealt.total()} faults; {job_id} is identical after {dict(causes)},",
            f"from {dict(sources)}",
            file=sys.stderr,
        )
    return striker.dealt


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--steps", type=int, default=400, help="in each job")
    parser.add_argument("--apart", action="store_true", help="with no shared folder; needs root")
    arguments = parser.parse_args()
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.apart:
            with Machines(Path(folder)) as machines:
                dealt = run_apart(machines, arguments.faults, arguments.seed, arguments.steps)
        else:
            dealt = run(Path(folder), arguments.faults, arguments.seed, arguments.steps)
    print(
        f"Seed {arguments.seed}: {dealt.total()} faults in {time.monotonic() - began:.0f} s.",
        end=" ",
    )
    print("Every job ended bit-identical to the undisturbed run.")
    for (victim, moment), count in sorted(dealt.items()):
        print(f"  {victim}, {moment}: {count}")


if __name__ == "__main__":
    main()
