"""Gets token sets from the cache, or has them built, and words what there is to warn of."""

from dataclasses import dataclass
from pathlib import Path

from .cache import Cache, digest
from .columns import Columns
from .errors import InvalidInputError
from .files import DataFile
from .reports import Json, Reporter
from .tokenizer_source import TokenizerSource

FORMAT_VERSION = 1
# Raise it when the same input would give other tokens, so that old entries are not used.
RULES_VERSION = 1


@dataclass
class Settings:
    """All that decides the tokens, besides the files."""

    tokenizer: TokenizerSource
    # Jinja source, or None for the tokenizer's own; and data.template, for messages.
    template: str | None
    template_name: str
    columns: Columns
    sequence_length: int
    overlap: int
    vocabulary: int | None

    def fingerprint(self) -> str:
        return digest(
            self.tokenizer.fingerprint,
            self.template,
            self.columns.renames,
            [self.sequence_length, self.overlap, self.vocabulary],
            [FORMAT_VERSION, RULES_VERSION],
        )


@dataclass
class Prepared:
    # TokenSets: the files' own, then the share that was held out, if any.
    sets: list[Json]
    warnings: list[str]
    sample: list[Json]
    used_tokenizer: bool
    # The Jinja source that some row went through.
    used_template: str | None


def prepare(
    field: str,
    files: list[DataFile],
    held_out: float,
    settings: Settings,
    cache: Cache,
    reporter: Reporter,
) -> Prepared:
    fields = [field, "data.validation_fraction"]

    def make(folder: Path) -> Json:
        from .build import build  # A cache hit needs no numpy.

        facts = build(folder, files, held_out, settings, reporter)
        for file in files:
            file.check_unchanged()
        for name, part in zip(fields, facts["parts"], strict=False):
            if part["set"]["rows"] == "0":
                raise InvalidInputError(_why_empty(name, part, files, settings))
        return facts

    contents = [file.fingerprint(reporter) for file in files]
    entry, facts = cache.get(f"tokens-{digest(contents, held_out, settings.fingerprint())}", make)
    if field == "data.train" and facts["unused_columns"]:
        known = facts["unused_columns"][0]
        raise InvalidInputError(
            f"data.columns.{known}: no file of data.train has a column named "
            f'"{settings.columns.renames[known]}".'
        )

    # The entry knows files only by position, since the same content may have other names.
    warnings = facts["warnings"] + _summarize_notes(facts["notes"], files)
    sets = []
    for name, part in zip(fields, facts["parts"], strict=False):
        warnings += [f"{name}: {text}" for text in _losses(part, files, settings)]
        sets.append(
            part["set"] | {"path": str(entry / part["name"]), "format_version": FORMAT_VERSION}
        )
    return Prepared(
        sets, warnings, facts["sample"], facts["used_tokenizer"], facts["used_template"]
    )


def _summarize_notes(notes: Json, files: list[DataFile]) -> list[str]:
    return [
        f"{files[index].where(line)}: {text}"
        + (f" The same goes for {_count(count - 1, 'more file')}." if count > 1 else "")
        for text, (count, index, line) in notes.items()
    ]


def _losses(part: Json, files: list[DataFile], settings: Settings) -> list[str]:
    sentences = []
    for count, index, line in part["truncated"].values():
        sentences.append(
            f"{_count(count, 'row')} {'was' if count == 1 else 'were'} truncated to "
            f"data.sequence_length ({settings.sequence_length} tokens), "
            f"first {files[index].where(line)}."
        )
    for reason, (count, index, line) in part["left_out"].items():
        sentences.append(
            f"{_count(count, 'row')} {'was' if count == 1 else 'were'} left out for having no "
            f"targets, first {files[index].where(line)}: {reason}"
        )
    return sentences


def _why_empty(field: str, part: Json, files: list[DataFile], settings: Settings) -> str:
    if losses := _losses(part | {"truncated": {}}, files, settings):
        return f"{field}: no row is left. {' '.join(losses)}"
    names = str(files[0].path)
    if len(files) > 1:
        names += f" and {_count(len(files) - 1, 'more file')}"
    if field == "data.validation_fraction":
        return f"{field}: there is too little in {names} to set that share aside."
    return f"{field}: there are no rows, or fewer than 2 tokens, in {names}."


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
