"""What `ballast.train` costs a script for each step that it reports.

A step here is a sleep, as a script waits for a GPU, and then an all-reduce, as for gradients. The
loop runs in blocks, by turns bare and through `Run.follow` and `Run.report`. This process plays
the node, which either reads every line or none at all.

`held` is the time for which the training thread is in the helper. `cpu` is the processor time of
all the rank's threads, the helper's too, beyond the bare loop's. Both are the worst rank's.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import socket
import statistics
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_STEP_SECONDS = 0.002
_BLOCK_STEPS = 250
# Longer than the helper keeps a row before it sends it.
_SETTLE_SECONDS = 0.15
_TARGET_MS = 0.2


def _rank(rank: int, ranks: int, address: str, folder: Path, blocks: int) -> None:
    import torch
    import torch.distributed as dist

    from ballast.train import Run

    os.environ |= {"BALLAST_SOCKET": f"@{address}", "GLOO_SOCKET_IFNAME": "lo"}
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    run, model = Run(steps=sys.maxsize), torch.nn.Linear(1, 1)
    run.restore(model, torch.optim.SGD(model.parameters()))
    loop, loss, gradients = run.follow(range(sys.maxsize)), torch.ones(()), torch.zeros(1)
    next(loop)
    held: list[float] = []

    def block(*, reports: bool) -> float:
        began = time.process_time()
        for _ in range(_BLOCK_STEPS):
            time.sleep(_STEP_SECONDS)
            dist.all_reduce(gradients)
            if reports:
                entered = time.perf_counter()
                run.report(loss, grad_norm=loss, targets=1)
                next(loop)
                held.append(time.perf_counter() - entered)
        time.sleep(_SETTLE_SECONDS)
        return (time.process_time() - began) / _BLOCK_STEPS

    extra = [block(reports=True) - block(reports=False) for _ in range(blocks)]
    figures = {
        "held median": statistics.median(held),
        "held mean": statistics.mean(held),
        "held most": max(held),
        "cpu": statistics.median(extra),
    }
    (folder / f"{rank}.json").write_text(json.dumps(figures))


@contextlib.contextmanager
def _node(*, reads: bool) -> Iterator[str]:
    address, done = f"ballast-bench-{uuid.uuid4()}", threading.Event()

    def serve() -> None:
        with listener.accept()[0] as link:
            link.sendall(b'{"start": {"device": "cpu", "checkpoint": {"every": "24h"}}}\n')
            while reads and link.recv(2**16):
                pass
            done.wait()

    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("\0" + address)
        listener.listen()
        threading.Thread(target=serve, daemon=True).start()
        yield address
        done.set()


def _measure(context: Any, ranks: int, blocks: int, *, reads: bool) -> dict[str, float]:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        processes = []
        for rank in range(ranks):
            address = stack.enter_context(_node(reads=reads))
            arguments = (rank, ranks, address, folder, blocks)
            processes.append(context.Process(target=_rank, args=arguments, daemon=True))
            processes[-1].start()
        for process in processes:
            process.join()
        each = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]
    return {name: 1000 * max(figures[name] for figures in each) for name in each[0]}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=8, help=f"of {_BLOCK_STEPS} steps each")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    arguments = parser.parse_args()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["ballast.train", "torch._dynamo"])
    worst = 0.0
    for ranks in arguments.ranks:
        for reads in (True, False):
            figures = _measure(context, ranks, arguments.blocks, reads=reads)
            words = ", ".join(f"{name} {value:.3f}" for name, value in figures.items())
            print(
                f"{ranks} rank(s), node {'reads' if reads else 'stalled'}: {words} ms", flush=True
            )
            worst = max(worst, figures["held mean"], figures["cpu"])
    print(f"At most {worst:.3f} ms a step; the target is {_TARGET_MS} ms.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
