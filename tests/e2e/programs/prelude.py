"""Names for the tests' little scripts, and a client written from docs/script-protocol.md."""

import json
import os
import signal
import socket
import subprocess  # noqa: F401
import sys  # noqa: F401
import time
from pathlib import Path

RANK = int(os.environ["RANK"])
ATTEMPT = int(os.environ["BALLAST_ATTEMPT"])


def tell(name, text=""):
    Path(f"{name}.{os.getpid()}").write_text(str(text))
    Path(f"{name}.{os.getpid()}").rename(name)


def hear(name):
    while not Path(name).exists():
        time.sleep(0.01)


def forever():
    while True:
        signal.pause()


class Link:
    def __init__(self, listens=False, version=1, snapshots=False):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.connect("\0" + os.environ["BALLAST_SOCKET"][1:])
        self.lines = self.socket.makefile()
        self.say(hello={"version": version, "listens": listens, "snapshots": snapshots})
        first, self.slots, *_ = socket.recv_fds(self.socket, 1, 2)
        self.answer = json.loads(first.decode() + self.lines.readline())
        self.start = self.answer.get("start", {})
        self.step = self.start.get("resume_state", {}).get("step", 0)

    def say(self, **message):
        self.socket.sendall(json.dumps(message).encode() + b"\n")

    def read(self):
        return json.loads(self.lines.readline())

    def begin(self, **sizes):
        self.say(started={"state": {"step": self.step}, **sizes})

    def train(self, until):
        while self.step < until:
            self.step += 1
            row = {"loss": 1 / self.step, "seconds": 0.01}
            self.say(progress={"state": {"step": self.step}, "step": row})

    def snapshot(self, bits):
        """Of one bf16 weight. Returns whether there was room."""
        header = json.dumps({"w": {"dtype": "BF16", "shape": [1], "data_offsets": [0, 2]}}).encode()
        shard = len(header).to_bytes(8, "little") + header + bits.to_bytes(2, "little")
        self.say(slot_bytes=65536 + len(shard))
        if granted := self.read()["slots_granted"]:
            record = json.dumps({"attempt": ATTEMPT, "state": {"step": self.step}}).encode()
            for offset, data in (
                (65536, shard),
                (8, record),
                (0, len(record).to_bytes(8, "little")),
            ):
                os.pwrite(self.slots[self.step % 2], data, offset)
        return granted

    def folder(self):
        folder = Path(self.start["attempt_folder"], f"step-{self.step}")
        (folder / "optimizer").mkdir(parents=True, exist_ok=True)
        return folder

    def save(self):
        """Returns the error, if there is one."""
        (self.folder() / "optimizer" / "état 0.bin").write_text(f"step {self.step}")
        (self.folder() / ".metadata").touch()
        self.say(save={"state": {"step": self.step}})
        return self.read()["saved"].get("error")
