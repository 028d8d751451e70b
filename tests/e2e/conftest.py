import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from bench import _machines
from bench._site import Site
from tests.e2e import reference
from tests.e2e.apart import Laptop
from tests.e2e.browser import CHROMIUM, Browser, Tab
from tests.e2e.commands import Scripts
from tests.e2e.service import CRAMPED_BYTES, ROOT, Ballast, merged, until
from tests.e2e.team import Team


@pytest.fixture(scope="session")
def ballast(tmp_path_factory):
    """A service that tests share, as a team would. A test that harms the service takes `alone`."""
    service = Ballast(tmp_path_factory.mktemp("ballast")).up()
    yield service
    service.close()


@pytest.fixture
def alone(tmp_path):
    """A home of the test's own, with nothing running in it yet."""
    service = Ballast(tmp_path)
    yield service
    service.close()


@pytest.fixture
def network():
    """Two namespaces and the cable between them: a prefix that enters each, and a switch."""
    if os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("network namespaces need root and iproute2")
    names = [f"ballast-{os.getpid()}-{side}" for side in "ab"]

    def ip(name, words):
        subprocess.run(["ip", "-n", name, *words.split()], check=True)

    try:
        for name in names:
            subprocess.run(["ip", "netns", "add", name], check=True)
        ip(names[0], f"link add cable type veth peer name cable netns {names[1]}")
        for number, name in enumerate(names, start=1):
            for words in (
                f"address add 192.0.2.{number}/24 dev cable",
                "link set cable up",
                "link set lo up",
            ):
                ip(name, words)
        yield (
            *(["nsenter", f"--net=/run/netns/{name}"] for name in names),
            lambda state: ip(names[1], f"link set cable {state}"),
        )
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


@pytest.fixture
def team(tmp_path):
    """A server and agents of the test's own, none of them started yet."""
    programs = Team(tmp_path)
    yield programs
    programs.close()


# Not for the session: SeaweedFS can keep a core busy long after its last request.
@pytest.fixture(scope="module")
def machines(tmp_path_factory):
    if not _machines.are_available():
        pytest.skip("machines in namespaces need root, iproute2, SeaweedFS and rclone")
    with _machines.Machines(tmp_path_factory.mktemp("machines")) as made:
        yield made


@pytest.fixture
def apart(machines, tmp_path):
    """Starts a server that shares no folder with anyone, and returns the laptop that uses it."""
    with contextlib.ExitStack() as stack:

        def start(*flags, in_bucket=False):
            site = Site(machines, tmp_path.name, *flags, in_bucket=in_bucket)
            return Laptop(stack.enter_context(site))

        yield start


@pytest.fixture
def cramped(tmp_path):
    """A command prefix that enters a small control group, made inside this process's own."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controller, path = line.split(":", 2)
        limit, no_swap = (
            ("memory.limit_in_bytes", "memory.swappiness")
            if controller
            else ("memory.max", "memory.swap.max")
        )
        group = Path(f"/sys/fs/cgroup/{controller}{path}") / f"ballast-{tmp_path.name}"
        if controller not in ("", "memory") or not (group.parent / limit).exists():
            continue
        try:
            group.mkdir()
        except OSError:
            continue
        try:
            if (group / limit).exists():
                (group / limit).write_text(str(CRAMPED_BYTES))
                if (group / no_swap).exists():
                    (group / no_swap).write_text("0")
                yield ["sh", "-c", 'echo $$ >"$0" && exec "$@"', str(group / "cgroup.procs")]
                until(
                    lambda group=group: not (group / "cgroup.procs").read_text(), "an empty group"
                )
                return
        finally:
            group.rmdir()
    pytest.skip("this user may not make a memory control group")


@pytest.fixture
def faults(alone):
    """A folder of switches for faults.cc, which everything that `alone` starts will load."""
    folder = alone.folder / "faults"
    folder.mkdir()
    alone.env |= {"FAULTS": str(folder), "LD_PRELOAD": str(ROOT / "build/cpu/lib/libfaults.so")}
    return folder


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not CHROMIUM:
        pytest.skip("needs Chromium: apt-get install chromium")
    chromium = Browser(tmp_path_factory.mktemp("chromium"))
    yield chromium
    chromium.close()


@pytest.fixture
def tab(browser):
    opened = Tab(browser)
    yield opened
    opened.close()


@pytest.fixture
def scripts(tmp_path):
    return Scripts(tmp_path / "scripts")


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return reference.save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def rows_spec(tmp_path):
    """Makes the spec of a job that takes `rows` in order."""
    files = (tmp_path / f"rows{number}.jsonl" for number in range(100))

    def make(folder, rows, **changes):
        base = {
            "resources": {"ranks": 2, "device": "cpu"},
            "model": {"path": folder},
            "data": {"train": reference.write_rows(next(files), rows), "shuffle": False},
            "training": {"steps": 10, "batch_size": 4, "precision": "fp32", "sharding": "full"},
            "optimizer": {"learning_rate": 1e-3},
        }
        return merged(base, changes)

    return make


@pytest.fixture(scope="session")
def text_spec():
    """Makes the spec of a job that learns made-up sentences from random weights."""
    base = {
        "resources": {"ranks": 2, "device": "cpu"},
        "model": {"path": ROOT / "bench/workloads/tiny", "init": "random"},
        "data": {
            "train": ROOT / "bench/workloads/text.txt",
            "tokenizer": "bytes",
            "sequence_length": 128,
        },
        "training": {"steps": 10, "batch_size": 16, "micro_batch_size": 4, "precision": "fp16"},
        "optimizer": {"learning_rate": 3e-3},
    }
    return lambda **changes: merged(base, changes)


@pytest.fixture(scope="session")
def moving_spec(text_spec, tmp_path_factory):
    """fp16 with a scale that keeps moving, dropout, a warm-up, and many short epochs."""
    model = tmp_path_factory.mktemp("dropout")
    shutil.copy(ROOT / "bench/workloads/tiny/config.json", model)
    reference.edit_config(model, attention_dropout=0.1)
    return text_spec(
        model={"path": model},
        data={"sequence_length": 64},
        training={"steps": 120, "batch_size": 6, "micro_batch_size": 2, "sharding": "full"},
        optimizer={"schedule": "cosine", "warmup_steps": 10, "weight_decay": 0.1},
        loss_scale={"initial": 2**20, "growth_interval": 3, "hysteresis": 2},
        checkpoint={"every_steps": 4},
    )


@pytest.fixture(scope="session")
def calm_run(ballast, moving_spec):
    """That job, undisturbed."""
    job = ballast.train(merged(moving_spec, {"checkpoint": {"every_steps": 5, "keep": 100}}))
    assert len(set(job.column("loss_scale"))) > 2
    assert sum(count > 0 for count in job.column("overflows")) > 5
    return job
