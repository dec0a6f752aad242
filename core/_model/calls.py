"""What happens around each call of a prepared model."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from core._contracts.accelerator import Accelerator
from core._contracts.precision import Precision
from core._contracts.strategy import Strategy
from core._model.context import Context
from core._model.draws import DrawWhole
from core._model.placement import in_layout
from core._model.precision import Casts
from core._utils.trees import find_copies, flatten, map_tree, move_tree, write_back


class Calls:
    """Takes inputs to the device and the precision, and outputs back to float32."""

    def __init__(self, context: Context) -> None:
        strategy, precision = context.groups.world.strategy, context.precision
        self.precision, self.casts, kind = precision, Casts.of(precision), type(precision)
        self._autocasts = bool(precision.autocast_dtype) or kind.autocast is not Precision.autocast
        self._wraps = self._autocasts or kind.convert_output is not Precision.convert_output
        self.layout = getattr(torch, strategy.config.memory_format) if strategy.config.memory_format else None
        self._accelerator, self._device = strategy.accelerator, strategy.device
        self._place: Callable[[Tensor], Tensor] = strategy.place_batch
        self._wrap_method = strategy.wrap_method
        self._shards, self._randomness, self._marker = context.models.shards, context.randomness, context.marker
        self.exact, self._events, self._lazy = context.exact, context.events, strategy.accelerator.lazy
        self._attends = self._lazy or strategy.environment.world_size > 1
        self._converts = bool(precision.dtype or self.layout) or kind.convert_input is not Precision.convert_input
        self._moves = strategy.device.type != "cpu"
        self.moves_batches = (
            self._moves or self.layout is not None or type(strategy).place_batch is not Strategy.place_batch
        )
        self.is_closed = False
        context.events.stepped.append(self._after_step)

    def close(self) -> None:
        """Let calls run on the CPU, where the models are now. Sharded ones stay where they are."""
        self._events.clear()
        self.exact, self._randomness.shared, self.is_closed = None, False, True
        if not self._shards.in_use:
            self._accelerator, self._device = Accelerator(), torch.device("cpu")
            self._place, self._lazy, self.precision.accelerator = Tensor.cpu, False, self._accelerator

    def _after_step(self, *_: object) -> None:
        if self._lazy:
            self._marker.stepped()
        if self._autocasts:  # an enclosing autocast holds casts of the old weights
            torch.clear_autocast_cache()

    def zeroed(self, model: nn.Module) -> None:
        self._events.zeroed(model)

    def to_device(self, tree: Any) -> Any:
        return move_tree(tree, self._move, self._device)

    def _move(self, tensor: Tensor) -> Tensor:
        return in_layout(self._place(tensor), self.layout)

    def _move_input(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.device == self._device else self._place(tensor)

    def _convert(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        return self.precision.convert_input(in_layout(self.casts.cast(leaf), self.layout))

    def _convert_output(self, leaf: Any) -> Any:
        return self.precision.convert_output(leaf) if isinstance(leaf, Tensor) else leaf

    def autocast(self) -> AbstractContextManager[Any]:
        if self._autocasts:
            return self.precision.autocast(self._device)
        return self.casts.context(self._accelerator, self._device)

    def call_method(self, model: nn.Module, name: str, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        method = self._wrap_method(model, name, method)
        is_early = self._randomness.shared or (self.exact and not self.exact.has_begun)
        in_set_up = not torch.compiler.is_compiling() and is_early and name != "forward"
        if not in_set_up or any(isinstance(leaf, Tensor) for leaf in flatten((args, kwargs))):
            return self.call(model, method, args, kwargs)
        # It may be giving the weights their values, as `init_weights()` does, so the ranks go on drawing alike.
        with DrawWhole(self._shards) if self._shards.in_use else nullcontext():
            return self._convert_and_run(method, args, kwargs)

    def call(self, model: nn.Module, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.exact:
            function = functools.partial(self.exact.call, model, function)
        if not self._attends or torch.compiler.is_compiling():
            return self._convert_and_run(function, args, kwargs)
        self._events.calling(model)
        self._randomness.split_streams()
        if self._lazy:
            self._marker.before_call()
        result = self._convert_and_run(function, args, kwargs)
        self._events.called((args, kwargs), result)
        return result

    def _convert_and_run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not self._converts and (not self._moves or self._are_placed(args, kwargs)):
            return self._run(function, args, kwargs) if self._wraps else function(*args, **kwargs)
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
        """Tell whether all inputs are plain tensors on the device, which saves the usual call a walk over a tree."""
        for value in (*args, *kwargs.values()):
            if type(value) is not Tensor or value.device != self._device:
                return False
        return True

    def _run(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._wraps:
            return function(*args, **kwargs)
        with self.precision.autocast(self._device):
            result = function(*args, **kwargs)
        if not torch.is_grad_enabled() and not torch.compiler.is_compiling():
            # An enclosing autocast would reuse these casts of the weights, which lead no gradient back to them.
            torch.clear_autocast_cache()
        return map_tree(self._convert_output, result)
