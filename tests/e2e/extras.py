"""The programs of `./dev extras`, which have a Python of their own."""

import json
import os
import re
import subprocess
import textwrap
from pathlib import Path

import pytest

from tests.e2e.service import PATIENCE

PYTHON = os.environ.get("BALLAST_PYTHON", "")
LLAMA_CPP = Path(os.environ.get("BALLAST_LLAMA_CPP", ""))

needed = pytest.mark.skipif(not PYTHON, reason="needs `./dev extras`")


def evaluate(code, *arguments):
    """Returns the `result` that the code leaves."""
    program = f"import json, sys\n{textwrap.dedent(code)}\nprint(json.dumps(result))"
    done = subprocess.run(
        [PYTHON, "-c", program, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def chat(model, prompt):
    """What llama-cli prints."""
    command = [LLAMA_CPP / "llama-cli", "-m", model, "--single-turn", "--temp", "0", "-p", prompt]
    return subprocess.check_output(command, stdin=subprocess.DEVNULL, text=True, timeout=PATIENCE)


def reply_in(output):
    """It stands between the prompt, with a spinner that is rubbed out, and the speeds."""
    return re.search(r"^> .*\n+(?:.*\x08)?((?s:.*))\n\n\[ Prompt", output, re.MULTILINE)[1]
