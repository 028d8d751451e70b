"""Gets token sets from the cache, or has them built, and words what there is to warn of."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .cache import Cache, digest
from .errors import InvalidInputError
from .files import DataFile
from .reports import Json, Reporter
from .settings import Settings

FORMAT_VERSION = 1
# Raise it when the same input would give other tokens, so that old entries are not used.
RULES_VERSION = 3
DATE_FILE = "date"


@dataclass
class Prepared:
    # TokenSets: the files' own, then the share that was held out, if any.
    sets: list[Json]
    warnings: list[str]
    sample: list[Json]
    used_tokenizer: bool
    # By name, the Jinja sources to save with the tokenizer; empty if no row went through one.
    used_templates: dict[str, str]
    # As in a Plan.
    template_tokens: list[int]
    end_of_turn_tokens: list[int]
    # The keys of data.columns whose column no file has.
    unused_columns: list[str]


def prepare(
    field: str,
    files: list[DataFile],
    held_out: float,
    settings: Settings,
    cache: Cache,
    reporter: Reporter,
    apart_from: Sequence[Json] = (),
) -> Prepared:
    """Leaves out the examples in the TokenSets `apart_from`. The result is the cache's."""
    fields = [field, field.rpartition(".")[0] + ".validation_fraction"]
    contents = [file.fingerprint(reporter) for file in files]
    name = f"tokens-{digest(contents, held_out, settings.fingerprint())}"

    def get(excluded: list[int]) -> tuple[Path, Json]:
        def make(folder: Path) -> Json:
            from .build import Source, build  # A cache hit needs no numpy.

            source = Source(files, [content[-1] for content in contents], held_out, {*excluded})
            facts = build(folder, source, settings, reporter)
            for file in files:
                file.check_unchanged()
            for each, part in zip(fields, facts["parts"], strict=False):
                if part["set"]["rows"] == "0":
                    raise InvalidInputError(_why_empty(each, part, facts, files, settings))
            if settings.date:
                (folder / DATE_FILE).write_text(settings.date)
            return facts

        rules = [FORMAT_VERSION, RULES_VERSION, settings.text_length, settings.date, excluded]
        return cache.get(f"{name}-{digest(rules)[:12]}", make)

    entry, facts = get([])
    shared = {
        each
        for other in apart_from
        for each in _shared(entry / "tokens", Path(other["path"]), cache)
    }
    if shared:
        entry, facts = get(sorted(shared))
    # The entry knows files only by position, since the same content may have other names.
    warnings = facts["warnings"] + _summarize_notes(facts["notes"], files)
    warnings += [f"{field}: {text}" for text in _counted(field, facts, files)]
    if settings.date and facts["used_templates"]:
        warnings.append(
            f"The chat template writes today's date, which is fixed as {settings.date}."
        )
    sets = []
    for each, part in zip(fields, facts["parts"], strict=False):
        warnings += [f"{each}: {text}" for text in _losses(part, files, settings)]
        sets.append(
            part["set"] | {"path": str(entry / part["name"]), "format_version": FORMAT_VERSION}
        )
    names = [
        "sample",
        "used_tokenizer",
        "used_templates",
        "template_tokens",
        "end_of_turn_tokens",
        "unused_columns",
    ]
    return Prepared(sets, warnings, **{name: facts[name] for name in names})


def kept(token_set: Json, cache: Cache) -> Json:
    """The same, by the job's own links."""
    path = Path(token_set["path"])
    return token_set | {"path": str(cache.keep(path.parent) / path.name)}


def date_of(token_set: Json) -> str:
    """The one that its template was given; empty for none."""
    file = Path(token_set["path"]).with_name(DATE_FILE)
    return file.read_text() if file.is_file() else ""


def _shared(ours: Path, theirs: Path, cache: Cache) -> list[int]:
    def make(_folder: Path) -> Json:
        from .overlap import shared_by

        return {"identities": shared_by(str(ours), str(theirs))}

    # Earlier releases did not record what went into a set.
    if not Path(f"{theirs}.examples").is_file():
        return []
    names = [path.parts[-2:] for path in (ours, theirs)]
    identities: list[int] = cache.get(f"shared-{digest(names)}", make)[1]["identities"]
    return identities


def _counted(field: str, facts: Json, files: list[DataFile]) -> list[str]:
    other = "training" if ".validation" in field else "validation"
    return [
        f"{_count(count, kind)} {'was' if count == 1 else 'were'} left out for being {other} data "
        f"too, first {files[index].where(line)}."
        for kind, (count, index, line) in facts["repeats"].items()
    ] + [
        f'"{column}" is empty in {_count(count, "row")}, first {files[index].where(line)}.'
        for column, (count, index, line) in facts["empty_prompts"].items()
    ]


def _summarize_notes(notes: Json, files: list[DataFile]) -> list[str]:
    return [
        f"{files[index].where(line)}: {text}"
        + (f" The same goes for {_count(count - 1, 'more file')}." if count > 1 else "")
        for text, (count, index, line) in notes.items()
    ]


def _losses(part: Json, files: list[DataFile], settings: Settings) -> list[str]:
    sentences = []
    limit = "data.sequence_length" if settings.sequence_length else "the model's context"
    for count, index, line in part["truncated"].values():
        sentences.append(
            f"{_count(count, 'row')} {'was' if count == 1 else 'were'} truncated to "
            f"{limit} ({settings.row_length} tokens), "
            f"first {files[index].where(line)}."
        )
    for reason, (count, index, line) in part["left_out"].items():
        sentences.append(
            f"{_count(count, 'row')} {'was' if count == 1 else 'were'} left out for having no "
            f"targets, first {files[index].where(line)}: {reason}"
        )
    return sentences


def _why_empty(
    field: str, part: Json, facts: Json, files: list[DataFile], settings: Settings
) -> str:
    if losses := _losses(part | {"truncated": {}}, files, settings) + _counted(field, facts, files):
        return f"{field}: no row is left. {' '.join(losses)}"
    names = files[0].where(0)
    if len(files) > 1:
        names += f" and {_count(len(files) - 1, 'more file')}"
    if field.endswith(".validation_fraction"):
        return f"{field}: there is too little in {names} to set that share aside."
    return f"{field}: there are no rows, or fewer than 2 tokens, in {names}."


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
