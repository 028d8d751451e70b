"""Ballast on a simulated machine."""

import contextlib
import json
import subprocess
import sys

from tests.e2e.service import Ballast
from tests.simulator.launch import Machine

HOG = """
import ctypes, sys
cuda, free, total = ctypes.CDLL(None), ctypes.c_size_t(), ctypes.c_size_t()
assert cuda.cudaSetDevice(int(sys.argv[1])) == 0
cuda.cudaMemGetInfo(ctypes.byref(free), ctypes.byref(total))
taken = ctypes.c_size_t(free.value - int(sys.argv[2]))
assert cuda.cudaMalloc(ctypes.byref(ctypes.c_void_p()), taken) == 0
print(flush=True)
sys.stdin.read()
"""


class Simulated(Ballast):
    def __init__(self, folder, cards, **settings):
        super().__init__(folder)
        self.env |= Machine(tuple(cards), **settings).environment(folder, folder / "counts")

    def assert_no_faults(self):
        faults = self.folder / "faults"
        found = faults.read_text() if faults.exists() else ""
        faults.unlink(missing_ok=True)
        assert not found

    @contextlib.contextmanager
    def hogged(self, left_bytes, device=0):
        """Within it, another process holds all of a card's free memory but that much."""
        command = [sys.executable, "-S", "-c", HOG, str(device), str(left_bytes)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, env=self.env, **pipes) as hog:
            assert hog.stdout.readline()
            yield

    def work(self, job, rank=0):
        """What that rank of the last attempt queued, as records by name between two waits."""
        pid = job.show()["attempts"][-1]["ranks"][rank]["pid"]
        lines = (self.folder / f"counts/{pid}.jsonl").read_text().splitlines()
        return [each for line in lines for each in json.loads(line)["work"]]

    def names(self, job):
        return {each["name"] for each in self.work(job)}
