"""A Trainer's state as a snapshot holds it, since its own checkpoints are too slow to write."""

import dataclasses
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer
from transformers.trainer_callback import ExportableState, TrainerState

from ballast.train import _precision, _random
from ballast.train._checkpoint import Objects
from ballast.train._names import plain, unwrapped
from ballast.train._ranks import Ranks
from ballast.train._sources import Source, State

_TRAINER_STATE = "trainer_state.json"
# A snapshot stands in for these, so it would miss what a subclass loads besides.
_LOADERS = (
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
    "_load_scaler",
    "_load_rng_state",
)


class TrainerSnapshot:
    def __init__(self, trainer: Trainer, ranks: Ranks) -> None:
        self._trainer = trainer
        self._ranks = ranks
        self._objects: Objects | None = None
        self._own: dict[str, Any] = {}

    def note_optimizer(self) -> None:
        """Once the Trainer has made its optimizer and schedule, and before it loads into them."""
        trainer = self._trainer
        if _hidden_state(trainer):
            return
        things = {"optimizer": trainer.optimizer, "schedule": trainer.lr_scheduler}
        things["scaler"] = trainer.accelerator.scaler
        things = {name: thing for name, thing in things.items() if thing is not None}
        self._objects = Objects(things, self._ranks)
        # The model is not among them, since loading all of it would trip over a quantised base.
        model = unwrapped(trainer.model)
        self._objects.names = {weight: plain(name) for name, weight in model.named_parameters()}

    def capture(self) -> State:
        if not self._objects:
            raise TypeError(_hidden_state(self._trainer) or "the Trainer has made no schedule")
        trainer = self._trainer
        own = {"random": _random.capture(trainer.args.device), "flos": trainer.current_flos}
        state = self._objects.state(own)
        state.tensors |= self._model_tensors(with_buffers=self._ranks.rank == 0)
        if self._ranks.rank == 0:
            state.objects[_TRAINER_STATE] = self._trainer_state()
        return state

    def write_stub(self, source: Source, folder: Path) -> None:
        """The one file of a checkpoint that the Trainer reads other than through a method."""
        TrainerState(**source.objects(_TRAINER_STATE)[0]).save_to_json(folder / _TRAINER_STATE)

    def load(self, source: Source, saved_ranks: int) -> None:
        assert self._objects
        source.load(self._model_tensors(with_buffers=True))
        own = self._objects.load(source, saved_ranks)
        if self._ranks.rank < saved_ranks:
            self._own, self._trainer.current_flos = own, own["flos"]

    def load_generators(self) -> None:
        if self._own:
            _random.reinstate(self._own["random"], self._trainer.args.device)

    def _model_tensors(self, *, with_buffers: bool) -> dict[str, torch.Tensor]:
        """Those that the Trainer would save, which leaves out an adapter's base."""
        model = unwrapped(self._trainer.model)
        _precision.reshard(model)
        has_base = hasattr(model, "peft_config")
        named = {k: v for k, v in model.named_parameters() if v.requires_grad or not has_base}
        for prefix, module in model.named_modules() if with_buffers else ():
            for name, buffer in module.named_buffers(recurse=False):
                if name not in module._non_persistent_buffers_set:
                    named[f"{prefix}.{name}".lstrip(".")] = buffer
        return {f"model.{plain(name)}": tensor for name, tensor in named.items()}

    def _trainer_state(self) -> dict[str, Any]:
        trainer = self._trainer
        callbacks: dict[str, list[Any]] = {}
        for each in (*trainer.callback_handler.callbacks, trainer.control):
            if isinstance(each, ExportableState):
                callbacks.setdefault(type(each).__name__, []).append(each.state())
        fields = {f.name: getattr(trainer.state, f.name) for f in dataclasses.fields(trainer.state)}
        stateful = {name: some[0] if len(some) == 1 else some for name, some in callbacks.items()}
        return fields | {"stateful_callbacks": stateful}


def _hidden_state(trainer: Trainer) -> str:
    """Why its checkpoints may hold more than a snapshot would; empty if they do not."""
    fsdp = getattr(trainer.accelerator.state, "fsdp_plugin", None)
    if trainer.is_deepspeed_enabled or (fsdp and fsdp.fsdp_version == 1):
        return "DeepSpeed and FSDP 1 keep their state to themselves"
    for name in _LOADERS:
        if getattr(type(trainer), name, None) is not getattr(Trainer, name, None):
            return f"{type(trainer).__name__} has a {name} of its own"
    for module in trainer.model.modules():
        if type(module).get_extra_state is not torch.nn.Module.get_extra_state:
            return f"{type(module).__name__} has extra state"
    return ""
