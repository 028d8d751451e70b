"""Keeps trained weights in fp32, and runs a model in the job's type or a wider one."""

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from ballast.train._errors import SetupError
from ballast.train._names import plain, unwrapped
from ballast.train._ranks import Ranks

TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
NAMES = {dtype: name for name, dtype in TYPES.items()}
HALVES = (torch.float16, torch.bfloat16)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's piece."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def sharded_modules(model: torch.nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, FSDPModule)]


def reshard(model: torch.nn.Module) -> None:
    """After a forward pass alone, FSDP2 leaves gathered copies in the parameters' places."""
    for module in sharded_modules(model):
        module.reshard()


def to_fp32(model: torch.nn.Module, tensors: Iterable[torch.Tensor]) -> None:
    """Retypes those of the model's tensors that have 16 bits, in place."""
    narrow = {tensor for tensor in tensors if tensor.dtype in HALVES}
    if not narrow:
        return
    # What Module.to is made of. FSDP2 hooks it, to follow the new shards.
    model._apply(lambda tensor: tensor.float() if tensor in narrow else tensor)
    for module in sharded_modules(model):
        _set_policy(module, module._get_fsdp_state()._mp_policy)


def make_masters(model: torch.nn.Module, compute: torch.dtype) -> None:
    """Turns 16-bit tensors to fp32, but for frozen weights that are of type `compute`."""
    reshard(model)
    weights = (w for w in model.parameters() if w.requires_grad or w.dtype != compute)
    to_fp32(model, (*weights, *model.buffers()))


def check_policies(model: torch.nn.Module, compute: torch.dtype) -> None:
    """fp16 that the step function does not know of would underflow and overflow unguarded."""
    for module in sharded_modules(model):
        cast = module._get_fsdp_state()._mp_policy.param_dtype
        if cast in HALVES and cast != compute:
            raise SetupError(
                f"FSDP2 casts {type(module).__name__} to {NAMES[cast]}, but the precision is "
                f"{NAMES[compute]}. Give MixedPrecisionPolicy param_dtype=run.dtype."
            )


def autocast(device: torch.device, dtype: torch.dtype) -> Any:
    return torch.autocast(device.type, dtype) if dtype in HALVES else contextlib.nullcontext()


def wide_type(device: torch.device, ranks: Ranks) -> torch.dtype:
    """Collective: ranks gather weights in it, so they take what the oldest card has."""
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if all(ranks.gather(native)) else torch.float32


@contextlib.contextmanager
def widened(model: torch.nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Within it, none of the model's weights is used as fp16."""
    reshard(model)
    halves = [weight for weight in model.parameters() if weight.dtype == torch.float16]
    whole = [weight for weight in halves if not isinstance(weight, DTensor)]
    policies = {module: module._get_fsdp_state()._mp_policy for module in sharded_modules(model)}
    if len(whole) == len(halves):
        policies = {module: old for module, old in policies.items() if old.param_dtype}
    for weight in whole:
        weight.data = weight.data.float()
    for module, old in policies.items():
        wide = {"param_dtype": dtype, "reduce_dtype": torch.float32, "output_dtype": None}
        _set_policy(module, dataclasses.replace(old, **wide))
    yield
    reshard(model)
    for module, old in policies.items():
        _set_policy(module, old)
    for weight in whole:
        weight.data = weight.data.half()


@contextlib.contextmanager
def watching(model: torch.nn.Module) -> Iterator[list[tuple[str, torch.Tensor]]]:
    """Lists the weights, then the modules' outputs as they come, each with its largest value."""

    def largest(tensor: torch.Tensor) -> torch.Tensor:
        return torch.linalg.vector_norm(local(tensor.detach()), math.inf)

    def note(name: str, output: Any) -> None:
        first = output[0] if isinstance(output, tuple) and output else output
        if isinstance(first, torch.Tensor) and first.is_floating_point() and first.numel():
            peaks.append((f"the output of {plain(name) or 'the model'}", largest(first)))

    model = unwrapped(model)
    peaks = [
        (plain(name), largest(weight))
        for name, weight in model.named_parameters()
        if weight.is_floating_point() and local(weight).numel()
    ]
    hooks = [
        module.register_forward_hook(lambda _, __, output, name=name: note(name, output))
        for name, module in model.named_modules()
        if not isinstance(module, torch.jit.ScriptModule)
    ]
    yield peaks
    for hook in hooks:
        hook.remove()


def _set_policy(module: Any, policy: Any) -> None:
    # FSDP2 has no public way to change a policy, and keeps buffers of the old type.
    state = module._get_fsdp_state()
    state._mp_policy = policy
    # PyTorch 2.13 has a list of groups where earlier releases have at most one.
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    for group in filter(None, groups):
        group.mp_policy = policy
        for parameter in group.fsdp_params:
            parameter.mp_policy = policy
            parameter.all_gather_outputs = []
            vars(parameter).pop("_unsharded_param", None)
        group._init_mp_dtypes()
