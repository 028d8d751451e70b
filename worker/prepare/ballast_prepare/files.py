"""Finds data files, fingerprints them and opens them."""

import contextlib
import glob
import gzip
import hashlib
import io
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from .errors import InvalidInputError, TransientError, one_line
from .reports import Reporter

BLOCK = 1 << 18

_FORMATS = {
    ".txt": "text",
    ".md": "text",
    ".jsonl": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
}


@dataclass
class DataFile:
    path: Path
    format: str
    gzipped: bool
    size: int
    modified_ns: int
    # What people call it, if not by its path.
    label: str = ""
    # The file as stored, while it is open.
    _raw: BinaryIO | None = None

    def where(self, line: int) -> str:
        """Names a row for people. Line 0 is the whole file."""
        name = self.label or str(self.path)
        if line == 0:
            return name
        return f"{name}: row {line}" if self.format == "parquet" else f"{name}:{line}"

    def error(self, line: int, message: str) -> InvalidInputError:
        return InvalidInputError(f"{self.where(line)}: {message}")

    def bytes_read(self) -> int:
        return self._raw.tell() if self._raw and not self._raw.closed else 0

    def fingerprint(self, reporter: Reporter) -> tuple[str, bool, str]:
        """All that decides what the file holds, and nothing of its name or age."""
        content = hashlib.sha256()
        with self._open_raw() as raw:
            while block := raw.read(BLOCK):
                content.update(block)
                percent = 100 * raw.tell() // max(self.size, raw.tell())
                reporter.progress(f"Reading {self.path.name}: {percent}%")
        return self.format, self.gzipped, content.hexdigest()

    def check_unchanged(self) -> None:
        """Tokens must not be cached under the fingerprint of other content."""
        now = self.path.stat()
        if (now.st_size, now.st_mtime_ns) != (self.size, self.modified_ns):
            raise TransientError(f"{self.path} changed while it was being read.")

    @contextlib.contextmanager
    def open_bytes(self) -> Iterator[BinaryIO]:
        with self._open_raw() as raw:
            self._raw = raw
            try:
                yield cast(BinaryIO, gzip.GzipFile(fileobj=raw)) if self.gzipped else raw
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise self.error(0, f"is not a whole gzip file ({one_line(error)}).") from None

    @contextlib.contextmanager
    def open_text(self) -> Iterator[TextIO]:
        """Drops a byte-order mark, and reads every kind of line end as LF."""
        try:
            with self.open_bytes() as stream, io.TextIOWrapper(stream, "utf-8-sig") as text:
                yield text
        except UnicodeDecodeError as error:
            raise self.error(
                self._first_undecodable_line(),
                f"is not UTF-8 text (byte 0x{error.object[error.start]:02x}). "
                "Save the file as UTF-8.",
            ) from None

    def _open_raw(self) -> BinaryIO:
        try:
            return self.path.open("rb")
        except (PermissionError, FileNotFoundError) as error:
            raise self.error(0, f"cannot be read: {error.strerror}.") from None

    def _first_undecodable_line(self) -> int:
        line = 1
        with (
            self.open_bytes() as stream,
            io.TextIOWrapper(stream, "utf-8", "surrogateescape") as text,
        ):
            while block := text.read(BLOCK):
                try:
                    block.encode()
                except UnicodeEncodeError as error:
                    return line + block.count("\n", 0, error.start)
                line += block.count("\n")
        return 0


def find_files(field: str, patterns: list[str]) -> list[DataFile]:
    """In the order of the patterns, and sorted within each."""
    try:
        return [
            describe_file(field, path) for text in patterns for path in _matches(field, Path(text))
        ]
    except PermissionError as error:
        raise InvalidInputError(f"{field}: {error.filename}: {error.strerror}.") from None


def _matches(field: str, pattern: Path) -> list[Path]:
    if pattern.is_dir():
        raise InvalidInputError(
            f"{field}: {pattern} is a folder. Name its files, as in {pattern}/*.jsonl."
        )
    if pattern.exists():
        return [pattern]
    # Folders that exist are literal, so a job in "runs [old]/" can still use a glob.
    # Unlike Path.glob, glob.glob passes over hidden files as a shell does.
    root = next(parent for parent in pattern.parents if parent.is_dir())
    names = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    paths = [root / name for name in sorted(set(names)) if not (root / name).is_dir()]
    if not paths:
        raise InvalidInputError(f"{field}: no file matches {pattern}.")
    return paths


def describe_file(field: str, path: Path) -> DataFile:
    name = path.name.lower()
    suffix = Path(name.removesuffix(".gz")).suffix
    if suffix not in _FORMATS:
        raise InvalidInputError(
            f"{field}: {path} is not a kind of file that Ballast reads. "
            f"Use {', '.join(_FORMATS)}, plain or with .gz added."
        )
    if not path.is_file():
        raise InvalidInputError(f"{field}: {path} is not a regular file.")
    status = path.stat()
    return DataFile(
        path, _FORMATS[suffix], name.endswith(".gz"), status.st_size, status.st_mtime_ns
    )
