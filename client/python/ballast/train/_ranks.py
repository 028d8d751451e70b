"""The helper's own talk between ranks."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

_T = TypeVar("_T")


def world() -> tuple[int, int]:
    """This rank and their number, also before the script has made its process group."""
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))


class Ranks:
    """A Gloo group beside the script's, so that it never waits for a GPU or reorders its work."""

    def __init__(self, device: torch.device) -> None:
        self.rank, self.count = world()
        if self.count > 1 and not dist.is_initialized():
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        self.group: Any = dist.new_group(backend="gloo") if dist.is_initialized() else None

    def start_sum(self, values: Sequence[float]) -> Callable[[], list[float]]:
        """Begins to add up each value over the ranks. Any thread may call the result, to wait."""
        if self.count == 1:
            return lambda: list(values)
        sums = torch.tensor(values, dtype=torch.float64, device="cpu")
        work = self.group.allreduce([sums])

        @functools.cache
        def finish() -> list[float]:
            work.wait()
            return list(sums.tolist())

        return finish

    def sum(self, *values: float) -> list[float]:
        return self.start_sum(values)()

    def barrier(self) -> None:
        self.sum(0)

    def gather(self, value: _T) -> list[_T]:
        """Every rank's value, on every rank."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def first(self, value: _T) -> _T:
        """Rank 0's value, on every rank."""
        return self.gather(value)[0]
