"""Where batches come from, and how each source finds its place again."""

import copy
import itertools
import os
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate, get_worker_info

from ballast.train import _random
from ballast.train._errors import SetupError
from ballast.train._policy.batch_order import Order, cut, mix


@dataclass(frozen=True, eq=False)
class Batch:
    """This rank's part of one update. Iterating over it gives the micro-batches, collated.

    All ranks have equally many. One that would be empty borrows rows and has a share of 0.
    """

    micro_batches: Sequence[Any]
    # For each micro-batch: its rows' indices in the data set, without borrowed ones.
    rows: Sequence[Sequence[int]]
    # Rows over all ranks.
    size: int
    # From 0.
    epoch: int

    def __iter__(self) -> Iterator[Any]:
        return iter(self.micro_batches)

    def __len__(self) -> int:
        return len(self.micro_batches)


def halved(batch: Batch, size: int) -> Batch | None:
    """With each micro-batch cut in two, of at most `size` rows. None if one cannot be cut."""
    passes: list[tuple[Any, Sequence[int]]] = []
    for inputs, rows in zip(batch.micro_batches, batch.rows, strict=True):
        if len(rows) <= size:
            passes += [(inputs, rows), (inputs, [])]
        elif not _has_rows_first(inputs, len(rows)):
            return None
        else:
            passes += [
                (_cut(inputs, part), rows[part]) for part in (slice(size), slice(size, None))
            ]
    return replace(batch, micro_batches=[p[0] for p in passes], rows=[p[1] for p in passes])


def _has_rows_first(inputs: Any, rows: int) -> bool:
    if isinstance(inputs, torch.Tensor):
        # A square one may as well have its time steps first.
        return bool(inputs.shape[:1] == (rows,) and inputs.shape[1:2] != (rows,))
    if isinstance(inputs, MutableMapping):
        return all(_has_rows_first(each, rows) for each in inputs.values())
    return type(inputs) in (list, tuple) and all(_has_rows_first(each, rows) for each in inputs)


def _cut(inputs: Any, part: slice) -> Any:
    if isinstance(inputs, torch.Tensor):
        return inputs[part]
    if not isinstance(inputs, MutableMapping):
        return type(inputs)(_cut(each, part) for each in inputs)
    twin = copy.copy(inputs)
    twin.update({key: _cut(each, part) for key, each in inputs.items()})
    return twin


@dataclass(frozen=True)
class BatchSource:
    """A data set of whole batches, keyed by the number of rows seen before each."""

    dataset: Any
    order: Order
    rank: int
    ranks: int
    micro_batch_size: int
    collate: Callable[[list[Any]], Any] | None

    def __getitem__(self, rows_seen: int) -> tuple[list[Any], list[list[int]]]:
        if get_worker_info():
            # A worker runs ahead, so its generators cannot be saved with a step.
            _random.seed_all(mix(self.order.seed, rows_seen, self.rank))
        places = range(rows_seen, rows_seen + self.order.size_after(rows_seen))
        passes = cut(places, self.rank, self.ranks, self.micro_batch_size)
        rows = [[self.order.row_at(place) for place in some] for some in passes]
        # Two, as batch normalisation refuses one.
        borrowed = [self.order.row_at(rows_seen)] * min(2, self.micro_batch_size)
        return [self._fetch(some or borrowed) for some in rows], rows

    def batches(
        self, rows_seen: int, epochs: int | None, options: dict[str, Any]
    ) -> Generator[Batch, None, None]:
        def places() -> Iterator[int]:
            place = rows_seen
            while epochs is None or place < epochs * self.order.rows:
                yield place
                place += self.order.size_after(place)

        start = partial(_start_worker, os.getpid(), options.get("worker_init_fn"))
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=places(),
            collate_fn=_unchanged,
            # Without one, it would draw from the script's.
            generator=torch.Generator(),
            **(options | {"worker_init_fn": start}),
        )
        for place, (micro_batches, rows) in zip(places(), loader, strict=True):
            yield Batch(micro_batches, rows, self.order.size_after(place), place // self.order.rows)

    def _fetch(self, rows: list[int]) -> Any:
        together = getattr(self.dataset, "__getitems__", None)
        items = together(rows) if together else [self.dataset[row] for row in rows]
        return (self.collate or default_collate)(items)


def _start_worker(rank_pid: int, theirs: Callable[[int], None] | None, number: int) -> None:
    """Slurm and systemd send SIGTERM to every process, and a worker's death would end the save."""

    def exit_only_for_the_rank() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != rank_pid:
            pass
        os._exit(0)

    if sys.platform == "linux":
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=exit_only_for_the_rank, daemon=True).start()
    if theirs:
        theirs(number)


def _unchanged(item: Any) -> Any:
    return item


class Follower:
    """Takes a script's own loader through its epochs, and back to where it was."""

    def __init__(self, loader: Iterable[Any], ranks: int, device: torch.device) -> None:
        self._loader: Any = loader
        self._device = device
        self._stateful = hasattr(loader, "state_dict")
        batches = getattr(loader, "batch_sampler", None)
        samplers = getattr(loader, "sampler", None), batches, getattr(batches, "sampler", None)
        self._parts: list[Any] = [loader, getattr(loader, "dataset", None), *samplers]
        generators = (getattr(part, "generator", None) for part in self._parts)
        self._generators = [each for each in generators if isinstance(each, torch.Generator)]
        size = getattr(loader, "batch_size", None) or getattr(batches, "batch_size", None)
        # In rows over all ranks, the position outlasts a new rank count or micro-batch.
        self.rows_per_item: int = ranks * (size or 1)
        self._epoch = 0
        self._rows = 0
        self._beginning: dict[str, Any] = {}

    def state(self) -> dict[str, Any]:
        own = self._loader.state_dict() if self._stateful else None
        beginning = self._beginning if self._rows else self._randomness()
        return {"epoch": self._epoch, "rows": self._rows, "beginning": beginning, "own": own}

    def items_left(self, saved: dict[str, Any] | None, epochs: int) -> int | None:
        try:
            length = len(self._loader)
        except TypeError:
            return None
        epoch, rows = (saved["epoch"], saved["rows"]) if saved else (0, 0)
        return max(0, (epochs - epoch) * length - rows // self.rows_per_item)

    def follow(
        self, saved: dict[str, Any] | None, epochs: int | None, resumed: Callable[[], None]
    ) -> Generator[Any, None, None]:
        """Calls `resumed` once it is back at the saved place."""
        items = self._return_to(saved) if saved else None
        resumed()
        while epochs is None or self._epoch < epochs:
            for item in self._begin_epoch() if items is None else items:
                self._rows += self.rows_per_item
                yield item
            if not self._rows:
                raise SetupError(f"The loader gave nothing in epoch {self._epoch + 1}.")
            self._epoch, self._rows, items = self._epoch + 1, 0, None

    def _randomness(self) -> dict[str, Any]:
        """A shuffle is drawn from one of these."""
        generators = [generator.get_state() for generator in self._generators]
        return {"random": _random.capture(self._device), "generators": generators}

    def _begin_epoch(self) -> Iterator[Any]:
        self._beginning = self._randomness()
        for part in self._parts:
            if hasattr(part, "set_epoch"):
                part.set_epoch(self._epoch)
        return iter(self._loader)

    def _return_to(self, saved: dict[str, Any]) -> Iterator[Any] | None:
        self._epoch, self._rows = saved["epoch"], saved["rows"]
        if self._epoch and getattr(self._loader, "persistent_workers", False):
            # Only its first epoch draws a seed for the workers.
            iter(self._loader)
        states = saved["beginning"]["generators"]
        for generator, state in zip(self._generators, states, strict=False):
            generator.set_state(state)
        if not self._rows:
            return None
        _random.reinstate(saved["beginning"]["random"], self._device)
        if self._stateful:
            self._loader.load_state_dict(saved["own"])
            return self._begin_epoch()
        items = self._begin_epoch()
        for _ in itertools.islice(items, self._rows // self.rows_per_item):
            pass
        return items
