"""When to save, and what to do when a save fails. Rank 0 decides; all ranks write."""

import shutil
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ballast.train._errors import CheckpointError, describe, is_out_of_memory
from ballast.train._policy.saving import next_retry_delay
from ballast.train._ranks import Ranks
from ballast.train._reporter import Reporter
from ballast.train._settings import Checkpoint
from ballast.train._state import Totals
from ballast.train._stores import Store

# So that a node that has stalled does not get a disk full of folders.
_MOST_UNANSWERED = 4


class Saver:
    def __init__(
        self,
        store: Store,
        rules: Checkpoint,
        ranks: Ranks,
        reporter: Reporter,
        totals: Totals,
        write: Callable[[Path], None],
        start: Mapping[str, Any],
    ) -> None:
        self._store = store
        self._seconds = rules.seconds()
        self._ranks = ranks
        self._reporter = reporter
        self._totals = totals
        self._write = write
        # The rest is known to rank 0 only.
        self._durable_step = start["checkpoint_step"] if "snapshot" in start else totals.step
        self._unanswered: list[int] = []
        # Otherwise a job that keeps restarting from snapshots would never save.
        unsaved_seconds = start["unsaved_seconds"] if "snapshot" in start else 0
        self._due_time = time.monotonic() + self._seconds - unsaved_seconds
        self._pause_seconds = 0.0
        self._said_slow = False

    def is_due(self) -> bool:
        """By the timer, or as one that failed or was put off. True on rank 0 only."""
        if self._ranks.rank != 0:
            return False
        self._collect(wait=False)
        return time.monotonic() >= self._due_time and len(self._unanswered) < _MOST_UNANSWERED

    def save(self, validation_loss: float | None, *, among_best: bool) -> None:
        """Trains on without waiting for the node, and whether it works or not."""
        # The best step cannot be put off: the next would be another.
        if among_best and len(self._unanswered) >= _MOST_UNANSWERED:
            self._reporter.phase("SAVING")
            self._collect(wait=True)
        wanted = self._ranks.first(self._ranks.rank == 0 and self._has_room())
        if wanted and (error := self._try(validation_loss)) and self._ranks.rank == 0:
            self._report(error)

    def save_durably(self, validation_loss: float | None, *, insist: bool) -> bool:
        """Returns once the step is durable or, unless it insists, with False after a failure."""
        self._reporter.phase("SAVING")
        self._collect(wait=True)
        while self._ranks.first(self._durable_step < self._totals.step):
            error = self._try(validation_loss)
            if self._unanswered:
                error = self._take_answer(wait=True) or ""
            if not (error := self._ranks.first(error)):
                break
            if not self._store.watched:
                raise CheckpointError(error)
            if self._ranks.rank == 0:
                self._report(error, blocking=insist, yield_called_off=not insist)
                time.sleep(self._pause_seconds if insist else 0)
            if not insist:
                self._reporter.phase("FORWARD")
                return False
        return True

    def _has_room(self) -> bool:
        self._collect(wait=False)
        if self._totals.step <= max([self._durable_step, *self._unanswered]):
            return False
        if len(self._unanswered) < _MOST_UNANSWERED:
            return True
        self._due_time = 0
        if not self._said_slow:
            self._said_slow = True
            self._reporter.event(
                "STORAGE_SLOW",
                self._totals.step,
                f"The checkpoint of step {self._totals.step} is put off, as that of step "
                f"{self._unanswered[0]} is not durable yet.",
            )
        return False

    def _try(self, validation_loss: float | None) -> str:
        """Writes and hands over. Returns what went wrong, on every rank."""
        began, step = time.monotonic(), self._totals.step
        folder = self._store.folder_for(step)
        self._reporter.phase("SAVING")
        # Without its parents: if they are away, this would write beside them.
        error = self._on_all_ranks(lambda: folder.mkdir(exist_ok=True))
        error = error or self._on_all_ranks(lambda: self._write(folder))
        if not error:
            save: dict[str, Any] = {"state": self._totals.message()}
            save["stall_seconds"] = time.monotonic() - began
            if validation_loss is not None:
                save["validation_loss"] = validation_loss
            self._reporter.repeat_progress(self._totals)
            self._store.hand_over(step, save, self._ranks)
            self._due_time = time.monotonic() + self._seconds
            if self._ranks.rank == 0:
                self._unanswered.append(step)
        return error and self._discard(step, error)

    def _on_all_ranks(self, work: Callable[[], None]) -> str:
        error = ""
        try:
            work()
        except Exception as trouble:  # Each library has its own for a full disk.
            if is_out_of_memory(trouble):
                raise
            error = describe(trouble)
        return next(filter(None, self._ranks.gather(error)), "")

    def _collect(self, *, wait: bool) -> None:
        while self._unanswered and (error := self._take_answer(wait=wait)) is not None:
            if error:
                self._report(error)

    def _take_answer(self, *, wait: bool) -> str | None:
        if (error := self._store.answer(wait=wait)) is None:
            return None
        step = self._unanswered.pop(0)
        if error:
            return self._discard(step, error)
        self._durable_step, self._pause_seconds = step, 0.0
        return ""

    def _discard(self, step: int, error: str) -> str:
        if self._ranks.rank == 0:
            shutil.rmtree(self._store.folder_for(step), ignore_errors=True)
        return f"The checkpoint of step {step} could not be saved: {error}"

    def _report(
        self, error: str, *, blocking: bool = False, yield_called_off: bool = False
    ) -> None:
        self._reporter.save_failed(error, blocking=blocking, yield_called_off=yield_called_off)
        self._pause_seconds = next_retry_delay(self._pause_seconds)
        self._due_time = time.monotonic() + self._pause_seconds
