"""A step as a transaction: all of the update or none, by the built-in trainer's rules."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ballast.train import _precision, _random
from ballast.train._errors import DivergedError
from ballast.train._loop import Loop
from ballast.train._passes import Passes, Verdict
from ballast.train._scaler import Scaler
from ballast.train._settings import LossScale, Recovery
from ballast.train._work import Work

_RECENT_LOSSES = 25
_FEWEST_LOSSES = 5
_MOST_DIVERGED_IN_A_ROW = 10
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


@dataclass
class _Replays:
    verdict: Verdict
    scale: float
    overflows: int = 0
    # The first thing that overflowed, and whether it was in a forward pass.
    where: str = ""
    bad_forward: bool = False
    widened: bool = False
    skipped: bool = False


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
        # What the last widened step was redone in.
        self._wide = torch.float32
        self.has_stepped = False
        self._diverged_in_a_row = 0

    def starting_scaler(self, saved: Scaler | None) -> Scaler:
        if self._dtype != torch.float16:
            return Scaler()
        if saved is None:
            return Scaler(float(self._scaling.initial))
        return saved if saved.scale >= self._scaling.minimum else Scaler(self._scaling.minimum)

    def step(self, work: Work, max_grad_norm: float | None) -> Step | None:
        self._prepare()
        totals = self._loop.totals
        rewind = self._mark()
        replays = self._replay_until_settled(work, rewind)
        scaler = self._scaler_after(replays)
        self._describe(replays, scaler)
        step = None
        if replays.skipped or (divergence := self._divergence(replays)):
            rewind(random_too=False)
            self._passes.clear()
            if not replays.skipped:
                self._handle(divergence, replays.verdict, work.rows)
            totals.scaler = scaler
            self._loop.record(None, called=replays.verdict.called, overflows=replays.overflows)
        else:
            step = self._update(replays, max_grad_norm)
            totals.scaler = scaler
            totals.widened_steps += replays.widened
            totals.recent_losses = [*totals.recent_losses, step.loss][-_RECENT_LOSSES:]
            self._loop.record(
                step.loss,
                called=replays.verdict.called,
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

    def _replay_until_settled(self, work: Work, rewind: Callable[[], None]) -> _Replays:
        scale = self._loop.totals.scaler.scale
        if self._passes.needs_warm_up:
            self._passes.needs_warm_up = False
            self._passes.run(work, self._dtype, scale)
            rewind()
        replays = _Replays(self._passes.run(work, self._dtype, scale), scale)
        while not replays.verdict.finite and self._dtype == torch.float16:
            bad_forward = not math.isfinite(replays.verdict.loss)
            if not replays.overflows:
                replays.bad_forward = bad_forward
                replays.where = "the loss" if bad_forward else self._passes.first_bad_gradient()
            replays.overflows += 1
            if bad_forward or replays.scale <= self._scaling.minimum:
                rewind()
                self._widen(work, replays)
                break
            if self._scaling.on_overflow == "skip":
                replays.skipped = True
                break
            rewind()
            replays.scale = max(replays.scale / 2, self._scaling.minimum)
            replays.verdict = self._passes.run(work, self._dtype, replays.scale)
        return replays

    def _widen(self, work: Work, replays: _Replays) -> None:
        wide = self._wide = _precision.wide_type(self.device, self._loop.ranks)
        replays.widened, replays.scale = True, 1.0
        with _precision.widened(self._model, wide), _precision.watching(self._model) as peaks:
            replays.verdict = self._passes.run(work, wide, 1.0)
        if replays.bad_forward:
            most = torch.finfo(torch.float16).max
            beyond = ((n, name) for n, (name, peak) in enumerate(peaks) if not float(peak) <= most)
            found = self._loop.ranks.gather(next(beyond, (len(peaks), "")))
            replays.where = min((each for each in found if each[1]), default=(0, replays.where))[1]

    def _scaler_after(self, replays: _Replays) -> Scaler:
        totals = self._loop.totals
        # An overflow in the forward pass says nothing about the scale.
        if self._dtype != torch.float16 or replays.bad_forward:
            return totals.scaler
        # The initial scale is only a guess, so step 1 adopts the one that worked.
        if totals.step == 0 and replays.overflows and not replays.widened and not replays.skipped:
            return Scaler(replays.scale)
        return totals.scaler.after(self._scaling, overflowed=replays.overflows > 0)

    def _describe(self, replays: _Replays, after: Scaler) -> None:
        if not replays.overflows:
            return
        totals, event = self._loop.totals, self._loop.reporter.event
        step, scale = totals.step + 1, totals.scaler.scale
        story = f"Step {step} overflowed fp16 at scale {scale:.15g}, first in {replays.where}."
        if not replays.widened and not replays.skipped:
            count = f"{replays.overflows} replay{'s' if replays.overflows > 1 else ''}"
            story += f" The batch fit at {replays.scale:.15g} after {count}."
        event("OVERFLOWED", step, f"{story} The lasting scale is {after.scale:.15g}.")
        if replays.skipped:
            story = f"A batch was dropped before step {step}, as loss_scale.on_overflow is skip"
            event("BATCH_SKIPPED", step, f"{story} ({totals.skipped_steps + 1} so far).")
        elif replays.widened and replays.verdict.finite:
            wide = _precision.NAMES[self._wide]
            event(
                "STEP_WIDENED",
                step,
                f"No scale could help step {step}, so it was redone in {wide}.",
            )

    def _spike_limit(self) -> float:
        losses, factor = sorted(self._loop.totals.recent_losses), self._recovery.spike_factor
        if factor is None or len(losses) < _FEWEST_LOSSES or losses[len(losses) // 2] <= 0:
            return math.inf
        return factor * losses[len(losses) // 2]

    def _divergence(self, replays: _Replays) -> str:
        loss = replays.verdict.loss
        if not replays.verdict.finite:
            where = self._passes.first_bad_gradient() if math.isfinite(loss) else "the loss"
            dtype = self._wide if replays.widened else self._dtype
            return f"{where} is not finite in {_precision.NAMES[dtype]}"
        if loss >= self._spike_limit():
            factor = self._recovery.spike_factor
            return f"its loss of {loss:.4g} is at least {factor:g} times the recent median"
        return ""

    def _handle(self, divergence: str, verdict: Verdict, rows: Sequence[Sequence[int]]) -> None:
        step = self._loop.totals.step + 1
        story = f"Step {step} diverged: {divergence}."
        limit = self._spike_limit()
        mine = [some for some, loss in zip(rows, verdict.losses, strict=True) if not loss < limit]
        suspects = sorted(
            row for each in self._loop.ranks.gather(mine) for some in each for row in some
        )
        if suspects:
            more = " and more" if len(suspects) > _MOST_ROWS_NAMED else ""
            story += f" Look at the data set's indices {suspects[:_MOST_ROWS_NAMED]}{more}."
        if self._recovery.on_divergence != "skip":
            raise DivergedError(story)
        self._diverged_in_a_row += 1
        if self._diverged_in_a_row == _MOST_DIVERGED_IN_A_ROW:
            raise DivergedError(
                f"{story} That makes {self._diverged_in_a_row} batches in a row, "
                "so skipping does not help."
            )
        story += " The batch was dropped, as recovery.on_divergence is skip."
        self._loop.reporter.event("BATCH_SKIPPED", step, story)

    def _update(self, replays: _Replays, max_grad_norm: float | None) -> Step:
        self._loop.reporter.phase("UPDATING")
        norm = replays.verdict.grad_norm
        clip = min(1.0, max_grad_norm / (norm + 1e-6)) if max_grad_norm else 1.0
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
            replays.verdict.loss,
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
