"""Runs a function on real ranks, forked from a process that has imported PyTorch once."""

import multiprocessing
import os
import pickle
import signal
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from tests.e2e.service import PATIENCE

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    ["pytest", "torch._dynamo", "torch.distributed.checkpoint.state_dict", "torch.distributed.fsdp"]
)


def on_ranks(count, function, *arguments, status=0, **options):
    """Returns what it returned on each rank or, if they are to end with a `status`, nothing."""
    with tempfile.TemporaryDirectory() as name:
        call = (count, Path(name), function, arguments, options)
        ranks = [_FORKS.Process(target=_rank, args=(rank, *call)) for rank in range(count)]
        try:
            for rank in ranks:
                rank.start()
            for rank in ranks:
                rank.join(PATIENCE)
                assert rank.exitcode == status
        finally:
            for rank in filter(_FORKS.Process.is_alive, ranks):
                rank.kill()
        files = () if status else (Path(name) / str(rank) for rank in range(count))
        return [pickle.loads(file.read_bytes()) for file in files]


def die():
    """Kills this rank, once all have come here."""
    try:
        dist.barrier()
    finally:  # The first to die may break the others' barrier.
        os.kill(os.getpid(), signal.SIGKILL)


def _rank(rank, count, folder, function, arguments, options):
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    os.environ |= dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))
    os.environ |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(count))
    # accelerate wants them, though the group is made already.
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=count)
    (folder / str(rank)).write_bytes(pickle.dumps(function(*arguments, **options)))
