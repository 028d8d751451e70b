"""From a PlanRequest to a Plan."""

from pathlib import Path

from .cache import Cache
from .columns import Columns
from .errors import InvalidInputError
from .files import find_files
from .reports import Json, Reporter
from .sources import read_config, resolve_model, resolve_tokenizer
from .templates import read_template
from .token_sets import Settings, prepare
from .tokenizer_source import TokenizerSource


def make_plan(request: Json, reporter: Reporter) -> Json:
    data = request["spec"]["data"]
    cache = Cache(Path(request["cache_folder"]), reporter)
    if "previous" in request:
        return _with_new_validation(request["previous"], data, cache, reporter)

    # Mistakes that cost nothing to find come before a download that may take an hour.
    train_files = find_files("data.train", data["train"])
    validation_files = find_files("data.validation", data.get("validation", []))
    template = read_template(data.get("template", "auto"))
    columns = Columns(data.get("columns", {}))

    model = resolve_model(request["spec"]["model"], request.get("check_only", False), reporter)
    reporter.send("model", model)

    tokenizer = _choose_tokenizer(data, model, reporter)
    settings = _settings(data, model, tokenizer, template, columns)
    held_out = data.get("validation_fraction", 0)
    train = prepare("data.train", train_files, held_out, settings, cache, reporter)
    sets, warnings = train.sets, train.warnings
    if validation_files:
        validation = prepare("data.validation", validation_files, 0, settings, cache, reporter)
        sets += validation.sets
        warnings += validation.warnings
    return dict(zip(["train", "validation"], sets, strict=False)) | {
        "model": model,
        "tokenizer_folder": tokenizer.publish(cache, train.used_tokenizer, train.used_template),
        "warnings": list(dict.fromkeys(warnings)),
        "sample": train.sample,
    }


def _with_new_validation(previous: Json, data: Json, cache: Cache, reporter: Reporter) -> Json:
    reporter.send("model", previous["model"])
    if data.get("validation_fraction"):
        return previous
    plan = {key: value for key, value in previous.items() if key not in ("validation", "warnings")}
    files = find_files("data.validation", data.get("validation", []))
    if not files:
        return plan

    saved = previous.get("tokenizer_folder")
    if saved and not Path(saved).is_dir():
        raise InvalidInputError(
            f"data.validation: the tokenizer that the job trained with is gone from {saved}."
        )
    if saved:
        tokenizer = TokenizerSource("data.tokenizer", Path(saved))
    else:
        tokenizer = _choose_tokenizer(data, previous["model"], reporter)
    # Rows that went through a template have labels, and then it was saved with the tokenizer.
    template_is_saved = saved and previous["train"].get("has_labels")
    template = None if template_is_saved else read_template(data.get("template", "auto"))
    columns = Columns(data.get("columns", {}))
    settings = _settings(data, previous["model"], tokenizer, template, columns)
    validation = prepare("data.validation", files, 0, settings, cache, reporter)
    return plan | {"validation": validation.sets[0], "warnings": validation.warnings}


def _choose_tokenizer(data: Json, model: Json, reporter: Reporter) -> TokenizerSource:
    name = data.get("tokenizer")
    if not name:
        return TokenizerSource("model.path", Path(model["folder"]))
    folder = None if name == "bytes" else resolve_tokenizer(name, reporter)
    return TokenizerSource("data.tokenizer", folder)


def _settings(
    data: Json, model: Json, tokenizer: TokenizerSource, template: str | None, columns: Columns
) -> Settings:
    vocabulary = read_config(Path(model["folder"])).get("vocab_size")
    return Settings(
        tokenizer=tokenizer,
        template=template,
        template_name=data.get("template", "auto"),
        columns=columns,
        sequence_length=data["sequence_length"],
        overlap=data.get("overlap", 0),
        vocabulary=vocabulary if isinstance(vocabulary, int) and vocabulary > 0 else None,
    )
