"""Keeps a run's newest state in its agent's memory. All ranks make the same calls.

Some snapshot is usable on every rank at every moment after the first: a slot is overwritten only
when all have said that the other one is.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ballast.train import _shard
from ballast.train._copier import Copier
from ballast.train._errors import describe, is_out_of_memory
from ballast.train._link import Link
from ballast.train._policy.saving import steps_between_snapshots
from ballast.train._ranks import Ranks
from ballast.train._reporter import Reporter
from ballast.train._slot import RECORD_BYTES, Slot
from ballast.train._sources import State, objects_key


class Snapshots:
    def __init__(
        self, link: Link, ranks: Ranks, reporter: Reporter, device: torch.device, step: int
    ) -> None:
        self._link = link
        self._ranks = ranks
        self._reporter = reporter
        self._device = device
        self._copier = Copier(device)
        self._slots = [Slot(descriptor) for descriptor in link.slots]
        self._on = not ranks.sum(not self._slots)[0]
        restored = None if link.start.get("resume_folder") else link.start.get("snapshot")
        # The slot that was written last, and whether it is sealed and its step reported.
        self._newest = int(bool(restored and self._slots[1].holds(restored)))
        self._sealed = bool(restored)
        self._reported: threading.Event | None = None
        # This rank's tensors as they were laid out, and its shard's header and length.
        self._shapes: list[Any] = []
        self._own: list[str] = []
        self._plan = (b"", 0)
        # Why this rank can take none. The others hear of it at the next one.
        self._trouble = ""
        self._last_step, self._last_time = step, time.monotonic()
        self._due_step = step + 1
        # For how long each of the last two has held training up.
        self._costs = [0.0, 0.0]

    def is_due(self, step: int) -> bool:
        return self._on and step >= self._due_step

    def take(self, record: Mapping[str, Any], capture: Callable[[], State]) -> None:
        """Every step up to the record's must have been offered to the node."""
        step = record["state"]["step"]
        pace = (time.monotonic() - self._last_time) / (step - self._last_step)
        with self._timed():
            self._copier.finish()
        # The lower, as one that met a pause of the garbage collector says little about the next.
        cost, self._costs = min(self._costs), [self._costs[1], 0.0]
        with self._timed():
            tensors = self._tensors_of(capture)
            mine = {key: _shard.elements(tensor) for key, tensor in tensors.items()}
            shapes = [(key, each.shape, each.dtype) for key, each in mine.items()]
        usable = self._sealed and (not self._reported or self._reported.is_set())
        uncopied = self._slots[self._newest].awaits_copy()
        troubles, changes, unusable, copying, cost, pace = self._ranks.sum(
            bool(self._trouble), shapes != self._shapes, not usable, uncopied, cost, pace
        )
        if copying and not troubles:  # The older one is still the one that outlasts a node.
            return
        if troubles:
            self._give_up()
        elif changes:
            self._shapes = shapes
            self._share_out(tensors)
        if not self._on:
            return
        self._newest = self._newest if unusable else 1 - self._newest
        self._sealed = False
        slot = self._slots[self._newest]
        slot.unseal()
        if slot.header != self._plan[0]:
            self._lay_out(slot)
        self._reported = self._link.hurry()

        def seal() -> None:
            slot.seal({"attempt": self._link.start["attempt"], **record})
            self._sealed = True

        if slot.header:
            with self._timed():
                self._copier.start({key: mine[key] for key in self._own}, slot.places, seal)
        self._due_step = step + steps_between_snapshots(cost, pace)
        self._last_step, self._last_time = step, time.monotonic()

    def await_copy(self) -> None:
        """Before an update."""
        with self._timed():
            self._copier.await_reading()

    def settle(self) -> None:
        """Waits for the last copy, and leaves the slots as they are."""
        self._on = False
        self._copier.finish()

    def close(self) -> None:
        """Gives the memory back."""
        self.settle()
        for slot in self._slots:
            slot.empty()
        if self._plan[1]:
            self._link.send({"slot_bytes": 0})

    def _tensors_of(self, capture: Callable[[], State]) -> dict[str, torch.Tensor]:
        try:
            state = capture()
            tensors = {k: v for k, v in state.tensors.items() if isinstance(v, torch.Tensor)}
            for key, tensor in tensors.items():
                _shard.check_storable(key, _shard.elements(tensor))
            others = {k: v for k, v in state.tensors.items() if k not in tensors}
            tensors[objects_key(self._ranks.rank)] = _shard.pack_padded(state.objects | others)
        except Exception as error:  # The script's own state_dict may raise anything.
            if is_out_of_memory(error):
                raise
            self._trouble = describe(error)
            return {}
        return tensors

    def _share_out(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Gives each tensor that several ranks have to one of them, and asks for the memory."""
        pieces = {key: _shard.Piece.of(tensor) for key, tensor in tensors.items()}
        whole = {key: each.tensor.nbytes for key, each in pieces.items() if not each.sharded}
        held = self._ranks.gather(whole)
        loads, owners = [0] * len(held), {}
        for key, size in {key: size for some in held for key, size in some.items()}.items():
            holders = (rank for rank, some in enumerate(held) if key in some)
            owners[key] = owner = min(holders, key=loads.__getitem__)
            loads[owner] += size
        rank = self._ranks.rank
        self._own = [key for key in pieces if owners.get(key, rank) == rank]
        self._plan = _shard.plan({key: pieces[key] for key in self._own})
        # The node that refuses says why.
        if self._ranks.sum(not self._link.ask_for_slots(RECORD_BYTES + self._plan[1]))[0]:
            self.close()

    def _lay_out(self, slot: Slot) -> None:
        self._reporter.phase("SAVING")
        try:
            slot.lay_out(*self._plan, self._device)
        except OSError as error:
            self._trouble = describe(error)
        self._reporter.phase("FORWARD")

    def _give_up(self) -> None:
        why = next(filter(None, self._ranks.gather(self._trouble)))
        story = f"There are no snapshots, so a crash goes back to the last checkpoint: {why}"
        self._reporter.event("WARNING", self._last_step, story)
        self.close()

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._costs[1] += time.monotonic() - began
