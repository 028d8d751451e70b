"""Trains a tiny random instance of each of transformers' causal model types, against transformers.

Each runs on the transformers engine for three steps, on two fully sharded ranks, in passes of two
rows. A rank is killed after a step has been saved, and the last step is exported. It passes if
its losses and gradient norms, and the export's loss on other rows, are within 1e-4, and if it ends
with the bytes of a run that nobody killed.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
import transformers

from bench import _reference
from bench._rows import write_rows
from bench._service import Service, until
from bench._tiny_models import MODEL_TYPES, load_tiny_model, plain_loss, save_tiny_model

# Longer than the windows and chunks. The last batch leaves a rank with nothing.
ROWS = _reference.random_rows([21, 12, 12, 5, 17, 30, 9, 14, 14, 26, 3, 8, 19], masked=True)
_OTHER_ROWS = _reference.random_rows([23, 11], seed=1)
_BATCH, _STEPS, _TOLERANCE = 6, 3, 1e-4
# A large epsilon keeps Adam from turning rounding noise into whole steps.
_RATE, _EPSILON = 1e-3, 1e-4


def _kill_once(service: Service, job: str) -> None:
    def pids() -> list[int] | bool:
        record = service.show(job)
        ranks = record["attempts"][0]["ranks"] if record["attempts"] else []
        return record["state"] == "FAILED" or [rank["pid"] for rank in ranks if rank["pid"]]

    if isinstance(found := until(pids, "the ranks", 0.1), list):
        first, rank = Path(service.show(job)["folder"], "attempt-1"), Path(f"/proc/{found[-1]}")
        until(lambda: any(first.glob("step-*/manifest.json")) or not rank.exists(), "a save", 0.002)
        with contextlib.suppress(ProcessLookupError):
            os.kill(found[-1], signal.SIGKILL)


def try_model(
    service: Service, model_type: str, device: str = "cpu", ranks: int = 2
) -> tuple[str, str]:
    """Returns "passes", "refused", "wrong" or "not made", and the details."""
    folder = service.folder / model_type
    try:
        save_tiny_model(folder, model_type)
    except Exception as error:
        return "not made", f"{type(error).__name__}: {' '.join(str(error).split())[:100]}"
    data = write_rows(folder / "rows.jsonl", ROWS)
    training = {"steps": _STEPS, "batch_size": _BATCH, "micro_batch_size": 2, "precision": "fp32"}
    spec = {
        "resources": {"ranks": ranks, "device": device},
        "model": {"path": folder},
        "data": {"train": data, "shuffle": False},
        "training": training | {"engine": "transformers", "sharding": "full"},
        "optimizer": {"learning_rate": _RATE, "epsilon": _EPSILON, "schedule": "constant"},
        "checkpoint": {"every_steps": 1},
    }
    for _ in range(5):  # The run may be over before the signal arrives.
        _kill_once(service, job := service.submit(spec))
        with contextlib.suppress(RuntimeError):
            service.call("wait", job)
        if (record := service.show(job))["state"] == "FAILED":
            refused = [each["cause"] for each in record["attempts"]] in ([], ["INVALID"])
            why = (
                record["state_reason"].partition("cannot be trained: ")[2] or record["state_reason"]
            )
            return "refused" if refused else "wrong", why.partition(" A restart")[0]
        if record["restarts"]:
            break
    if record["restarts"] != 1:
        return "wrong", f"{record['restarts']} restarts"
    calm = service.submit(spec)

    plain = load_tiny_model(folder)
    history = _reference.train(plain, ROWS, _BATCH, _STEPS, _RATE, eps=_EPSILON, loss=plain_loss)
    pairs = [
        pair
        for row, theirs in zip(service.records("steps", job), history, strict=True)
        for pair in zip((row["loss"], row["grad_norm"]), theirs, strict=True)
    ]
    service.call("export", job, folder / "export", "--dtype=fp32")
    with torch.no_grad():
        ours = plain_loss(load_tiny_model(folder / "export").train(), _OTHER_ROWS).item()
        pairs.append((ours, plain_loss(plain, _OTHER_ROWS).item()))
    worst = torch.tensor([abs(ours / theirs - 1) for ours, theirs in pairs]).max().item()
    rows = "padded" if "Rows are padded" in service.call("events", job) else "packed"
    service.call("wait", calm)
    same = service.outcome(job) == service.outcome(calm)
    for each in job, calm:
        shutil.rmtree(service.show(each)["folder"], ignore_errors=True)
    if not same:
        return "wrong", "the kill changed the result"
    return "passes" if worst <= _TOLERANCE else "wrong", f"{rows}, within {worst:.0e}"


def _try_some(root: Path, device: str, model_types: list[str]) -> list[str]:
    outcomes = []
    with Service(root / model_types[0], "--cpu-slots=2") as service:
        for model_type in model_types:
            try:
                outcome, details = try_model(service, model_type, device)
            except Exception as error:  # One type must not end the others' runs.
                outcome, details = "wrong", f"{type(error).__name__}: {str(error)[:200]}"
            print(f"{model_type:28} {outcome:9} {json.dumps(details)[1:-1]}", flush=True)
            outcomes.append(outcome)
    return outcomes


def main() -> int:
    parser = argparse.ArgumentParser("./dev bench models", description=__doc__)
    parser.add_argument("types", nargs="*", metavar="MODEL_TYPE", help="default: all")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--at-once", type=int, default=2, help="default: 2")
    options = parser.parse_args()
    if unknown := set(options.types) - set(MODEL_TYPES):
        parser.error(f"transformers has no causal model type {min(unknown)}")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    types = options.types or MODEL_TYPES
    shares = [types[n :: options.at_once] for n in range(min(options.at_once, len(types)))]
    with (
        tempfile.TemporaryDirectory() as root,
        ProcessPoolExecutor(len(shares), multiprocessing.get_context("fork")) as pool,
    ):
        found = pool.map(partial(_try_some, Path(root), options.device), shares)
        counts = Counter(outcome for some in found for outcome in some)
    print(f"transformers {transformers.__version__}, {len(types)} types: {dict(counts)}")
    return 1 if counts["wrong"] else 0


if __name__ == "__main__":
    sys.exit(main())
