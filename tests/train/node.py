"""Plays a script's node, on a real socket, where a test must choose what the node does."""

import json
import socket
import threading
import uuid

from tests.e2e.service import PATIENCE


class Node:
    """Greets one script. It reads on once `awake` is set, and fails saves with `errors`."""

    def __init__(self, folder, slots=()):
        self.slots, self.grants = slots, True
        self.name = f"ballast-test-{uuid.uuid4()}"
        self.start = {"device": "cpu", "attempt_folder": str(folder), "checkpoint": {"every": "1h"}}
        self.start["attempt"] = 1
        self.awake, self.errors, self.heard = threading.Event(), [], []
        self.listener = socket.socket(socket.AF_UNIX)
        self.listener.bind("\0" + self.name)
        self.listener.listen()
        threading.Thread(target=self.serve, daemon=True).start()

    def serve(self):
        self.link, _ = self.listener.accept()
        lines = self.link.makefile("rb")
        lines.readline()
        if self.slots:
            socket.send_fds(self.link, [b" "], self.slots)
        self.say({"start": self.start})
        # A script that waits for it then fails its test, where it would hang.
        self.awake.wait(PATIENCE)
        for message in map(json.loads, lines):
            self.heard.append(message)
            if "slot_bytes" in message:
                self.say({"slots_granted": self.grants})
            if "save" in message:
                self.say({"saved": {"error": self.errors.pop(0) if self.errors else ""}})

    def say(self, message):
        self.link.sendall(json.dumps(message).encode() + b"\n")

    def all(self, kind):
        return [message[kind] for message in self.heard if kind in message]
