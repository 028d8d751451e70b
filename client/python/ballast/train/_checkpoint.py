"""A script's objects as named tensors, which load on any number of ranks.

Keys: `NAME.PARAMETER` for a module, `NAME.PARAMETER.SLOT` for an optimizer's tensors, `shared` for
the rest of the optimizers and the schedule, and `rank-N` for what each rank has of its own. The
last two are pickled. To an optimizer, a parameter of another module than `model`
is `MODULE:PARAMETER`. One of no module is `#NUMBER`, and its value is saved with the optimizer.
"""

import pickle
import warnings
from collections.abc import Mapping
from typing import Any, Protocol

import torch
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.tensor import DTensor, Replicate, Shard, empty
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ballast.train import _precision, _shard
from ballast.train._errors import SetupError
from ballast.train._names import plain, unwrapped
from ballast.train._ranks import Ranks
from ballast.train._sources import Source, State


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


class Objects:
    """The things that a run saves, by name."""

    def __init__(self, things: Mapping[str, Any], ranks: Ranks) -> None:
        self._ranks = ranks
        self._modules = {
            name: unwrapped(thing)
            for name, thing in things.items()
            if isinstance(thing, torch.nn.Module)
        }
        self._optimizers = {k: v for k, v in things.items() if isinstance(v, torch.optim.Optimizer)}
        self._schedule: Any = things.get("schedule")
        shared = {*self._modules, *self._optimizers, "schedule"}
        self._others = {k: v for k, v in things.items() if k not in shared}
        for module in self._modules.values():
            _precision.reshard(module)
        self.names = {
            weight: plain(name) if owner == "model" else f"{owner}:{plain(name)}"
            for owner, module in reversed(self._modules.items())
            for name, weight in module.named_parameters()
        }
        # Better now than at the first save, or at the first restart.
        for name, thing in self._others.items():
            _copy(thing.state_dict(), name)
        # As the script made them, to tell on a resume which of them it has changed.
        self._initial = _copy(self._settings(), "The optimizer or the schedule")

    def state(self, own: dict[str, Any]) -> State:
        """`own` is the run's state on this rank."""
        state: dict[str, Any] = {}
        for name, module in self._modules.items():
            _precision.reshard(module)
            # DCP takes any rank's copy of what is not sharded, but buffers may differ by rank.
            buffers = {plain(key) for key, _ in module.named_buffers()}
            for key, value in get_model_state_dict(module).items():
                if self._ranks.rank == 0 or key not in buffers or isinstance(value, DTensor):
                    state[f"{name}.{key}"] = value
        slots = {name: self._split(name, state) for name in self._optimizers}
        others = {name: thing.state_dict() for name, thing in self._others.items()}
        objects: dict[str, Any] = {f"rank-{self._ranks.rank}": {"own": own, "others": others}}
        if self._ranks.rank == 0:
            shared = {"slots": slots, "settings": self._settings(), "initial": self._initial}
            objects["shared"] = shared
        return State(state, objects)

    def load(self, source: Source, saved_ranks: int) -> dict[str, Any]:
        """Returns `own`: another rank's, if this one is new."""
        stored = source.tensors()
        shared, private = source.objects("shared", f"rank-{self._ranks.rank % saved_ranks}")
        for name in (*self._optimizers, *self._others):
            if name not in shared["slots"] and name not in private["others"]:
                raise SetupError(f"{source.name} holds no {name}.")

        for name, module in self._modules.items():
            self._load_module(name, module, source, stored)
        settings = _merge(shared["initial"], shared["settings"], self._initial)
        rates = self._rerun_if_changed(shared["initial"]["schedule"], settings["schedule"])
        for name in self._optimizers:
            self._load_optimizer(name, shared["slots"][name], settings[name], source, stored)
        if rates:
            for group, rate in zip(self._schedule.optimizer.param_groups, rates, strict=True):
                group["lr"] = rate
        elif self._schedule is not None:
            self._schedule.load_state_dict(settings["schedule"])
        for name, thing in self._others.items():
            thing.load_state_dict(private["others"][name])
        return dict(private["own"])

    def _rerun_if_changed(self, initial: Any, saved: Any) -> list[Any]:
        """Takes a schedule that the script has changed to the saved step, and returns its rates.

        Many go on from the present rate, so a cosine that was made longer would stay at 0.
        """
        schedule = self._schedule
        by_steps = isinstance(schedule, LRScheduler) and not isinstance(schedule, ReduceLROnPlateau)
        if not by_steps or "last_epoch" not in saved:
            return []
        if repr(initial) == repr(self._initial["schedule"]):
            return []
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That the optimizer has made no step.
            for _ in range(saved["last_epoch"] - schedule.last_epoch):
                schedule.step()
        return [group["lr"] for group in schedule.optimizer.param_groups]

    def _settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {
            name: [
                {k: v for k, v in group.items() if k != "params"} for group in thing.param_groups
            ]
            for name, thing in self._optimizers.items()
        }
        settings["schedule"] = None if self._schedule is None else self._schedule.state_dict()
        return settings

    def _weights_of(self, name: str) -> dict[str, torch.Tensor]:
        """In the order in which the optimizer's state_dict numbers them."""
        weights = (w for group in self._optimizers[name].param_groups for w in group["params"])
        return {self.names.get(w, f"#{number}"): w for number, w in enumerate(weights)}

    def _split(self, name: str, tensors: dict[str, Any]) -> dict[str, Any]:
        """Moves an optimizer's tensors to `tensors`, and returns the rest of its state.

        get_optimizer_state_dict would take a step to invent the state that is missing.
        """
        state = self._optimizers[name].state_dict()["state"]
        slots = {}
        for number, (key, weight) in enumerate(self._weights_of(name).items()):
            if weight not in self.names:
                tensors[f"{name}.{key}"] = weight.detach()
            values, sharding = {}, {}
            for slot, value in state.get(number, {}).items():
                if isinstance(value, torch.Tensor):
                    tensors[f"{name}.{key}.{slot}"] = value
                    placements = getattr(value, "placements", ())
                    sharding[slot] = [getattr(placement, "dim", None) for placement in placements]
                else:
                    values[slot] = value
            slots[key] = {"values": values, "tensors": sharding}
        return slots

    def _load_module(
        self, name: str, module: Any, source: Source, stored: Mapping[str, Any]
    ) -> None:
        prefix = f"{name}."
        saved = {k.removeprefix(prefix): v for k, v in stored.items() if k.startswith(prefix)}
        shapes = {key: tuple(value.shape) for key, value in saved.items()}
        # Master weights must not pass through the 16-bit tensors that the script has loaded.
        wide = {key for key in shapes if saved[key].dtype == torch.float32}
        named = (*module.named_parameters(), *module.named_buffers())
        _precision.to_fp32(module, [tensor for key, tensor in named if plain(key) in wide])
        state = get_model_state_dict(module)
        present = {k: tuple(v.shape) for k, v in state.items() if isinstance(v, torch.Tensor)}
        for key in (*present, *shapes):
            if present.get(key) != shapes.get(key) and "_extra_state" not in key:
                raise SetupError(
                    f"{name}.{key} is {present.get(key, 'absent')} in the script, and "
                    f"{shapes.get(key, 'absent')} in {source.name}."
                )
        source.load(loaded := {prefix + key: value for key, value in state.items()})
        set_model_state_dict(module, {key: loaded[prefix + key] for key in state})

    def _load_optimizer(
        self,
        name: str,
        slots: dict[str, Any],
        groups: list[dict[str, Any]],
        source: Source,
        stored: Mapping[str, Any],
    ) -> None:
        optimizer, weights = self._optimizers[name], self._weights_of(name)
        if strays := sorted(weights.keys() ^ slots.keys()):
            raise SetupError(
                f"Only one of the script's {name} and {source.name} trains {strays[0]}."
            )
        state, tensors = {}, {}
        for number, (key, weight) in enumerate(weights.items()):
            if weight not in self.names:
                tensors[f"{name}.{key}"] = weight.detach()
            mine = dict(slots[key]["values"])
            for slot, sharding in slots[key]["tensors"].items():
                path = f"{name}.{key}.{slot}"
                mine[slot] = tensors[path] = _room_for(stored[path], sharding, weight)
            if mine:
                state[number] = mine
        if tensors:
            source.load(tensors)
        numbered = optimizer.state_dict()["param_groups"]
        groups = [{**now, **saved} for now, saved in zip(numbered, groups, strict=True)]
        optimizer.load_state_dict({"state": state, "param_groups": groups})


def _room_for(
    stored: torch.Tensor, sharding: list[int | None], weight: torch.Tensor
) -> torch.Tensor:
    dtype = stored.dtype
    if stored.shape == weight.shape and weight.dim() > 0:
        return torch.empty_like(weight, dtype=dtype)
    if sharding and isinstance(weight, DTensor):
        placements = [Replicate() if dim is None else Shard(dim) for dim in sharding]
        mesh = weight.device_mesh
        return empty(stored.shape, dtype=dtype, device_mesh=mesh, placements=placements)
    # The optimizer moves it to where it belongs.
    return torch.empty(stored.shape, dtype=dtype, device="cpu")


def _merge(initial: Any, saved: Any, wanted: Any) -> Any:
    """The `saved` settings, but for those that the script now starts with another value of."""
    three = (initial, saved, wanted)
    if all(isinstance(each, dict) for each in three):
        merged = {**wanted, **saved}
        for key in wanted.keys() & initial.keys() & saved.keys():
            merged[key] = _merge(initial[key], saved[key], wanted[key])
        if all("initial_lr" in each for each in three) and initial["initial_lr"]:
            # Most schedules go on from the present rate, so it must keep its place on the curve.
            merged["lr"] = saved["lr"] * (wanted["initial_lr"] / initial["initial_lr"])
        return merged
    if all(
        isinstance(each, list) and len(each) == len(wanted) for each in (wanted, initial, saved)
    ):
        return [_merge(*each) for each in zip(*three, strict=True)]
    if isinstance(initial, torch.Tensor) and isinstance(wanted, torch.Tensor):
        return saved if torch.equal(initial, wanted) else wanted
    return saved if initial == wanted else wanted


def _copy(state: Any, owner: str) -> Any:
    try:
        return _shard.unpack(_shard.pack(state))
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise SetupError(f"{owner} has state that cannot be pickled: {error}") from error
