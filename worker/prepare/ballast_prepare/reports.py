"""PlanReport lines, as proto/ballast/v1/plan.proto defines them."""

import json
import math
import threading
import time
from typing import Any, TextIO

Json = dict[str, Any]

PROGRESS_INTERVAL_SECONDS = 1.0


class Reporter:
    """Writes whole lines. Any thread may call it."""

    def __init__(self, output: TextIO) -> None:
        self._output = output
        self._lock = threading.Lock()
        self._last_progress = -math.inf

    def send(self, kind: str, value: str | Json) -> None:
        # File names and quoted input may hold lone surrogates, which protobuf refuses.
        line = json.dumps({kind: value}, ensure_ascii=False).encode(errors="replace").decode()
        with self._lock:
            self._output.write(line + "\n")
            self._output.flush()

    def progress(self, text: str) -> None:
        """Dropped if it follows the last one too closely, so callers need not count."""
        now = time.monotonic()
        if now - self._last_progress >= PROGRESS_INTERVAL_SECONDS:
            self._last_progress = now
            self.send("progress", text)
