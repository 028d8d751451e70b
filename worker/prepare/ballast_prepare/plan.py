"""From a PlanRequest to a Plan."""

from datetime import date
from pathlib import Path

from .cache import Cache
from .columns import Columns
from .errors import InvalidInputError
from .files import find_files
from .reports import Json, Reporter
from .settings import Settings
from .sources import read_config, resolve_model, resolve_tokenizer
from .templates import read_template
from .token_sets import date_of, prepare
from .tokenizer_source import TokenizerSource


def make_plan(request: Json, reporter: Reporter) -> Json:
    inputs = request.get("inputs_folder")
    cache = Cache(Path(request["cache_folder"]), Path(inputs) if inputs else None, reporter)
    if "previous" in request:
        plan = _with_new_validation(request["previous"], request["spec"]["data"], cache, reporter)
    else:
        plan = _first_plan(request, cache, reporter)
    if limit := int(request.get("cache_limit_bytes", 0)):
        cache.trim(limit)
    return plan


def _first_plan(request: Json, cache: Cache, reporter: Reporter) -> Json:
    data = request["spec"]["data"]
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
    checked = []
    if validation_files:
        checked = [prepare("data.validation", validation_files, 0, settings, cache, reporter)]
    apart_from = checked[0].sets[0] if checked else None
    train = prepare("data.train", train_files, held_out, settings, cache, reporter, apart_from)
    sets = [each for prepared in (train, *checked) for each in prepared.sets]
    warnings = [each for prepared in (train, *checked) for each in prepared.warnings]
    return dict(zip(["train", "validation"], sets, strict=False)) | {
        "model": model,
        "tokenizer_folder": tokenizer.publish(cache, train.used_tokenizer, train.used_templates),
        "warnings": list(dict.fromkeys(warnings)),
        "sample": train.sample,
        "template_tokens": train.template_tokens,
        "end_of_turn_tokens": train.end_of_turn_tokens,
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
    settings.date = date_of(previous["train"]) or settings.date
    # The training set stays as it is, so here it is the validation rows that give way.
    validation = prepare("data.validation", files, 0, settings, cache, reporter, previous["train"])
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
    config = read_config(Path(model["folder"]))
    if isinstance(text := config.get("text_config"), dict):
        config |= text

    def size(*keys: str) -> int | None:
        return next((n for key in keys if isinstance(n := config.get(key), int) and n > 1), None)

    dated = "strftime_now" in template if template else tokenizer.reads_the_clock
    settings = Settings(
        tokenizer=tokenizer,
        template=template,
        template_name=data.get("template", "auto"),
        columns=columns,
        sequence_length=data.get("sequence_length"),
        overlap=data.get("overlap", 0),
        vocabulary=size("vocab_size"),
        context=size("max_position_embeddings", "n_positions"),
        date=date.today().isoformat() if dated else "",
    )
    if settings.overlap >= settings.text_length:
        raise InvalidInputError(
            f"data.overlap must be less than the {settings.text_length} tokens that text is cut "
            "into. Lower it, or set data.sequence_length."
        )
    return settings
