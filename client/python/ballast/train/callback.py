"""Metrics, committed checkpoints, resume and preemption for transformers' Trainer."""

import functools
import re
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback

from ballast.train._errors import SetupError, no_targets
from ballast.train._host import Host
from ballast.train._loop import Loop, Subject
from ballast.train._reporter import Number
from ballast.train._sources import DcpFolder, State
from ballast.train._state import Header
from ballast.train._trainer_snapshot import TrainerSnapshot

__all__ = ["BallastCallback"]

_APPLIED = {"steps", "epochs", "batch_size", "micro_batch_size"}
# What a step's row has already, and timings.
_NOT_LOGGED = re.compile(r"(eval_)?loss|grad_norm|learning_rate|epoch|.*_(runtime|per_second)")

# On several CPU ranks the Trainer loads its optimizer to "cpu:0", which torch.load does not know.
torch.serialization.register_package(
    1007, lambda _: None, lambda storage, place: storage if place.startswith("cpu:") else None
)


class BallastCallback(TrainerCallback):  # type: ignore[misc]
    """Add it with `BallastCallback.attach(trainer)`, before `trainer.train()`.

    A callback alone can neither choose the checkpoint to resume from nor see each step's loss,
    so it also wraps some of that trainer's methods.
    """

    @classmethod
    def attach(
        cls, trainer: Trainer, *, checkpoint: Mapping[str, Any] | None = None
    ) -> "BallastCallback":
        """Outside Ballast, checkpoints follow `checkpoint` and go to `OUTPUT_DIR/ballast`."""
        callback = cls(trainer, checkpoint)
        trainer.add_callback(callback)
        return callback

    def __init__(self, trainer: Trainer, checkpoint: Mapping[str, Any] | None = None) -> None:
        self._trainer = trainer
        self._host = Host(Path(trainer.args.output_dir) / "ballast", checkpoint)
        with self._host.guard():
            subject = Subject(
                "trainer", lambda: trainer.model.named_parameters(), self._write, self._capture
            )
            self._loop = Loop(self._host, subject)
            self._batch_size, self._micro_batch_size = self._shape_batches()
        self._trained = False
        self._over = False
        self._mid_epoch = False
        self._losses: list[torch.Tensor] = []
        self._grad_norm: Number = 0.0
        self._learning_rate: Number = 0.0
        self._targets: Any = None
        self._without_targets = 0
        self._snapshot = TrainerSnapshot(trainer, self._loop.ranks)
        _wrap(trainer, "train", self._train)
        _wrap(trainer, "create_scheduler", self._create_scheduler)
        _wrap(trainer, "get_batch_samples", self._get_batch_samples)
        _wrap(trainer, "training_step", self._training_step)
        _wrap(trainer.accelerator, "clip_grad_norm_", self._clip_grad_norm)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        loop = self._loop
        loop.adopt(self._trainer.accelerator.scaler)
        # Resumed at its end, the Trainer would take one more step, or forget an early stop.
        self._over = state.global_step >= state.max_steps or bool(
            loop.saved and loop.saved.notes["ended_with_max_steps"] == state.max_steps
        )
        loop.begin(
            batch_size=self._batch_size,
            micro_batch_size=self._micro_batch_size,
            total_steps=state.max_steps - loop.totals.skipped_steps,
        )
        if ignored := sorted(self._host.start.get("training", {}).keys() - _APPLIED):
            story = f"The Trainer's own arguments hold, not training.{', '.join(ignored)}."
            loop.reporter.event("WARNING", loop.totals.step, story)

    # The Trainer restores the random generators before it begins an epoch, but within an epoch
    # only after it has fetched a batch. So those are the places to save them.
    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_training_stop |= self._over
        self._mid_epoch = False
        self._loop.between()

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._mid_epoch:
            self._loop.between()
        self._mid_epoch = True

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._loop.before_update()
        rate = self._trainer.optimizer.param_groups[0].get("lr") or 0.0
        self._learning_rate = rate.clone() if isinstance(rate, torch.Tensor) else rate

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        losses, self._losses = self._losses, []
        whole = args.average_tokens_across_devices or self._loop.ranks.count == 1
        targets = self._targets if whole and self._targets is not None else 0
        targets = int(torch.as_tensor(targets).flatten()[0])
        counted = whole and self._targets is not None
        self._without_targets = self._without_targets + 1 if counted and not targets else 0
        # A whole epoch, or all of a shorter run. A stream has sys.maxsize epochs.
        streams = state.num_train_epochs > state.max_steps
        epoch = state.max_steps / max(1, state.num_train_epochs)
        if self._without_targets >= (min(state.max_steps, 1000) if streams else epoch):
            raise no_targets(self._without_targets)
        self._loop.totals.rows_seen += self._batch_size
        self._loop.record_scaled(
            self._trainer.accelerator.scaler,
            sum(losses[1:], losses[0]),
            grad_norm=self._grad_norm,
            learning_rate=self._learning_rate,
            targets=targets,
        )
        if control.should_evaluate or control.should_save:
            self._loop.reporter.phase("EVALUATING" if control.should_evaluate else "SAVING")

    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._loop.reporter.phase("EVALUATING")

    def on_evaluate(
        self, args: Any, state: Any, control: Any, metrics: Mapping[str, float], **_: Any
    ) -> None:
        if self._trainer.is_in_train:
            if "eval_loss" in metrics:
                self._loop.validated(self._loop.ranks.first(metrics["eval_loss"]))
            self._loop.reporter.phase("SAVING" if control.should_save else "FORWARD")
            self._loop.restart_clock()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._loop.reporter.phase("FORWARD")
        self._loop.restart_clock()

    def on_log(
        self, args: Any, state: Any, control: Any, logs: Mapping[str, float], **_: Any
    ) -> None:
        # The summary comes after the last evaluation, and before load_best_model_at_end.
        if "train_runtime" in logs:
            self.on_train_end(args, state, control)
        elif self._trained:
            numbers = {k: v for k, v in logs.items() if isinstance(v, int | float)}
            if own := {k: v for k, v in numbers.items() if not _NOT_LOGGED.fullmatch(k)}:
                self._loop.log(own, for_next=bool(self._losses))

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._over = True
        self._loop.finish()

    def _train(
        self,
        train: Callable[..., Any],
        resume_from_checkpoint: Any = None,
        *more: Any,
        **named: Any,
    ) -> Any:
        with self._host.guard():
            if self._trained:
                raise SetupError("A job is one run, so call train() once.")
            self._trained = True
            if self._loop.saved:
                resume_from_checkpoint = self._folder_to_resume(self._loop.saved)
            return train(resume_from_checkpoint, *more, **named)

    def _folder_to_resume(self, saved: Header) -> str:
        source, trainer = self._loop.source, self._trainer
        assert source
        if isinstance(source, DcpFolder):
            if scaler := trainer.accelerator.scaler:
                # Under FSDP2 it loads its optimizer by a step, which needs the scale to exist.
                scaler.scale(torch.zeros((), device=trainer.args.device))
            return str(source.folder / saved.notes["folder"])
        # The Trainer takes this for a checkpoint, and what it would read there comes from `source`.
        stub = tempfile.TemporaryDirectory()
        self._snapshot.write_stub(source, Path(stub.name))

        def load() -> None:
            assert self._loop.source  # Not `source`, which this would keep in memory for good.
            self._snapshot.load(self._loop.source, saved.ranks)
            stub.cleanup()

        def instead(work: Callable[[], None]) -> Callable[..., Any]:
            return lambda method, folder, *more, **named: (
                work() if folder == stub.name else method(folder, *more, **named)
            )

        for name in ("_load_from_checkpoint", "_load_scaler"):
            _wrap(trainer, name, instead(lambda: None))
        _wrap(trainer, "_load_optimizer_and_scheduler", instead(load))
        _wrap(trainer, "_load_rng_state", instead(self._snapshot.load_generators))
        return stub.name

    def _create_scheduler(self, create: Callable[..., Any], *more: Any, **named: Any) -> Any:
        schedule = create(*more, **named)
        self._snapshot.note_optimizer()
        return schedule

    def _get_batch_samples(self, get: Callable[..., Any], *more: Any, **named: Any) -> Any:
        samples, self._targets = ([], None) if self._over else get(*more, **named)
        return samples, self._targets

    def _training_step(self, step: Callable[..., Any], *more: Any, **named: Any) -> Any:
        self._loop.reporter.phase("FORWARD")
        loss = step(*more, **named)
        self._losses.append(loss.detach())
        return loss

    def _clip_grad_norm(self, clip: Callable[..., Any], *more: Any, **named: Any) -> Any:
        norm = clip(*more, **named)
        self._grad_norm = 0.0 if norm is None else norm
        return norm

    def _shape_batches(self) -> tuple[int, int | None]:
        """Applies the job's sizes. Returns the batch's, and the micro-batch's if it can shrink."""
        trainer, args, saved = self._trainer, self._trainer.args, self._loop.saved
        job = self._host.start.get("training", {})
        if "steps" in job or "epochs" in job:
            args.max_steps, args.num_train_epochs = job.get("steps", -1), job.get("epochs", 1)
        batch = trainer.get_total_train_batch_size(args)
        if trainer.is_deepspeed_enabled or args.auto_find_batch_size:
            return batch, None
        copies = batch // (args.per_device_train_batch_size * args.gradient_accumulation_steps)
        batch = job.get("batch_size") or (saved.notes["batch_size"] if saved else batch)
        if saved and batch != saved.notes["batch_size"]:
            raise SetupError(
                f"The Trainer finds its place in the data by the step, so the batch must stay "
                f"{saved.notes['batch_size']}."
            )
        if batch % copies:
            raise SetupError(f"The Trainer cannot share a batch of {batch} among {copies} ranks.")
        share = batch // copies
        most = self._host.cap(job.get("micro_batch_size") or args.per_device_train_batch_size)
        micro = next(size for size in range(min(most, share), 0, -1) if share % size == 0)
        args.per_device_train_batch_size, args.gradient_accumulation_steps = micro, share // micro
        args.per_device_eval_batch_size = self._host.cap(args.per_device_eval_batch_size)
        trainer._train_batch_size = args.train_batch_size
        return batch, micro

    def _write(self, folder: Path) -> dict[str, Any]:
        """One of the Trainer's own checkpoints, whole, and unseen by its rules for those."""
        trainer, args, state = self._trainer, self._trainer.args, self._trainer.state
        ours = {
            "output_dir": str(folder),
            "save_only_model": False,
            "save_total_limit": None,
            "push_to_hub": False,
            "save_strategy": type(args.save_strategy).NO,
        }
        theirs = {name: getattr(args, name) for name in ours}
        vars(args).update(ours)
        try:
            trainer._save_checkpoint(trainer.model_wrapped, None)
        finally:
            vars(args).update(theirs)
        return {"folder": f"checkpoint-{state.global_step}", **self._notes()}

    def _capture(self) -> tuple[State, dict[str, Any]]:
        return self._snapshot.capture(), self._notes()

    def _notes(self) -> dict[str, Any]:
        ended = self._trainer.state.max_steps if self._over else None
        return {"batch_size": self._batch_size, "ended_with_max_steps": ended}


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    method = getattr(owner, name)
    setattr(owner, name, functools.update_wrapper(functools.partial(wrapper, method), method))
