"""A step as a transaction: all of the update or none, by the built-in trainer's rules."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ballast.train import _precision, _random
from ballast.train._errors import DivergedError
from ballast.train._loop import Loop
from ballast.train._passes import Passes, Result
from ballast.train._policy.replay import MOST_DIVERGED_IN_A_ROW, RECENT_LOSSES, Replays, clip_factor
from ballast.train._policy.scaler import Scaler
from ballast.train._settings import LossScale, Recovery
from ballast.train._work import Work

_MOST_ROWS_NAMED = 20


@dataclass(frozen=True)
class Step:
    """One applied update, the same on every rank."""

    # From 1.
    number: int
    # The mean over the whole batch's targets.
    loss: float
    # Unscaled, before clipping.
    grad_norm: float
    learning_rate: float
    # The one that succeeded; 1 outside fp16.
    loss_scale: float
    # How often this batch has not been finite.
    overflows: int
    # It was redone in a wider type than fp16.
    widened: bool


class Stepper:
    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        schedule: Any,
        names: Mapping[torch.Tensor, str],
        loop: Loop,
        dtype: torch.dtype,
        rules: tuple[LossScale, Recovery],
    ) -> None:
        """Changes nothing before the first step, as the script may do its own."""
        self._model = model
        self._optimizer = optimizer
        self._schedule = schedule
        self._loop = loop
        self._dtype = dtype
        self._scaling, self._recovery = rules
        self.device = _compute_device(model)
        self._passes = Passes(model, names, loop, self.device)
        self._wide = torch.float32
        self.has_stepped = False
        self._diverged_in_a_row = 0

    def starting_scaler(self, saved: Scaler | None) -> Scaler:
        if self._dtype != torch.float16:
            return Scaler()
        if saved is None:
            return Scaler(float(self._scaling.initial))
        return saved if saved.scale >= self._scaling.minimum else Scaler(self._scaling.minimum)

    def step(
        self, work: Work, recut: Callable[[str], Work], max_grad_norm: float | None
    ) -> Step | None:
        """`recut` gives the same batch for a run in that wider precision."""
        self._prepare()
        totals = self._loop.totals
        rewind = self._mark()
        replays, result = self._settle(work, recut, rewind)
        scaler = replays.scaler_after()
        for kind, message in replays.events():
            self._loop.reporter.event(kind, totals.step + 1, message)
        if replays.outcome != "update":
            rewind(random_too=False)
            self._passes.clear()
            if replays.outcome == "diverged":
                self._handle_divergence(replays, result)
            totals.scaler = scaler
            self._loop.record(None, called=result.called, overflows=replays.overflows)
            return None
        step = self._update(replays, max_grad_norm)
        totals.scaler = scaler
        totals.widened_steps += replays.widened
        totals.recent_losses = [*totals.recent_losses, step.loss][-RECENT_LOSSES:]
        self._loop.record(
            step.loss,
            called=result.called,
            grad_norm=step.grad_norm,
            learning_rate=step.learning_rate,
            loss_scale=step.loss_scale,
            overflows=step.overflows,
            targets=work.targets,
        )
        return step

    def _prepare(self) -> None:
        _precision.reshard(self._model)
        # Anew for each step, as a script may unfreeze weights as it goes.
        groups = self._optimizer.param_groups
        weights = [w for group in groups for w in group["params"] if w.requires_grad]
        if not self.has_stepped or any(w.dtype in _precision.HALVES for w in weights):
            _precision.check_policies(self._model, self._dtype)
            _precision.make_masters(self._model, self._dtype)
            for weight in weights:
                if weight.dtype in _precision.HALVES:  # It lies outside the model.
                    weight.data = weight.data.float()
            self._passes.synchronize()
            if self._dtype == torch.float16:
                self._wide = _precision.wide_type(self.device, self._loop.ranks)
        self._passes.train(weights)
        self.has_stepped = True

    def _mark(self) -> Callable[..., None]:
        """Returns a function that undoes what passes change: dropout's draws, and running means."""
        random = _random.capture(self.device)
        buffers = [
            (module, name, buffer.clone())
            for module in self._model.modules()
            for name, buffer in module._buffers.items()
            if buffer is not None and name not in module._non_persistent_buffers_set
        ]

        def rewind(*, random_too: bool = True) -> None:
            if random_too:
                _random.reinstate(random, self.device)
            for module, name, old in buffers:
                getattr(module, name).detach().copy_(old)

        return rewind

    def _settle(
        self, work: Work, recut: Callable[[str], Work], rewind: Callable[[], None]
    ) -> tuple[Replays, Result]:
        names, rules = _precision.NAMES, (self._scaling, self._recovery)
        replays = Replays(names[self._dtype], names[self._wide], rules, self._loop.totals)
        if self._passes.needs_warm_up:
            self._passes.needs_warm_up = False
            self._passes.run(work, self._dtype, replays.scale)
            rewind()
        while True:
            if replays.widened:
                result = self._run_wide(recut(replays.precision), replays)
            else:
                result = self._passes.run(work, self._dtype, replays.scale)
            replays.take(result.verdict)
            if replays.outcome != "run":
                return replays, result
            rewind()

    def _run_wide(self, work: Work, replays: Replays) -> Result:
        """Only such a run shows which output was too large for fp16."""
        with _precision.widened(self._model, self._wide), _precision.watching(self._model) as peaks:
            result = self._passes.run(work, self._wide, 1.0)
        if (first := replays.first).bad_forward:
            most = torch.finfo(torch.float16).max
            beyond = ((n, name) for n, (name, peak) in enumerate(peaks) if not float(peak) <= most)
            found = self._loop.ranks.gather(next(beyond, (len(peaks), "")))
            first.where = min((each for each in found if each[1]), default=(0, first.where))[1]
        return result

    def _handle_divergence(self, replays: Replays, result: Result) -> None:
        step = self._loop.totals.step + 1
        story = f"Step {step} diverged: {replays.divergence()}."
        mine = [rows for rows, loss in result.losses if not loss < replays.spike_limit()]
        suspects = sorted(
            row for each in self._loop.ranks.gather(mine) for some in each for row in some
        )
        if suspects:
            more = " and more" if len(suspects) > _MOST_ROWS_NAMED else ""
            story += f" Look at the data set's indices {suspects[:_MOST_ROWS_NAMED]}{more}."
        if self._recovery.on_divergence != "skip":
            raise DivergedError(story)
        self._diverged_in_a_row += 1
        if self._diverged_in_a_row == MOST_DIVERGED_IN_A_ROW:
            raise DivergedError(
                f"{story} That makes {self._diverged_in_a_row} batches in a row, "
                "so skipping does not help."
            )
        story += " The batch was dropped, as recovery.on_divergence is skip."
        self._loop.reporter.event("BATCH_SKIPPED", step, story)

    def _update(self, replays: Replays, max_grad_norm: float | None) -> Step:
        self._loop.reporter.phase("UPDATING")
        norm = replays.last.grad_norm
        clip = clip_factor(norm, max_grad_norm)
        self._passes.unscale(clip / replays.scale)
        rate = float(self._optimizer.param_groups[0].get("lr") or 0)
        self._optimizer.step()
        self._passes.clear()
        if self._schedule is not None:
            self._schedule.step()
        self._diverged_in_a_row = 0
        number = self._loop.totals.step + 1
        return Step(
            number,
            replays.last.loss,
            norm,
            rate,
            replays.scale,
            replays.overflows,
            replays.widened,
        )


def _compute_device(model: torch.nn.Module) -> torch.device:
    weight = next(model.parameters(), None)
    if isinstance(weight, DTensor) and weight.device_mesh.device_type == "cuda":
        # FSDP2 may keep the shards on the CPU.
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu") if weight is None else weight.device
