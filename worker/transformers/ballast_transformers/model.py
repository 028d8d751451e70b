"""What the engine calls: TransformersModel and Network of worker/trainer/model/network.h."""

import itertools
import json
import math
import re
import shutil
import zlib
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from transformers.core_model_loading import revert_weight_conversion

from . import attention, layers
from .adapters import Adapters
from .binding import Binding
from .building import Blueprint, names_of, put_parameter
from .engine import Engine, MicroBatch, Parameter, PassSettings
from .files import Files, write_shards
from .proof import Proof, Rehearsal
from .runner import Runner

# By how rows lie, best first. None is transformers' own choice.
_ATTENTIONS = {"packed": attention.NAME, "padded": None, "padded, with eager attention": "eager"}


class Model:
    def __init__(
        self, spec: str, source: str, parameters: str, dropout: float, tokens: list[int]
    ) -> None:
        """The first three are JSON. The last two are LoRA's."""
        self._spec, self._source = json.loads(spec), json.loads(source)
        self.blueprint = Blueprint(self._spec, self._source)
        self.description = self._source["module"]
        self.parameters = [
            Parameter(index, **each) for index, each in enumerate(json.loads(parameters))
        ]
        self.dropout, self.tokens = dropout, tokens
        self._is_random = self._spec["model"]["init"] == "random"
        # The last that were loaded or drawn, since the engine asks for a piece at a time.
        self.initial_values: dict[str, torch.Tensor] = {}

    @cached_property
    def _skeleton(self) -> Any:
        return self.blueprint.build(torch.float32)

    @cached_property
    def _files(self) -> Files:
        return Files(self._skeleton, self._source)

    def initial_value(self, name: str) -> torch.Tensor:
        if name not in self.initial_values:
            self.initial_values = {}
            if self._is_random:
                self.initial_values = self._draw(name)
            else:
                stored = self._files.find(names_of(self._skeleton)[name])
                self.initial_values = {name: self._files.load(stored or name).contiguous()}
        return self.initial_values[name]

    def _draw(self, name: str) -> dict[str, torch.Tensor]:
        """Its whole unit, as transformers would, by the seed and the unit alone."""
        module, names = self._skeleton, names_of(self._skeleton)
        unit = next(each.unit for each in self.parameters if each.name == name)
        ours = [each for each in self.parameters if each.unit == unit and not each.adapts]
        drawn = {each.name: torch.full(each.shape, math.nan) for each in ours}
        for key, values in drawn.items():
            put_parameter(module, names[key], torch.nn.Parameter(values))
        for part in module.modules():
            part._is_hf_initialized = False
        with torch.random.fork_rng(devices=[]):
            seed = f"{self._spec['training']['seed']}/{unit}"
            torch.default_generator.manual_seed(zlib.crc32(seed.encode()))
            module.initialize_weights()
        for key in drawn:
            drawn[key] = module.get_parameter(key).detach()
            put_parameter(module, names[key], torch.nn.Parameter(drawn[key].to("meta")))
        return drawn

    def build(self, like: torch.Tensor, attention: str | None, experts: str | None = None) -> Any:
        """With its buffers loaded, and on that tensor's device."""
        module = self.blueprint.build(like.dtype, attention, experts)
        in_fp32 = module._get_dtype_plan(like.dtype)
        for name, buffer in list(module.named_buffers(remove_duplicate=False)):
            if self.description.get("has_other_tensors") and self._files.find([name]):
                # A router's bias, say, would choose other experts once it was rounded.
                exact = any(re.search(each.replace("*", ".*"), name) for each in in_fp32)
                buffer = self._files.load(name).to(
                    torch.float32 if exact else buffer.dtype, copy=True
                )
            owner, _, leaf = name.rpartition(".")
            module.get_submodule(owner)._buffers[leaf] = buffer.to(like.device)
        return module

    def make_network(self, engine: Engine, device: str, rows: str) -> "Network":
        return Network(self, engine, torch.device(device), rows)

    def export(
        self, folder: str, names: list[str], read: Callable[[str], torch.Tensor | None]
    ) -> None:
        """`read` gives None if it has failed, and then the engine knows why."""
        described = {each["name"]: each for each in self.description["parameters"]}
        has_others = self.description.get("has_other_tensors")
        others = self._files.others(described) if has_others else iter(())

        def trained() -> Iterator[dict[str, torch.Tensor]]:
            # By unit, since one tensor of the files may be made of several parameters.
            for _, some in itertools.groupby(
                names, lambda name: described.get(name, {}).get("unit")
            ):
                plain, converted = {}, {}
                for name in some:
                    if (values := read(name)) is None:
                        return
                    facts = described.get(name, {})
                    if facts.get("converted"):
                        converted[name] = values
                    else:
                        # A tied table may be stored as the head, which a merge makes its own.
                        key = facts.get("stored_as")
                        plain[key if key and key not in names else name] = values
                yield (
                    plain | revert_weight_conversion(self._skeleton, converted)
                    if converted
                    else plain
                )
            if self._is_random:
                state = self._skeleton.state_dict()
                buffers = {
                    name: state[name] for name, _ in self._skeleton.named_buffers() if name in state
                }
                yield revert_weight_conversion(self._skeleton, buffers)

        write_shards(Path(folder), itertools.chain(trained(), others))
        for pattern in ("*processor_config.json", *["*.py"] * self.blueprint.runs_own_code):
            for file in self.blueprint.folder.glob(pattern):
                shutil.copyfile(file, Path(folder) / file.name)


class Network:
    def __init__(self, model: Model, engine: Engine, device: torch.device, rows: str) -> None:
        self._model, self._engine, self._device, self._rows = model, engine, device, rows
        # Buffers and casts are fixed as a module is built, so a wider type has its own.
        self._runners: dict[torch.dtype, Runner] = {}
        self._runner: Runner

    def _bind(
        self, dtype: torch.dtype, attention: str | None, experts: str | None = None
    ) -> Binding:
        model, like = self._model, torch.empty(0, dtype=dtype, device=self._device)
        module = model.build(like, attention, experts)
        return Binding(module, self._engine, model.parameters, model.description["units"], like)

    def _make_runner(self, dtype: torch.dtype, rows: str, adapted: bool = True) -> Runner:
        model, packs = self._model, rows == "packed"
        by_place = ("attn_temperature_tuning", "attention_chunk_size")
        if packs and any(getattr(model.blueprint.text_config, key, None) for key in by_place):
            raise RuntimeError(
                "beyond the sample's length, attention goes by the place in the batch"
            )
        binding = self._bind(dtype, _ATTENTIONS[rows])
        tokens = torch.tensor(model.tokens, dtype=torch.long, device=self._device)
        adapters = Adapters(binding, model.description["units"], model.dropout, tokens)
        layers.take_over(binding, adapters.adapt_embedding if adapted else None)
        if adapted:
            adapters.attach()
        return Runner(
            binding, packs=packs, balances=bool(model.description.get("balanced_experts"))
        )

    def forward(self, batch: Any, settings: Any) -> None:
        settings = PassSettings(*settings)
        self._model.initial_values = {}
        if settings.dtype not in self._runners:
            self._runners[settings.dtype] = self._make_runner(settings.dtype, self._rows)
        self._runner = self._runners[settings.dtype]
        self._runner.forward(MicroBatch(*batch), settings)

    def backward(self, counts: list[float], targets: int) -> None:
        self._runner.backward(counts, targets)

    def count_routes(self) -> list[float]:
        assert self._runner.routers
        return self._runner.routers.counts()

    def prove(self, rehearse: Rehearsal, all_agree: Callable[[bool], bool]) -> tuple[str, str]:
        """How rows may lie, or else why the model is refused."""
        self._model.initial_values = {}
        proof = Proof(rehearse, int(self._model.description["vocabulary"]), self._device)
        fault = proof.run_plain(partial(self._bind, torch.float32, "eager", "eager"))
        for rows in _ATTENTIONS if all_agree(not fault) else ():
            make = partial(self._make_runner, torch.float32, rows, adapted=False)
            fault = proof.run(make, even=False)
            if all_agree(not fault) and all_agree(not (fault := proof.run(make, even=True))):
                self._rows = rows
                return rows, ""
            print(f"With rows {rows}, {fault or 'another rank has found a fault'}.")
        name = self._model.description["class_name"]
        return "", f"{name} cannot be trained: {fault or 'it fails its proof on another rank'}."
