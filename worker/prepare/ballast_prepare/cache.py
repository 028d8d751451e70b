"""Folders keyed by content, which any number of processes make and read at once.

An entry appears whole, by rename, and never changes. Its maker holds a lock in scratch/
that the kernel drops when the process dies, which is how leftovers are told from work.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from .reports import Json, Reporter

_RECORD = "entry.json"
_LOCK_POLL_SECONDS = 0.05


def digest(*parts: object) -> str:
    """A key for JSON values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


class Cache:
    def __init__(self, root: Path, reporter: Reporter) -> None:
        self._root = root
        self._scratch = root / "scratch"
        self._reporter = reporter
        self._scratch.mkdir(parents=True, exist_ok=True)
        for name in {path.name.partition(".")[0] for path in self._scratch.iterdir()}:
            with self._try_lock(name):
                pass  # Releasing a lock clears what was left under its name.

    def get(self, name: str, make: Callable[[Path], Json]) -> tuple[Path, Json]:
        """Returns an entry's folder and facts. `make` fills a folder and returns the facts."""
        entry = self._root / name
        while (facts := _read_facts(entry)) is None:
            with self._try_lock(name) as held:
                if not held:
                    self._reporter.progress("Waiting for another job to prepare the same data")
                    time.sleep(_LOCK_POLL_SECONDS)
                elif _read_facts(entry) is None:
                    self._publish(entry, make)
        return entry, facts

    def _publish(self, entry: Path, make: Callable[[Path], Json]) -> None:
        folder = self._scratch / f"{entry.name}.{os.urandom(8).hex()}"
        folder.mkdir()
        facts = make(folder)
        sizes = {
            str(path.relative_to(folder)): path.stat().st_size
            for path in folder.rglob("*")
            if path.is_file()
        }
        (folder / _RECORD).write_text(json.dumps({"sizes": sizes, "facts": facts}))
        for path in [*folder.rglob("*"), folder]:
            _sync(path)
        if entry.exists():  # It has lost a file, or part of one.
            entry.rename(f"{folder}.damaged")
        folder.rename(entry)
        _sync(self._root)

    @contextlib.contextmanager
    def _try_lock(self, name: str) -> Iterator[bool]:
        path = self._scratch / f"{name}.lock"
        with path.open("ab") as file:
            if not _acquire(file, path):
                yield False
                return
            try:
                self._clear(name)
                yield True
            finally:
                self._clear(name)
                path.unlink(missing_ok=True)

    def _clear(self, name: str) -> None:
        for path in self._scratch.iterdir():
            if path.name.startswith(f"{name}.") and path.suffix != ".lock":
                shutil.rmtree(path, ignore_errors=True)


def _acquire(file: BinaryIO, path: Path) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # The last holder may have unlinked the file after we opened it.
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except (BlockingIOError, FileNotFoundError):
        return False


def _read_facts(entry: Path) -> Json | None:
    try:
        record = json.loads((entry / _RECORD).read_bytes())
        whole = all((entry / name).stat().st_size == size for name, size in record["sizes"].items())
    except (FileNotFoundError, ValueError):
        return None
    return record["facts"] if whole else None


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
