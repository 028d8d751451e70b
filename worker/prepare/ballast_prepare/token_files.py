"""Writes the token files that the trainer maps. docs/data.md gives the format."""

import contextlib
import shutil
import struct
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from .reports import Json

Ids = NDArray[np.int32]

IGNORE = -100

_ROW = struct.Struct("<3q")
# A file's position among the files, and a line in it.
Place = tuple[int, int]
_PLACE = struct.Struct("<2q")


class TokenWriter:
    """Takes labelled rows, and running text that it cuts into sequences."""

    def __init__(self, path: Path, sequence_length: int, overlap: int) -> None:
        self._path = path
        self._length = sequence_length
        self._stride = sequence_length - overlap
        self._files = contextlib.ExitStack()
        self._ids = self._create("ids")
        self._rows = self._create("rows")
        self._places = self._create("places")
        # The place of each token of the running text, from _next_start on.
        self._text_places: NDArray[np.int64] = np.empty((0, 2), np.int64)
        self._labels: BinaryIO | None = None
        # Indices into ids: its end, where the next sequence of text starts, and the end of
        # what rows already cover.
        self._end = self._next_start = self._covered = 0
        self.rows = 0
        self.tokens = 0
        self._targets = self._longest = self._most_targets = self._largest_id = 0

    def add_text(self, ids: Ids, places: NDArray[np.int64]) -> None:
        """Continues the running text. `places` has a row for each token."""
        self._append(ids, None)
        self._text_places = np.concatenate([self._text_places, places])
        while self._next_start + self._length <= self._end:
            self._index_text(self._length)
            self._next_start += self._stride
            self._text_places = self._text_places[self._stride :]

    def add_row(self, ids: Ids, labels: Ids | None, place: Place) -> bool:
        """Ends the running text and adds a row that fits. False if it has no targets."""
        targets = len(ids) - 1 if labels is None else int(np.count_nonzero(labels[1:] != IGNORE))
        if targets < 1:
            return False
        self._end_text()
        self._append(ids, labels)
        self._index(self._end - len(ids), len(ids), targets, place)
        self._next_start = self._end
        return True

    def finish(self) -> Json:
        """Returns the fields of a TokenSet that the files decide."""
        self._end_text()
        self.close()
        return {
            "has_labels": self._labels is not None,
            "rows": str(self.rows),
            "tokens": str(self.tokens),
            "target_tokens": str(self._targets),
            "longest_row": self._longest,
            "most_targets": self._most_targets,
            "largest_id": self._largest_id,
        }

    def close(self) -> None:
        self._files.close()

    def first_row(self) -> tuple[list[int], list[bool]]:
        """After finish(): the ids of the first row, and which of them are targets."""
        with self._file("rows").open("rb") as rows:
            start, length, _ = _ROW.unpack(rows.read(_ROW.size))
        ids, labels = (
            np.fromfile(self._file(kind), "<i4", count=length, offset=4 * start).tolist()
            for kind in ("ids", "labels" if self._labels else "ids")
        )
        return ids, [False] + [label != IGNORE for label in labels[1:]]

    def _file(self, kind: str) -> Path:
        return Path(f"{self._path}.{kind}")

    def _create(self, kind: str) -> BinaryIO:
        return self._files.enter_context(self._file(kind).open("wb"))

    def _end_text(self) -> None:
        length = self._end - self._next_start
        if length >= 2 and self._end > self._covered:
            self._index_text(length)
        self._next_start = self._end
        self._text_places = self._text_places[:0]

    def _index_text(self, length: int) -> None:
        self._index(self._next_start, length, length - 1, self._text_places[0].tolist())

    def _append(self, ids: Ids, labels: Ids | None) -> None:
        if labels is not None and self._labels is None:
            # Up to here every token was its own label.
            self._ids.flush()
            self._labels = self._create("labels")
            with self._file("ids").open("rb") as written:
                shutil.copyfileobj(written, self._labels)
        for file, values in (self._ids, ids), (self._labels, ids if labels is None else labels):
            if file:
                file.write(values.astype("<i4", copy=False).tobytes())
                self._largest_id = int(values.max(initial=self._largest_id))
        self._end += len(ids)

    def _index(self, start: int, length: int, targets: int, place: Place) -> None:
        self._rows.write(_ROW.pack(start, length, targets))
        self._places.write(_PLACE.pack(*place))
        self._covered = start + length
        self.rows += 1
        self.tokens += length
        self._targets += targets
        self._longest = max(self._longest, length)
        self._most_targets = max(self._most_targets, targets)
