"""Tokenizes examples into one token set, counting what is cut off or left out."""

import array
import functools
import itertools
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .examples import Tokens
from .overlap import write_identities
from .reports import Json
from .settings import Settings
from .token_files import Place, TokenWriter
from .tokenizer import Piece

# Text is handed to the tokenizer in batches, which it spreads over the cores.
_BATCH_CHARACTERS = 1 << 20
_BATCH_PIECES = 4096


class Tally(dict[str, list[int]]):
    """For each reason: how often it came up, then the place where it first did."""

    def add(self, reason: str, place: Place) -> None:
        self.setdefault(reason, [0, *place])[0] += 1

    def total(self) -> int:
        return sum(count for count, _, _ in self.values())


class Part:
    def __init__(self, path: Path, settings: Settings) -> None:
        self._path = path
        self.identities = array.array("Q")
        self._settings = settings
        self.writer = TokenWriter(path, settings.text_length, settings.overlap)
        self.left_out = Tally()
        self._truncated = Tally()
        # Each with whether it starts its document, whether it ends it, and the document's place.
        self._batch: list[tuple[Piece, bool, bool, Place]] = []
        # That the text file has reached.
        self._line = 1
        self._batch_characters = 0
        self._first_row_is_ids = False

    def add_document(self, blocks: Iterable[str], place: Place) -> None:
        """Line 0 is a whole text file, whose lines are then counted."""
        pieces = itertools.chain(self._settings.tokenizer.tokenizer.split(blocks), [None])
        for index, (piece, following) in enumerate(itertools.pairwise(pieces)):
            assert piece
            self._batch.append((piece, index == 0, following is None, place))
            self._batch_characters += len(piece.text)
            if self._batch_characters >= _BATCH_CHARACTERS or len(self._batch) >= _BATCH_PIECES:
                self._flush()

    def add_row(self, row: Tokens, place: Place, from_ids: bool) -> None:
        self._flush()
        length = self._settings.row_length
        truncated = len(row.ids) > length
        if truncated:
            self._truncated.add("", place)
        if self.writer.add_row(
            row.ids[:length], None if row.labels is None else row.labels[:length], place
        ):
            if self.writer.rows == 1:
                self._first_row_is_ids = from_ids
        elif truncated:
            reason = f"truncation to {length} tokens leaves none."
            reason += " Raise data.sequence_length." if self._settings.sequence_length else ""
            self.left_out.add(reason, place)
        elif from_ids:
            self.left_out.add(
                "it has no token after the first with a label other than -100.", place
            )
        else:
            self.left_out.add("the template leaves none of the assistant's text.", place)

    def finish(self) -> Json:
        self._flush()
        write_identities(self._path, self.identities.tobytes())
        counts = {
            "truncated_rows": str(self._truncated.total()),
            "rows_without_targets": str(self.left_out.total()),
        }
        return {
            "name": self._path.name,
            "set": self.writer.finish() | counts,
            "truncated": self._truncated,
            "left_out": self.left_out,
        }

    def sample(self) -> list[Json]:
        """After finish(): the first row, as SamplePieces."""
        if not self.writer.rows:
            return []
        ids, targets = self.writer.first_row()
        pieces, end, shown = [], 0, 0
        for target, run in itertools.groupby(targets):
            end += len(list(run))
            # Decoding from the start keeps the spaces and characters that span two pieces.
            text = self._decode(ids[:end])
            text = text if end == len(ids) else text.rstrip("\ufffd")
            if text[shown:]:
                pieces.append({"text": text[shown:], "target": target})
                shown = len(text)
        return pieces

    def _decode(self, ids: list[int]) -> str:
        if self._first_row_is_ids:
            return " ".join(map(str, ids))
        return self._settings.tokenizer.tokenizer.decode(ids)

    @functools.cached_property
    def _line_breaks(self) -> NDArray[np.int64]:
        """In each token."""
        return np.array(
            [each.count(b"\n") for each in self._settings.tokenizer.tokenizer.vocabulary]
        )

    def _flush(self) -> None:
        if not self._batch:
            return
        tokenizer = self._settings.tokenizer.tokenizer
        encoded = tokenizer.encode([piece for piece, *_ in self._batch])
        joined, places = [], []
        for ids, (_, starts, ends, place) in zip(encoded, self._batch, strict=True):
            # Text that was written with its own BOS or EOS does not get a second one.
            if starts and tokenizer.bos is not None and ids[:1].tolist() != [tokenizer.bos]:
                ids = np.concatenate([np.array([tokenizer.bos], np.int32), ids])
            if ends and tokenizer.eos is not None and ids[-1:].tolist() != [tokenizer.eos]:
                ids = np.concatenate([ids, np.array([tokenizer.eos], np.int32)])
            joined.append(ids)
            places.append(np.full((len(ids), 2), place, np.int64))
            if place[1] == 0:
                breaks = self._line_breaks[ids]
                first = 1 if starts else self._line
                places[-1][:, 1] = first + breaks.cumsum() - breaks
                self._line = first + int(breaks.sum())
        self.writer.add_text(np.concatenate(joined), np.concatenate(places))
        self._batch, self._batch_characters = [], 0
