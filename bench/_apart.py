"""The parts of `./dev bench recovery` whose machines share no folder. See recovery.py."""

import dataclasses
import os
import random
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

from bench._machines import CREDENTIALS, HUB, S3_ON_LOOPBACK, Machines
from bench._service import memory_of, timestamp, until
from bench._sides import Job
from bench._site import Site
from bench._tables import say
from bench._workloads import Workload

# Past the proxy that plants faults, whose Python would be the slowest part.
_DIRECT = CREDENTIALS | {"AWS_ENDPOINT_URL": S3_ON_LOOPBACK}


@dataclass(frozen=True)
class Loss:
    # To the next finished step, whole.
    seconds: float
    steps_redone: int


@dataclass(frozen=True)
class Upload:
    blocked_seconds: float
    bytes_per_second: float
    rclone_bytes_per_second: float


def _on(site: Site, workload: Workload) -> Workload:
    return dataclasses.replace(
        workload, model=site.bring(workload.model), data=site.bring(workload.data)
    )


def _processor_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def lose_nodes(machines: Machines, workload: Workload, count: int, *, spare: bool) -> list[Loss]:
    rng, losses = random.Random(0), []
    with Site(machines, f"losses-{spare}", in_bucket=True) as site:
        for number in range(count):
            for name in "abc" if spare else "ab":
                if name not in site.agents:
                    site.join(name).call("undrain", name)
            with Job(site, _on(site, workload), {"resources.min_ranks": 2 if spare else 1}) as job:
                time.sleep(job.measure(2)[-1].seconds * rng.random())
                node = job.attempts()[-1]["ranks"][number % 2]["node"]
                struck = time.time()
                site.destroy(node)
                time.sleep(3)
                first = until(
                    lambda: next((s for s in job.steps() if s.attempt > 1), None), "a step", 0.5
                )
                # A dead rank 0 may not have reported its last step, so count by the clock.
                before = [step for step in job.steps() if step.attempt == 1]
                pace = min(step.seconds for step in before)
                finished = before[-1].number + max(0, int((struck - before[-1].end) / pace))
                losses.append(Loss(first.end - struck, finished - job.restored_step()))
            say(f"Node {number + 1} of {count}: {losses[-1]}")
    return losses


def measure_copies(
    machines: Machines, workload: Workload, pairs: int, steps: int
) -> tuple[list[float], float]:
    """For each pair, the share of the throughput that copies took; and of the processor in all."""
    costs = []
    shares: dict[bool, list[float]] = {True: [], False: []}
    with Site(machines, "copies") as site:
        for number in range(pairs):
            pace = {}
            for copies in (True, False) if number % 2 else (False, True):
                for name in "ab":
                    site.join(name, *([] if copies else ["--copy-bandwidth=0"])).call(
                        "undrain", name
                    )
                with Job(site, _on(site, workload)) as job:
                    job.wait_for_steps(Job.warm_up)
                    groups = [[agent.pid for agent in site.agents.values()], job.pids()]
                    before = [sum(map(_processor_seconds, pids)) for pids in groups]
                    pace[copies] = mean(step.seconds for step in job.measure(steps))
                    agents, ranks = (
                        sum(map(_processor_seconds, pids)) - then
                        for pids, then in zip(groups, before, strict=True)
                    )
                    shares[copies].append(agents / (agents + ranks))
                for name in "ab":
                    site.destroy(name)
            costs.append(1 - pace[False] / pace[True])
            say(f"Pair {number + 1} of {pairs}: copies cost {costs[-1]:.1%}")
    return costs, mean(shares[True]) - mean(shares[False])


def measure_upload(machines: Machines, workload: Workload, every: int, number: int) -> Upload:
    with Site(machines, f"upload-{number}", in_bucket=True) as site:
        site.join("a", slots=2, environment=_DIRECT, machine=HUB)
        with Job(
            site, _on(site, workload), {"checkpoint.every_steps": every, "checkpoint.keep": 1}
        ) as job:

            def commits() -> list[float]:
                events = site.records("events", job.id)
                return [
                    timestamp(each["time"])
                    for each in events
                    if each["kind"] == "CHECKPOINT_COMMITTED"
                ]

            until(commits, "a checkpoint", 1)
            count, before = len(commits()), job.stalled_seconds()
            until(lambda: len(commits()) > count, "another", 1)
            blocked = (job.stalled_seconds() - before) / (len(commits()) - count)

            # The speed is that of a pause's, when no rank takes a core.
            site.call("pause", job.id)
            site.call("resume", job.id, "--set=checkpoint.every_steps=1000000")
            job.wait_for_steps(1, since=time.time())
            copy = site.disk("copy")
            copy.mkdir()
            with ThreadPoolExecutor() as pool:
                paused = pool.submit(site.call, "pause", job.id)
                manifest = until(
                    lambda: next(site.disk("a").glob("**/attempt-2/step-*/manifest.json"), None),
                    "the save",
                    0.02,
                )
                written = manifest.stat().st_mtime
                for shard in manifest.parent.glob("*.safetensors"):
                    os.link(shard, copy / shard.name)
                paused.result()
            size = sum(file.stat().st_size for file in copy.iterdir())
            ours = size / (commits()[-1] - written)
        time.sleep(2)
        began = time.monotonic()
        machines.rclone("copy", copy, f"s3:bucket/rclone-{number}")
        result = Upload(blocked, ours, size / (time.monotonic() - began))
        site.call("delete", job.id)
        machines.rclone("purge", f"s3:bucket/rclone-{number}")
        shutil.rmtree(copy)
    say(str(result))
    return result


def pass_through(machines: Machines, size: int) -> dict[str, int]:
    """By program: its peak resident bytes above those at rest, as `size` goes to S3 and back."""
    site = Site(machines, "memory", in_bucket=True)
    site.server_environment = _DIRECT
    with site:
        site.join("a", "--allow-commands", environment={})
        (site.folder / "code").mkdir()
        script = f"import os; os.path.exists('big') or open('big', 'w').truncate({size})"
        spec = {"command": [sys.executable, "-c", script], "workdir": site.folder / "code"}
        pids = {"server": site.server.pid, "agent": site.agents["a"].pid}
        resting = {name: memory_of(pid, "VmRSS") for name, pid in pids.items()}
        job = site.submit(spec | {"resources": {"device": "cpu"}})
        site.call("wait", job)
        site.call("resume", job, "--set=name=again")
        site.call("wait", job)
        grown = {name: memory_of(pid, "VmHWM") - resting[name] for name, pid in pids.items()}
        if f"{size};workdir/big" not in machines.rclone(
            "lsf", "-R", "--format=sp", f"s3:bucket/memory/{job}/lasting"
        ):
            raise RuntimeError("The file did not reach the bucket.")
        site.call("delete", job)
    return grown
