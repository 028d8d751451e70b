"""Has a restarted transformers Trainer go on from the checkpoints that its job has saved.

Left alone it would begin at step 0, and its rotation would delete them. Where going on is not
safe, they are renamed out of its reach instead. This runs in the user's Python, of any version.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

_ATTEMPT = Path(__file__).parents[1]
_STATE = "trainer_state.json"
# In each checkpoint: the job, the attempt and the call of train() that saved it.
_MARKER = ".ballast-origin.json"


def patch(trainer_class: Any) -> None:
    train = trainer_class.train

    @functools.wraps(train)
    def resuming(trainer: Any, *more: Any, **named: Any) -> Any:
        call = inspect.signature(train).bind(trainer, *more, **named)
        callbacks = {type(each).__name__ for each in trainer.callback_handler.callbacks}
        if "BallastCallback" in callbacks or call.arguments.get("trial") is not None:
            return train(trainer, *more, **named)
        from accelerate.utils import broadcast_object_list

        with contextlib.ExitStack() as changes:
            chosen = None
            if trainer.args.process_index == 0:
                output = Path(trainer.args.output_dir).resolve()
                number = _count_call(output)
                asked = call.arguments.get("resume_from_checkpoint")
                chosen = _choose(output, number, asked, trainer.args.world_size)
                changes.enter_context(_marking(trainer, output, number))
            if folder := broadcast_object_list([chosen])[0]:
                call.arguments["resume_from_checkpoint"] = folder
                changes.enter_context(
                    _resuming(trainer, _read(Path(folder, _STATE))["global_step"])
                )
            return train(*call.args, **call.kwargs)

    trainer_class.train = resuming


def _count_call(output: Path) -> int:
    """Its number among this attempt's calls of train() for that folder, in whichever process."""
    name = f".trainer-{hashlib.sha256(bytes(output)).hexdigest()[:16]}"
    with (_ATTEMPT / name).open("ab") as tally:
        tally.write(b".")
        return tally.tell()


def _choose(output: Path, number: int, asked: object, ranks: int) -> str | None:
    own = _saved_by_earlier_attempts(output)
    if not own or (isinstance(asked, (str, Path)) and Path(asked).resolve() in own):
        return None
    whole = [folder for folder in own if _is_whole(folder, ranks)]
    if whole and set(own.values()) == {number}:
        print(f"Ballast: the Trainer goes on from {whole[-1]}.", file=sys.stderr)
        return str(whole[-1])
    # It finds its own way among them, or an earlier call has gone on from them.
    if asked is True or number > 1:
        return None
    for folder in own:
        kept = folder.rename(output / f"before-{_ATTEMPT.name}-step-{_step(folder)}")
        print(
            f"Ballast: the Trainer cannot go on from {folder}. It is now {kept}.", file=sys.stderr
        )
    return None


def _saved_by_earlier_attempts(output: Path) -> dict[Path, int]:
    """With the number of the call that saved each, oldest first."""
    own = {}
    for folder in sorted(output.glob("checkpoint-*"), key=_step):
        marker = _read(folder / _MARKER)
        ours = marker.get("job") == _ATTEMPT.parent.name and marker["attempt"] != _ATTEMPT.name
        # A run outside Ballast may have saved over it.
        if ours and _step(folder) >= 0 and marker.get("state") in (None, _digest(folder)):
            own[folder] = marker["call"]
    return own


def _read(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return {}


def _step(folder: Path) -> int:
    number = folder.name.partition("-")[2]
    return int(number) if number.isdecimal() else -1


def _digest(folder: Path) -> str:
    return hashlib.sha256(json.dumps(_read(folder / _STATE)).encode()).hexdigest()


def _is_whole(folder: Path, ranks: int) -> bool:
    """Rank 0 writes the state last, and each rank its generators after its optimizer."""
    return bool(_read(folder / _STATE)) and len(list(folder.glob("rng_state*.pth"))) == ranks


@contextlib.contextmanager
def _wrapped(trainer: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Calls `wrapper` with the method and its arguments, in a version that has the method."""
    method = getattr(trainer, name, None)
    if method:
        setattr(trainer, name, functools.partial(wrapper, method))
    try:
        yield
    finally:
        if method:
            setattr(trainer, name, method)


def _marking(trainer: Any, output: Path, number: int) -> contextlib.AbstractContextManager[None]:
    def mark(folder: Path, state: str | None) -> None:
        origin = {"job": _ATTEMPT.parent.name, "attempt": _ATTEMPT.name, "call": number}
        draft = folder / f"{_MARKER}.draft"
        draft.write_text(json.dumps({**origin, "state": state}))
        draft.replace(folder / _MARKER)

    def save(method: Callable[..., Any], *more: Any, **named: Any) -> Any:
        folder = output / f"checkpoint-{trainer.state.global_step}"
        folder.mkdir(parents=True, exist_ok=True)
        # First too, since the save ends by deleting the one before.
        (folder / _STATE).unlink(missing_ok=True)
        mark(folder, None)
        result = method(*more, **named)
        if folder.exists():
            mark(folder, _digest(folder))
        return result

    return _wrapped(trainer, "_save_checkpoint", save)


@contextlib.contextmanager
def _resuming(trainer: Any, step: int) -> Iterator[None]:
    import torch
    from transformers import TrainerCallback

    _allow_numbered_cpus(torch)
    if scaler := getattr(trainer.accelerator, "scaler", None):
        # Under FSDP2 it loads its optimizer by a step, which needs the scale to exist.
        scaler.scale(torch.zeros((), device=trainer.args.device))

    def fetch_unless_over(method: Callable[..., Any], *more: Any, **named: Any) -> Any:
        return ([], None) if step >= trainer.state.max_steps else method(*more, **named)

    class StopIfOver(TrainerCallback):  # type: ignore[misc]
        def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            control.should_training_stop |= step >= state.max_steps

    # Resumed at its end, it would take one more step.
    trainer.add_callback(StopIfOver)
    try:
        with _wrapped(trainer, "get_batch_samples", fetch_unless_over):
            yield
    finally:
        trainer.remove_callback(StopIfOver)


@functools.lru_cache(maxsize=1)  # PyTorch takes a priority only once.
def _allow_numbered_cpus(torch: Any) -> None:
    """On several CPU ranks it loads its optimizer to "cpu:0", which torch.load does not know."""
    torch.serialization.register_package(
        1008, lambda _: None, lambda storage, place: storage if place.startswith("cpu:") else None
    )
