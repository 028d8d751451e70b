"""data.validation_fraction: which rows, and which stretch of text, are set aside."""

import itertools
import random
import sys
from collections.abc import Iterable, Iterator


class Holdout:
    """Asked about every row and character in order. Depends on nothing but its arguments."""

    def __init__(self, fraction: float, rows: int, characters: int) -> None:
        self._rows_left = rows
        self._rows_wanted = _share(fraction, rows)
        self._random = random.Random(0)
        # Text gives up its end: scattered stretches would have their neighbours trained on.
        taken = _share(fraction, characters)
        self._kept_characters = characters - taken if taken else sys.maxsize

    def takes_row(self) -> bool:
        # Selection sampling: exactly the number wanted, each row as likely as any other.
        taken = self._random.random() * max(self._rows_left, 1) < self._rows_wanted
        self._rows_left -= 1
        self._rows_wanted -= taken
        return taken

    def divide(self, blocks: Iterable[str]) -> Iterator[tuple[bool, Iterator[str]]]:
        """Yields the kept part of a text file, then the part set aside, where there is one."""
        for taken, group in itertools.groupby(self._label(blocks), key=lambda pair: pair[0]):
            yield taken, (text for _, text in group)

    def _label(self, blocks: Iterable[str]) -> Iterator[tuple[bool, str]]:
        for block in blocks:
            kept, taken = block[: self._kept_characters], block[self._kept_characters :]
            self._kept_characters -= len(kept)
            if kept:
                yield False, kept
            if taken:
                yield True, taken


def _share(fraction: float, count: int) -> int:
    """Leaves each side at least one, if there are two."""
    return min(max(1, round(fraction * count)), max(0, count - 1))
