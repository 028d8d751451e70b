"""Reads the rows of a file of any format, under Ballast's column names."""

from collections.abc import Iterator
from pathlib import Path

from .columns import Columns, Shape, normal
from .errors import BadRowError
from .files import DataFile
from .json_rows import read_json
from .reports import Json
from .table_rows import read_table


class RowReader:
    """One pass over one file."""

    def __init__(self, file: DataFile, columns: Columns, scratch: Path) -> None:
        self._file = file
        self._columns = columns
        self._scratch = scratch
        # Known once it has been read: what to tell the user, with the first line it applies
        # to, and the keys of data.columns whose column the file has.
        self.notes: dict[str, int] = {}
        self.renamed: set[str] = set()

    def __iter__(self) -> Iterator[tuple[int, Shape, Json]]:
        """Yields each row's line, shape and cells."""
        columns = None
        for line, row in self._raw_rows():
            columns = columns or self._columns.for_file(row)
            try:
                shapes, cells = columns.select(row)
            except BadRowError as error:
                raise self._file.error(line, str(error)) from None
            if len(self.renamed) < len(columns.renames):
                names = set(map(normal, row))
                self.renamed |= {
                    key for key, name in columns.renames.items() if normal(name) in names
                }
            if len(shapes) > 1:
                self._note(
                    line,
                    f"the row is read as {shapes[0].name}, not as {shapes[1].name}. "
                    "Name the columns in data.columns to choose.",
                )
            yield line, shapes[0], cells
        if columns is None:
            self._note(0, "the file has no rows.")

    def _note(self, line: int, text: str) -> None:
        self.notes.setdefault(text, line)

    def _raw_rows(self) -> Iterator[tuple[int, Json]]:
        if self._file.format == "json":
            return read_json(self._file)
        if self._file.format == "parquet":
            from .parquet_rows import read_parquet  # polars is slow to import.

            return read_parquet(self._file, self._columns, self._scratch)
        return read_table(self._file, self._columns, self._note)
