"""Streams the rows of a CSV or TSV file. Every cell stays text."""

import csv
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TextIO

from .columns import Columns, normal
from .errors import MAX_HEADER, MAX_ROW, ROW_TOO_LARGE, BadRowError
from .files import DataFile
from .reports import Json

MAX_LINES_ABOVE_HEADER = 20

_DELIMITERS = {"csv": ",;\t|", "tsv": "\t,;|"}
# A lone column has none, and spreadsheets that use semicolons leave its commas unquoted.
_NO_DELIMITER = "\uffff"


@dataclass
class _Header:
    line: int
    delimiter: str
    names: list[str]

    @property
    def spaced(self) -> bool:
        """Typed as "a, b", so that the space belongs to the delimiter."""
        first, *others = self.names
        return bool(others) and first == first.strip() and all(n[:1] == " " for n in others)


class _Lines:
    """Feeds the csv module, and stops a row at the limit even if it spans many lines."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.room = MAX_ROW
        # Of the row that is being read.
        self.tabs_by_line: list[int] = []

    def __iter__(self) -> Iterator[str]:
        while line := self._stream.readline(self.room + 1):
            self.room -= len(line)
            if self.room < 0:
                raise BadRowError(f"{ROW_TOO_LARGE} Is a quote left open?")
            self.tabs_by_line.append(line.count("\t"))
            yield line


def read_table(
    file: DataFile, columns: Columns, note: Callable[[int, str], None]
) -> Iterator[tuple[int, Json]]:
    """Yields each row with the line on which it starts."""
    csv.field_size_limit(MAX_ROW)
    with file.open_text() as stream:
        header = _find_header(file, stream, columns, note)
        if header is None:
            return
        lines = _Lines(stream)
        reader = csv.reader(
            lines, delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True
        )
        names = header.names
        # Joined files repeat their header. Under a lone column, the same word is a real row.
        repeat = list(map(normal, names)) if len(names) > 1 else None
        line = header.line + 1
        try:
            for cells in reader:
                if _filled(cells) and not (repeat and _same_names(cells, repeat)):
                    if len(cells) < len(names) or _filled(cells[len(names) :]):
                        raise BadRowError(
                            f"the header has {len(names)} cells, but this row has {len(cells)}. "
                            f"Put quotes around a cell that holds {header.delimiter!r} "
                            "or a line break."
                        )
                    tabs = lines.tabs_by_line
                    whole = sum(count >= len(names) - 1 for count in tabs)
                    if (
                        header.delimiter == "\t"
                        and whole > 1
                        and whole + tabs.count(0) == len(tabs)
                    ):
                        raise BadRowError(
                            f"a quote here makes one row of {whole} lines that could each be "
                            "a row. If the file does not quote its cells, save it as one that does."
                        )
                    yield line, dict(zip(names, cells, strict=False))
                line = header.line + reader.line_num + 1
                lines.room, lines.tabs_by_line = MAX_ROW, []
        except BadRowError as error:
            raise file.error(line, str(error)) from None
        except csv.Error as error:
            raise file.error(
                line,
                f"a quoted cell does not end properly ({error}). "
                'Close the quote, and write a quote inside a cell as "".',
            ) from None


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _same_names(cells: list[str], names: list[str]) -> bool:
    return all(normal(cell[:200]) == name for cell, name in zip(cells, names, strict=False))


def _split(text: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([text], delimiter=delimiter))
    while cells and not cells[-1].strip():
        cells.pop()
    return [cell.replace('"', "") for cell in cells]


def _find_header(
    file: DataFile, stream: TextIO, columns: Columns, note: Callable[[int, str], None]
) -> _Header | None:
    """The header is the first line that names a row's columns, which also tells the delimiter."""
    delimiters = _DELIMITERS[file.format]
    above: list[tuple[int, str]] = []
    for line in itertools.count(1):
        text = stream.readline(MAX_HEADER + 1)
        if not text or len(above) > MAX_LINES_ABOVE_HEADER:
            break
        if len(text) > MAX_HEADER:
            if above:
                break
            raise file.error(line, f"the header is over the limit of {MAX_HEADER:,} characters.")
        for delimiter in delimiters:
            names = _split(text, delimiter)
            file_columns = columns.for_file(names)
            if file_columns.fits(names) and _could_be_titles(above, line, names, delimiter):
                try:
                    file_columns.check_distinct(names)
                except BadRowError as error:
                    raise file.error(line, str(error)) from None
                if above:
                    note(line, "this is the header; the lines above it were passed over.")
                return _Header(line, delimiter if delimiter in text else _NO_DELIMITER, names)
        if text.startswith("```"):
            raise file.error(line, "this is a Markdown code fence. Remove it and its closing one.")
        if text.strip(delimiters + " \n"):
            above.append((line, text))
    if not above:
        return None
    # The likeliest header is the first line with several cells.
    splits = [
        (line, max((_split(text, each) for each in delimiters), key=len)) for line, text in above
    ]
    line, names = next((split for split in splits if len(split[1]) > 1), splits[0])
    if len(splits[0][1]) == 1 and len({len(cells) for n, cells in splits if n >= line}) > 1:
        line, names = splits[0]  # One column of prose, with commas in it.
    raise file.error(line, columns.for_file(names).explain(names))


def _could_be_titles(
    above: list[tuple[int, str]], line: int, names: list[str], delimiter: str
) -> bool:
    """Keeps a data row that happens to say "text" from passing as the header of its table."""
    if not above or above[-1][0] < line - 1:  # A blank line sets them apart.
        return True
    return all(_filled(_split(text, delimiter)) < max(2, len(names)) for _, text in above)
