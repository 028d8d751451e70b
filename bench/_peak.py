"""The machine's matmul peak: the fastest matmul that PyTorch's libraries have on it."""

import multiprocessing
import time
from collections.abc import Callable
from multiprocessing.synchronize import Barrier
from typing import Self

_SECONDS = 0.2
_barrier: Barrier


def _start(barrier: Barrier) -> None:
    global _barrier
    _barrier = barrier


def _rate(multiply: Callable[[], object], size: int) -> float:
    multiply()
    _barrier.wait()
    began, matmuls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < _SECONDS:
        multiply()
        matmuls += 1
    return matmuls * 2 * size**3 / elapsed


def _rates(device: str) -> dict[str, float]:
    """One worker's, by method."""
    import torch

    torch.set_num_threads(1)
    if device == "cuda":
        big = torch.randn(8192, 8192, device=device, dtype=torch.bfloat16)
        return {"cuBLAS in bf16, 8192": _rate(lambda: (big @ big.T)[0, 0].item(), len(big))}

    def of_size(size: int) -> dict[str, float]:
        left, right, out = torch.randn(3, size, size)
        mkl, dnn = torch.ops.mkl, torch.ops.mkldnn
        for_mkl = mkl._mkl_reorder_linear_weight(right, size)
        for_dnn = dnn._reorder_linear_weight(right, size)
        ways: dict[str, Callable[[], object]] = {
            "MKL": lambda: torch.mm(left, right, out=out),
            "MKL packed": lambda: mkl._mkl_linear(left, for_mkl, right, None, size),
            # MKL does not use every AMD processor's widest vectors, and oneDNN does.
            "oneDNN packed": lambda: dnn._linear_pointwise(left, for_dnn, None, "none", [], ""),
        }
        return {f"{way}, {size}": _rate(multiply, size) for way, multiply in ways.items()}

    return of_size(256) | of_size(512) | of_size(1024)


class MatrixPeak:
    """A worker for each rank. They multiply square matrices all at once, and are idle otherwise."""

    def __init__(self, device: str, ranks: int) -> None:
        self._devices = [device] * ranks

    def __enter__(self) -> Self:
        context = multiprocessing.get_context("spawn")
        ranks = len(self._devices)
        self._pool = context.Pool(ranks, _start, [context.Barrier(ranks)])
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.terminate()
        self._pool.join()

    def measure(self) -> dict[str, float]:
        """FLOP/s of all the workers together, by library and matrix size."""
        workers = self._pool.map(_rates, self._devices, chunksize=1)
        return {method: sum(rates[method] for rates in workers) for method in workers[0]}
