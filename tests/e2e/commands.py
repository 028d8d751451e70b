"""What the tests of command jobs share."""

import itertools
import sys
import textwrap
from pathlib import Path

from tests.e2e.service import merged, until

PROGRAMS = Path(__file__).parent / "programs"


class Scripts:
    """Makes command jobs of a few lines of Python, which run in one folder."""

    def __init__(self, folder):
        self.folder = folder
        self.numbers = itertools.count()
        folder.mkdir()

    def __call__(self, code, ranks=1, **changes):
        """The code sees the names of programs/prelude.py."""
        name = f"script{next(self.numbers)}.py"
        (self.folder / name).write_text("from prelude import *\n" + textwrap.dedent(code))
        spec = {
            "command": [sys.executable, "-S", "-B", name],
            "workdir": self.folder,
            "env": {"PYTHONPATH": PROGRAMS},
            "resources": {"ranks": ranks, "device": "cpu"},
        }
        return merged(spec, changes)

    def heard(self, name):
        """Waits for a script's `tell`, and returns its text."""
        until((self.folder / name).exists, f"the script to write {name}")
        return (self.folder / name).read_text()

    def tell(self, name):
        (self.folder / name).touch()


def log_of(job, attempt=1, rank=0):
    return job.ballast("logs", job.id, f"--attempt={attempt}", f"--rank={rank}").stdout
