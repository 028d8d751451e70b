"""What any training loop does between its steps: count, report, save and stop."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ballast.train._errors import DivergedError, Stopped
from ballast.train._host import Host
from ballast.train._policy.saving import is_step_due, remember_validation
from ballast.train._policy.scaler import Scaler
from ballast.train._poll import Poll
from ballast.train._ranks import Ranks
from ballast.train._reporter import Later, Number, later
from ballast.train._saver import Saver
from ballast.train._state import Header, Totals

# Writes everything but the header, on all ranks, and returns the header's notes.
Writer = Callable[[Path], dict[str, Any]]
Weights = Callable[[], Iterable[tuple[str, torch.Tensor]]]


class Loop:
    """All ranks make the same calls: `begin`; `record` and `between` for each batch; `finish`."""

    def __init__(self, host: Host, kind: str, write: Writer, weights: Weights) -> None:
        self._weights = weights
        self._host = host
        self._kind = kind
        self._write_files = write
        self.reporter = host.reporter
        self.ranks = Ranks(host.device)
        self.resume_folder = host.store.newest(self.ranks)
        self.saved = Header.read(self.resume_folder, kind) if self.resume_folder else None
        self.totals = self.saved.totals if self.saved else Totals()
        self._loose_overflows = self.saved.loose_overflows if self.saved else 0
        self._saver: Saver | None = None
        self._poll = Poll(self.ranks, self.wants_save)
        self._validation_loss: float | None = None
        self._owes_save = False
        self._among_best = False
        self._terminated = False
        self._old_handler: Any = None
        self._clock = time.monotonic()
        self.finished = False

    def begin(self, **sizes: int | None) -> None:
        host = self._host
        self._saver = Saver(
            host.store, host.rules, self.ranks, self.reporter, self.totals, self._write
        )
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
        row: dict[str, Later] | None = None
        if loss is None:
            totals.skipped_steps += 1
        else:
            totals.step += 1
            totals.target_tokens += int(targets)
            row = {
                "grad_norm": later(grad_norm),
                "learning_rate": later(learning_rate),
                "loss_scale": loss_scale,
                "overflows": self._loose_overflows,
                "target_tokens": int(targets),
                "seconds": self._clock - began,
                "end_time": time.time(),
            }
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
        self.reporter.validated(self.totals, loss)
        self._among_best, self.totals.best_losses = remember_validation(
            self._host.rules, loss, self.totals.best_losses
        )
        self._owes_save |= self._among_best

    def between(self) -> None:
        """Saves if it is time, and raises Stopped if the job must stop."""
        if not (self._poll.called or self._owes_save):
            return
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
        shards = (
            (name, weight.to_local() if isinstance(weight, DTensor) else weight)
            for name, weight in self._weights()
            if weight.requires_grad
        )
        mine = next((name for name, shard in shards if not shard.detach().isfinite().all()), "")
        if name := next(filter(None, self.ranks.gather(mine)), ""):
            raise DivergedError(
                f"After step {self.totals.step}, {name} is not finite, so that step was not saved."
            )

    def _leave(self, *, over: bool) -> None:
        self.finished = True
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
        notes = self._write_files(folder)
        if self.ranks.rank == 0:
            count = self.ranks.count
            Header(self._kind, count, self.totals, self._loose_overflows, notes).write(folder)

    def _on_sigterm(self, *_: object) -> None:
        self._terminated = True
