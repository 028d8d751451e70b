"""What a run tells its node. Outside Ballast, events go to the log and the rest nowhere."""

import logging
import math
import resource
import time
from collections.abc import Callable
from datetime import datetime, timezone
from typing import Any, TypeAlias

import torch
from torch.distributed.tensor import DTensor

from ballast.train._link import Draft, Link, Message
from ballast.train._state import Totals

Number: TypeAlias = float | torch.Tensor
# A number, or a function that the sending thread calls to wait for it.
Later = float | Callable[[], float]

_PEAK_SECONDS = 5.0
_log = logging.getLogger("ballast")


def later(value: Number) -> Later:
    """Takes the value as it is now, without waiting for a GPU."""
    if not isinstance(value, torch.Tensor):
        return float(value)
    tensor = value.full_tensor() if isinstance(value, DTensor) else value
    if not tensor.is_cuda:
        return float(tensor.item())
    copy = tensor.detach().reshape(()).to("cpu", non_blocking=True)
    copied = torch.cuda.Event()
    copied.record(torch.cuda.current_stream(tensor.device))

    def read() -> float:
        copied.synchronize()
        return float(copy)

    return read


class Reporter:
    """All ranks call it alike; it knows what only rank 0 says."""

    def __init__(self, link: Link | None, device: torch.device, rank: int) -> None:
        self._link = link
        self._device = device
        self._speaks = rank == 0
        self._row: dict[str, Any] | None = None
        self._row_step = 0
        self._peak = 0
        self._next_peak = 0.0

    def started(self, totals: Totals, **sizes: int | None) -> None:
        if self._link and self._speaks:
            known = {name: size for name, size in sizes.items() if size}
            self._link.send({"started": {"state": totals.message(), **known}})
            # If another rank runs out of memory, the node must know the micro-batch already.
            self._link.flush()

    def progress(self, totals: Totals, row: dict[str, Any] | None, loss: Later) -> None:
        if not self._link:
            return
        if row is not None:
            self._row, self._row_step = {**row, "loss": loss}, totals.step
        if self._speaks:
            self._link.enter(None)
            self._link.offer(_progress(totals, self._row if row else None))
        else:
            self._link.enter("FORWARD")
        if time.monotonic() >= self._next_peak:
            self._report_peak(self._link)

    def amend(self, totals: Totals, **fields: Any) -> None:
        """Sends the newest row again with them, if it has been sent."""
        if self._link and self._speaks and self._row and self._row_step == totals.step:
            self._row = self._row | fields
            self._link.offer(_progress(totals, self._row))

    def repeat_progress(self, totals: Totals) -> None:
        """A save needs its step to have been reported, and an offer may have been dropped."""
        if self._link and self._speaks:
            self._link.send(_progress(totals, self._row if self._row_step == totals.step else None))

    def event(self, kind: str, step: int, message: str) -> None:
        if self._speaks:
            _log.warning("%s", message)
            if self._link:
                self._link.offer({"event": {"kind": kind, "step": step, "message": message[:2000]}})

    def save_failed(self, message: str, *, blocking: bool, yield_called_off: bool) -> None:
        _log.warning("%s", message)
        if self._link:
            facts = {"blocking": blocking, "yield_called_off": yield_called_off}
            say = self._link.send if yield_called_off else self._link.offer
            say({"save_failed": {"message": message[:2000], **facts}})

    def phase(self, name: str) -> None:
        if self._link:
            self._link.enter(name)

    def report_exit(self, message: Message) -> None:
        if self._link:
            self._link.enter(None)
            self._report_peak(self._link)
            self._link.send(message)
            self._link.flush()

    def _report_peak(self, link: Link) -> None:
        self._next_peak = time.monotonic() + _PEAK_SECONDS
        if self._device.type == "cuda":
            peak = torch.cuda.max_memory_allocated(self._device)
        else:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        if peak > self._peak:
            self._peak = peak
            link.offer({"peak_memory_bytes": peak})


def _progress(totals: Totals, row: dict[str, Any] | None) -> Draft:
    state = totals.message()
    if row is None:
        return {"progress": {"state": state}}

    def make() -> Message:
        step = _for_json(row)
        step["end_time"] = datetime.fromtimestamp(row["end_time"], timezone.utc).isoformat()
        return {"progress": {"state": state, "step": step}}

    return make


def _for_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _for_json(each) for name, each in value.items()}
    number = value() if callable(value) else value
    return number if math.isfinite(number) else "NaN"
