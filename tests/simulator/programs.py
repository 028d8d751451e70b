"""Plain PyTorch programs, most with a fault planted. Each runs in a fork; prints their ends."""

import json
import os
import sys

import torch
import torch.distributed as dist

PROGRAMS = {}


def program(ranks=1):
    def register(function):
        PROGRAMS[function.__name__] = function, ranks
        return function

    return register


def written_aside():
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        return side, torch.ones(100, device="cuda")


@program()
def waits_for_its_stream():
    side, x = written_aside()
    torch.cuda.current_stream().wait_stream(side)
    assert x.sum().item() == 100


@program()
def reads_early():
    written_aside()[1].sum()


@program()
def overwrites_what_is_being_read():
    x, side = torch.ones(100, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.cos()
    x[50:].add_(1)


def free_while_in_use(recorded):
    x, side = torch.ones(100, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.cos()
    if recorded:
        x.record_stream(side)
    del x
    torch.ones(100, device="cuda")


@program()
def frees_after_record_stream():
    free_while_in_use(recorded=True)


@program()
def reuses_freed_memory():
    free_while_in_use(recorded=False)


@program()
def reads_a_copy_before_it_arrives():
    torch.ones(100, device="cuda").to("cpu", non_blocking=True).sum()


@program()
def finds_old_bytes_until_it_waits():
    host = torch.zeros(4).pin_memory()
    raw = host.numpy()
    host.copy_(torch.ones(4, device="cuda"), non_blocking=True)
    assert raw.sum() == 0
    torch.cuda.synchronize()
    assert raw.sum() == 4


@program()
def is_held_to_libtorchs_checks_and_the_cards_size():
    for mistake, words in [
        (lambda: torch.ones(2, device="cuda") + torch.ones(2), "same device"),
        (lambda: torch.empty(80 << 30, dtype=torch.uint8, device="cuda"), "out of memory"),
    ]:
        try:
            mistake()
        except RuntimeError as error:
            assert words in str(error)  # noqa: PT017
        else:
            raise AssertionError(words)


@program()
def computes_what_the_cpu_does():
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(32, 4, 48, dropout=0, batch_first=True)
    x, found = torch.randn(2, 9, 32), []
    for device in "cpu", "cuda":
        y = layer.to(device)(x.to(device))
        gradients = torch.autograd.grad(y[y > 0].square().sum(), list(layer.parameters()))
        found.append([each.cpu() for each in (y, *gradients)])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@program(ranks=2)
def reduces_and_waits():
    x = torch.full((3,), dist.get_rank() + 1.0, device="cuda")
    dist.all_reduce(x, async_op=True).wait()
    assert x.tolist() == [3, 3, 3]


@program(ranks=2)
def reads_before_the_collective_ends():
    x = torch.ones(3, device="cuda")
    work = dist.all_reduce(x, async_op=True)
    x.sum()
    work.wait()


@program(ranks=2)
def reduces_unequal_counts():
    dist.all_reduce(torch.ones(3 + dist.get_rank(), device="cuda"))


@program(ranks=2)
def enters_another_collective():
    x = torch.ones(3, device="cuda")
    dist.broadcast(x, 0) if dist.get_rank() else dist.all_reduce(x)


def run(name, rank, ranks, folder):
    os.dup2(os.open(f"{folder}/{name}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    torch.cuda.set_device(rank)
    if ranks > 1:
        store = dist.FileStore(f"{folder}/{name}.store", ranks)
        dist.init_process_group("nccl", store=store, rank=rank, world_size=ranks)
    PROGRAMS[name][0]()
    os._exit(0)


if __name__ == "__main__":
    statuses = {}
    for name, (_, ranks) in PROGRAMS.items():
        pids = [os.fork() or run(name, rank, ranks, sys.argv[1]) for rank in range(ranks)]
        statuses[name] = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]
    print(json.dumps(statuses))
