"""A script as PyTorch's tutorials write them for torchrun. It knows nothing of Ballast.

Usage: plain_ddp.py SNAPSHOT [STEP], where the first attempt waits at STEP for its fate.
"""

import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import record


@record
def main():
    dist.init_process_group("gloo")
    snapshot = Path(sys.argv[1])
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    first = 0
    if snapshot.exists():
        first, weights = torch.load(snapshot)
        model.load_state_dict(weights)
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    for step in range(first, 10):
        if sys.argv[2:] == [str(step)] and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            print("waiting")
            signal.pause()
        torch.manual_seed(step * 10 + dist.get_rank())
        model.zero_grad()
        (parallel(torch.randn(8, 4)) - 1).square().mean().backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.1 * weight.grad
        if dist.get_rank() == 0:
            torch.save((step + 1, model.state_dict()), f"{snapshot}.new")
            Path(f"{snapshot}.new").rename(snapshot)
    print(f"from {first} to {[weight.tolist() for weight in model.parameters()]}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
