"""Finds a module's units, parameters and limits: a ModuleDescription of plan.proto."""

import re
import traceback
from collections import Counter
from typing import Any

import torch
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from .adapters import takes_adapter
from .building import TYPES, Blueprint, names_of, path_of
from .engine import Json, RefusalError, one_line
from .files import Files, weight_files
from .probe import Probe

_NO_LIMIT = 2**31 - 1


def describe(spec: Json, source: Json) -> Json:
    blueprint = Blueprint(spec, source)
    try:
        return _describe(blueprint, spec, source)
    except (RefusalError, OSError):
        raise
    except Exception as error:  # Whatever the model's code raises.
        traceback.print_exc()
        raise _refusal(blueprint, f"it raises {one_line(error)}") from error


def _refusal(blueprint: Blueprint, why: str) -> RefusalError:
    return RefusalError(f"{blueprint.where}: {blueprint.cls.__name__} cannot be trained: {why}.")


def _describe(blueprint: Blueprint, spec: Json, source: Json) -> Json:
    dtype, config = TYPES[spec["training"]["precision"]], blueprint.text_config
    module = blueprint.build(dtype, experts="eager")
    embedding, head = module.get_input_embeddings(), module.get_output_embeddings()
    if not isinstance(embedding, torch.nn.Embedding) or not isinstance(head, torch.nn.Linear):
        raise _refusal(blueprint, "it has not one embedding and one linear head")
    if getattr(config, "z_loss_coefficient", 0):
        raise _refusal(blueprint, "z_loss_coefficient is set, and that loss is not supported")
    files = Files(module, source)
    files.refuse_unknown()

    unquantized = HfQuantizer.get_modules_to_not_convert(module, None, module._keep_in_fp32_modules)
    trains_all = not spec["model"].keys() & {"lora", "adapter"}
    probe = Probe(module, dtype, trains_all)
    scope = _text_scope(blueprint, module)
    candidates = [name for name in _blocks(module) if name.startswith(scope)]
    calls, output = probe.trace(candidates)
    blocks = [name for name, count in Counter(calls).items() if count == 1]
    if not blocks:
        raise _refusal(blueprint, "it has no blocks that run once each, to be sharded by")
    units = [path_of(module, embedding), *blocks, path_of(module, head)]
    idle = tuple(f"{name}." for name in candidates if name not in calls)

    parameters: list[Json] = []
    for name, names in names_of(module).items():
        shape = list(module.get_parameter(name).shape)
        if not name.startswith((scope, f"{units[0]}.", f"{units[-1]}.")) or name.startswith(idle):
            if spec["model"]["init"] == "random":
                raise _refusal(blueprint, f"model.init is random, and text never reaches {name}")
            continue
        stored = {"converted": True, "stored_type": _declared_type(blueprint)}
        if weight_files(source):
            stored = files.describe(names, shape)
        place = _place(module, names, units, unquantized)
        parameters.append({"name": name, "shape": shape} | place | stored)
    if any(
        isinstance(part, torch.nn.modules.batchnorm._BatchNorm)
        for name, part in module.named_modules()
        if name.startswith(scope)
    ):
        raise _refusal(blueprint, "its batch normalisation would depend on how a batch is cut")
    parameters.sort(key=lambda each: (each["unit"], each["shared"]))
    max_positions, limits_positions = _positions(module, config, scope)
    balances = getattr(config, "output_router_logits", False) and isinstance(
        output.get("aux_loss"), torch.Tensor
    )
    return {
        "class_name": blueprint.cls.__name__,
        "parameters": parameters,
        "units": units,
        "tied": head.weight is embedding.weight,
        "vocabulary": min(embedding.weight.shape[0], output.logits.shape[-1]),
        "hidden": head.weight.shape[1],
        "max_positions": max_positions,
        "limits_positions": limits_positions,
        "balanced_experts": output.router_logits[0].shape[-1] if balances else 0,
        "has_other_tensors": bool(files.other_keys(each["name"] for each in parameters)),
    } | probe.measure(blocks, max_positions)


def _text_scope(blueprint: Blueprint, module: Any) -> str:
    """How the names of what the text passes through begin, the head aside."""
    decoder = module.get_decoder()
    if blueprint.text_config is blueprint.config or decoder is module:
        return ""
    return f"{path_of(module, decoder)}."


def _blocks(module: Any) -> list[str]:
    """The outermost modules that transformers keeps on one device."""
    kinds = set(module._no_split_modules or ())
    found: list[str] = []
    for name, part in module.named_modules():
        is_block = type(part).__name__ in kinds or isinstance(part, GradientCheckpointingLayer)
        # Models that name none have them in a list.
        is_block = is_block or bool(re.search(r"\.\d+$", name) and list(part.children()))
        if is_block and not (found and name.startswith(f"{found[-1]}.")):
            found.append(name)
    embedding = path_of(module, module.get_input_embeddings())
    return [name for name in found if not embedding.startswith(f"{name}.")]


def _place(module: Any, names: list[str], units: list[str], unquantized: list[str]) -> Json:
    """A parameter's kind and unit."""
    owner, _, leaf = names[0].rpartition(".")
    layer, kind = module.get_submodule(owner), "KIND_UNSPECIFIED"
    if names[0] in (f"{units[0]}.weight", f"{units[-1]}.weight"):
        return {
            "kind": "TABLE",
            "unit": 0 if owner == units[0] else len(units) - 1,
            "shared": False,
        }
    if layer.get_parameter(leaf).dim() < 2 or "bias" in leaf or "Norm" in type(layer).__name__:
        kind = "NORM_OR_BIAS"
    elif leaf == "weight" and takes_adapter(module, owner):
        kind = "LINEAR"
    blocks = list(enumerate(units))[1:-1]
    homes = {next((n for n, unit in blocks if name.startswith(f"{unit}.")), 0) for name in names}
    unit = homes.pop() if len(homes) == 1 else 0
    transposed = kind == "LINEAR" and isinstance(layer, Conv1D)
    quantizable = kind == "LINEAR" and (transposed or type(layer) is torch.nn.Linear)
    quantizable = quantizable and should_convert_module(owner, unquantized)
    return {
        "kind": kind,
        "unit": unit,
        "shared": unit == 0,
        "transposed": transposed,
        "quantizable": quantizable,
    }


def _declared_type(blueprint: Blueprint) -> str:
    return next((name for name, each in TYPES.items() if each == blueprint.config.dtype), "fp32")


def _positions(module: Any, config: Any, scope: str) -> tuple[int, bool]:
    """The model's context, and whether no row may be longer."""
    context = getattr(config, "max_position_embeddings", None) or _NO_LIMIT
    context = context if context > 0 else _NO_LIMIT
    rope = getattr(config, "rope_parameters", None) or {}
    for each in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        # Beyond these, RoPE changes with the longest row of the micro-batch, or of any before it.
        if each.get("rope_type") == "longrope":
            return each.get("original_max_position_embeddings") or context, True
        if each.get("rope_type") == "dynamic":
            return context, True
    tables = (part for name, part in module.named_modules() if name.startswith(scope))
    learned = any(
        isinstance(part, torch.nn.Embedding)
        and part is not module.get_input_embeddings()
        and context <= part.weight.shape[0] <= context + 2
        for part in tables
    )
    return context, learned
