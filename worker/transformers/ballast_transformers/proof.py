"""Holds a model, as Ballast runs it, to the plain one, on a sample and before step 1.

The losses of a row must be those that the plain model gives it alone. Their gradient shows exactly
what they depend on: no other row, no padding, and no later token.
"""

import random
import traceback
from collections.abc import Callable
from typing import Any

import torch

from .binding import Binding
from .engine import MicroBatch, PassSettings, one_line
from .runner import Runner

Call = Callable[[], None]
# Runs one pass of the engine's around a forward and a backward call.
Rehearsal = Callable[[Call, Call | None], None]

# The second row is the one that is tested, and only its first tokens have targets.
_LENGTHS = [13, 9]
_TARGETS = 5
# So that the MLPs run as they would on a long row, and the tested row's targets are in two chunks.
_MLP_CHUNK = 15
_TOLERANCE = 1e-4


class Proof:
    """Every rank makes the same calls. A fault is kept, so that it leaves no rank behind."""

    def __init__(self, rehearse: Rehearsal, vocabulary: int, device: torch.device) -> None:
        self._rehearse = rehearse
        # Away from both ends, where the special tokens are.
        draw = random.Random(0).randrange
        ids = torch.tensor([draw(vocabulary // 4, vocabulary // 2) for _ in range(sum(_LENGTHS))])
        places = torch.arange(_TARGETS) + _LENGTHS[0]
        positions = torch.cat([torch.arange(length) for length in _LENGTHS])
        ids, positions, places = ids.to(device), positions.to(device), places.to(device)
        self._batch = MicroBatch(ids, positions, places, ids[places + 1], _LENGTHS)
        self._expected = torch.empty(0)
        self._fault = ""
        # The gradient may yet say why.
        self._mismatch = ""

    def _guarded(self, call: Call) -> Call:
        def run() -> None:
            try:
                if not self._fault:
                    call()
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # Whatever the model's code raises.
                traceback.print_exc()
                self._fault = f"it raises {one_line(error)}"

        return run

    def run_plain(self, make: Callable[[], Binding]) -> str:
        """Returns the fault, if there is one."""

        def forward() -> None:
            binding, batch = make(), self._batch
            head = binding.module.get_output_embeddings()
            head.register_forward_pre_hook(lambda *_: binding.enter(binding.head))
            with torch.no_grad(), binding.forward_pass():
                row = batch.ids[None, _LENGTHS[0] :]
                logits = binding.module.eval()(
                    input_ids=row,
                    attention_mask=torch.ones_like(row),
                    use_cache=False,
                    return_dict=True,
                ).logits
            binding.end()
            self._expected = torch.nn.functional.cross_entropy(
                logits[0, :_TARGETS].float(), batch.targets, reduction="none"
            )
            if not self._expected.isfinite().all():
                self._fault = (
                    "its loss is not finite, or it uses a block's weights outside that block"
                )

        self._fault = ""
        self._rehearse(self._guarded(forward), None)
        return self._fault

    def run(self, make: Callable[[], Runner], *, even: bool) -> str:
        """Likewise, after run_plain. transformers skips the mask for `even` rows."""
        cut, whole = _LENGTHS[0] - _LENGTHS[1] if even else 0, self._batch
        start = _LENGTHS[0] - cut
        ids = torch.cat([whole.ids[:start], whole.ids[_LENGTHS[0] :]])
        positions = torch.cat([whole.positions[:start], whole.positions[_LENGTHS[0] :]])
        batch = MicroBatch(ids, positions, whole.places - cut, whole.targets, [start, _LENGTHS[1]])
        runners: list[Runner] = []
        gradients: list[torch.Tensor] = []
        outputs: list[Any] = []

        def tap(_layer: Any, _ids: Any, rows: torch.Tensor) -> torch.Tensor:
            rows = rows.requires_grad_()
            rows.register_hook(gradients.append)
            return rows.clone()

        def forward() -> None:
            runners.append(runner := make())
            module = runner.binding.module
            module.get_input_embeddings().register_forward_hook(tap)
            module.register_forward_hook(lambda _m, _i, output: outputs.append(output))
            losses = runner.forward(
                batch, PassSettings(torch.float32, loss_factor=1, mlp_chunk=_MLP_CHUNK)
            )
            assert losses is not None
            if not torch.allclose(losses, self._expected, rtol=_TOLERANCE, atol=_TOLERANCE):
                ours, theirs = losses.mean().item(), self._expected.mean().item()
                self._mismatch = (
                    f"a row's loss is {ours:.6f} beside another, and {theirs:.6f} alone"
                )
            if routers := runner.routers:
                ours = routers.loss(routers.counts())
                if not torch.allclose(ours, outputs[0].aux_loss, rtol=_TOLERANCE):
                    self._fault = "its routers' auxiliary loss is not the usual one"
            runner.routers = None

        def backward() -> None:
            runners[0].backward([], _TARGETS)
            self._check_gradient(gradients[-1], start)

        self._fault = self._mismatch = ""
        try:
            self._rehearse(self._guarded(forward), self._guarded(backward))
        finally:
            for runner in runners:
                runner.binding.end()
        return self._fault or self._mismatch

    def _check_gradient(self, gradient: torch.Tensor, start: int) -> None:
        sizes = gradient.abs().amax(-1).flatten()
        # A state-space layer's terms cancel only to rounding.
        noise = _TOLERANCE * sizes[start : start + _TARGETS].max()
        if not 0 < noise < torch.inf:
            self._fault = "its loss has no finite gradient"
        elif sizes[:start].max() > noise:
            self._fault = "one row sees another"
        elif sizes[start + _TARGETS :].max() > noise:
            self._fault = "a token sees later ones, so it is not causal"
