"""A job's data: one source, or the several of data.sources, from files or from the hub."""

import dataclasses
from dataclasses import dataclass

from .cache import Cache
from .columns import Columns
from .errors import InvalidInputError
from .files import DataFile, find_files
from .mixture import join
from .reports import Json, Reporter
from .settings import Settings
from .token_sets import Prepared, kept, prepare

# Weights become whole numbers, so that every machine draws the same rows.
_WEIGHT_UNITS = 10**6


@dataclass
class DataSource:
    # Empty for a job's only one.
    name: str
    # Its section's path.
    field: str
    # A SourceSpec, or the DataSpec.
    spec: Json
    columns: Columns
    held_out: float
    train: list[DataFile]
    validation: list[DataFile]


@dataclass
class PreparedData:
    # The Plan's fields that the data decides.
    plan: Json
    used_tokenizer: bool
    used_templates: dict[str, str]


def find_sources(data: Json) -> list[DataSource]:
    """In the order of their names. It reads no file, and asks the hub nothing."""
    sources = []
    for name, spec in sorted((data.get("sources") or {"": data}).items()):
        field = f"data.sources.{name}" if name else "data"
        has_own = spec.get("validation") or spec.get("validation_split")
        sources.append(
            DataSource(
                name,
                field,
                spec,
                Columns(spec.get("columns") or data.get("columns", {})),
                spec.get(
                    "validation_fraction", 0 if has_own else data.get("validation_fraction", 0)
                ),
                find_files(f"{field}.train", spec.get("train", [])),
                find_files(f"{field}.validation", spec.get("validation", [])),
            )
        )
    return sources


def fetch_from_hub(sources: list[DataSource], cache: Cache, reporter: Reporter) -> dict[str, str]:
    """Fills in the files of those that name a data set. Returns Plan.dataset_revisions."""
    commits: dict[str, str] = {}
    for source in sources:
        if not (name := source.spec.get("dataset")):
            continue
        from .hub_datasets import HubDataset

        dataset = HubDataset(source.field, source.spec, reporter)
        if commits.setdefault(name, dataset.commit) != dataset.commit:
            raise InvalidInputError(
                f"{source.field}.revision: another source has {name} at another commit."
            )
        source.train = [dataset.split("split", cache)]
        if source.spec.get("validation_split"):
            source.validation = [dataset.split("validation_split", cache)]
    return commits


def prepare_data(
    sources: list[DataSource], settings: Settings, cache: Cache, reporter: Reporter
) -> PreparedData:
    def run(source: DataSource, kind: str, apart_from: list[Json]) -> Prepared:
        files, held_out = (
            (source.train, source.held_out) if kind == "train" else (source.validation, 0)
        )
        own = dataclasses.replace(settings, columns=source.columns)
        return prepare(f"{source.field}.{kind}", files, held_out, own, cache, reporter, apart_from)

    checked = {each.name: run(each, "validation", []) for each in sources if each.validation}
    validation = {name: each.sets[0] for name, each in checked.items()}
    if len(sources) > 1:
        # What one source sets aside, another must not train on.
        validation |= {
            each.name: run(each, "train", []).sets[1] for each in sources if each.held_out
        }
    trained = {}
    for source in sources:
        others = [
            each for name, each in validation.items() if name != source.name or not source.held_out
        ]
        trained[source.name] = prepared = run(source, "train", others)
        _check_columns(source, prepared)
        validation |= dict(zip([source.name], prepared.sets[1:], strict=False))

    plan = {"train": kept(_training_set(sources, trained, cache), cache)}
    names = [file.where(0).replace("\n", " ") for source in sources for file in source.train]
    cache.keep_beside(plan["train"], "files", "\n".join(names))
    if validation:
        joined = validation.get("") or join(
            dict(sorted(validation.items())), dict.fromkeys(validation, 0), cache
        )
        plan["validation"] = kept(joined, cache)
    results = list(trained.values())
    warnings = [text for each in (*results, *checked.values()) for text in each.warnings]
    return PreparedData(
        plan
        | {
            "warnings": list(dict.fromkeys(warnings)),
            "sample": results[0].sample,
            "template_tokens": sorted({n for each in results for n in each.template_tokens}),
            "end_of_turn_tokens": sorted({n for each in results for n in each.end_of_turn_tokens}),
        },
        any(each.used_tokenizer for each in results),
        {name: text for each in results for name, text in each.used_templates.items()},
    )


def _check_columns(source: DataSource, prepared: Prepared) -> None:
    # Those that all sources share need not suit each.
    if prepared.unused_columns and source.spec.get("columns"):
        known = prepared.unused_columns[0]
        raise InvalidInputError(
            f"{source.field}.columns.{known}: no file of {source.field}.train has a column named "
            f'"{source.columns.renames[known]}".'
        )


def _training_set(sources: list[DataSource], trained: dict[str, Prepared], cache: Cache) -> Json:
    sets = {name: each.sets[0] for name, each in trained.items()}
    if "" in sets:
        return sets[""]
    joined = join(sets, {each.name: len(each.train) for each in sources}, cache)
    for part, source in zip(joined["sources"], sources, strict=True):
        if weight := source.spec.get("weight"):
            part["weight"] = str(round(_WEIGHT_UNITS * weight))
    return joined
