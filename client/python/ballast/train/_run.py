"""The face that a script sees."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.data import DataLoader, IterableDataset

from ballast.train import _precision, _random
from ballast.train._batches import Batch, BatchSource, Follower, halved
from ballast.train._checkpoint import Objects, Stateful
from ballast.train._errors import SetupError, no_targets
from ballast.train._host import Host
from ballast.train._loop import Loop, Subject
from ballast.train._policy.batch_order import Order, ceil_div, mix
from ballast.train._policy.replay import wide_micro_batch
from ballast.train._ranks import world
from ballast.train._settings import LossScale, Recovery, Training
from ballast.train._sources import DcpFolder, State
from ballast.train._stepper import Step, Stepper
from ballast.train._work import LossFunction, TargetCounter, Work, weigh

_T = TypeVar("_T")
# In batches: what stands for an epoch of a loader that has no length.
_LONGEST_EPOCH = 1000


class Run:
    """One training run, under Ballast or on a local folder. Every rank makes the same calls.

        run = Run(epochs=3, batch_size=64, precision="fp16")
        ...
        run.restore(model, optimizer, schedule)
        for batch in run.batches(dataset):
            run.step(batch, lambda inputs: model(**inputs).loss)

    The loop saves when it is time, and raises Stopped when the job must make way.
    """

    def __init__(
        self,
        *,
        steps: int | None = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        micro_batch_size: int | None = None,
        precision: Literal["fp32", "bf16", "fp16"] = "fp32",
        seed: int | None = None,
        folder: str | os.PathLike[str] = "checkpoints",
        checkpoint: Mapping[str, Any] | None = None,
        loss_scale: Mapping[str, Any] | None = None,
        recovery: Mapping[str, Any] | None = None,
    ) -> None:
        """A job's `training` overrides the first six. The last four hold only outside Ballast."""
        self._host = host = Host(Path(folder), checkpoint)
        #: What the job file sets under `training`; empty outside Ballast.
        self.training: Mapping[str, Any] = host.start.get("training", {})
        own: dict[str, Any] = {"batch_size": batch_size, "micro_batch_size": micro_batch_size}
        own |= {"precision": precision, "seed": seed}
        if not self.training.keys() & {"steps", "epochs"}:
            own |= {"steps": steps, "epochs": epochs}
        with host.guard():
            self._settings = settings = Training.of_job({**own, **self.training})
            self._rules = (LossScale.of_script(loss_scale), Recovery.of_script(recovery))
            if host.link:
                self._rules = (
                    LossScale.of_job(host.start.get("loss_scale", {})),
                    Recovery.of_job(host.start.get("recovery", {})),
                )
        self.rank, ranks = world()
        self.device: torch.device = host.device
        #: The type of `precision`.
        self.dtype: torch.dtype = _precision.TYPES[settings.precision]
        #: For the script's own files. It lasts across restarts.
        self.folder: Path = host.folder
        #: Rows in an update, over all ranks.
        self.batch_size: int = settings.batch_size or ranks * (settings.micro_batch_size or 8)
        share = ceil_div(self.batch_size, ranks)
        #: The most rows in one pass of one rank. It shrinks after running out of memory.
        self.micro_batch_size: int = host.cap(min(settings.micro_batch_size or share, share))
        self._follows_micro_batch = micro_batch_size is not None

        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        if settings.seed is not None:
            _random.seed_all(settings.seed)
        if settings.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
        self._restored = False
        self._data: dict[str, Any] | None = None
        self._follower: Follower | None = None
        self._batch_is_open = False
        self._batches_per_epoch = _LONGEST_EPOCH
        self._without_targets = 0
        self._learning_rate: Any = 0.0

    @property
    def steps_done(self) -> int:
        """Updates applied so far, those before a restart too."""
        return self._loop.totals.step if self._restored else 0

    def planned_steps(self, dataset: Sized) -> int:
        """How many steps `batches(dataset)` makes in the whole run, to size a schedule by."""
        per_epoch = ceil_div(len(dataset), self.batch_size)
        return self._settings.steps or (self._settings.epochs or 0) * per_epoch

    def restore(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        schedule: Stateful | None = None,
        *,
        scaler: torch.amp.GradScaler | None = None,
        extra: Mapping[str, Stateful] | None = None,
    ) -> None:
        """Names what checkpoints hold, and loads the newest if there is one.

        `scaler` is for a script that does its own steps. `extra` takes any other modules,
        optimizers, or objects with a state_dict.
        """
        with self._host.guard():
            if self._restored:
                raise SetupError("Call restore() once.")
            things = {
                "model": model,
                "optimizer": optimizer,
                "schedule": schedule,
                "scaler": scaler,
            }
            for name in extra or {}:
                if name in things or not name.isidentifier() or name == "shared":
                    raise SetupError(f"{name!r} cannot name an extra. Choose another plain word.")
            things = {k: v for k, v in {**things, **(extra or {})}.items() if v is not None}
            self._model, self._scaler = model, scaler
            subject = Subject("run", model.named_parameters, self._write, self._capture)
            self._loop = loop = Loop(self._host, subject)
            self._objects = Objects(things, loop.ranks)
            self._stepper = Stepper(
                model, optimizer, schedule, self._objects.names, loop, self.dtype, self._rules
            )
            self._own: dict[str, Any] = {}
            if loop.source and loop.saved:
                self._own = self._objects.load(loop.source, loop.saved.ranks)
            if scaler is not None:
                # Only a scaled loss creates the scale, and a rank with no rows has no loss.
                scaler.scale(torch.zeros((), device=self._stepper.device))
                loop.adopt(scaler)
            else:
                same = loop.saved and loop.saved.notes["scaling"] == self._scaling()
                loop.totals.scaler = self._stepper.starting_scaler(
                    loop.totals.scaler if same else None
                )
            optimizer.register_step_pre_hook(self._note_learning_rate)
            for thing in things.values():
                if isinstance(thing, torch.optim.Optimizer):
                    thing.register_step_pre_hook(lambda *_: loop.before_update())
            self._restored = True

    def batches(
        self,
        dataset: Sized,
        *,
        shuffle: bool = True,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        **options: Any,
    ) -> Iterator[Batch]:
        """The run's remaining batches, from a data set that has indices.

        Each row comes once in each epoch, in an order that no restart, rank count or micro-batch
        changes. `options` go to the DataLoader: num_workers, pin_memory and so on.
        """
        with self._host.guard():
            if isinstance(dataset, DataLoader | IterableDataset) or not isinstance(dataset, Sized):
                raise SetupError(
                    "batches() takes a data set with indices. Give a loader to follow()."
                )
            if not len(dataset):
                raise SetupError("The data set is empty.")
            settings = self._settings
            order = Order(len(dataset), self.batch_size, settings.seed or 0, shuffle)
            data = {"rows": order.rows, "seed": order.seed, "shuffle": shuffle}
            saved = self._loop.saved if self._restored else None
            if saved and "order" not in saved.notes["data"]:
                order = replace(order, version=1)
            else:
                data["order"] = order.version
            self._claim_data(data)
        loop, totals = self._loop, self._loop.totals
        self._batches_per_epoch = ceil_div(order.rows, self.batch_size)
        left = order.batches_left(settings.epochs or 0, totals.rows_seen)
        self._seed_rank()
        loop.begin(
            batch_size=self.batch_size,
            micro_batch_size=self.micro_batch_size,
            total_steps=settings.steps or totals.step + left,
        )
        count = loop.ranks.count
        source = BatchSource(dataset, order, self.rank, count, self.micro_batch_size, collate_fn)
        batches = source.batches(totals.rows_seen, settings.epochs, options)
        return self._iterate(batches, lambda batch: batch.size)

    def follow(self, loader: Iterable[_T]) -> Iterator[_T]:
        """The run's remaining items of the script's own loader, through all its epochs.

        On a resume it reads its way back to where it was, unless the loader has a state_dict.
        """
        with self._host.guard():
            self._claim_data({"loader": True})
            loop, settings = self._loop, self._settings
            if (
                hasattr(loader, "state_dict")
                and loop.saved
                and loop.saved.ranks != loop.ranks.count
            ):
                raise SetupError(f"The loader's state is for {loop.saved.ranks} ranks.")
        self._follower = follower = Follower(loader, loop.ranks.count, self._stepper.device)
        saved = self._own.get("loader")
        left = follower.items_left(saved, settings.epochs or 0)
        self._batches_per_epoch = follower.items_left(None, 1) or _LONGEST_EPOCH
        per_step = ceil_div(settings.batch_size or 1, follower.rows_per_item)
        total = None if left is None else loop.totals.step + ceil_div(left, per_step)
        loop.begin(
            batch_size=settings.batch_size,
            micro_batch_size=self.micro_batch_size if self._follows_micro_batch else None,
            total_steps=settings.steps or total,
        )
        items = follower.follow(saved, settings.epochs, self._seed_rank)
        return self._iterate(items, lambda _: follower.rows_per_item)

    def step(
        self,
        batch: Any,
        loss: LossFunction,
        *,
        targets: TargetCounter | None = None,
        max_grad_norm: float | None = None,
    ) -> Step | None:
        """One whole update: passes, loss scaling, clipping, the optimizer and the schedule.

        `loss` gives the mean loss of a micro-batch, and is called again after an overflow.
        `targets` counts what that mean is over, if not rows. Returns None for a skipped batch.
        """
        with self._host.guard():
            self._close_batch("step")
            if self._scaler is not None:
                raise SetupError("step() scales the loss itself. Give restore() no scaler.")
            if self._follower and self._follows_micro_batch:
                raise SetupError(
                    "step() makes an update of each item of follow(), so a smaller micro-batch "
                    "would change the batch. Use batches(), or give Run no micro_batch_size."
                )
            if work := weigh(batch, loss, targets, self._loop.ranks):
                self._without_targets = 0

                def recut(wide: str) -> Work:
                    smaller = self._recut(batch, wide_micro_batch(self.micro_batch_size, wide))
                    return (smaller and weigh(smaller, loss, targets, self._loop.ranks)) or work

                return self._stepper.step(work, recut, max_grad_norm)
            self._without_targets += 1
            # Twice as many hold a whole epoch, wherever they began.
            if self._without_targets >= self._batches_per_epoch * (2 if self.steps_done else 1):
                raise no_targets(self._without_targets)
            self._skip(f"A batch before step {self.steps_done + 1} has no targets.")
            return None

    def report(
        self,
        loss: float | torch.Tensor,
        *,
        grad_norm: float | torch.Tensor = 0.0,
        targets: int = 0,
    ) -> None:
        """In place of `step`: the script has done an update of its own, `scaler.update()` too.

        `loss` is this rank's. `targets` counts those of the whole batch, over all ranks.
        """
        self._close_batch("report")
        if self._scaler is None and not self._stepper.has_stepped:
            self._loop.adopt(None)
        self._loop.record_scaled(
            self._scaler,
            loss,
            grad_norm=grad_norm,
            learning_rate=self._learning_rate,
            targets=targets,
        )

    def log(self, /, **values: float | torch.Tensor) -> None:
        """Adds rank 0's values to the row of the step that was just made, or is being made."""
        self._require_restored("log")
        self._loop.log(values, for_next=self._batch_is_open)

    def evaluate(self, loss: Callable[[], float | torch.Tensor]) -> float:
        """Calls `loss` in eval mode, and returns its mean over the ranks: the validation loss.

        It draws nothing from the run's random generators.
        """
        with self._host.guard():
            self._require_restored("evaluate")
            model, loop, device = self._model, self._loop, self._stepper.device
            modes = {module: module.training for module in model.modules()}
            random = _random.capture(device)
            loop.reporter.phase("EVALUATING")
            alive = model.register_forward_hook(lambda *_: loop.reporter.phase("EVALUATING"))
            model.eval()
            with torch.no_grad():
                with _precision.autocast(device, self.dtype):
                    mean = loop.ranks.sum(float(loss()))[0] / loop.ranks.count
                if self.dtype == torch.float16 and not abs(mean) < float("inf"):
                    wide = _precision.wide_type(device, loop.ranks)
                    with _precision.widened(model, wide), _precision.autocast(device, wide):
                        mean = loop.ranks.sum(float(loss()))[0] / loop.ranks.count
            _precision.reshard(model)
            alive.remove()
            for module, training in modes.items():
                module.training = training
            _random.reinstate(random, device)
            loop.reporter.phase("FORWARD")
            loop.validated(mean)
            loop.restart_clock()
            return mean

    def finish(self) -> None:
        """Saves the last step. The loop does this when it ends; call it after a `break`."""
        self._require_restored("finish")
        self._require_sound()
        with self._host.guard():
            if self._without_targets and not self.steps_done:
                raise no_targets(self._without_targets)
        self._loop.finish()

    def _iterate(
        self, batches: Generator[_T, None, None], size_of: Callable[[_T], int]
    ) -> Iterator[_T]:
        loop, totals, steps = self._loop, self._loop.totals, self._settings.steps
        diverged = [int(place) for place in self._host.start.get("batches_to_skip", ())]
        try:
            for batch in batches if steps is None or totals.step < steps else ():
                self._host.batch_place = before = totals.rows_seen
                totals.rows_seen += size_of(batch)
                if any(before <= place < totals.rows_seen for place in diverged):
                    self._skip(
                        f"The batch that diverged was left out before step {totals.step + 1}."
                    )
                    continue
                self._batch_is_open = True
                yield batch
                self._require_sound()
                if loop.finished or (steps is not None and totals.step >= steps):
                    break
                # Until the script has stepped, its gradients are state that no checkpoint holds.
                if not self._batch_is_open:
                    loop.between()
        finally:
            self._batch_is_open = False
            # Ends the loader's workers.
            batches.close()
        self.finish()

    def _recut(self, batch: Any, size: int) -> Batch | None:
        """None where that could change the update."""
        if not isinstance(batch, Batch) or size == self.micro_batch_size:
            return None
        normalises = any(isinstance(module, _BatchNorm) for module in self._model.modules())
        smaller = None if normalises else halved(batch, size)
        return None if self._loop.ranks.sum(smaller is None)[0] else smaller

    def _skip(self, story: str) -> None:
        self._loop.reporter.event("BATCH_SKIPPED", self.steps_done + 1, story)
        self._loop.record(None)

    def _claim_data(self, data: dict[str, Any]) -> None:
        self._require_restored("batches() or follow")
        if self._data is not None:
            raise SetupError("A run has one loop, which goes through all its epochs.")
        self._data = data
        saved, source = self._loop.saved, self._loop.source
        if saved and source and saved.notes["data"] != data:
            raise SetupError(
                f"The data is {data} in the script, and was {saved.notes['data']} in "
                f"{source.name}, so the position in it would be wrong."
            )

    def _seed_rank(self) -> None:
        saved, seed = self._loop.saved, self._settings.seed
        if saved and self.rank < saved.ranks:
            _random.reinstate(self._own["random"], self._stepper.device)
        elif saved or seed is not None:
            # The ranks have made the same weights, and must now draw different dropout.
            _random.seed_all(mix(seed or 0, self.rank, self.steps_done))

    def _close_batch(self, call: str) -> None:
        if not self._batch_is_open:
            raise SetupError(f"Call {call}() at most once for each batch of batches() or follow().")
        self._batch_is_open = False

    def _require_restored(self, call: str) -> None:
        if not self._restored:
            raise SetupError(f"Call restore() before {call}().")

    def _require_sound(self) -> None:
        if self._host.failed:
            raise RuntimeError("The run has failed, and the script has caught the exception.")

    def _scaling(self) -> list[Any]:
        """A change to either starts the scaler afresh."""
        return [self._settings.precision, self._rules[0].initial]

    def _note_learning_rate(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        rate = optimizer.param_groups[0].get("lr") or 0.0
        self._learning_rate = rate.clone() if isinstance(rate, torch.Tensor) else rate

    def _write(self, folder: Path) -> dict[str, Any]:
        state, notes = self._capture()
        DcpFolder(folder, self._loop.ranks).save(state)
        return notes

    def _capture(self) -> tuple[State, dict[str, Any]]:
        own = {"random": _random.capture(self._stepper.device)}
        if self._follower:
            own["loader"] = self._follower.state()
        return self._objects.state(own), {"data": self._data, "scaling": self._scaling()}
