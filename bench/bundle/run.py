#!/usr/bin/env python3
"""Runs Ballast from this bundle, with the PyTorch wheel of the Python that runs this script.

bench gpu [ARGUMENT...]  Checks and measures this host's GPU.
exec COMMAND...          Runs COMMAND with Ballast's programs on PATH.
"""

import importlib.util
import json
import os
import runpy
import sys
from pathlib import Path

_BUNDLE = Path(__file__).resolve().parent


def _refuse(message: str) -> None:
    print(message, file=sys.stderr)
    sys.exit(2)


def _environment() -> "dict[str, str]":  # In quotes, so that any Python gets as far as its refusal.
    made_for = json.loads((_BUNDLE / "bundle.json").read_text())
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    if python != made_for["python"]:
        _refuse(
            f"This bundle is for Python {made_for['python']}, and {sys.executable} is {python}. "
            f"Run it with another, or make one with ./dev bundle --python {python}."
        )
    spec = importlib.util.find_spec("torch")
    torch = Path(spec.origin).parent if spec and spec.origin else None
    found = runpy.run_path(str(torch / "version.py"))["__version__"] if torch else "none"
    if found != made_for["torch"]:
        _refuse(
            f"This bundle needs the wheel of PyTorch {made_for['torch']}, and {sys.executable} "
            f"has {found}. Run it with a Python that has that wheel."
        )
    assert torch
    lists = {
        "PATH": [_BUNDLE / "bin"],
        "PYTHONPATH": [_BUNDLE / name for name in ("share/ballast", "libexec/ballast", "python")],
        "LD_LIBRARY_PATH": [torch.parent / name for name in made_for["wheel_library_folders"]],
    }
    environment = dict(os.environ, BALLAST_BUNDLE_PYTHON=sys.executable)
    environment.pop("BALLAST_TRAINER", None)
    environment.setdefault("PATH", os.defpath)
    for name, folders in lists.items():
        environment[name] = ":".join(filter(None, [*map(str, folders), environment.get(name)]))
    return environment


def main() -> None:
    verb, *words = sys.argv[1:] or [""]
    if verb not in ("bench", "exec") or not words:
        _refuse(str(__doc__))
    environment = _environment()
    # -P: a checkout in the current folder must not stand in for the bundle's benchmarks.
    command = [sys.executable, "-P", "-m", "bench", *words] if verb == "bench" else words
    os.execvpe(command[0], command, environment)


if __name__ == "__main__":
    main()
