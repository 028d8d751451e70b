"""Folders keyed by content, which any number of processes make and read at once.

An entry appears whole, by rename, and never changes. Its maker holds a lock in scratch/ that the
kernel drops when the process dies, which is how leftovers are told from work. Many shared
filesystems lock only within a node, so what another node has left is told by its age instead.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from .reports import Json, Reporter

_RECORD = "entry.json"
_LOCK_POLL_SECONDS = 0.05
_ABANDONED_SECONDS = 24 * 3600


def digest(*parts: object) -> str:
    """A key for JSON values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


class Cache:
    def __init__(self, root: Path, inputs: Path | None, reporter: Reporter) -> None:
        """`inputs` is the job's own folder, for `keep`."""
        self._root = root
        self._inputs = inputs
        self._scratch = root / "scratch"
        self._reporter = reporter
        self._node = digest(socket.gethostname())[:8]
        self._scratch.mkdir(parents=True, exist_ok=True)
        for name in {path.name.partition(".")[0] for path in self._scratch.iterdir()}:
            if name.partition("@")[2] in ("", self._node) or self._is_abandoned(name):
                with self._try_lock(name):
                    pass  # Releasing a lock clears what was left under its name.

    def get(self, name: str, make: Callable[[Path], Json]) -> tuple[Path, Json]:
        """Returns an entry's folder and facts. `make` fills a folder and returns the facts."""
        entry = self._root / name
        while (facts := _read_facts(entry)) is None:
            # This lock only spares a second process the same work.
            with self._try_lock(name) as held:
                if not held:
                    self._reporter.progress("Waiting for another job to prepare the same data")
                    time.sleep(_LOCK_POLL_SECONDS)
                elif _read_facts(entry) is None:
                    self._publish(entry, make)
        os.utime(entry / _RECORD)
        return entry, facts

    def keep(self, entry: Path) -> Path:
        """Gives the job links of its own to an entry, so that the cache may drop it."""
        if self._inputs is None:
            return entry
        kept = self._inputs / entry.name
        if _read_facts(kept) is None:
            self._inputs.mkdir(exist_ok=True)
            shutil.rmtree(kept, ignore_errors=True)
            shutil.copytree(entry, kept, copy_function=_link_or_copy)
            for path in [*kept.rglob("*"), kept, self._inputs, self._inputs.parent]:
                _sync(path)
        return kept

    def keep_beside(self, token_set: Json, kind: str, content: str) -> None:
        """Adds a file that is the job's own to a set that it has kept."""
        if self._inputs is not None:
            path = Path(f"{token_set['path']}.{kind}")
            path.unlink(missing_ok=True)  # It may be a link to another job's.
            path.write_text(content, "utf-8", "surrogateescape")
            _sync(path)

    def trim(self, limit_bytes: int) -> None:
        """Drops the entries that have gone unused for longest."""
        entries = []
        for path in self._root.glob(f"*/{_RECORD}"):
            with contextlib.suppress(FileNotFoundError, ValueError):
                # Jobs of the first release read theirs in place.
                if (record := json.loads(path.read_bytes())).get("droppable"):
                    entries.append((path.stat().st_mtime, sum(record["sizes"].values()), path))
        total = sum(size for _, size, _ in entries)
        for _, size, path in sorted(entries):
            if total <= limit_bytes:
                break
            total -= size
            with self._workplace() as folder, contextlib.suppress(FileNotFoundError):
                path.parent.rename(folder)

    def _publish(self, entry: Path, make: Callable[[Path], Json]) -> None:
        with self._workplace() as folder:
            folder.mkdir()
            facts = make(folder)
            sizes = {
                str(path.relative_to(folder)): path.stat().st_size
                for path in folder.rglob("*")
                if path.is_file()
            }
            record = {"sizes": sizes, "facts": facts, "droppable": True}
            (folder / _RECORD).write_text(json.dumps(record))
            for path in [*folder.rglob("*"), folder]:
                _sync(path)
            if entry.exists() and _read_facts(entry) is None:  # It has lost all or part of a file.
                entry.rename(f"{folder}.damaged")
            try:
                folder.rename(entry)
            except OSError:
                if _read_facts(entry) is None:  # Otherwise another node was quicker.
                    raise
        _sync(self._root)

    @contextlib.contextmanager
    def _workplace(self) -> Iterator[Path]:
        """A name in scratch/ that is this process's alone, and is cleared afterwards."""
        while True:
            name = f"{os.urandom(8).hex()}@{self._node}"
            with self._try_lock(name) as held:
                if held:
                    yield self._scratch / f"{name}.work"
                    return

    def _is_abandoned(self, name: str) -> bool:
        paths = [*self._scratch.glob(f"{name}.*"), *self._scratch.glob(f"{name}.*/*")]
        try:
            return all(time.time() - path.stat().st_mtime > _ABANDONED_SECONDS for path in paths)
        except FileNotFoundError:
            return False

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


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # Not every filesystem has links.
        shutil.copyfile(source, target)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
