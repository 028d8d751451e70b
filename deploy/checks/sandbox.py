"""Gives a check a network, processes and a folder of its own, all of which end with it."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.e2e.service import PATIENCE, ROOT, Ballast, until

# From a range kept for documentation. It is not loopback, so Ballast insists on TLS.
ADDRESS = "192.0.2.1"

JOB = {
    "resources": {"ranks": 2, "device": "cpu"},
    "model": {"path": ROOT / "bench/workloads/tiny", "init": "random"},
    "data": {
        "train": ROOT / "bench/workloads/text.txt",
        "tokenizer": "bytes",
        "sequence_length": 128,
    },
    "training": {"steps": 200, "batch_size": 16, "precision": "fp16"},
}


def run(*command, status=0, **options):
    words = list(map(str, command))
    result = subprocess.run(words, capture_output=True, text=True, timeout=PATIENCE, **options)
    assert status in (None, result.returncode), f"{words}\n{result.stdout}{result.stderr}"
    return result


class Sandbox:
    def __init__(self, folder):
        self.folder = folder

    def start(self, *command, ready, **options):
        """Starts a daemon, and waits until `ready` says so."""
        words = list(map(str, command))
        log = self.folder / f"{Path(words[0]).name}.log"
        with log.open("a") as output:
            process = subprocess.Popen(words, stdout=output, stderr=output, **options)
        until(lambda: process.poll() is not None or ready(), words[0], 0.2)
        assert process.poll() is None, log.read_text()
        return process

    def client(self, **variables):
        ballast = Ballast(self.folder)
        ballast.env |= {name: str(value) for name, value in variables.items()}
        return ballast


@contextlib.contextmanager
def sandbox(*programs):
    if missing := [name for name in programs if not shutil.which(name)]:
        sys.exit(f"Not on PATH: {', '.join(missing)}. See docs/operations.md.")
    if os.geteuid() != 0:
        sys.exit("This needs root, to make namespaces.")
    if "BALLAST_SANDBOX" not in os.environ:
        os.environ["BALLAST_SANDBOX"] = "1"
        spaces = ["--net", "--uts", "--pid", "--mount-proc", "--fork", "--kill-child"]
        # The shell stays as process 1, and reaps the orphans that daemons leave.
        init = ["bash", "-c", '"$@"; exit', "bash"]
        os.execvp("unshare", ["unshare", *spaces, *init, *sys.orig_argv])
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    run("ip", "link", "set", "lo", "up")
    run("ip", "address", "add", f"{ADDRESS}/32", "dev", "lo")
    folder = Path(tempfile.mkdtemp(prefix="ballast-check-"))
    folder.chmod(0o755)  # For munge's socket.
    print(f"If this fails, the logs stay in {folder}.", flush=True)
    os.chdir(folder)
    yield Sandbox(folder)
    shutil.rmtree(folder, ignore_errors=True)
    print("Passed.")
