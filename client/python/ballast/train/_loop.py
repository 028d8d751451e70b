"""What any training loop does between its steps: count, report, save and stop."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ballast.train._errors import DivergedError, Stopped
from ballast.train._host import Host
from ballast.train._policy.saving import is_step_due, remember_validation
from ballast.train._policy.scaler import Scaler
from ballast.train._poll import Poll
from ballast.train._precision import local
from ballast.train._ranks import Ranks
from ballast.train._reporter import Later, Number, later
from ballast.train._saver import Saver
from ballast.train._snapshots import Snapshots
from ballast.train._sources import Source, State, open_folder, open_snapshot
from ballast.train._state import HEADER_FILE, Header, Totals

# A row must fit in one line of the protocol. The node keeps fewer and shorter names, and says so.
_MOST_NAMES = 100
_MOST_NAME_LENGTH = 65


@dataclass(frozen=True)
class Subject:
    """What a loop trains. All ranks make the same calls."""

    # As in Header.
    kind: str
    weights: Callable[[], Iterable[tuple[str, torch.Tensor]]]
    # Writes all of a checkpoint but the header, and returns the header's notes.
    write: Callable[[Path], dict[str, Any]]
    # What a snapshot holds, and its notes.
    capture: Callable[[], tuple[State, dict[str, Any]]]


class Loop:
    """All ranks make the same calls: `begin`; `record` and `between` for each batch; `finish`."""

    def __init__(self, host: Host, subject: Subject) -> None:
        self._host = host
        self._subject = subject
        self.reporter = host.reporter
        self.ranks = Ranks(host.device)
        # What to go on from. It may hold much memory, so it goes at `begin`.
        self.source: Source | None = None
        if host.link and "snapshot" in host.start and not host.start.get("resume_folder"):
            self.source = open_snapshot(host.link, self.ranks)
        elif folder := host.store.newest(self.ranks):
            self.source = open_folder(folder, self.ranks)
        self.saved: Header | None = None
        if self.source:
            self.saved = Header.parse(self.source.header(), self.source.name, subject.kind)
        self.totals = self.saved.totals if self.saved else Totals()
        self._loose_overflows = self.saved.loose_overflows if self.saved else 0
        self._saver: Saver | None = None
        self._poll = Poll(self.ranks, self.wants_save)
        self._snapshots: Snapshots | None = None
        # The newest step's row, and what has been logged for the next.
        self._row: dict[str, Any] | None = None
        self._logged: dict[str, Later] = {}
        # A snapshot's step may be saved before another is made.
        self._validation_loss: float | None = host.start.get("snapshot", {}).get("validation_loss")
        self._owes_save = False
        self._among_best = False
        self._terminated = False
        self._old_handler: Any = None
        self._clock = time.monotonic()
        self.finished = False

    def begin(self, **sizes: int | None) -> None:
        host = self._host
        self._saver = Saver(
            host.store, host.rules, self.ranks, self.reporter, self.totals, self._write, host.start
        )
        self.source = None
        if host.link:
            step = self.totals.step
            self._snapshots = Snapshots(host.link, self.ranks, self.reporter, host.device, step)
        if threading.current_thread() is threading.main_thread():
            self._old_handler = signal.signal(signal.SIGTERM, self._on_sigterm)
        self.reporter.started(self.totals, **sizes)
        self.ranks.barrier()
        self.restart_clock()

    def wants_save(self) -> bool:
        """Whether this rank wants all to save."""
        assert self._saver
        return any(self._orders()) or self._saver.is_due()

    def record(
        self,
        loss: Number | None,
        *,
        called: bool | None = None,
        grad_norm: Number = 0.0,
        learning_rate: Number = 0.0,
        loss_scale: float = 1.0,
        overflows: int = 0,
        targets: float = 0,
    ) -> None:
        """Counts a batch, skipped if it has no loss.

        Ranks that have agreed already give the mean loss, and whether any has `called` for a save.
        """
        totals = self.totals
        began, self._clock = self._clock, time.monotonic()
        totals.overflows += overflows
        self._loose_overflows += overflows
        row: dict[str, Any] | None = None
        if loss is None:
            totals.skipped_steps += 1
        else:
            totals.step += 1
            totals.target_tokens += int(targets)
            self._row = row = {
                "grad_norm": later(grad_norm),
                "learning_rate": later(learning_rate),
                "loss_scale": loss_scale,
                "overflows": self._loose_overflows,
                "target_tokens": int(targets),
                "seconds": self._clock - began,
                "end_time": time.time(),
                "logged": self._logged,
            }
            self._logged = {}
            self._loose_overflows, self._validation_loss, self._among_best = 0, None, False
            self._owes_save |= is_step_due(self._host.rules, totals.step - 1, totals.step)

        mine = 0.0 if loss is None else later(loss)
        if called is None and self.ranks.count > 1:
            then = replace(totals)
            self._poll.add(mine, lambda mean: self.reporter.progress(then, row, mean))
            self.reporter.phase("FORWARD")
        else:
            self._poll.settle()
            self._poll.called |= self.wants_save() if called is None else called
            self.reporter.progress(totals, row, mine)

    def record_scaled(self, scaler: Any, loss: Number, **row: Any) -> None:
        """As `record`, after the `update` of a GradScaler, which drops a batch that overflows."""
        if scaler is None or not scaler.is_enabled():
            self.record(loss, **row)
            return
        before = self.totals.scaler.scale
        self.adopt(scaler)
        after = self.totals.scaler.scale
        if after >= before and after > 0:
            self.record(loss, loss_scale=before, **row)
            return
        step = self.totals.step + 1
        story = f"Step {step} overflowed fp16 at scale {before:.15g}."
        self.reporter.event("OVERFLOWED", step, f"{story} The lasting scale is {after:.15g}.")
        self.reporter.event(
            "BATCH_SKIPPED", step, f"GradScaler dropped a batch before step {step}."
        )
        self.record(None, overflows=1)

    def adopt(self, scaler: Any) -> None:
        state = scaler.state_dict() if scaler else {}
        self.totals.scaler = Scaler(state.get("scale", 1.0), state.get("_growth_tracker", 0))

    def validated(self, loss: float) -> None:
        """`loss` is the same on all ranks."""
        if not math.isfinite(loss) or self._validation_loss is not None:
            return
        self._validation_loss = loss
        self._poll.settle()
        # The clock has run since the step's end.
        seconds = time.monotonic() - self._clock
        self.reporter.amend(self.totals, validation_loss=loss, evaluation_seconds=seconds)
        self._among_best, self.totals.best_losses = remember_validation(
            self._host.rules, loss, self.totals.best_losses
        )
        self._owes_save |= self._among_best

    def log(self, values: Mapping[str, Number], *, for_next: bool) -> None:
        """Adds them to the newest row, or to the next. It is no collective."""
        row = None if for_next else self._row
        # A new dict, since the sending thread may be reading the old one.
        logged = dict(row["logged"] if row else self._logged)
        for name, value in values.items():
            if len(logged) < _MOST_NAMES or name in logged:
                logged[name[:_MOST_NAME_LENGTH]] = later(value)
        if row:
            row["logged"] = logged
            self.reporter.amend(self.totals, logged=logged)
        else:
            self._logged = logged

    def before_update(self) -> None:
        if self._snapshots:
            self._snapshots.await_copy()

    def between(self) -> None:
        """Saves if it is time, and raises Stopped if the job must stop."""
        if self._poll.called or self._owes_save:
            self._save()
        # After the checkpoint, which a restart from this snapshot would pass over.
        if self._snapshots and self._snapshots.is_due(self.totals.step):
            record: dict[str, Any] = {"state": self.totals.message()}
            if self._validation_loss is not None:
                record["validation_loss"] = self._validation_loss
            with self._host.guard():
                self._poll.settle()
                self._snapshots.take(record, self._capture)

    def _save(self) -> None:
        assert self._saver
        with self._host.guard():
            self._poll.settle()
            self._poll.called = self._owes_save = False
            stop, yielding = self.ranks.sum(*self._orders())
            self._require_finite()
            if not (stop or yielding):
                self._saver.save(self._validation_loss, among_best=self._among_best)
            elif self._saver.save_durably(self._validation_loss, insist=bool(stop)):
                self._leave(over=False)
                # Elsewhere, status 0 would pass for a finished run.
                raise Stopped(0 if self._host.link else 128 + signal.SIGTERM)
            elif self._host.link:
                self._host.link.told_to_yield = False
        self.reporter.phase("FORWARD")
        self.restart_clock()

    def restart_clock(self) -> None:
        """The time since the last batch belongs to no step."""
        self._clock = time.monotonic()

    def finish(self) -> None:
        if self._saver and not self.finished:
            with self._host.guard():
                self._poll.settle()
                self._require_finite()
                self._saver.save_durably(self._validation_loss, insist=True)
            self._leave(over=True)

    def _require_finite(self) -> None:
        """Such a state would push the last good checkpoint out."""
        shards = ((name, local(w)) for name, w in self._subject.weights() if w.requires_grad)
        mine = next((name for name, shard in shards if not shard.detach().isfinite().all()), "")
        if name := next(filter(None, self.ranks.gather(mine)), ""):
            raise DivergedError(
                f"After step {self.totals.step}, {name} is not finite, so that step was not saved."
            )

    def _leave(self, *, over: bool) -> None:
        self.finished = True
        # A node that is shutting down may be gone before it has uploaded the checkpoint.
        if self._snapshots:
            self._snapshots.close() if over else self._snapshots.settle()
        self.reporter.report_exit({"finished": over})
        self._host.release()
        self.ranks.barrier()
        # While it stops, a second SIGTERM must not turn a clean exit into a crash.
        if over and self._old_handler is not None:
            signal.signal(signal.SIGTERM, self._old_handler)

    def _orders(self) -> tuple[bool, bool]:
        """Whether this rank has been told to stop, and to yield."""
        if link := self._host.link:
            return self._terminated or link.told_to_stop, link.told_to_yield
        return self._terminated, False

    def _write(self, folder: Path) -> None:
        notes = self._subject.write(folder)
        if self.ranks.rank == 0:
            (folder / HEADER_FILE).write_text(self._header(notes))

    def _capture(self) -> State:
        state, notes = self._subject.capture()
        if self.ranks.rank == 0:
            state.objects[HEADER_FILE] = self._header(notes)
        return state

    def _header(self, notes: dict[str, Any]) -> str:
        kind, count = self._subject.kind, self.ranks.count
        return Header(kind, count, self.totals, self._loose_overflows, notes).text()

    def _on_sigterm(self, *_: object) -> None:
        self._terminated = True
