"""The ways in which a run ends early."""

import traceback
from typing import Any

import torch


class Stopped(SystemExit):
    """The job was paused or preempted, and its state is saved.

    Let it pass: the script then exits without running what follows its loop.
    """


class SetupError(ValueError):
    """The settings, the checkpoint or the order of calls is wrong. A restart would not help."""


class DivergedError(RuntimeError):
    """A step is not finite in any scale or precision, or is a spike. It changed no weight."""


class CheckpointError(RuntimeError):
    """A checkpoint could not be written, or none is left to read."""


def no_targets(batches: int) -> SetupError:
    return SetupError(
        f"There are no targets in {batches} batch{'' if batches == 1 else 'es in a row'}, so there "
        "is nothing to learn. Are all labels -100, or cut off with the ends of the rows?"
    )


_CAUSES: dict[type, str] = {
    SetupError: "INVALID",
    DivergedError: "DIVERGED",
    CheckpointError: "STORAGE",
}


# PyTorch's CPU allocator, CUDA, cuBLAS, cuDNN and NCCL raise other types, and say so only in words.
_OUT_OF_MEMORY = (
    "DefaultCPUAllocator: not enough memory",
    "can't allocate memory",
    "Cannot allocate memory",
    "MemoryError",
    "std::bad_alloc",
    "out of memory",
    "_ALLOC_FAILED",
    "_ALLOCATION_FAILED",
    "Failed to CUDA calloc",
    "Failed to CUDA malloc",
)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        words in str(error) for words in _OUT_OF_MEMORY
    )


def describe(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"[:1000]


def as_failure(error: BaseException) -> dict[str, Any]:
    """The protocol's `failure`."""
    cause = _CAUSES.get(type(error))
    return {
        "cause": cause or ("OUT_OF_MEMORY" if is_out_of_memory(error) else "CRASH"),
        "message": str(error)[:1000] if cause else describe(error),
        # Even with every character escaped, the line must stay under 64 KiB.
        "traceback": "".join(traceback.format_exception(error))[-4000:],
    }
