"""What this process runs under: Ballast's node, or nothing."""

import contextlib
import os
import re
import resource
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from ballast.train._errors import DivergedError, as_failure
from ballast.train._link import Link
from ballast.train._ranks import world
from ballast.train._reporter import Reporter
from ballast.train._settings import Checkpoint
from ballast.train._stores import LocalStore, NodeStore, Store


class Host:
    def __init__(self, folder: Path, checkpoint: Mapping[str, Any] | None) -> None:
        """The arguments are for outside Ballast."""
        address = os.environ.get("BALLAST_SOCKET")
        self.link = Link(address) if address else None
        self.start: Mapping[str, Any] = self.link.start if self.link else {}
        gpu = f"cuda:{os.environ.get('LOCAL_RANK', '0')}"
        self.device = torch.device(
            self.start.get("device") or (gpu if torch.cuda.is_available() else "cpu")
        )
        self.folder = Path(self.start.get("lasting_folder") or folder).absolute()
        self.reporter = Reporter(self.link, self.device, world()[0])
        self.failed = False
        # The rows_seen before the batch in hand, for a rollback to skip it.
        self.batch_place = 0
        with self.guard():
            self.rules = Checkpoint.of_script(checkpoint)
        if self.link:
            self.rules = Checkpoint.of_job(self.start.get("checkpoint", {}))
        self.store: Store = (
            NodeStore(self.link) if self.link else LocalStore(self.folder, self.rules)
        )
        if limit := int(self.start.get("memory_limit_bytes", 0)):
            _limit_memory(self.device, limit)

    def cap(self, micro_batch_size: int) -> int:
        """Less, if an earlier attempt ran out of memory."""
        return min(micro_batch_size, self.start.get("max_micro_batch_size") or micro_batch_size)

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Reports an exception at once, so that a script that swallows it still fails."""
        try:
            yield
        except Exception as error:
            if not self.failed:
                self.failed = True
                failure = as_failure(error)
                if isinstance(error, DivergedError):
                    failure["batch"] = self.batch_place
                self.reporter.report_exit({"failure": failure})
            raise

    def release(self) -> None:
        if isinstance(self.store, LocalStore):
            self.store.release()


def _limit_memory(device: torch.device, limit: int) -> None:
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(limit / total, 1.0), device)
        return
    # Python cannot limit tensors alone, so this bounds all that the process allocates from now on.
    used = re.findall(r"VmData:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    wanted = int(used) * 1024 + limit
    if soft == resource.RLIM_INFINITY or wanted < soft:
        resource.setrlimit(resource.RLIMIT_DATA, (wanted, hard))
