"""One try at a batch: every forward and backward pass, and the gradients' sum over the ranks."""

import contextlib
import copy
import math
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from ballast.train import _precision
from ballast.train._errors import SetupError
from ballast.train._loop import Loop
from ballast.train._policy.replay import Verdict
from ballast.train._precision import local
from ballast.train._work import Work

_BUCKET_ELEMENTS = 2**23


@dataclass(frozen=True)
class Result:
    verdict: Verdict
    # Some rank wants all to save. Asked here, it costs no collective of its own.
    called: bool
    # This rank's micro-batches: each one's indices in the data set, and its loss or 0.
    losses: list[tuple[Sequence[int], float]]


class Passes:
    """Runs a plain module, DDP or FSDP2, with every rank a data-parallel one."""

    def __init__(
        self,
        model: torch.nn.Module,
        names: Mapping[torch.Tensor, str],
        loop: Loop,
        device: torch.device,
    ) -> None:
        """Takes the model as the script built it, and changes nothing."""
        self._model = model
        self._names = names
        self._ranks = ranks = loop.ranks
        self._device = device
        self._enter = loop.reporter.phase
        self._wants_save = loop.wants_save
        ddps = (module for module in model.modules() if isinstance(module, DistributedDataParallel))
        self._ddp = next(ddps, None)
        built = [w for w in self._ddp.parameters() if w.requires_grad] if self._ddp else []
        # DDP's buckets keep the type that the weights had, so it cannot reduce their masters'.
        self._in_ddp = set() if any(w.dtype in _precision.HALVES for w in built) else set(built)
        # DDP sorts its buckets anew after one pass, and a sum of three depends on the order.
        self.needs_warm_up = bool(self._in_ddp) and ranks.count > 2
        self._weights: list[torch.Tensor] = []

    def synchronize(self) -> None:
        """Gives all ranks rank 0's weights, where DDP has not."""
        if self._ranks.count > 1 and self._ddp is None:
            for weight in self._model.parameters():
                if not isinstance(weight, DTensor):
                    dist.broadcast(weight.detach(), 0)

    def train(self, weights: list[torch.Tensor]) -> None:
        self._weights = weights

    def run(self, work: Work, dtype: torch.dtype, scale: float) -> Result:
        """Leaves the gradients scaled."""
        self.clear()
        passes = list(zip(work.micro_batches, work.shares, strict=True))
        losses = []
        for number, (inputs, share) in enumerate(passes, start=1):
            with self._reducing(last=number == len(passes)):
                self._enter("FORWARD")
                with _precision.autocast(self._device, dtype):
                    mean = work.loss(_intact(inputs))
                if not isinstance(mean, torch.Tensor) or mean.numel() != 1:
                    raise SetupError("The loss function must return one number, as a tensor.")
                self._enter("BACKWARD")
                (mean.float() * (share * scale)).backward()
            seen = local(mean.detach()).double().reshape(()).to(self._device)
            losses.append(seen if share else torch.zeros_like(seen))
        self._reduce()
        *mine, squares = torch.stack([*losses, self._squares()]).tolist()
        total = sum(loss * share for loss, share in zip(mine, work.shares, strict=True))
        loss, squares, requests = self._ranks.sum(total, squares, self._wants_save())
        # The gradients are means over the ranks, of terms that should be added.
        verdict = Verdict(loss, math.sqrt(squares) * self._ranks.count / scale)
        if not verdict.finite:
            verdict.where = "the loss" if verdict.bad_forward else self._first_bad_gradient()
        return Result(verdict, requests > 0, list(zip(work.rows, mine, strict=True)))

    def unscale(self, factor: float) -> None:
        if (factor := factor * self._ranks.count) != 1:
            torch._foreach_mul_([local(grad) for grad in self._grads()], factor)

    def clear(self) -> None:
        for weight in self._weights:
            weight.grad = None

    def _first_bad_gradient(self) -> str:
        # The backward pass meets the weights from the last to the first.
        order = self._weights[::-1]
        bad = (
            place
            for place, weight in enumerate(order)
            if weight.grad is not None and not _values(weight.grad).isfinite().all()
        )
        first = min(self._ranks.gather(next(bad, len(order))))
        if first == len(order):
            return "the norm of the gradients"
        return f"the gradient of {self._names.get(order[first], 'a weight outside the model')}"

    def _grads(self) -> list[torch.Tensor]:
        return [weight.grad for weight in self._weights if weight.grad is not None]

    def _squares(self) -> torch.Tensor:
        """This rank's part of the squared norm of all gradients."""
        grads = self._grads()
        if not grads:
            raise SetupError("The loss depends on none of the optimizer's parameters.")
        norms = torch.stack(torch._foreach_norm([_values(grad) for grad in grads])).double()
        copies = norms.new_tensor([self._copies(grad) for grad in grads])
        return (norms.square() / copies).sum().to(self._device)

    def _copies(self, grad: torch.Tensor) -> int:
        if not isinstance(grad, DTensor):
            return self._ranks.count
        ways = zip(grad.device_mesh.shape, grad.placements, strict=True)
        return math.prod(int(size) for size, placement in ways if placement.is_replicate())

    def _reducing(self, *, last: bool) -> Any:
        if self._ddp is None or (last and self._in_ddp):
            return contextlib.nullcontext()
        return self._ddp.no_sync()

    def _reduce(self) -> None:
        """Averages the gradients that neither DDP nor FSDP2 does."""
        rest = [w for w in self._weights if not isinstance(w, DTensor) and w not in self._in_ddp]
        if self._ranks.count == 1 or not rest:
            return
        users = self._ranks.sum(*(weight.grad is not None for weight in rest))
        used = [weight for weight, count in zip(rest, users, strict=True) if count]
        for bucket in _buckets(used):
            grads = [torch.zeros_like(w) if w.grad is None else w.grad for w in bucket]
            flat = torch.cat([grad.reshape(-1) for grad in grads])
            dist.all_reduce(flat)
            pieces = flat.div_(self._ranks.count).split([grad.numel() for grad in grads])
            for weight, grad, piece in zip(bucket, grads, pieces, strict=True):
                weight.grad = grad.copy_(piece.view(grad.shape))


def _intact(inputs: Any) -> Any:
    """A replay must find the labels that the loss function popped."""
    return copy.copy(inputs) if isinstance(inputs, MutableMapping | list) else inputs


def _values(grad: torch.Tensor) -> torch.Tensor:
    return grad.coalesce().values() if grad.is_sparse else local(grad)


def _buckets(weights: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    bucket, size = [], 0
    for weight in weights:
        bucket.append(weight)
        size += weight.numel()
        if size >= _BUCKET_ELEMENTS:
            yield bucket
            bucket, size = [], 0
    if bucket:
        yield bucket
