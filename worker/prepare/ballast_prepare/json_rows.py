"""Streams the rows of a JSON file: an array of objects, or objects one after another."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from .errors import MAX_ROW, ROW_TOO_LARGE, BadRowError, one_line
from .files import BLOCK, DataFile
from .reports import Json

# Files that were joined with `cat` have byte-order marks between rows.
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")
# A value that the end of the buffer cut short fails within this many characters of it.
_LONGEST_LITERAL = 16


class _SpeltFloat(float):
    """Prints as it was written, so that 1.50 in a text field stays 1.50."""

    def __init__(self, spelling: str) -> None:
        self._spelling = spelling

    def __str__(self) -> str:
        return self._spelling


def _object(pairs: list[tuple[str, Any]]) -> Json:
    result = dict(pairs)
    if len(result) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise BadRowError(f'the key "{key}" appears twice. Remove one.')
            seen.add(key)
    return result


def _constant(spelling: str) -> float | None:
    """pandas leaves NaN in an empty cell."""
    return None if spelling == "NaN" else _SpeltFloat(spelling)


_DECODER = json.JSONDecoder(
    parse_float=_SpeltFloat, parse_constant=_constant, object_pairs_hook=_object
)


class _Scanner:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._buffer = ""
        self._position = 0
        self.line = 1

    def peek(self) -> str:
        """The first character of whatever comes next; empty at the end of the file."""
        while True:
            gap = _BETWEEN_ROWS.match(self._buffer, self._position)
            assert gap
            self._move_to(gap.end())
            if self._position < len(self._buffer) or not self._read_more():
                return self._buffer[self._position : self._position + 1]

    def skip(self) -> None:
        self._position += 1

    def take_object(self) -> Json:
        while True:
            try:
                row, end = _DECODER.raw_decode(self._buffer, self._position)
                break
            except json.JSONDecodeError as error:
                self._read_more_or_raise(error)
            except (RecursionError, ValueError) as error:
                raise BadRowError(f"is not valid JSON: {one_line(error)}.") from None
        if end - self._position > MAX_ROW:
            raise BadRowError(ROW_TOO_LARGE)
        self._move_to(end)
        assert isinstance(row, dict)
        return row

    def _read_more_or_raise(self, error: json.JSONDecodeError) -> None:
        into_row = error.pos - self._position
        near_end = error.pos > len(self._buffer) - _LONGEST_LITERAL
        if near_end or error.msg.startswith("Unterminated string"):
            if len(self._buffer) - self._position > MAX_ROW:
                raise BadRowError(ROW_TOO_LARGE)
            if self._read_more():
                return
        before = self._buffer[self._position : self._position + into_row]
        line = self.line + before.count("\n")
        place = "" if line == self.line else f"on line {line} "
        raise BadRowError(
            f"is not valid JSON: {error.msg.removesuffix(' at')} {place}after {before[-30:]!r}."
        )

    def _move_to(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        # Doubling keeps the repeated parses of a long row linear in its length.
        rest = self._buffer[self._position :]
        more = self._stream.read(max(BLOCK, len(rest)))
        self._buffer, self._position = rest + more, 0
        return bool(more)


def read_json(file: DataFile) -> Iterator[tuple[int, Json]]:
    """Yields each row with the line on which it starts."""
    with file.open_text() as stream:
        scanner = _Scanner(stream)
        in_array = False
        while character := scanner.peek():
            line = scanner.line
            if character == "{":
                try:
                    row = scanner.take_object()
                except BadRowError as error:
                    raise file.error(line, str(error)) from None
                yield line, row
            elif character == ("]" if in_array else "["):
                in_array = not in_array
                scanner.skip()
            else:
                raise file.error(
                    line,
                    f'a row must be a JSON object, such as {{"text": "..."}}, '
                    f"but this starts with {character!r}.",
                )
        if in_array:
            raise file.error(scanner.line, "the array has no closing ]. Was the file cut short?")
