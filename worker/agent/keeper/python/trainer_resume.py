"""Has a restarted transformers Trainer go on from the checkpoints that its job has saved.

Left alone it would begin at step 0, and its rotation would delete them. Where going on is not
safe, they are renamed out of its reach instead. This runs in the user's Python, of any version.
"""

from __future__ import annotations

import collections
import functools
import hashlib
import inspect
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

_ATTEMPT = Path(__file__).parents[1]
_STATE = "trainer_state.json"
# Of train(), in this process, by output folder.
_calls: collections.Counter[Path] = collections.Counter()


def patch(trainer_class: Any) -> None:
    train = trainer_class.train

    @functools.wraps(train)
    def resuming(trainer: Any, *more: Any, **named: Any) -> Any:
        call = inspect.signature(train).bind(trainer, *more, **named)
        callbacks = {type(each).__name__ for each in trainer.callback_handler.callbacks}
        if "BallastCallback" in callbacks or call.arguments.get("trial") is not None:
            return train(trainer, *more, **named)
        from accelerate.utils import broadcast_object_list

        asked = call.arguments.get("resume_from_checkpoint")
        chosen = [_choose(trainer.args, asked) if trainer.args.process_index == 0 else None]
        if folder := broadcast_object_list(chosen)[0]:
            call.arguments["resume_from_checkpoint"] = folder
            _ready_to_resume(trainer, json.loads(Path(folder, _STATE).read_bytes())["global_step"])
        return train(*call.args, **call.kwargs)

    trainer_class.train = resuming


def _choose(args: Any, asked: object) -> str | None:
    output = Path(args.output_dir).resolve()
    own, only_run = _own_checkpoints(output)
    if not own or (isinstance(asked, (str, Path)) and Path(asked).resolve() in own):
        return None
    whole = [folder for folder in own if _is_whole(folder, args.world_size)]
    if whole and only_run:
        print(f"Ballast: the Trainer goes on from {whole[-1]}.", file=sys.stderr)
        return str(whole[-1])
    # It finds its own way among them, or they are those of its last train() in this process.
    if asked is True or _calls[output] > 1:
        return None
    for folder in own:
        kept = folder.rename(output / f"before-{_ATTEMPT.name}-step-{_step(folder)}")
        print(
            f"Ballast: the Trainer cannot go on from {folder}. It is now {kept}.", file=sys.stderr
        )
    return None


def _own_checkpoints(output: Path) -> tuple[list[Path], bool]:
    """Those that this job wrote, oldest first, and whether one call of train() wrote them all."""
    folders = [path for path in output.glob("checkpoint-*") if _step(path) >= 0]
    stamps = {path.name: _stamp(path) for path in folders}
    file = _ATTEMPT.parent / f".trainer-{hashlib.sha256(bytes(output)).hexdigest()[:16]}.json"
    record: dict[str, Any] = {"found": stamps, "calls": 0}
    if file.exists():
        record = json.loads(file.read_bytes())
    _calls[output] += 1
    record["calls"] = max(record["calls"], _calls[output])
    draft = file.with_suffix(f".{os.environ.get('RANK')}.{os.getpid()}")
    draft.write_text(json.dumps(record))
    draft.replace(file)
    own = [path for path in folders if record["found"].get(path.name) != stamps[path.name]]
    return sorted(own, key=_step), record["calls"] == 1


def _step(folder: Path) -> int:
    number = folder.name.partition("-")[2]
    return int(number) if number.isdecimal() else -1


def _stamp(folder: Path) -> int:
    return (folder / _STATE).stat().st_mtime_ns if (folder / _STATE).exists() else 0


def _is_whole(folder: Path, ranks: int) -> bool:
    """Rank 0 writes the state last, and each rank its generators after its optimizer."""
    try:
        json.loads((folder / _STATE).read_bytes())
    except (FileNotFoundError, ValueError):
        return False
    return len(list(folder.glob("rng_state*.pth"))) == ranks


def _ready_to_resume(trainer: Any, step: int) -> None:
    import torch
    from transformers import TrainerCallback

    # On several CPU ranks it loads its optimizer to "cpu:0", which torch.load does not know.
    torch.serialization.register_package(
        1008, lambda _: None, lambda storage, place: storage if place.startswith("cpu:") else None
    )
    fetch: Callable[..., Any] = trainer.get_batch_samples

    def fetch_unless_over(*more: Any, **named: Any) -> Any:
        return ([], None) if step >= trainer.state.max_steps else fetch(*more, **named)

    class StopIfOver(TrainerCallback):  # type: ignore[misc]
        def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            control.should_training_stop |= step >= state.max_steps

    # Resumed at its end, it would take one more step.
    trainer.get_batch_samples = fetch_unless_over
    trainer.add_callback(StopIfOver())
