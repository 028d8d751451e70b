"""A model's safetensors files, through the conversions that transformers makes as it loads."""

import copy
import json
import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from .bitsandbytes import dequantized, is_quantized
from .building import names_of
from .engine import Json, RefusalError

_PRECISIONS = {"F32": "fp32", "F16": "fp16", "BF16": "bf16"}
_SHARD_BYTES = 5 * 10**9
# Constants that old releases of transformers saved among the weights.
_STALE = r"rotary_emb\.inv_freq$|\.(attn|attention)\.(masked_)?bias$|(^|\.)position_ids$"


def weight_files(source: Json) -> list[Path]:
    paths = (Path(source["folder"], each["path"]) for each in source.get("files", ()))
    return [path for path in paths if path.suffix not in (".py", ".json")]


class Files:
    """It reads their headers, and then one tensor at a time."""

    def __init__(self, module: Any, source: Json) -> None:
        self._module = module
        self._folder = Path(source["folder"])
        # PyTorch's mapping counts as memory, so it fails for a file that is larger than the host.
        opened: list[Any] = [
            safe_open(path, "pt", backend="pread") for path in weight_files(source)
        ]
        stored = {key: file for file in opened for key in file.keys()}  # noqa: SIM118
        self._files = dequantized(stored)
        # By the module's name for a tensor: its keys in the files, and how they become it.
        self._keys: dict[str, list[str]] = {}
        self._converters: dict[str, tuple[str, Any]] = {}
        self._unknown: list[str] = []
        self._match()

    def _match(self) -> None:
        module = self._module
        conversions = get_model_conversion_mapping(module)
        renamings = [each for each in conversions if isinstance(each, loading.WeightRenaming)]
        converters = [each for each in conversions if isinstance(each, loading.WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        wanted, prefix = module.state_dict(), module.base_model_prefix
        groups: dict[str, list[tuple[str, str]]] = {}
        for key in sorted(self._files, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(key, renamings, converters, prefix, wanted)
            if name not in wanted and key in wanted:
                name, pattern = key, None
            if name not in wanted:
                self._unknown.append(key)
            elif pattern is None:
                self._keys[name] = [key]
            else:
                groups.setdefault(name, []).append((key, pattern))
        self._shapes = {name: self._meta(keys[0]).shape for name, keys in self._keys.items()}
        for first, sources in groups.items():
            recipe = (by_pattern[sources[0][1]], sources)
            for name, tensor in self._convert(first, recipe, self._meta).items():
                self._keys[name] = [key for key, _ in sources]
                self._converters[name], self._shapes[name] = (first, recipe), tensor.shape
        if self._files:
            # So that only these are undone.
            module._weight_conversions = [each for each in conversions if each.was_used()]

    def _meta(self, key: str) -> torch.Tensor:
        return torch.empty(self._files[key].get_slice(key).get_shape(), device="meta")

    def _read(self, key: str) -> torch.Tensor:
        return self._files[key].get_tensor(key)

    def _convert(self, first: str, recipe: Any, read: Any) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(recipe[0])
        for key, pattern in recipe[1]:
            converter.add_tensor(first, key, pattern, partial(read, key))
        made = converter.convert(first, model=self._module, config=self._module.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}

    def find(self, names: list[str]) -> str | None:
        """The one of a tensor's names that the files have it under."""
        return next((name for name in names if name in self._keys), None)

    def load(self, name: str) -> torch.Tensor:
        if name in self._converters:
            return self._convert(*self._converters[name], self._read)[name]
        return self._read(self._keys[name][0])

    def describe(self, names: list[str], shape: Iterable[int]) -> Json:
        """The fields of a ModuleDescription.Parameter that say where it is."""
        if (name := self.find(names)) is None:
            raise RefusalError(f"{self._folder} lacks the tensor {names[0]}.")
        key = self._keys[name][0]
        # The engine checks those, of which some are stored transposed.
        in_4_bits = name not in self._converters and is_quantized(self._files[key])
        if not in_4_bits and list(self._shapes[name]) != list(shape):
            raise RefusalError(
                f"{self._folder}: {name} has the shape {list(self._shapes[name])}, but the config "
                f"calls for {list(shape)}."
            )
        for twin in names:
            if twin != name and twin in self._keys and not self.load(twin).equal(self.load(name)):
                raise RefusalError(
                    f"{self._folder}: the config ties {twin} to {name}, but they differ. Set "
                    "tie_word_embeddings to false in config.json."
                )
        if (stored := self._files[key].get_slice(key).get_dtype()) not in _PRECISIONS:
            raise RefusalError(
                f"{self._folder}: {key} is stored as {stored}; weights must be F32, F16 or BF16."
            )
        found: Json = {"stored_type": _PRECISIONS[stored]}
        if name in self._converters:
            return found | {"converted": True}
        return found if key == names[0] else found | {"stored_as": key}

    def refuse_unknown(self) -> None:
        """One that the model has no place for most likely means a wrong config."""
        ignored = "|".join([_STALE, *(self._module._keys_to_ignore_on_load_unexpected or ())])
        buffers = {name for name, _ in self._module.named_buffers()}
        for key in self._unknown:
            if not re.search(ignored, key) and key not in buffers:
                raise RefusalError(
                    f"{self._folder} holds the tensor {key}, which its config has no place for."
                )

    def other_keys(self, trained: Iterable[str]) -> list[str]:
        """Those that are behind none of these parameters."""
        aliases = names_of(self._module)
        names = (name for each in trained for name in aliases.get(each, ()))
        taken = {key for name in names for key in self._keys.get(name, ())}
        return [key for key in self._files if key not in taken]

    def others(self, trained: Iterable[str]) -> Iterator[dict[str, torch.Tensor]]:
        return ({key: self._read(key)} for key in self.other_keys(trained))


def write_shards(folder: Path, groups: Iterable[dict[str, torch.Tensor]]) -> None:
    """As save_pretrained lays them out, holding one file at a time."""
    shards: list[list[str]] = []
    held: dict[str, torch.Tensor] = {}
    total = written = 0

    def flush() -> None:
        save_file(held, folder / f"{len(shards)}.draft", {"format": "pt"})
        shards.append(list(held))
        held.clear()

    for group in groups:
        if total - written >= _SHARD_BYTES:
            flush()
            written = total
        # A conversion may give views of one tensor.
        held |= {
            key: each.clone(memory_format=torch.contiguous_format) for key, each in group.items()
        }
        total += sum(each.nbytes for each in group.values())
    flush()
    places: dict[str, str] = {}
    for number, keys in enumerate(shards):
        name = f"model-{number + 1:05}-of-{len(shards):05}" if len(shards) > 1 else "model"
        (folder / f"{number}.draft").rename(folder / f"{name}.safetensors")
        places |= dict.fromkeys(keys, f"{name}.safetensors")
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
