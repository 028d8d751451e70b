"""Tab, in real shells."""

import contextlib
import os
import pty
import re
import select
import subprocess

import pytest

from tests.e2e.service import PATIENCE
from tests.e2e.team import Team

# How each starts with no user's settings, and loads the completion as docs/install.md says.
SHELLS = {
    "bash": ("bash --norc --noprofile", "source <(ballast completion bash)"),
    "zsh": (
        "zsh -f",
        "bindkey -e; autoload compinit; compinit -D; source <(ballast completion zsh)",
    ),
    "fish": ("fish --no-config", "ballast completion fish | source"),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    team = Team(tmp_path_factory.mktemp("completion")).serve()
    (team.folder / "my job.yaml").write_text("{model: {path: m}, data: {train: t}}")
    team.job = team("submit", team.folder / "my job.yaml", "--set=training.steps=1").stdout.strip()
    yield team
    team.close()


@contextlib.contextmanager
def terminal(shell, server):
    """Yields a function that types a line, and returns the words that it has become."""
    start, load = SHELLS[shell]
    ours, theirs = pty.openpty()
    env = server.env | {"HOME": str(server.folder), "TERM": "vt100", "INPUTRC": os.devnull}
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    process = subprocess.Popen(
        ["setsid", "--ctty", *start.split()], env=env, cwd=server.folder, **streams
    )

    def enter(keys):
        os.write(ours, keys.encode())
        screen = b""
        while not (printed := re.search(rb"((?:<<[^<>%]*>>)+)<<END>>", screen)):
            assert select.select([ours], [], [], PATIENCE)[0], screen
            screen += os.read(ours, 65536)
        return " ".join(re.findall("<<(.*?)>>", printed[1].decode()))

    try:
        enter(f"{load}; printf '<<%s>>' ready END\r")
        # Ctrl-A goes to the line's start.
        yield lambda line: enter(f"{line} END\x01printf '<<%s>>' \r")
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)


@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes_commands_flags_values_files_and_jobs(shell, server):
    address = server.env["BALLAST_SERVER"]
    # An x after the Tab shows whether a space was added.
    cases = {
        "subm\tx": "submit x",
        "token rev\t": "token revoke",
        "jobs --li\t": "jobs --limit",
        "jobs --state succ\t": "jobs --state succeeded",
        "export a b --dtype=b\t": "export a b --dtype=bf16",
        "run my\t": "run my job.yaml",
        "check my\\ j\t": "check my job.yaml",
        "--ca-file=my\t": "--ca-file=my job.yaml",
        "run f --set optimizer.lear\tx": "run f --set optimizer.learning_rate=x",
        "run f --set=training.see\tx": "run f --set=training.seed=x",
        "show j\t": f"show {server.job}",
        f"--server {address} cancel \t": f"--server {address} cancel {server.job}",
        "completion z\t": "completion zsh",
    }
    with terminal(shell, server) as type_in:
        became = {keys: type_in(f"ballast {keys}").removeprefix("ballast ") for keys in cases}
    assert became == cases


def test_tab_starts_no_service_and_runs_no_command(alone, server):
    assert alone("__complete", "show", "").stdout == ""
    assert not alone.home.exists()
    assert server.job in server("__complete", "cancel", server.job).stdout
    assert server.records("show", server.job)[0]["state"] == "QUEUED"
