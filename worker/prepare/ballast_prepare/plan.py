"""From a PlanRequest to a Plan."""

from datetime import date
from pathlib import Path

from .cache import Cache
from .columns import Columns
from .data_sets import fetch_from_hub, find_sources, prepare_data
from .errors import InvalidInputError
from .files import find_files
from .prompts import encode_prompts
from .reports import Json, Reporter
from .settings import Settings
from .sources import read_config, resolve_model, resolve_tokenizer
from .templates import read_template
from .token_sets import date_of, kept, prepare
from .tokenizer_source import VOCABULARY, TokenizerSource


def make_plan(request: Json, reporter: Reporter) -> Json:
    inputs = request.get("inputs_folder")
    cache = Cache(Path(request["cache_folder"]), Path(inputs) if inputs else None, reporter)
    if "previous" in request:
        plan = _plan_again(request["previous"], request["spec"], cache, reporter)
    else:
        plan = _first_plan(request, cache, reporter)
    if limit := int(request.get("cache_limit_bytes", 0)):
        cache.trim(limit)
    return plan


def _first_plan(request: Json, cache: Cache, reporter: Reporter) -> Json:
    data, samples = request["spec"]["data"], request["spec"].get("training", {}).get("samples")
    # Mistakes that cost nothing to find come before a download that may take an hour.
    sources = find_sources(data)
    template = read_template(data.get("template", "auto"))
    revisions = fetch_from_hub(sources, cache, reporter)

    model = resolve_model(request["spec"]["model"], request.get("check_only", False), reporter)
    reporter.send("model", model)
    tokenizer = _choose_tokenizer(data, model, reporter)
    settings = _settings(data, model, tokenizer, template)

    prepared = prepare_data(sources, settings, cache, reporter)
    plan = prepared.plan | {"model": model, "dataset_revisions": revisions}
    if samples:
        plan["prompts"] = encode_prompts(samples, settings, as_chats=plan["train"]["has_labels"])
    used = prepared.used_tokenizer or bool(samples)
    return plan | {"tokenizer_folder": tokenizer.publish(cache, used, prepared.used_templates)}


def _plan_again(previous: Json, spec: Json, cache: Cache, reporter: Reporter) -> Json:
    """Only the validation files and the prompts may have changed."""
    reporter.send("model", previous["model"])
    data, samples = spec["data"], spec.get("training", {}).get("samples")
    is_fixed = any(map(data.get, ("validation_fraction", "validation_split", "sources")))
    dropped = ["warnings", "prompts", *([] if is_fixed else ["validation"])]
    plan = {key: value for key, value in previous.items() if key not in dropped}
    files = find_files("data.validation", data.get("validation", []))
    if not files and not samples:
        return plan

    saved = previous.get("tokenizer_folder")
    if saved and not Path(saved).is_dir():
        raise InvalidInputError(
            f"{'data.validation' if files else 'training.samples'}: the tokenizer that the job "
            f"trained with is gone from {saved}."
        )
    if saved:
        tokenizer = TokenizerSource("data.tokenizer", Path(saved))
    else:
        tokenizer = _choose_tokenizer(data, previous["model"], reporter)
    # Rows that went through a template have labels, and then it was saved with the tokenizer.
    as_chats = bool(previous["train"].get("has_labels"))
    template = None if saved and as_chats else read_template(data.get("template", "auto"))
    settings = _settings(data, previous["model"], tokenizer, template)
    settings.date = date_of(previous["train"]) or settings.date

    if samples:
        plan["prompts"] = encode_prompts(samples, settings, as_chats=as_chats)
        if saved and not Path(saved).with_name(VOCABULARY).exists():
            plan["tokenizer_folder"] = tokenizer.publish(cache, True, {})
    if files:
        # The training set stays as it is, so here it is the validation rows that give way.
        checked = prepare(
            "data.validation", files, 0, settings, cache, reporter, [previous["train"]]
        )
        plan |= {"validation": kept(checked.sets[0], cache), "warnings": checked.warnings}
    return plan


def _choose_tokenizer(data: Json, model: Json, reporter: Reporter) -> TokenizerSource:
    name = data.get("tokenizer")
    if not name:
        return TokenizerSource("model.path", Path(model["folder"]))
    folder = None if name == "bytes" else resolve_tokenizer(name, reporter)
    return TokenizerSource("data.tokenizer", folder)


def _settings(
    data: Json, model: Json, tokenizer: TokenizerSource, template: str | None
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
        columns=Columns(data.get("columns", {})),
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
