"""The simulator catches a planted fault of each kind, and lets the same program pass without it."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tests.e2e.service import PATIENCE, ROOT
from tests.simulator.launch import Machine


def run(folder, machine, *command):
    env = os.environ | machine.environment(folder)
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=PATIENCE)


@pytest.fixture(scope="module")
def ended(tmp_path_factory):
    """By name, a program's statuses and all that it wrote."""
    folder = tmp_path_factory.mktemp("programs")
    command = [sys.executable, ROOT / "tests/simulator/programs.py", folder]
    result = run(folder, Machine(("h100", "h100")), *command)
    assert result.returncode == 0, result.stderr
    return {
        name: (set(statuses), (folder / f"{name}.log").read_text())
        for name, statuses in json.loads(result.stdout).items()
    }


@pytest.mark.parametrize(
    "name",
    [
        "waits_for_its_stream",
        "frees_after_record_stream",
        "finds_old_bytes_until_it_waits",
        "is_held_to_libtorchs_checks_and_the_cards_size",
        "computes_what_the_cpu_does",
        "reduces_and_waits",
    ],
)
def test_a_sound_program_passes(ended, name):
    statuses, log = ended[name]
    assert statuses == {0}, log


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("reads_early", "sum on the default stream reads memory that fill_ on stream"),
        ("overwrites_what_is_being_read", "add_ on the default stream writes memory that cos on"),
        ("reuses_freed_memory", "fill_ on the default stream writes memory that cos on stream"),
        ("reads_a_copy_before_it_arrives", "sum on the host reads memory that copy to host on"),
        ("reads_before_the_collective_ends", "reads memory that AllReduce on stream"),
        ("reduces_unequal_counts", "rank 0 entered AllReduce (count 3, "),
        ("enters_another_collective", "but rank 1 entered Broadcast (count 3, "),
    ],
)
def test_a_missing_wait_or_an_unlike_collective_is_a_fault(ended, name, words):
    statuses, log = ended[name]
    assert statuses == {-signal.SIGABRT}
    assert words in log


def launch(folder, fault, card="h100"):
    return run(folder, Machine((card,)), ROOT / "build/cuda/simulator/planted-faults", fault)


def test_a_kernels_own_body_runs(tmp_path):
    assert launch(tmp_path, "none").stdout == "0 63\n"


@pytest.mark.parametrize(
    ("fault", "card", "error"),
    [
        ("none", "rtx4090", 209),
        ("too-many-lanes", "h100", 9),
        ("too-much-shared-memory", "h100", 1),
    ],
    ids=["no kernel image", "invalid configuration", "invalid value"],
)
def test_a_kernel_that_the_card_could_not_run_gets_cudas_error(tmp_path, fault, card, error):
    assert launch(tmp_path, fault, card).stdout == f"{error} 0\n"


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("no-barrier", "race: no barrier parts a write from another use"),
        ("barrier-for-some", "lanes 0 and 32 do not reach the same barrier"),
        ("past-the-end", "writes outside the memory that it was given"),
        ("host-pointer", "memory that is neither a card's nor pinned"),
        ("past-its-bounds", "more lanes than its bounds"),
    ],
)
def test_a_kernel_that_would_go_wrong_is_a_fault(tmp_path, fault, words):
    assert launch(tmp_path, fault).returncode == -signal.SIGABRT
    assert words in (tmp_path / "faults").read_text()


def test_the_command_gets_its_cards_and_a_home_of_their_own(tmp_path):
    launcher = [sys.executable, ROOT / "tests/simulator/launch.py", "--state", tmp_path]
    env = {name: value for name, value in os.environ.items() if name != "BALLAST_HOME"}

    def simulate(*words):
        return subprocess.run([*launcher, *words], env=env, capture_output=True, text=True)

    line = "echo $SIMULATED_CARDS $SIMULATED_DRY $BALLAST_HOME"
    assert simulate("sh", "-c", line).stdout == f"h100 {tmp_path}/h100-12.8/home\n"
    words = ["--card", "v100", "--gpus", "2", "--dry", "sh", "-c", line]
    assert simulate(*words).stdout == f"v100,v100 1 {tmp_path}/v100-v100-12.8-dry/home\n"
    for words, error in [
        (["--card", "a1", "true"], "'a1' is none of h100, rtx4090, v100"),
        (["--gpus", "0", "true"], "--gpus must be from 1 to 16"),
        (["--dry"], "a command is required"),
        (["no-such-program"], "there is no command no-such-program"),
    ]:
        assert error in simulate(*words).stderr
