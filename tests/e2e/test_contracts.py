"""What Ballast assumes of gRPC, glibc, filesystems and clocks."""

import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from tests.e2e.service import merged, until

# A mount that belongs to another user answers statfs with no daemon behind it.
MOUNT_FUSE = """
import ctypes, os, sys
options = f"fd={os.open('/dev/fuse', os.O_RDWR)},rootmode=40000,user_id=1,group_id=1".encode()
if ctypes.CDLL(None).mount(b"test", sys.argv[1].encode(), b"fuse", 0, options):
    sys.exit(77)
sys.exit(os.spawnvp(os.P_WAIT, sys.argv[2], sys.argv[2:]))
"""


def test_an_agent_notices_a_server_that_answers_no_ping(team):
    ready = team.folder / "ready"
    team.serve().join("a", flags=["--ready-file", ready])
    until(ready.exists, "the agent to connect")
    team.process.send_signal(signal.SIGSTOP)
    began = time.monotonic()
    until(lambda: not ready.exists(), "the agent to notice")
    # Not a speed: it is 15 s by our settings, and over a minute by gRPC's own.
    assert time.monotonic() - began < 60


def test_the_programs_need_no_newer_glibc_than_that_of_rhel_8():
    folder = Path(shutil.which("ballast")).parent
    programs = [folder / f"ballast{name}" for name in ("", "-server", "-agent", "-trainer")]
    programs.append(folder.parents[1] / "cuda/bin/ballast-trainer")
    for program in programs:
        versions = re.findall(rb"\0GLIBC_2\.(\d+)", program.read_bytes())
        assert 0 < max(map(int, versions)) <= 28, program


def test_a_database_on_fuse_is_refused(tmp_path):
    if os.geteuid() != 0 or not os.access("/dev/fuse", os.W_OK):
        pytest.skip("mounting FUSE needs root and /dev/fuse")
    (mount := tmp_path / "mount").mkdir()
    server = ["ballast-server", "--database", mount / "db", "--storage", tmp_path / "jobs"]
    command = ["unshare", "--mount", "python", "-c", MOUNT_FUSE, mount, *server]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode == 77:
        pytest.skip("this user may not mount FUSE")
    assert (result.returncode, "is on FUSE" in result.stderr) == (2, True)


def test_a_clock_that_is_set_back_holds_up_no_save_and_no_restart(alone, faults, moving_spec):
    changes = {"training": {"steps": 10**6}, "checkpoint": {"every_steps": None, "every": "0.2s"}}
    job = alone.up().submit(merged(moving_spec, changes))
    attempt = job.attempt(1, step=1)
    (faults / "clock").write_text("-86400")
    step = job.show()["step"]
    until(lambda: sum(each["step"] > step for each in job.checkpoints()) == 2, "the timer's saves")
    attempt.kill(1)
    job.attempt(2, step=job.show()["step"] + 3)


def test_a_clock_that_is_set_forward_cuts_no_grace_short(alone, faults, scripts):
    code = """
    signal.signal(signal.SIGTERM, lambda *_: (tell("asked"), hear("go"), tell("saved"), sys.exit()))
    tell("ready")
    while True:
        print(flush=True)
        time.sleep(0.01)
    """
    job = alone.up().submit(scripts(code))
    scripts.heard("ready")
    with subprocess.Popen(["ballast", "pause", job.id], env=alone.env):
        scripts.heard("asked")
        (faults / "clock").write_text("86400")
        alone.train(scripts("time.sleep(0.3)"))
        scripts.tell("go")
    assert (scripts.folder / "saved").exists()
