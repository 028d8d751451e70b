"""Runs every formatter, linter and type checker. `./dev lint` builds first, then calls this."""

import argparse
import hashlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def tracked(*patterns: str) -> list[str]:
    names = output_of("git", "ls-files", "--cached", "--others", "--exclude-standard", *patterns)
    return [name for name in names.splitlines() if Path(name).exists()]


class Tidy:
    """clang-tidy takes many seconds a file, so a pass is remembered until an input changes."""

    def __init__(self, cache: Path) -> None:
        self.cache = cache
        cache.mkdir(parents=True, exist_ok=True)
        # By source: its build folder and its entries there, one for each set of flags it is
        # compiled with. clang-tidy runs them all. The CPU build's win.
        self.entries: dict[Path, tuple[Path, list[dict[str, str]]]] = {}
        for build in (ROOT / "build/cuda", ROOT / "build/cpu"):
            if (database := build / "compile_commands.json").exists():
                here: dict[Path, list[dict[str, str]]] = {}
                for entry in json.loads(database.read_text()):
                    here.setdefault(Path(entry["file"]), []).append(entry)
                self.entries |= {source: (build, entries) for source, entries in here.items()}

    def key(self, source: Path) -> str:
        build, entries = self.entries[source]
        # A command names the environment's folder, which stands for its headers and tools.
        commands = "\n".join(entry["command"] for entry in entries)
        digest = hashlib.sha256(commands.replace(str(ROOT), "").encode())
        outputs = [os.path.relpath(entry["output"], build) for entry in entries]
        listed = output_of("ninja", "-C", build, "-t", "deps", *outputs).splitlines()
        headers = {(build / line.strip()).resolve() for line in listed if line.startswith(" ")}
        # A file that was never compiled has no list, so any header may matter.
        inputs = headers or {ROOT / name for name in tracked("*.h", "*.proto")}
        for path in sorted({source, ROOT / ".clang-tidy", *inputs}):
            if path.is_relative_to(ROOT) and "cmake_pch" not in path.name:
                digest.update(path.read_bytes())
        return digest.hexdigest()

    def check(self, name: str) -> bool:
        source = ROOT / name
        if source not in self.entries:
            print(f"clang-tidy: {name} is in no build here; BALLAST_BACKEND=cuda covers it")
            return source.name == "cuda.cc"
        passed = self.cache / self.key(source)
        if passed.exists():
            return True
        command = ["clang-tidy", "--quiet", "-p", str(self.entries[source][0]), name]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode != 0:
            print(f"clang-tidy: {name}\n{result.stdout or result.stderr}", flush=True)
            return False
        print(f"clang-tidy: {name} ok", flush=True)
        passed.touch()
        return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, required=True, help="for clang-tidy's verdicts")
    parser.add_argument("--fix", action="store_true", help="format files, and stop there")
    arguments = parser.parse_args()
    cpp = tracked("*.cc", "*.cu", "*.cuh", "*.h")
    if arguments.fix:
        commands = [
            ["clang-format", "-i", *cpp],
            ["ruff", "check", "--fix-only"],
            ["ruff", "format"],
            ["buf", "format", "--write"],
        ]
    else:
        commands = [
            ["clang-format", "--dry-run", "--Werror", *cpp],
            ["ruff", "format", "--check"],
            ["ruff", "check"],
            ["mypy"],
            ["buf", "lint"],
            ["buf", "format", "--diff", "--exit-code"],
        ]
    failed = [command[0] for command in commands if subprocess.run(command).returncode != 0]
    if not arguments.fix:
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            verdicts = list(pool.map(Tidy(arguments.cache).check, tracked("*.cc")))
        failed += [] if all(verdicts) else ["clang-tidy"]
        print(f"Lint failed: {', '.join(failed)}" if failed else "Lint passed.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
