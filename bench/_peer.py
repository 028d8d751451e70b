"""One rank of the peer: transformers under FSDP2, saved with torch.distributed.checkpoint.

It talks to the benchmark through files in its folder. It appends what it does to `log.jsonl`.
If `interval` is there when it starts, it saves in the foreground every so many steps. If
`request-N` is there after step N, it calls `async_save` in the way that the file names.
"""

import argparse
import json
import os
import signal
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.initialization import no_init_weights


def _attempt() -> int:
    return int(os.environ["TORCHELASTIC_RESTART_COUNT"])


def _log(folder: Path, kind: str, **fields: float) -> None:
    record = {"kind": kind, "attempt": _attempt(), "time": time.time(), **fields}
    with (folder / "log.jsonl").open("a") as file:
        file.write(json.dumps(record) + "\n")


def _join() -> None:
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    dist.init_process_group(
        "gloo",
        # torchrun's store still holds the addresses of the last attempt's dead ranks.
        store=dist.PrefixStore(f"attempt-{_attempt()}", store),
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
    )


def _sharded_model(folder: Path, initialize: bool) -> Any:
    torch.manual_seed(0)
    with nullcontext() if initialize else no_init_weights():
        model = LlamaForCausalLM(LlamaConfig.from_pretrained(folder, use_cache=False))
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for unit in *model.model.layers, model:
        fully_shard(unit, mesh=mesh, reshard_after_forward=False)
    return model


def _accumulate_gradients(model: Any, micro_batches: list[Any]) -> None:
    for number, tokens in enumerate(micro_batches, 1):
        # Gathering and reducing once a step is FSDP2's fastest setting.
        last = number == len(micro_batches)
        model.set_requires_gradient_sync(last)
        model.set_reshard_after_backward(last)
        (model(input_ids=tokens, labels=tokens).loss / len(micro_batches)).backward()


def _newest_checkpoint(folder: Path) -> int:
    """Its step, or 0. The metadata is written last."""
    return max((int(path.parent.name) for path in folder.glob("saves/*/.metadata")), default=0)


class _Checkpoints:
    def __init__(self, folder: Path, model: Any, optimizer: Any) -> None:
        self._folder = folder
        self._model = model
        self._optimizer = optimizer
        interval = folder / "interval"
        self._interval = int(interval.read_text()) if interval.exists() else None
        self._planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
        self._state: dict[str, Any] = {}
        self._background_group: Any = None
        self._stager: Any = None
        self._copy: Any = None

    def load(self, step: int) -> None:
        dcp.load(self._live_state(), storage_reader=dcp.FileSystemReader(self._path(step)))

    def save_if_due(self, step: int) -> None:
        request = self._folder / f"request-{step}"
        if request.exists():
            self._save_in_background(step, tuned=request.read_text() == "tuned")
        elif self._interval and step % self._interval == 0:
            # Like a snapshot, this has only to outlive a process, so it need not reach the disk.
            writer = dcp.FileSystemWriter(self._path(step), sync_files=False)
            dcp.save(self._live_state(), storage_writer=writer, planner=self._planner)

    def wait_for_copy(self) -> None:
        """The weights and moments must not change while a background thread copies them."""
        if self._copy:
            self._copy.result()
            self._copy = None

    def _save_in_background(self, step: int, tuned: bool) -> None:
        if self._background_group is None:
            # On the training group, the writer's collectives would mix with the step's.
            self._background_group = dist.new_group()
            self._stager = DefaultStager(
                StagingOptions(
                    use_async_staging=True,
                    use_pinned_memory=False,
                    use_shared_memory=False,
                    use_non_blocking_copy=False,
                )
            )
        written = dcp.async_save(
            self._live_state(),
            checkpoint_id=self._path(step),
            process_group=self._background_group,
            **({"async_stager": self._stager, "planner": self._planner} if tuned else {}),
        )
        if tuned:
            self._copy, written = written.staging_completion, written.upload_completion

        def report(future: Any) -> None:
            _log(self._folder, "failed" if future.exception() else "written", step=step)
            future.result()

        if dist.get_rank() == 0:
            written.add_done_callback(report)

    def _live_state(self) -> dict[str, Any]:
        # Training and loading change these tensors in place, so one walk is enough.
        if not self._state:
            weights, moments = get_state_dict(self._model, self._optimizer)
            self._state = {"model": weights, "optimizer": moments}
        return self._state

    def _path(self, step: int) -> Path:
        return self._folder / "saves" / str(step)


def _train(folder: Path, model_folder: Path, batches: Any, micro_batch_size: int) -> None:
    step = _newest_checkpoint(folder)
    model = _sharded_model(model_folder, initialize=step == 0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0, fused=True)
    checkpoints = _Checkpoints(folder, model, optimizer)
    if step:
        checkpoints.load(step)
    rank = dist.get_rank()
    _log(folder, "started", rank=rank, pid=os.getpid(), step=step)

    began, blocked = time.time(), 0.0
    while True:
        rows = batches[step % len(batches)].chunk(dist.get_world_size())[rank]
        _accumulate_gradients(model, rows.long().split(micro_batch_size))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        waiting_since = time.time()
        checkpoints.wait_for_copy()
        blocked += time.time() - waiting_since
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        ended = time.time()
        if rank == 0:
            _log(folder, "step", step=step, began=began, ended=ended, blocked=blocked)
        checkpoints.save_if_due(step)
        began, blocked = ended, time.time() - ended


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for path in "--folder", "--model", "--text":
        parser.add_argument(path, type=Path, required=True)
    for size in "--sequence-length", "--batch-size", "--micro-batch-size":
        parser.add_argument(size, type=int, required=True)
    arguments = parser.parse_args()

    # A forked rank inherits torchrun's handler, which cannot run while it waits in a collective.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    torch.set_num_threads(1)
    tokens = torch.frombuffer(bytearray(arguments.text.read_bytes()), dtype=torch.uint8)
    size = arguments.batch_size * arguments.sequence_length
    batches = tokens.unfold(0, size, size).unflatten(1, (arguments.batch_size, -1))
    _join()
    _train(arguments.folder, arguments.model, batches, arguments.micro_batch_size)


if __name__ == "__main__":
    main()
