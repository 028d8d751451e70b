"""Runs the formatters, linters and type checker; or clang-tidy, which needs the builds."""

import argparse
import hashlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PASSED = ROOT / "tools/clang-tidy.passed"


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def tracked(*patterns: str) -> list[str]:
    names = output_of("git", "ls-files", "--cached", "--others", "--exclude-standard", *patterns)
    return [name for name in names.splitlines() if Path(name).exists()]


class Tidy:
    """clang-tidy takes many seconds a file, so it runs only where a change can matter.

    PASSED has a digest of all that each file's last pass depended on. It is committed, so that a
    new machine too checks only what has changed since.
    """

    def __init__(self) -> None:
        self.passed = set(PASSED.read_text().splitlines()) if PASSED.exists() else set()
        # By source: its build folder and its entries there, one for each set of flags it is
        # compiled with. clang-tidy runs them all. The CPU build's win.
        self.entries: dict[Path, tuple[Path, list[dict[str, str]]]] = {}
        for build in (ROOT / "build/cuda", ROOT / "build/cpu"):
            here: dict[Path, list[dict[str, str]]] = {}
            for entry in json.loads((build / "compile_commands.json").read_text()):
                here.setdefault(Path(entry["file"]), []).append(entry)
            self.entries |= {source: (build, entries) for source, entries in here.items()}

    def digest(self, source: Path) -> str:
        build, entries = self.entries[source]
        # A command names its environments' folders, whose names stand for their headers and tools.
        commands = "\n".join(entry["command"] for entry in entries)
        # The longer first, since one may begin with the other.
        for place in sorted((str(ROOT), str(Path(sys.prefix).parent)), key=len, reverse=True):
            commands = commands.replace(place, "")
        digest = hashlib.sha256(commands.encode())
        outputs = [os.path.relpath(entry["output"], build) for entry in entries]
        listed = output_of("ninja", "-C", build, "-t", "deps", *outputs).splitlines()
        names = {os.path.normpath(build / line.strip()) for line in listed if line.startswith(" ")}
        # A file that was never compiled has no list, so any header may matter.
        inputs = {Path(name) for name in names} or {ROOT / n for n in tracked("*.h", "*.proto")}
        settings = {folder / ".clang-tidy" for folder in source.parents}
        for path in sorted({source, *settings, *inputs}):
            theirs = "cmake_pch" in path.name or "wheel-include" in path.parts
            if path.is_relative_to(ROOT) and not theirs and path.exists():
                digest.update(path.read_bytes())
        return digest.hexdigest()[:16]

    def check(self, name: str) -> str | None:
        """Its line for PASSED, or None if it fails."""
        source = ROOT / name
        if source not in self.entries:
            print(f"clang-tidy: {name} is in no build")
            return None
        line = f"{name} {self.digest(source)}"
        if line in self.passed:
            return line
        command = ["clang-tidy", "--quiet", "-p", str(self.entries[source][0]), name]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode != 0:
            print(f"clang-tidy: {name}\n{result.stdout or result.stderr}", flush=True)
            return None
        print(f"clang-tidy: {name} ok", flush=True)
        return line

    def check_all(self) -> bool:
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            lines = list(pool.map(self.check, sorted(tracked("*.cc"))))
        PASSED.write_text("".join(f"{line}\n" for line in lines if line))
        return all(lines)


def failing(*commands: list[str]) -> list[str]:
    return [command[0] for command in commands if subprocess.run(command).returncode != 0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=["fix", "sources", "clang-tidy"])
    stage = parser.parse_args().stage
    cpp = tracked("*.cc", "*.cu", "*.cuh", "*.h")
    if stage == "fix":
        failed = failing(
            ["clang-format", "-i", *cpp],
            ["ruff", "check", "--fix-only"],
            ["ruff", "format"],
            ["buf", "format", "--write"],
        )
    elif stage == "sources":
        failed = failing(
            ["clang-format", "--dry-run", "--Werror", *cpp],
            ["ruff", "format", "--check"],
            ["ruff", "check"],
            ["mypy"],
            ["python", "tools/layers.py"],
            ["buf", "lint"],
            ["buf", "format", "--diff", "--exit-code"],
        )
    else:
        failed = [] if Tidy().check_all() else ["clang-tidy"]
    print(f"Lint failed: {', '.join(failed)}" if failed else f"Lint passed: {stage}.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
