"""What happens around each call of a prepared model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from core._contracts.accelerator import Accelerator
from core._contracts.strategy import Strategy
from core._distributed.randomness import Randomness
from core._model.placement import in_layout
from core._model.precision import HALVES, Precision
from core._utils.trees import find_copies, map_tree, move_tree, write_back


class StepMarker:
    """Cuts a lazy device's graph once for each step, whether that is a training step or an evaluation batch."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._pending = self._evaluated = False

    def cut(self) -> None:
        self._accelerator.mark_step()
        self.stepped()

    def stepped(self) -> None:
        self._pending = self._evaluated = False

    def between_batches(self) -> None:
        if self._pending:
            self.cut()
        self._pending = self._accelerator.lazy

    def before_call(self) -> None:
        """A second call in a row without gradients is the next batch of a loop that has no prepared loader."""
        if torch.is_grad_enabled():
            self._evaluated = False
            return
        if self._evaluated:
            self.cut()
        self._pending = self._evaluated = True


class Calls:
    """Takes inputs to the device and the precision, and outputs back to float32."""

    def __init__(self, strategy: Strategy, precision: Precision, randomness: Randomness, marker: StepMarker) -> None:
        self.precision = precision
        self.layout = getattr(torch, strategy.config.memory_format) if strategy.config.memory_format else None
        self._accelerator, self._device = strategy.accelerator, strategy.device
        self._place: Callable[[Tensor], Tensor] = strategy.place_batch
        self.wrap_method = strategy.wrap_method
        self._randomness, self._marker = randomness, marker
        self._lazy, self._sharded = strategy.accelerator.lazy, strategy.shards_models
        self._converts = precision.weights is not None or self.layout is not None
        self._moves = strategy.device.type != "cpu"
        self.moves_batches = (
            self._moves or self.layout is not None or type(strategy).place_batch is not Strategy.place_batch
        )
        # `call` would do nothing. Other ranks than 0 may still have to part their random streams.
        self.direct = not (
            self._moves or self._converts or self._lazy or precision.mixed or strategy.environment.global_rank
        )

    def close(self) -> None:
        """The models are back on the CPU, and stay usable there."""
        if self._sharded:  # they stay where they are
            return
        self._accelerator, self._device = Accelerator(), torch.device("cpu")
        self._place, self._lazy, self._randomness.shared = Tensor.cpu, False, False

    def to_device(self, tree: Any) -> Any:
        return move_tree(tree, self._move, self._device)

    def _move(self, tensor: Tensor) -> Tensor:
        return in_layout(self._place(tensor), self.layout)

    def _move_input(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.device == self._device else self._place(tensor)

    def _convert(self, leaf: Any) -> Any:
        return in_layout(self.precision.cast(leaf), self.layout) if isinstance(leaf, Tensor) else leaf

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (self._randomness.shared or self._lazy) and not torch.compiler.is_compiling():
            self._randomness.part()
            if self._lazy:
                self._marker.before_call()
        if not self._converts and (not self._moves or self._are_placed(args, kwargs)):
            return function(*args, **kwargs) if self.precision.mixed is None else self._run(function, args, kwargs)
        given = inputs = args, kwargs
        if self._moves:
            inputs = move_tree(inputs, self._move_input, self._device, modules=False)
        if self._converts:
            inputs = map_tree(self._convert, inputs)
        copies = [] if inputs is given else find_copies(given, inputs)
        result = self._run(function, *inputs)
        write_back(copies)
        return result

    def _are_placed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """The usual call, with a prepared loader's tensors, needs no walk over a tree."""
        for value in (*args, *kwargs.values()):
            if type(value) is not Tensor or value.device != self._device:
                return False
        return True

    def _run(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.precision.mixed is None:
            return function(*args, **kwargs)
        with self._accelerator.autocast(self._device, self.precision.mixed):
            result = function(*args, **kwargs)
        if not torch.is_grad_enabled() and not torch.compiler.is_compiling():
            # An enclosing autocast would reuse these casts of the weights, which lead no gradient back to them.
            torch.clear_autocast_cache()
        return map_tree(_widen, result)


def _widen(leaf: Any) -> Any:
    return leaf.float() if isinstance(leaf, Tensor) and leaf.dtype in HALVES else leaf
