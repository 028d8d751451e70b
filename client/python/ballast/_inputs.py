"""Which files on this machine belong to a job's input. client/cli/upload.cc chooses the same."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

_OTHER_WEIGHTS = {
    ".bin",
    ".pt",
    ".pth",
    ".ckpt",
    ".pkl",
    ".gguf",
    ".onnx",
    ".h5",
    ".ot",
    ".tflite",
    ".msgpack",
}
_MOST_STAMPS = 17


def match_files(pattern: Path) -> tuple[Path, list[str]]:
    """A folder, and the paths from it. Folders that exist are literal."""
    if pattern.exists():
        return pattern.parent, [] if pattern.is_dir() else [pattern.name]
    root = next(parent for parent in pattern.parents if parent.is_dir())
    names = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    return root, [name for name in set(names) if not (root / name).is_dir()]


def stamps(kind: str, path: Path) -> list[dict[str, Any]]:
    """Of its newest files, by which a node can tell whether it sees the very same."""
    if kind == "FILES":
        folder, names = match_files(path)
        files = [folder / name for name in names]
    else:
        files = [path, *path.iterdir()] if path.is_dir() else []
    found: list[dict[str, Any]] = [
        {
            "path": str(file),
            "inode": file.stat().st_ino,
            "modify_seconds": int(file.stat().st_mtime),
        }
        for file in files
        if str(file).isprintable()
        and os.access(file, os.R_OK)
        and (file.is_file() or file.is_dir())
    ]
    return sorted(found, key=lambda stamp: stamp["modify_seconds"])[-_MOST_STAMPS:]


def select(kind: str, path: Path) -> tuple[Path, Iterator[str]]:
    """A folder, and the paths from it."""
    if kind == "FILES":
        folder, names = match_files(path)
        return folder, iter(names)
    chosen = {"MODEL": _model_files, "CODE": _code_files, "CHECKPOINT": _all_files}[kind](path)
    return path, (str(file.relative_to(path)) for file in chosen)


def _all_files(folder: Path) -> Iterator[Path]:
    return (file for file in folder.rglob("*") if not file.is_dir())


def _model_files(folder: Path) -> Iterator[Path]:
    has_weights = any(folder.glob("*.safetensors"))
    for file in (*folder.iterdir(), *folder.glob("additional_chat_templates/*")):
        spare = has_weights and file.suffix in _OTHER_WEIGHTS
        if file.is_file() and not file.name.startswith(".") and not spare:
            yield file


class _Rules:
    """Ignore files, outermost first. The innermost that names a path decides."""

    def __init__(self, *levels: tuple[Path, GitIgnoreSpec]) -> None:
        self._levels = levels

    def within(self, folder: Path, name: str = ".gitignore") -> "_Rules":
        if not (folder / name).is_file():
            return self
        lines = (folder / name).read_text("utf-8-sig", "surrogateescape").splitlines()
        return _Rules(*self._levels, (folder, GitIgnoreSpec.from_lines(lines)))

    def exclude(self, path: Path) -> bool:
        slash = "/" if path.is_dir() and not path.is_symlink() else ""
        for folder, rules in reversed(self._levels):
            verdict = rules.check_file(f"{path.relative_to(folder)}{slash}").include
            if verdict is not None:
                return verdict
        return False


def _code_files(workdir: Path) -> Iterator[Path]:
    above = [workdir, *workdir.parents][:-1]
    top = next((folder for folder in above if (folder / ".git").exists()), workdir)
    git = _Rules()
    for folder in reversed(above[: above.index(top)] if above else []):
        git = git.within(folder.parent)
        if git.exclude(folder):  # As in a home folder whose repository ignores everything.
            git = _Rules()
            break
    own = _Rules().within(workdir, ".ballastignore")

    def walk(folder: Path, rules: _Rules) -> Iterator[Path]:
        rules = rules.within(folder)
        for path in folder.iterdir():
            if path.name != ".git" and not own.exclude(path) and not rules.exclude(path):
                yield path
                if path.is_dir() and not path.is_symlink():
                    yield from walk(path, rules)

    return walk(workdir, git)
