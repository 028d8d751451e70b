"""Names that stay the same however a model is wrapped."""

import torch
from torch.nn.parallel import DistributedDataParallel


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    module = getattr(module, "_orig_mod", module)
    return unwrapped(module.module) if isinstance(module, DistributedDataParallel) else module


def plain(name: str) -> str:
    """Without what torch.compile and activation checkpointing add, as DCP names it."""
    wrappers = ("_orig_mod", "_checkpoint_wrapped_module")
    return ".".join(part for part in name.split(".") if part not in wrappers)
