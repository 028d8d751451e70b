"""Turns the names of a model, an adapter and a tokenizer into local folders."""

import json
from pathlib import Path

from .errors import InvalidInputError
from .reports import Json, Reporter

VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model", "spiece.model")
TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
)

_WEIGHTS = "model.safetensors"
_WEIGHT_INDEX = "model.safetensors.index.json"
_PROCESSOR = "processor_config.json"
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")


def resolve_model(spec: Json, check_only: bool, reporter: Reporter) -> Json:
    """Returns a ModelSource for a ModelSpec."""
    name = spec["path"]
    pretrained = spec.get("init") != "random"
    source = {"folder": name, "revision": "", "adapter_folder": "", "weights_absent": False}
    if folder := _local_folder("model.path", name):
        if pretrained:
            _refuse_pickles("model.path", name, [path.name for path in folder.iterdir()])
    else:
        from .hub import Repository

        repository = Repository("model.path", name, spec.get("revision"), reporter)
        if pretrained:
            _refuse_pickles("model.path", name, repository.files)
            repository.require(_WEIGHTS, _WEIGHT_INDEX)
        repository.require("config.json")
        folder = repository.fetch("config.json", "generation_config.json", *TOKENIZER_FILES)
        # An export takes these along.
        repository.fetch(*(file for file in repository.files if file.endswith(_PROCESSOR)))
        if spec.get("trust_remote_code"):
            repository.fetch(*(file for file in repository.files if file.endswith(".py")))
        absent = pretrained and check_only and not _has_cached_weights(name, folder)
        if pretrained and not check_only:
            # The single file wins, as in transformers. Repositories hold other copies too.
            if _WEIGHTS in repository.files:
                repository.fetch(_WEIGHTS)
            else:
                shards = _shard_names(name, repository.fetch(_WEIGHT_INDEX))
                for shard in shards:
                    repository.require(shard)
                repository.fetch(*shards)
        source["folder"] = str(folder)
        source["revision"] = repository.commit
        source["weights_absent"] = absent
    if adapter := spec.get("adapter"):
        source["adapter_folder"] = str(_resolve_adapter(adapter, reporter))
    return source


def resolve_tokenizer(name: str, reporter: Reporter) -> Path:
    if folder := _local_folder("data.tokenizer", name):
        return folder
    from .hub import Repository

    repository = Repository("data.tokenizer", name, None, reporter)
    repository.require(*VOCABULARY_FILES)
    return repository.fetch("config.json", *TOKENIZER_FILES)


def read_config(folder: Path) -> Json:
    """Empty if config.json is missing or broken; the trainer's reader explains those."""
    try:
        config = json.loads((folder / "config.json").read_text(encoding="utf-8-sig"))
    except (FileNotFoundError, ValueError):
        return {}
    return config if isinstance(config, dict) else {}


def _resolve_adapter(name: str, reporter: Reporter) -> Path:
    if folder := _local_folder("model.adapter", name):
        _refuse_pickles("model.adapter", name, [path.name for path in folder.iterdir()])
        return folder
    from .hub import Repository

    repository = Repository("model.adapter", name, None, reporter)
    _refuse_pickles("model.adapter", name, repository.files)
    files = "adapter_config.json", "adapter_model.safetensors"
    for file in files:
        repository.require(file)
    return repository.fetch(*files)


def _local_folder(field: str, name: str) -> Path | None:
    """None for a hub name."""
    path = Path(name)
    if not path.is_absolute():
        return None
    if path.is_file():
        raise InvalidInputError(f"{field}: {name} is a file. Name the folder that holds it.")
    if not path.is_dir():
        raise InvalidInputError(f"{field}: {name} is neither a local folder nor a hub name.")
    return path


def _refuse_pickles(field: str, name: str, files: list[str]) -> None:
    pickles = sorted(file for file in files if file.endswith(_PICKLES) and "model" in file)
    if pickles and not any(file.endswith(".safetensors") for file in files):
        raise InvalidInputError(
            f"{field}: {name} has only pickled weights ({pickles[0]}), which can run code when "
            "loaded, so Ballast never opens them. Convert them to safetensors."
        )


def _has_cached_weights(name: str, folder: Path) -> bool:
    if (folder / _WEIGHTS).exists() or not (folder / _WEIGHT_INDEX).exists():
        return (folder / _WEIGHTS).exists()
    return all((folder / shard).exists() for shard in _shard_names(name, folder))


def _shard_names(name: str, folder: Path) -> list[str]:
    try:
        shards = set(json.loads((folder / _WEIGHT_INDEX).read_bytes())["weight_map"].values())
        return sorted(shard for shard in shards if shard.endswith(".safetensors"))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InvalidInputError(
            f"model.path: {_WEIGHT_INDEX} of {name} has no readable weight_map."
        ) from None
