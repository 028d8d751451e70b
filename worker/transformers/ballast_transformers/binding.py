"""Lends a module the engine's weights, a unit at a time, and hands their gradients back.

Autograd goes through a pass in the reverse order of its making. So whatever first needs a unit's
weights or gradients on the way down can tell the engine that the units above are done.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from .building import names_of, put_parameter
from .engine import Engine, Parameter

_Source = Callable[[], torch.Tensor]


class Binding:
    def __init__(
        self,
        module: Any,
        engine: Engine,
        parameters: Sequence[Parameter],
        units: Sequence[str],
        like: torch.Tensor,
    ) -> None:
        """`like` has the compute type and the device."""
        self.module, self.engine = module, engine
        self.parameters = {each.name: each for each in parameters}
        self.head = len(units) - 1
        # A weight that is used outside its unit spoils the loss, and so fails the proof.
        self._absent = like.new_full((), math.nan)
        self.tensors: dict[str, torch.Tensor] = {}
        self._by_object: dict[int, Parameter] = {}
        for name, names in names_of(module).items():
            put_parameter(module, names, self._make(name, module.get_parameter(name).shape))
        for each in parameters:
            if each.adapts:
                self._make(each.name, each.shape)
        self._shared = [each for each in parameters if each.shared]
        self._of_unit = [
            [each for each in parameters if each.unit == unit and not each.shared]
            for unit in range(len(units))
        ]
        if module.get_output_embeddings().weight is module.get_input_embeddings().weight:
            self._of_unit[-1].append(parameters[0])
        #: By unit: called once its weights have their values. Each returns what undoes it.
        self.on_entry: list[list[Callable[[], Callable[[], None]]]] = [[] for _ in units]
        #: The unit that the pass has reached.
        self.unit = 0
        self.recomputes = False
        self._descending = False
        # Of the block that is about to be run for later recomputation.
        self._input: tuple[int, torch.Tensor] | None = None
        self._undo: list[Callable[[], None]] = []
        # By a storage's address: how to have its values again.
        self._sources: dict[int, _Source] = {}
        self._blocks = [module.get_submodule(name) for name in units[1:-1]]
        for unit, block in enumerate(self._blocks, start=1):
            block.forward = partial(self._run_block, unit, block.forward)

    def _make(self, name: str, shape: Sequence[int]) -> torch.Tensor:
        parameter = self.parameters.get(name)
        trained = parameter is not None and parameter.trainable
        tensor = self.tensors[name] = torch.nn.Parameter(self._absent.expand(shape), trained)
        if parameter is not None:
            self._by_object[id(tensor)] = parameter
        if trained:
            tensor.register_post_accumulate_grad_hook(self._take_gradient)
        return tensor

    def parameter_of(self, tensor: torch.Tensor) -> Parameter | None:
        return self._by_object.get(id(tensor))

    @contextlib.contextmanager
    def forward_pass(self) -> Iterator[None]:
        """Call `backward` or `end` after it."""
        self.unit, self._descending = 0, False
        self.enter(0)
        self._lend(self._shared)
        with torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack):
            yield
        self._leave()

    def backward(self, outputs: Sequence[torch.Tensor], gradients: Sequence[torch.Tensor]) -> None:
        self._descending, self.unit = True, self.head + 1
        self.reach(self.head)
        # On this thread, which has the engine's streams, and in one order.
        with torch.autograd.set_multithreading_enabled(False):
            torch.autograd.backward(outputs, gradients)

    def end(self) -> None:
        self._leave()
        self._take_back(self._shared)

    def enter(self, unit: int) -> None:
        self._leave()
        if self._descending:
            self.reach(unit)
        elif unit < self.unit:
            raise RuntimeError(f"its unit {unit} runs after unit {self.unit}")
        else:
            self.unit = unit
            self.engine.forward_to(unit)
        self.engine.seed_dropout(unit, 0)
        self._lend(self._of_unit[unit])
        self._undo.append(partial(self._take_back, self._of_unit[unit]))
        for each in self._of_unit[unit]:
            self.recompute_by(self.tensors[each.name], partial(self.value, each))
        self._undo += [change() for change in self.on_entry[unit]]

    def reach(self, unit: int) -> None:
        """In the backward pass, for what ran while the forward pass was at that unit."""
        if not self._descending or unit == self.unit:
            return
        if unit > self.unit:
            raise RuntimeError(f"its backward pass needs unit {unit} after unit {self.unit}")
        # Not sooner: a recomputation keeps a frozen parameter itself, and not its values.
        self._leave()
        self.unit = unit
        self.engine.backward_to(unit)

    def value(self, parameter: Parameter) -> torch.Tensor:
        if (value := self.engine.value(parameter.index)) is None:
            raise RuntimeError(f"it uses {parameter.name} outside that weight's own block")
        return value

    def recompute_by(self, tensor: torch.Tensor, source: _Source) -> None:
        """Until the unit is left, autograd keeps `source` in place of any view of the tensor."""
        self._sources[tensor.untyped_storage()._cdata] = source

    def _leave(self) -> None:
        self._sources.clear()
        while self._undo:
            self._undo.pop()()

    def _lend(self, parameters: Sequence[Parameter]) -> None:
        for each in parameters:
            self.tensors[each.name].data = self.value(each)

    def _take_back(self, parameters: Sequence[Parameter]) -> None:
        for each in parameters:
            self.tensors[each.name].data = self._absent.expand(each.shape)

    def is_within(self, unit: int) -> bool:
        return self.unit == unit and bool(self._undo)

    def _run_block(self, unit: int, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        def run(*args: Any) -> Any:
            self.enter(unit)
            return forward(*args, **kwargs)

        if self.recomputes and torch.is_grad_enabled():
            self._input = (unit, args[0]) if args else None
            result = checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False)
            self._input = None
        else:
            result = run(*args)
        first = result[0] if isinstance(result, tuple | list) else result
        if isinstance(first, torch.Tensor):
            self.engine.note_output(unit, first.detach())
        return result

    def _pack(self, tensor: torch.Tensor) -> Any:
        if self._input and tensor is self._input[1]:
            unit, self._input = self._input[0], None
            self.engine.keep_input(unit, tensor.detach())
            return unit
        strided = tensor.layout == torch.strided
        if not strided or (source := self._sources.get(tensor.untyped_storage()._cdata)) is None:
            return tensor.detach()
        return source, self.unit, (tensor.shape, tensor.stride(), tensor.storage_offset())

    def _unpack(self, packed: Any) -> torch.Tensor:
        if isinstance(packed, torch.Tensor):
            return packed
        if isinstance(packed, int):
            return self.engine.take_input(packed)
        source, unit, view = packed
        self.reach(unit)
        return source().as_strided(*view)

    def _take_gradient(self, tensor: torch.Tensor) -> None:
        found, tensor.grad = tensor.grad, None
        if found is None:
            return
        parameter = self._by_object[id(tensor)]
        if not parameter.shared:
            self.reach(parameter.unit)
        gradient, adds = self.engine.gradient(parameter.index)
        gradient.add_(found) if adds else gradient.copy_(found)
