"""A snapshot slot: the agent's shared memory, laid out as docs/script-protocol.md says."""

import contextlib
import json
import mmap
import os
from collections.abc import Mapping
from typing import Any

import torch

from ballast.train import _shard

RECORD_BYTES = 64 << 10
_SEAL_BYTES = 8
_COPIED_AT = RECORD_BYTES - 8


class Slot:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._pinned: torch.Tensor | None = None
        # The shard's header, and where its tensors go; empty until `lay_out`.
        self.header = b""
        self.places: dict[str, torch.Tensor] = {}

    def holds(self, snapshot: Mapping[str, Any]) -> bool:
        return self._held() == (snapshot["attempt"], snapshot["state"]["step"])

    def awaits_copy(self) -> bool:
        """Whether the agent has yet to copy it to another node."""
        word = int.from_bytes(os.pread(self._descriptor, 8, _COPIED_AT), "little", signed=True)
        return word != 0 and (held := self._held()) is not None and word != held[1] + 1

    def _held(self) -> tuple[int, int] | None:
        length = int.from_bytes(os.pread(self._descriptor, _SEAL_BYTES, 0), "little")
        if not length:
            return None
        record = json.loads(os.pread(self._descriptor, length, _SEAL_BYTES))
        return record["attempt"], record["state"]["step"]

    def unseal(self) -> None:
        os.pwrite(self._descriptor, bytes(_SEAL_BYTES), 0)

    def seal(self, record: Mapping[str, Any]) -> None:
        text = json.dumps(record).encode()
        os.pwrite(self._descriptor, text, _SEAL_BYTES)
        os.pwrite(self._descriptor, len(text).to_bytes(_SEAL_BYTES, "little"), 0)

    def shard(self) -> torch.Tensor:
        memory = mmap.mmap(self._descriptor, 0, offset=RECORD_BYTES)
        return torch.frombuffer(memory, dtype=torch.uint8)

    def lay_out(self, header: bytes, shard_bytes: int, device: torch.device) -> None:
        self.empty()
        # Takes the memory now, so that no later write can fail for lack of it.
        os.posix_fallocate(self._descriptor, 0, RECORD_BYTES + shard_bytes)
        os.pwrite(self._descriptor, header, RECORD_BYTES)
        shard = self.shard()
        self.header = header
        self.places = {key: piece.tensor for key, piece in _shard.pieces_in(shard).items()}
        if device.type == "cuda" and _pin(shard, device):
            self._pinned = shard

    def empty(self) -> None:
        if self._pinned is not None:
            torch.cuda.cudart().cudaHostUnregister(self._pinned.data_ptr())
        self.header, self.places, self._pinned = b"", {}, None
        os.ftruncate(self._descriptor, 0)


def _pin(memory: torch.Tensor, device: torch.device) -> bool:
    """If the driver refuses, copies still work, but hold training up."""
    if int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)) == 0:
        return True
    # The next kernel's launch reports the refusal, so that must not be one of the script's.
    with contextlib.suppress(RuntimeError):
        torch.ones(1, device=device)
    return False
