"""One streaming pass from data files to token files."""

import array
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .chat import ChatEncoder
from .errors import BadRowError, InvalidInputError
from .examples import Conversation, Example, Tokens, identity_of, make_example
from .files import BLOCK, DataFile
from .holdout import Holdout
from .part import Part, Tally
from .reports import Json, Reporter
from .rows import RowReader
from .settings import Settings
from .token_files import Place


@dataclass
class Source:
    files: list[DataFile]
    # By file, a digest of its content in hexadecimal.
    digests: list[str]
    held_out: float
    # The identities of examples to leave out.
    excluded: set[int]


def build(folder: Path, source: Source, settings: Settings, reporter: Reporter) -> Json:
    """Fills `folder`, and returns facts that name files only by their position."""
    with contextlib.ExitStack() as stack:
        parts = []
        for name in ["tokens", "held-out"] if source.held_out else ["tokens"]:
            parts.append(Part(folder / name, settings))
            stack.callback(parts[-1].writer.close)
        return _Builder(folder, source, parts, settings, reporter).run()


class _Builder:
    def __init__(
        self,
        folder: Path,
        source: Source,
        parts: list[Part],
        settings: Settings,
        reporter: Reporter,
    ) -> None:
        self._folder = folder
        self._source = source
        self._files = files = source.files
        self._parts = parts
        self._settings = settings
        self._reporter = reporter
        self._holdout = Holdout(0, 0, 0)
        # The rows that are held out and not yet met, and the text files that have been.
        self._to_hold_out: set[int] = set()
        self._texts: set[str] = set()
        self._excluded = set(source.excluded)
        self._repeats = Tally()
        self._empty_prompts = Tally()
        self._conversations = 0
        # By the template's name.
        self._chats: dict[str, ChatEncoder] = {}
        self._template_tokens: set[int] = set()
        self._end_of_turn_tokens: set[int] = set()
        self._used_tokenizer = False
        self._notes = Tally()
        self._renamed: set[str] = set()
        self._total_bytes = max(1, sum(file.size for file in files))
        self._done_bytes = 0

    def run(self) -> Json:
        if self._source.held_out:
            self._choose_held_out()
        for index, file in enumerate(self._files):
            if file.format == "text":
                self._add_text_file(index, file)
            else:
                self._add_rows(index, file)
            self._done_bytes += file.size
        for column, (count, index, line) in self._empty_prompts.items():
            if count == self._conversations:
                raise InvalidInputError(
                    f'{self._files[index].where(line)}: "{column}" is empty here and in every '
                    "other row. If the prompts are in another column, name it in data.columns; "
                    "if there are none, use text rows."
                )
        templates = {name: chat.template for name, chat in self._chats.items()}
        if templates and not self._settings.template:
            templates = self._settings.tokenizer.tokenizer.chat_templates | templates
        has_rows = any(file.format != "text" for file in self._files)
        unused = self._settings.columns.renames.keys() - self._renamed
        return {
            "parts": [part.finish() for part in self._parts],
            "sample": self._parts[0].sample(),
            "notes": self._notes,
            "warnings": [warning for chat in self._chats.values() for warning in chat.warnings],
            "repeats": self._repeats,
            "empty_prompts": self._empty_prompts,
            "unused_columns": sorted(unused) if has_rows else [],
            "used_tokenizer": self._used_tokenizer,
            "used_templates": templates,
            "template_tokens": sorted(self._template_tokens),
            "end_of_turn_tokens": sorted(self._end_of_turn_tokens),
        }

    def _choose_held_out(self) -> None:
        """Among distinct rows and text files, so that no copy of one is trained on."""
        rows, characters = array.array("Q"), {}
        for file, digest in zip(self._files, self._source.digests, strict=True):
            if file.format == "text":
                characters[digest] = sum(map(len, self._blocks(file, "Measuring")))
                continue
            for _, example in self._examples(
                file, RowReader(file, self._settings.columns, self._folder)
            ):
                rows.append(identity_of(example))
                self._reporter.progress(f"Counting rows: {len(rows):,}")
        firsts = np.sort(np.unique(rows, return_index=True)[1])
        self._holdout = Holdout(self._source.held_out, len(firsts), sum(characters.values()))
        self._to_hold_out = {rows[first] for first in firsts if self._holdout.takes_row()}
        self._excluded |= self._to_hold_out

    def _examples(self, file: DataFile, reader: RowReader) -> Iterator[tuple[int, Example]]:
        for line, shape, cells in reader:
            try:
                example = make_example(shape, cells, self._settings.vocabulary)
            except BadRowError as error:
                raise file.error(line, str(error)) from None
            yield line, example

    def _blocks(self, file: DataFile, verb: str) -> Iterator[str]:
        with file.open_text() as stream:
            while block := stream.read(BLOCK):
                self._report(verb, file)
                yield block

    def _add_text_file(self, index: int, file: DataFile) -> None:
        self._used_tokenizer = True
        digest = self._source.digests[index]
        identity = int(digest[:16], 16)
        if identity in self._excluded or (self._source.held_out and digest in self._texts):
            self._repeats.add("text file", (index, 0))
            return
        self._texts.add(digest)
        self._parts[0].identities.append(identity)
        blocks = self._blocks(file, "Tokenizing")
        empty = True
        try:
            for taken, document in self._holdout.divide(blocks):
                empty = False
                self._parts[taken].add_document(document, (index, 0))
        except BadRowError as error:
            raise file.error(0, str(error)) from None
        if empty:
            self._notes.add("the file is empty.", (index, 0))

    def _add_rows(self, index: int, file: DataFile) -> None:
        reader = RowReader(file, self._settings.columns, self._folder)
        for count, (line, example) in enumerate(self._examples(file, reader)):
            identity = identity_of(example)
            part = self._parts[identity in self._to_hold_out]
            if identity in self._excluded and identity not in self._to_hold_out:
                self._repeats.add("row", (index, line))
                continue
            self._to_hold_out.discard(identity)
            part.identities.append(identity)
            try:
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
                part.add_document([example], place)
            else:
                part.left_out.add('"text" is empty.', place)
        elif not isinstance(example, Conversation):
            part.add_row(example, place, from_ids=True)
        elif example.unwanted_by:
            part.left_out.add(f'its "{example.unwanted_by}" says not to learn it.', place)
        elif example.replies:
            self._conversations += 1
            if example.empty_prompt:
                self._empty_prompts.add(example.empty_prompt, place)
            encoder = self._chat_encoder(example)
            row = encoder.encode(example, self._settings.row_length)
            self._note_template_tokens(row, encoder)
            part.add_row(row, place, from_ids=False)
        elif any(message["role"] == "assistant" for message in example.messages):
            part.left_out.add("its reply is empty, or is marked as not to be learned.", place)
        else:
            part.left_out.add("it has no assistant turn, so nothing to learn from.", place)

    def _note_template_tokens(self, row: Tokens, encoder: ChatEncoder) -> None:
        tokenizer = self._settings.tokenizer.tokenizer
        self._template_tokens |= set(row.ids.tolist()).intersection(tokenizer.marker_ids)
        self._end_of_turn_tokens |= encoder.closing_ids & self._template_tokens

    def _chat_encoder(self, example: Conversation) -> ChatEncoder:
        settings, tokenizer = self._settings, self._settings.tokenizer.tokenizer
        self._used_tokenizer = True
        named = {"default": settings.template} if settings.template else tokenizer.chat_templates
        name = "tool_use" if example.tools and "tool_use" in named else "default"
        if name not in self._chats:
            self._chats[name] = ChatEncoder(
                tokenizer, named.get(name), settings.template_name, settings.date
            )
        return self._chats[name]

    def _report(self, verb: str, file: DataFile) -> None:
        # polars reads Parquet for itself, so there is no position to go by.
        percent = 100 * (self._done_bytes + file.bytes_read()) // self._total_bytes
        done = "" if file.format == "parquet" else f"{percent}%, "
        tokens = sum(part.writer.tokens for part in self._parts)
        self._reporter.progress(f"{verb} {file.path.name}: {done}{tokens:,} tokens so far")
