"""One streaming pass from data files to token files."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from .chat import ChatEncoder
from .errors import BadRowError
from .examples import Conversation, Example, make_example
from .files import BLOCK, DataFile
from .holdout import Holdout
from .part import Part, Place, Tally
from .reports import Json, Reporter
from .rows import RowReader
from .token_sets import Settings


def build(
    folder: Path, files: list[DataFile], held_out: float, settings: Settings, reporter: Reporter
) -> Json:
    """Fills `folder`, and returns facts that name files only by their position."""
    with contextlib.ExitStack() as stack:
        parts = []
        for name in ["tokens", "held-out"] if held_out else ["tokens"]:
            parts.append(Part(folder / name, settings))
            stack.callback(parts[-1].writer.close)
        return _Builder(folder, files, parts, settings, reporter).run(held_out)


class _Builder:
    def __init__(
        self,
        folder: Path,
        files: list[DataFile],
        parts: list[Part],
        settings: Settings,
        reporter: Reporter,
    ) -> None:
        self._folder = folder
        self._files = files
        self._parts = parts
        self._settings = settings
        self._reporter = reporter
        self._holdout = Holdout(0, 0, 0)
        self._chat: ChatEncoder | None = None
        self._used_tokenizer = False
        self._notes = Tally()
        self._renamed: set[str] = set()
        self._total_bytes = max(1, sum(file.size for file in files))
        self._done_bytes = 0

    def run(self, held_out: float) -> Json:
        if held_out:
            self._holdout = Holdout(held_out, *self._count())
        for index, file in enumerate(self._files):
            if file.format == "text":
                self._add_text_file(index, file)
            else:
                self._add_rows(index, file)
            self._done_bytes += file.size
        has_rows = any(file.format != "text" for file in self._files)
        unused = self._settings.columns.renames.keys() - self._renamed
        return {
            "parts": [part.finish() for part in self._parts],
            "sample": self._parts[0].sample(),
            "notes": self._notes,
            "warnings": self._chat.warnings if self._chat else [],
            "unused_columns": sorted(unused) if has_rows else [],
            "used_tokenizer": self._used_tokenizer,
            "used_template": self._chat.template if self._chat else None,
        }

    def _count(self) -> tuple[int, int]:
        """The rows, and the characters of text files. A split needs them in advance."""
        rows = characters = 0
        for file in self._files:
            if file.format == "text":
                characters += sum(map(len, self._blocks(file, "Measuring")))
                continue
            for _ in RowReader(file, self._settings.columns, self._folder):
                rows += 1
                self._reporter.progress(f"Counting rows: {rows:,}")
        return rows, characters

    def _blocks(self, file: DataFile, verb: str) -> Iterator[str]:
        with file.open_text() as stream:
            while block := stream.read(BLOCK):
                self._report(verb, file)
                yield block

    def _add_text_file(self, index: int, file: DataFile) -> None:
        self._used_tokenizer = True
        blocks = self._blocks(file, "Tokenizing")
        empty = True
        try:
            for taken, document in self._holdout.divide(blocks):
                empty = False
                self._parts[taken].add_document(document)
        except BadRowError as error:
            raise file.error(0, str(error)) from None
        if empty:
            self._notes.add("the file is empty.", (index, 0))

    def _add_rows(self, index: int, file: DataFile) -> None:
        reader = RowReader(file, self._settings.columns, self._folder)
        for count, (line, shape, cells) in enumerate(reader):
            part = self._parts[self._holdout.takes_row()]
            try:
                example = make_example(shape, cells, self._settings.vocabulary)
                self._add_example(part, example, (index, line))
            except BadRowError as error:
                raise file.error(line, str(error)) from None
            if count % 16 == 0:
                self._report("Tokenizing", file)
        self._renamed |= reader.renamed
        for text, line in reader.notes.items():
            self._notes.add(text, (index, line))

    def _add_example(self, part: Part, example: Example, place: Place) -> None:
        if isinstance(example, str):
            self._used_tokenizer = True
            if example.strip():
                part.add_document([example])
            else:
                part.left_out.add('"text" is empty.', place)
        elif not isinstance(example, Conversation):
            part.add_row(example, place, from_ids=True)
        elif example.replies:
            row = self._chat_encoder().encode(example, self._settings.sequence_length)
            part.add_row(row, place, from_ids=False)
        elif any(message["role"] == "assistant" for message in example.messages):
            part.left_out.add("its reply is empty, or has weight 0.", place)
        else:
            part.left_out.add("it has no assistant turn, so nothing to learn from.", place)

    def _chat_encoder(self) -> ChatEncoder:
        if not self._chat:
            settings = self._settings
            self._used_tokenizer = True
            self._chat = ChatEncoder(
                settings.tokenizer.tokenizer, settings.template, settings.template_name
            )
        return self._chat

    def _report(self, verb: str, file: DataFile) -> None:
        # polars reads Parquet for itself, so there is no position to go by.
        percent = 100 * (self._done_bytes + file.bytes_read()) // self._total_bytes
        done = "" if file.format == "parquet" else f"{percent}%, "
        tokens = sum(part.writer.tokens for part in self._parts)
        self._reporter.progress(f"{verb} {file.path.name}: {done}{tokens:,} tokens so far")
