"""Uploads the files that a job names and its nodes do not see, as the command line does."""

import hashlib
import itertools
import os
import stat
import sys
import time
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

from ballast import _inputs
from ballast._connection import Connection
from ballast._errors import InvalidArgumentError
from ballast._messages import message_class

_CHUNK_BYTES = 16 << 20
_PIECE_BYTES = 1 << 20
_MOST_ENTRIES = 20_000
_MAX_CODE_BYTES = 1 << 30
_ADVICE = " Name what the job does not need in .ballastignore."

Entry = dict[str, Any]


def check_inputs_are_here(connection: Connection, **request: Any) -> None:
    """For the local service, which sees all. `request` is a ListInputsRequest."""
    spec = request.get("spec")
    # The job before it may be what makes them.
    if spec is None or spec.after or spec.model.job:
        return
    for each in connection.call("ListInputs", **request).inputs:
        path, is_glob = Path(each.path), each.kind == each.FILES
        if not os.path.lexists(path) and not (is_glob and _inputs.match_files(path)[1]):
            raise InvalidArgumentError(
                f"{'No file matches' if is_glob else 'There is no folder'} {path}."
            )


def upload_inputs(
    connection: Connection, done: Container[str] = (), **request: Any
) -> list[dict[str, str]]:
    """`request` is a ListInputsRequest. Returns the Uploads of all but the paths in `done`."""
    listed = [
        each for each in connection.call("ListInputs", **request).inputs if each.path not in done
    ]
    try:
        for each in listed:
            for stamp in _inputs.stamps(each.Kind.Name(each.kind), Path(each.path)):
                each.stamps.add(**stamp)
        # What is not here is meant for the nodes.
        here = [each for each in listed if each.stamps]
        unseen = connection.call("ProbeInputs", inputs=here).inputs if here else []
        return [_upload(connection, each.Kind.Name(each.kind), each.path) for each in unseen]
    except OSError as error:
        raise InvalidArgumentError(f"{error.filename}: {error.strerror}.") from error


def _upload(connection: Connection, kind: str, path: str) -> dict[str, str]:
    folder, paths = _inputs.select(kind, Path(path))
    is_code = kind == "CODE"
    names = sorted(itertools.islice(paths, _MOST_ENTRIES + 1), key=os.fsencode)
    if len(names) > _MOST_ENTRIES:
        advice = _ADVICE if is_code else ""
        raise InvalidArgumentError(
            f"{folder} has more than the limit of {_MOST_ENTRIES} files.{advice}"
        )
    entries = [entry for name in names if (entry := _describe(folder, name, keep_links=is_code))]
    size = sum(entry.get("bytes", 0) for entry in entries)
    if is_code and size > _MAX_CODE_BYTES:
        raise InvalidArgumentError(
            f"workdir: {path} has {_mib(size)}, past the limit of 1 GiB.{_ADVICE}"
        )
    if size > (limit := connection.call("GetStorage").max_upload_bytes):
        raise InvalidArgumentError(
            f"{path} has {_mib(size)}, past the server's --max-upload-size of {_mib(limit)}."
        )

    # By hash: the file, the offset and the size.
    places: dict[str, tuple[Path, int, int]] = {}
    reading = _Progress(f"Reading {path}", size)
    for entry in entries:
        for offset in range(0, entry.get("bytes", 0), _CHUNK_BYTES):
            place = folder / entry["path"], offset, min(_CHUNK_BYTES, entry["bytes"] - offset)
            digest = hashlib.sha256(_read(*place)).hexdigest()
            places[digest] = place
            entry.setdefault("chunks", []).append(digest)
            reading.add(place[2])
    stored: set[str] = set()

    def attempt() -> str:
        opened = connection.call_once("OpenUpload", tree={"entries": entries})
        missing = sum(places[digest][2] for digest in opened.missing_chunks)
        progress = _Progress(f"Uploading {path}", missing)
        for digest in opened.missing_chunks:
            data = _read(*places[digest])
            if hashlib.sha256(data).hexdigest() != digest:
                raise InvalidArgumentError(
                    f"{places[digest][0]} changed while it was being uploaded."
                )
            connection.stream_once("PutObject", _pieces(f"{opened.chunk_folder}/{digest}", data))
            stored.add(digest)
            progress.add(len(data))
        return str(opened.tree)

    return {"path": path, "folder": str(folder), "tree": connection.retry(attempt, stored.__len__)}


def _describe(folder: Path, name: str, *, keep_links: bool) -> Entry | None:
    file = folder / name
    link = os.readlink(file) if keep_links and file.is_symlink() else ""  # noqa: PTH115 (as it is spelled)
    try:
        (name + link).encode()
    except UnicodeEncodeError:
        raise InvalidArgumentError(f"{str(file)!r} has a name that is not UTF-8.") from None
    inside = os.path.normpath(Path(name).parent / link).split("/")[0] not in ("", "..")
    if link and (inside or not file.is_file()):
        return {"path": name, "link": link}
    status = file.stat()
    if stat.S_ISDIR(status.st_mode):
        return {"path": name, "is_folder": True}
    if not stat.S_ISREG(status.st_mode):
        return None
    return {
        "path": name,
        "bytes": status.st_size,
        "executable": bool(status.st_mode & stat.S_IXUSR),
    }


def _read(file: Path, offset: int, size: int) -> bytes:
    with file.open("rb") as opened:
        opened.seek(offset)
        data = opened.read(size)
    if len(data) < size:
        raise InvalidArgumentError(f"{file} changed while it was being uploaded.")
    return data


def _pieces(address: str, data: bytes) -> Iterator[Any]:
    request = message_class("PutObjectRequest")
    for offset in range(0, len(data), _PIECE_BYTES):
        yield request(address=address, bytes=len(data), data=data[offset : offset + _PIECE_BYTES])


def _mib(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"


class _Progress:
    """A line on standard error every two seconds, for a transfer that takes that long."""

    def __init__(self, label: str, total: int) -> None:
        self._label, self._total = label, total
        self._done, self._shown = 0, time.monotonic()

    def add(self, size: int) -> None:
        self._done += size
        if time.monotonic() - self._shown >= 2:
            self._shown = time.monotonic()
            print(f"{self._label}: {_mib(self._done)} of {_mib(self._total)}", file=sys.stderr)
