"""Streams the rows of a Parquet file."""

import contextlib
import math
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import polars

from .columns import Columns
from .errors import one_line
from .files import DataFile
from .reports import Json

_BATCH_ROWS = 256


def read_parquet(file: DataFile, columns: Columns, scratch: Path) -> Iterator[tuple[int, Json]]:
    """Yields each row with its number, from 1."""
    with _seekable(file, scratch) as path:
        try:
            table = polars.scan_parquet(path, glob=False, hive_partitioning=False, low_memory=True)
            names = table.collect_schema().names()
            file_columns = columns.for_file(names)
            if not file_columns.fits(names):
                raise file.error(0, file_columns.explain(names))
            used = polars.selectors.by_name(list(filter(file_columns.uses, names)))
            number = 0
            for batch in table.select(used).collect_batches(chunk_size=_BATCH_ROWS):
                for row in batch.iter_rows(named=True):
                    number += 1
                    yield number, {name: _as_written(cell) for name, cell in row.items()}
        except (polars.exceptions.PolarsError, polars.exceptions.PanicException) as error:
            raise file.error(0, f"is not a readable Parquet file ({one_line(error)}).") from None


def _as_written(value: object) -> object:
    """A column's objects all get each other's keys, as nulls; and pandas has NaN for a null."""
    if isinstance(value, dict):
        fields = ((key, _as_written(each)) for key, each in value.items())
        return {key: each for key, each in fields if each is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return list(map(_as_written, value))
    return None if isinstance(value, float) and math.isnan(value) else value


@contextlib.contextmanager
def _seekable(file: DataFile, scratch: Path) -> Iterator[Path]:
    """Parquet is read from its end, so a gzipped one is unpacked first."""
    if not file.gzipped:
        yield file.path
        return
    with tempfile.NamedTemporaryFile(dir=scratch) as copy:
        with file.open_bytes() as stream:
            shutil.copyfileobj(stream, copy)
        copy.flush()
        yield Path(copy.name)
