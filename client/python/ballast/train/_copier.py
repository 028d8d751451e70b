"""Copies a run's tensors to the host: from a GPU, beside the next step."""

import threading
from collections.abc import Callable, Mapping

import torch

# Smaller ones are not worth a checksum, and include the buffers that a forward pass changes.
_LEAST_BYTES_BESIDE = 1 << 20


class Copier:
    """A script may change a weight at any time, so what is copied beside a step is checked against
    a checksum from before it. A tensor that has failed once is copied before the step from then on.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._changing: set[str] = set()
        self._stream: torch.cuda.Stream | None = None
        self._copied: torch.cuda.Event | None = None
        self._thread: threading.Thread | None = None

    def start(
        self,
        tensors: Mapping[str, torch.Tensor],
        places: Mapping[str, torch.Tensor],
        on_success: Callable[[], None],
    ) -> None:
        """`on_success` is called on any thread, if `places` hold the tensors as they are now."""
        beside = {key: each for key, each in tensors.items() if self._can_wait(key, each)}
        for key, tensor in tensors.items():
            if key not in beside:
                places[key].copy_(tensor, non_blocking=tensor.device == self._device)
        sums = torch.stack([*map(_checksum, beside.values())]).tolist() if beside else []
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        if not beside:
            on_success()
            return
        self._stream = self._stream or torch.cuda.Stream(self._device)
        with torch.cuda.stream(self._stream):
            for key, tensor in beside.items():
                places[key].copy_(tensor, non_blocking=True)
            self._copied = copied = torch.cuda.Event(blocking=True)
            copied.record()

        def verify() -> None:
            copied.synchronize()
            expected = zip(beside, sums, strict=True)
            changed = {key for key, total in expected if _checksum(places[key]).item() != total}
            self._changing |= changed
            if not changed:
                on_success()

        self._thread = threading.Thread(target=verify, name="ballast", daemon=True)
        self._thread.start()

    def await_reading(self) -> None:
        """The tensors may change once this has returned."""
        if self._copied:
            self._copied.synchronize()

    def finish(self) -> None:
        if self._thread:
            self._thread.join()
        self._thread = self._copied = None

    def _can_wait(self, key: str, tensor: torch.Tensor) -> bool:
        return bool(
            tensor.is_cuda
            and tensor.device == self._device
            and tensor.nbytes >= _LEAST_BYTES_BESIDE
            and tensor.is_contiguous()
            and tensor.nbytes % 8 == tensor.storage_offset() * tensor.itemsize % 8 == 0
            and key not in self._changing
        )


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    """Whole numbers that wrap around, so every device gets the same."""
    return tensor.view(-1).view(torch.int64).sum()
