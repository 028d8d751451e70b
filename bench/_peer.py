"""One rank of the peer: transformers under FSDP2, DDP or autocast, with distributed checkpoints.

It talks to the benchmark through files in its folder. It appends what it does to `log.jsonl`.
If `interval` is there when it starts, it saves in the foreground every so many steps. If
`request-N` is there after step N, it calls `async_save` in the way that the file names.
"""

import argparse
import json
import os
import shutil
import signal
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, LlamaForCausalLM, Qwen2ForCausalLM
from transformers.initialization import no_init_weights

_MODELS = {"llama": LlamaForCausalLM, "qwen2": Qwen2ForCausalLM}
_TYPES = {"fp32": None, "bf16": torch.bfloat16}
_IGNORE = -100

# Token ids and their labels.
Rows = tuple[Any, Any]


def _attempt() -> int:
    return int(os.environ["TORCHELASTIC_RESTART_COUNT"])


def _log(folder: Path, kind: str, **fields: float) -> None:
    record = {"kind": kind, "attempt": _attempt(), "time": time.time(), **fields}
    with (folder / "log.jsonl").open("a") as file:
        file.write(json.dumps(record) + "\n")


def _join(device: str) -> None:
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    dist.init_process_group(
        "nccl" if device == "cuda" else "gloo",
        # torchrun's store still holds the addresses of the last attempt's dead ranks.
        store=dist.PrefixStore(f"attempt-{_attempt()}", store),
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
    )


def _read_rows(path: Path, length: int) -> Rows:
    """From rows of `input_ids` and `labels`, or from text that is cut up as bytes."""
    if path.suffix == ".jsonl":
        rows = [json.loads(line) for line in path.read_text().splitlines()]
        ids, labels = ([torch.tensor(row[key]) for row in rows] for key in ("input_ids", "labels"))
        return ids, labels
    text = torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.uint8).short()
    return (text.unfold(0, length, length),) * 2


def _micro_batches(rows: Rows, step: int, options: argparse.Namespace) -> list[dict[str, Any]]:
    """This rank's, each padded on the right to its own longest row, which needs no mask."""
    first = step % (len(rows[0]) // options.batch_size) * options.batch_size
    ids, labels = (list(column[first : first + options.batch_size]) for column in rows)
    ranks, size = dist.get_world_size(), options.micro_batch_size
    # The ranks' gradients are averaged.
    targets = sum(int((row[1:] != _IGNORE).sum()) for row in labels) / ranks
    share = options.batch_size // ranks

    def sent(tensor: Any) -> Any:
        """Without waiting for a GPU."""
        return tensor.pin_memory().cuda(non_blocking=True) if options.device == "cuda" else tensor

    def padded(column: list[Any], filler: int) -> Any:
        return sent(pad_sequence(column, True, filler).long())

    divisor = sent(torch.tensor(targets))
    return [
        {
            "input_ids": padded(ids[start : start + size], 0),
            "labels": padded(labels[start : start + size], _IGNORE),
            "num_items_in_batch": divisor,
        }
        for start in range(dist.get_rank() * share, (dist.get_rank() + 1) * share, size)
    ]


def _share_weights(model: Any, options: argparse.Namespace) -> None:
    """For Ballast to start from. In the compute type, which is all that the first loss sees."""
    options.weights_to.mkdir(exist_ok=True)
    shutil.copy(options.model / "config.json", options.weights_to)
    dtype = _TYPES[options.precision]
    weights = {name: weight.detach().to("cpu", dtype) for name, weight in model.named_parameters()}
    save_file(weights, options.weights_to / "model.safetensors", {"format": "pt"})


def _parallel_model(options: argparse.Namespace, initialize: bool) -> Any:
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(options.model, use_cache=False)
    with torch.device(options.device), nullcontext() if initialize else no_init_weights():
        model = _MODELS[config.model_type](config)
    if options.weights_to and dist.get_rank() == 0:
        _share_weights(model, options)
    if options.compile:
        # The blocks share one graph, so a deep model compiles as soon as a shallow one.
        for module in *model.model.layers, model.model.norm:
            module.compile()
        model.loss_function = torch.compile(model.loss_function)
    if options.parallel == "autocast":
        model.forward = torch.autocast(options.device, _TYPES[options.precision])(model.forward)
        return model
    if options.parallel == "ddp":
        return DistributedDataParallel(model, broadcast_buffers=False, gradient_as_bucket_view=True)
    mesh = init_device_mesh(options.device, (dist.get_world_size(),))
    settings: dict[str, Any] = {}
    if options.parallel == "tuned-fsdp2":
        settings["reshard_after_forward"] = False
    if compute_type := _TYPES[options.precision]:
        settings["mp_policy"] = MixedPrecisionPolicy(compute_type, reduce_dtype=torch.float32)
    for unit in *model.model.layers, model:
        fully_shard(unit, mesh=mesh, **settings)
    return model


def _accumulate_gradients(model: Any, parallel: str, micro_batches: list[dict[str, Any]]) -> Any:
    """Returns this rank's loss."""
    total = 0
    for number, inputs in enumerate(micro_batches, 1):
        # Gathering and reducing once a step is the fastest setting.
        last = number == len(micro_batches)
        if parallel == "tuned-fsdp2":
            model.set_requires_gradient_sync(last)
            model.set_reshard_after_backward(last)
        with model.no_sync() if parallel == "ddp" and not last else nullcontext():
            loss = model(**inputs).loss
            loss.backward()
        total += loss.detach()
    return total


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


def _train(options: argparse.Namespace) -> None:
    folder, rows = options.folder, _read_rows(options.data, options.sequence_length)
    step = _newest_checkpoint(folder)
    model = _parallel_model(options, initialize=step == 0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0, fused=True)
    checkpoints = _Checkpoints(folder, model, optimizer)
    if step:
        checkpoints.load(step)
    # Starts the peak of resident memory anew: building the whole model first could be avoided.
    if options.device == "cpu":
        Path("/proc/self/clear_refs").write_text("5")
    rank = dist.get_rank()
    _log(folder, "started", rank=rank, pid=os.getpid(), step=step)

    began, blocked = time.time(), 0.0
    while True:
        loss = _accumulate_gradients(model, options.parallel, _micro_batches(rows, step, options))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        waiting_since = time.time()
        checkpoints.wait_for_copy()
        blocked += time.time() - waiting_since
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        _log(folder, "loss", step=step, loss=loss.item())  # On a GPU, waits for the step's end.
        peak = torch.cuda.max_memory_allocated() if options.device == "cuda" else 0
        ended = time.time()
        if rank == 0:
            _log(folder, "step", step=step, began=began, ended=ended, blocked=blocked, peak=peak)
        checkpoints.save_if_due(step)
        began, blocked = ended, time.time() - ended


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for path in "--folder", "--model", "--data":
        parser.add_argument(path, type=Path, required=True)
    for size in "--sequence-length", "--batch-size", "--micro-batch-size":
        parser.add_argument(size, type=int, required=True)
    parser.add_argument("--device", choices=["cpu", "cuda"], required=True)
    parser.add_argument("--precision", choices=_TYPES, required=True)
    parser.add_argument(
        "--parallel", choices=["fsdp2", "tuned-fsdp2", "ddp", "autocast"], required=True
    )
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--weights-to", type=Path, help="a folder for the initial weights")
    options = parser.parse_args()
    if options.parallel == "ddp" and options.precision != "fp32":
        parser.error("ddp is only for fp32")

    # A forked rank inherits torchrun's handler, which cannot run while it waits in a collective.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    torch.set_num_threads(1)
    _join(options.device)
    _train(options)


if __name__ == "__main__":
    main()
