"""Where checkpoints go: to Ballast's node, or to a folder that looks after itself."""

import fcntl
import json
import logging
import os
import re
import shutil
import zlib
from pathlib import Path
from typing import Any, Protocol

from ballast.train._errors import CheckpointError, SetupError
from ballast.train._link import Link, Message
from ballast.train._policy.saving import expired
from ballast.train._ranks import Ranks
from ballast.train._settings import Checkpoint

_CHECKSUMS = "checksums.json"
_log = logging.getLogger("ballast")


class Store(Protocol):
    # Whether an operator can see a failing save and mend the storage, so that waiting has a point.
    watched: bool

    def newest(self, ranks: Ranks) -> Path | None:
        """The verified checkpoint to go on from. All ranks call it."""

    def folder_for(self, step: int) -> Path:
        """Where to write."""

    def hand_over(self, step: int, save: Message, ranks: Ranks) -> None:
        """All ranks call it, once all files are closed."""

    def answer(self, *, wait: bool) -> str | None:
        """On rank 0: the oldest unanswered save's error, "" if it is durable, or None so far."""


class NodeStore:
    watched = True

    def __init__(self, link: Link) -> None:
        self._link = link

    def newest(self, ranks: Ranks) -> Path | None:
        folder = self._link.start.get("resume_folder")
        return Path(folder) if folder else None

    def folder_for(self, step: int) -> Path:
        return Path(self._link.start["attempt_folder"]) / f"step-{step}"

    def hand_over(self, step: int, save: Message, ranks: Ranks) -> None:
        if ranks.rank == 0:
            self._link.send({"save": save})

    def answer(self, *, wait: bool) -> str | None:
        if not wait and self._link.answers.empty():
            return None
        if (saved := self._link.answers.get()) is None:
            raise ConnectionError("Ballast's node went before it had committed a checkpoint.")
        return str(saved.get("error", ""))


class LocalStore:
    """`step-N` appears by rename, whole and synced, with the checksum of every file."""

    watched = False

    def __init__(self, root: Path, rules: Checkpoint) -> None:
        self._root = root
        self._rules = rules
        self._lock: int | None = None
        self._answers: list[str] = []

    def newest(self, ranks: Ranks) -> Path | None:
        if refusal := ranks.first(self._claim() if ranks.rank == 0 else None):
            raise SetupError(refusal)
        damaged: dict[Path, str] = {}
        for folder in reversed(ranks.first(self._folders())):
            if fault := next(filter(None, ranks.gather(_find_fault(folder, ranks))), None):
                damaged[folder] = fault
                continue
            for bad, fault in damaged.items() if ranks.rank == 0 else ():
                _log.warning("%s is damaged: %s.", bad, fault)
                shutil.rmtree(bad.with_suffix(".damaged"), ignore_errors=True)
                bad.rename(bad.with_suffix(".damaged"))
            if ranks.rank == 0:
                _log.warning("Going on from %s.", folder)
            return folder
        if damaged:
            faults = "; ".join(f"{folder.name}: {fault}" for folder, fault in damaged.items())
            raise CheckpointError(
                f"Every checkpoint in {self._root} is damaged ({faults}). "
                "To start from step 0, move them away."
            )
        return None

    def folder_for(self, step: int) -> Path:
        return self._root / f"step-{step}.partial"

    def hand_over(self, step: int, save: Message, ranks: Ranks) -> None:
        folder = self.folder_for(step)
        files: dict[str, Any] = {}
        error = ""
        try:
            paths = sorted(path for path in folder.rglob("*") if path.is_file())
            for path in paths[ranks.rank :: ranks.count]:
                _sync(path)
                files[str(path.relative_to(folder))] = _checksum(path)
        except OSError as trouble:
            error = str(trouble)
        parts = ranks.gather((files, error))
        if ranks.rank != 0:
            return
        error = next((error for _, error in parts if error), "")
        if not error:
            files = {name: checksum for some, _ in parts for name, checksum in some.items()}
            try:
                self._publish(folder, files, save.get("validation_loss"))
            except OSError as trouble:
                error = str(trouble)
        self._answers.append(error)

    def answer(self, *, wait: bool) -> str | None:
        return self._answers.pop(0) if self._answers else None

    def release(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _claim(self) -> str | None:
        try:
            self._root.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self._root / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
            # Not flock, which a loader's workers would inherit and keep after the run's death.
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return f"Another run is using {self._root}. Give this one a folder of its own."
        except OSError as error:
            return f"{self._root} cannot hold checkpoints: {error}"
        for folder in self._folders(r"\.partial"):
            shutil.rmtree(folder)
        return None

    def _folders(self, suffix: str = "") -> list[Path]:
        """Oldest first."""
        matches = (re.fullmatch(rf"step-(\d+){suffix}", p.name) for p in self._root.glob("step-*"))
        return [self._root / m[0] for m in sorted(filter(None, matches), key=lambda m: int(m[1]))]

    def _publish(self, folder: Path, files: dict[str, Any], validation_loss: float | None) -> None:
        listing = {"files": files, "validation_loss": validation_loss}
        (folder / _CHECKSUMS).write_text(json.dumps(listing, indent=2))
        for path in (folder / _CHECKSUMS, *(p for p in folder.rglob("*") if p.is_dir()), folder):
            _sync(path)
        folder.rename(folder.with_suffix(""))
        _sync(self._root)
        # A folder with no listing may not be ours.
        ours = [(old, found) for old in self._folders() if (found := _listing(old))]
        for place in expired(self._rules, [found["validation_loss"] for _, found in ours]):
            old = ours[place][0]
            shutil.rmtree(old.rename(old.with_suffix(".partial")), ignore_errors=True)


def _listing(folder: Path) -> dict[str, Any] | None:
    try:
        listing = json.loads((folder / _CHECKSUMS).read_text())
        return {"files": dict(listing["files"]), "validation_loss": listing["validation_loss"]}
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _find_fault(folder: Path, ranks: Ranks) -> str | None:
    """Among this rank's share of the files."""
    if (listing := _listing(folder)) is None:
        return f"{_CHECKSUMS} cannot be read"
    for name, checksum in sorted(listing["files"].items())[ranks.rank :: ranks.count]:
        if not (folder / name).exists():
            return f"{name} is missing"
        if _checksum(folder / name) != checksum:
            return f"{name} has changed"
    return None


def _checksum(path: Path) -> dict[str, int]:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            crc = zlib.crc32(block, crc)
        return {"bytes": file.tell(), "crc32": crc}


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
