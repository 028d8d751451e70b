"""The socket to this rank's node, in docs/script-protocol.md's terms.

Threads do all reading and writing, so a slow node never holds the script up.
"""

import atexit
import contextlib
import json
import os
import queue
import socket
import threading
from collections.abc import Callable
from typing import Any

from ballast.train._errors import SetupError

Message = dict[str, Any]
# A message that is costly to make, or not known yet, is made on the sending thread.
Draft = Message | Callable[[], Message]

MOST_WAITING = 8192
_VERSION = 1
_TICK_SECONDS = 0.1
_PATIENCE_SECONDS = 10.0


class Link:
    """One thread of the script may call it."""

    def __init__(self, address: str) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(None)
        self._socket.connect("\0" + address[1:])
        hello = {"version": _VERSION, "listens": True, "snapshots": True}
        self._socket.sendall(_line({"hello": hello}))
        # The descriptors of this rank's two snapshot slots, or none.
        first, self.slots, *_ = socket.recv_fds(self._socket, 1, 2)
        for descriptor in self.slots:
            os.set_inheritable(descriptor, False)
        self._lines = self._socket.makefile("rb")
        answer = json.loads(first + self._lines.readline() or '{"refused": "it hung up."}')
        if "start" not in answer:
            raise SetupError(f"Ballast's node refused this process: {answer.get('refused')}")
        self.start: Message = answer["start"]
        self.told_to_stop = False
        self.told_to_yield = False
        # Each `saved`; then None, if the node goes.
        self.answers: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._grants: queue.SimpleQueue[bool] = queue.SimpleQueue()

        self._lock = threading.Lock()
        # Each with whether it must arrive.
        self._waiting: list[tuple[Draft, bool]] = []
        self._dropped = 0
        self._phase: str | None = None
        self._flushes: list[threading.Event] = []
        self._urgent = threading.Event()
        self._pid = os.getpid()
        for work in (self._read, self._write):
            threading.Thread(target=work, name="ballast", daemon=True).start()
        atexit.register(self.flush)

    def offer(self, message: Draft) -> None:
        """Sends it, unless the node falls so far behind that the oldest offers must go."""
        with self._lock:
            if len(self._waiting) >= MOST_WAITING:
                older = self._waiting[: MOST_WAITING // 4]
                kept = [entry for entry in older if entry[1]]
                self._waiting[: len(older)] = kept
                self._dropped += len(older) - len(kept)
            self._waiting.append((message, False))

    def send(self, message: Draft) -> None:
        """Sends it at once and never drops it, so the caller must bound how many there are."""
        with self._lock:
            self._waiting.append((message, True))
        self._urgent.set()

    def enter(self, phase: str | None) -> None:
        """A sign of life. Only the newest of each tick is sent."""
        with self._lock:
            self._phase = phase

    def ask_for_slots(self, slot_bytes: int) -> bool:
        """Waits for the node's answer."""
        self.send({"slot_bytes": slot_bytes})
        return self._grants.get()

    def hurry(self) -> threading.Event:
        """Sends all that was said, and sets the event once the node can read it."""
        done = threading.Event()
        with self._lock:
            self._flushes.append(done)
        self._urgent.set()
        return done

    def flush(self) -> None:
        """Waits for that, for a few seconds at most."""
        if os.getpid() == self._pid:
            self.hurry().wait(_PATIENCE_SECONDS)

    def _write(self) -> None:
        while True:
            self._urgent.wait(_TICK_SECONDS)
            self._urgent.clear()
            with self._lock:
                drafts = [draft for draft, _ in self._waiting]
                self._waiting = []
                dropped, self._dropped = self._dropped, 0
                phase, self._phase = self._phase, None
                flushes, self._flushes = self._flushes, []
            if dropped:
                words = f"The node read too slowly, so {dropped} step rows and events were lost."
                drafts.append({"event": {"kind": "WARNING", "message": words}})
            if phase:
                drafts.append({"phase": phase})
            lines = []
            for draft in drafts:
                # Its numbers died with a peer or a GPU, which the script is about to find out.
                with contextlib.suppress(RuntimeError):
                    lines.append(_line(draft() if callable(draft) else draft))
            # With the node gone, there is nobody to tell.
            with contextlib.suppress(OSError):
                self._socket.sendall(b"".join(lines), socket.MSG_NOSIGNAL)
            for done in flushes:
                done.set()

    def _read(self) -> None:
        # A node that dies may leave half a line.
        with contextlib.suppress(OSError, ValueError):
            for message in map(json.loads, self._lines):
                if message.get("stop"):
                    self.told_to_stop = True
                elif message.get("yield"):
                    self.told_to_yield = True
                elif "saved" in message:
                    self.answers.put(message["saved"])
                elif "slots_granted" in message:
                    self._grants.put(message["slots_granted"])
        self.answers.put(None)
        self._grants.put(False)


def _line(message: Message) -> bytes:
    return json.dumps(message).encode() + b"\n"
