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
    def __init__(self, listens=False, version=1):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.connect("\0" + os.environ["BALLAST_SOCKET"][1:])
        self.lines = self.socket.makefile()
        self.say(hello={"version": version, "listens": listens})
        self.answer = self.read()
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
