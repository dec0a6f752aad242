"""Backward, clipping and the optimizer step."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from attrs import define
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from core._contracts.errors import CoreError, warn
from core._contracts.values import StepResult
from core._data.tracker import BatchTracker
from core._distributed.communicator import Communicator
from core._distributed.reductions import reduce_numbers
from core._distributed.shards import gradients_of
from core._model.calls import StepMarker
from core._model.models import Models
from core._model.placement import parameters_of
from core._model.precision import HALVES
from core._training.counts import Counts, whole_number
from core._training.reducer import GradientReducer
from core._training.scaling import SMALLEST_SCALE, LossScale

Closure = Callable[[], Any]
StepHook = Callable[[Optimizer, Closure | None, Mapping[str, Any]], StepResult]


class _Overflow(Exception):
    """Leaves `optimizer.step` from inside its closure, before it has changed anything."""


@define
class _Marks:
    """How many of each there had been at an optimizer's last step."""

    meetings: int
    backwards: int = 0


class Training:
    def __init__(
        self, comm: Communicator, models: Models, tracker: BatchTracker, marker: StepMarker, step_hook: StepHook
    ) -> None:
        self._comm, self._models, self._tracker, self._marker, self.step_hook = comm, models, tracker, marker, step_hook
        config, accelerator = comm.strategy.config, comm.strategy.accelerator
        self._shards = models.shards
        self.reducer = GradientReducer(comm, models) if comm.world_size > 1 else None
        self.counts = Counts(comm, models, self._shards)
        first_scale = accelerator.loss_scale if config.precision == "16-mixed" else None
        self.scale = LossScale(first_scale) if first_scale else None
        self.scaled = False  # the gradients carry the loss scale
        self.backwards = 0
        self._mixed = config.precision.endswith("mixed")
        self._plain = self.reducer is None and self.scale is None
        # A backward or a step needs nothing from here, so `Runtime` saves the calls: each is 0.4% of a tiny step.
        self.direct = self._plain and not self._mixed and not accelerator.lazy
        self._last_factor = 1.0
        self._stepping = False
        self._weight = 1.0
        self._counted: int | None = None  # by the closure that is running
        self._scaled_version: tuple[Tensor, int] | None = None
        self.marks: dict[int, _Marks] = {}  # by the optimizer's id, which is quicker than a weak key
        self._hooks: list[Any] = []
        self._strangers: weakref.WeakSet[Optimizer] | None = None

    def adopt(self, optimizer: Optimizer, place: bool = True) -> None:
        if id(optimizer) in self.marks:
            return
        new = self._models.prepare_optimizer(optimizer, place)
        self.marks[id(optimizer)] = _Marks(self.reducer.count if self.reducer else 0)
        self.counts.adopt(optimizer)
        if not place and not self.scaled:  # first seen at its step, after clipping has unscaled the others
            self._shards.multiply(gradients_of(new), self._last_factor)
        weakref.finalize(optimizer, self.marks.pop, id(optimizer), None)
        self._hooks.append(optimizer.register_step_post_hook(self._stepped))
        if not self._plain:
            self._hooks.append(optimizer.register_step_pre_hook(self._before_bare_step))

    def expect_strangers(self) -> None:
        """An optimizer that was never prepared may call `step` itself, on parameters that have been replaced."""
        if self._strangers is None and self._models.has_replaced and not self._comm.strategy.ranks_share_process:
            self._strangers = weakref.WeakSet()
            self._hooks.append(register_optimizer_step_pre_hook(self._before_any_step))

    def _before_any_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if id(optimizer) not in self.marks and self._strangers is not None and optimizer not in self._strangers:
            self._strangers.add(optimizer)
            self._models.catch_up(optimizer)

    def _stepped(self, optimizer: Optimizer, args: Any = None, kwargs: Any = None) -> None:
        self.marks[id(optimizer)].backwards = self.backwards
        if self.counts.in_use:
            self.counts.stepped(optimizer)

    def is_due(self, optimizer: Optimizer) -> bool:
        """There was a `backward` since its last step."""
        return self.backwards > (self.marks[id(optimizer)].backwards if id(optimizer) in self.marks else 0)

    def close(self) -> None:
        self.direct = False
        while self._hooks:
            self._hooks.pop().remove()
        if self.reducer:
            self.reducer.close()

    def backward(self, loss: Tensor, count: Any, kwargs: Mapping[str, Any]) -> None:
        if not isinstance(loss, Tensor):
            raise CoreError(f"backward takes the loss as a tensor, not a {type(loss).__name__}. Leave out .item().")
        self.backwards += 1
        self.direct &= count is None
        if self._plain and count is None and not self.counts.in_use:
            loss.backward(**kwargs)
            return
        reducer, count = self.reducer, None if count is None else whole_number(count)
        self._weight = self._tracker.weight(not reducer.is_paused, count is not None) if reducer else 1.0
        if self.scale and not self.scaled:  # what is left from before is added to, so it has to be in the same units
            self._shards.multiply([*gradients_of(self._models.parameters()), *self.counts.bases()], self.scale.value)
            self.scaled = True
        if count is None:
            if self.counts.in_use:
                self.counts.close()
            self._backward(loss, self._weight, kwargs)
        else:
            count = count if self._weight else 0
            self._counted = (self._counted or 0) + count
            if reducer and reducer.pending and not self.counts.in_use:  # the mean is added to what has met
                reducer.meet()
            with self.counts.adding(count, exchange=not (reducer and reducer.is_silent)) as weight:
                self._backward(loss, weight, kwargs)
        if self.scale:
            first = next((each for each in self._models.parameters() if each.grad is not None), None)
            self._scaled_version = None if first is None or first.grad is None else (first, first.grad._version)

    def _backward(self, loss: Tensor, factor: float, kwargs: Mapping[str, Any]) -> None:
        if self.scale:
            factor *= self.scale.value
        if factor != 1:
            loss = (loss.float() if loss.dtype in HALVES else loss) * factor
        with _only_finite(loss) if factor == 0 else nullcontext():
            if self.reducer:
                self.reducer.backward(loss, kwargs)
            else:
                loss.backward(**kwargs)

    def settle(self, optimizer: Optimizer | None = None) -> None:
        """Make the gradients what one process would hold: averaged over the ranks, and unscaled."""
        if self.scaled:
            self._check_untouched()
        if reducer := self.reducer:
            if reducer.bypassed:
                reducer.bypassed = False
                if self.counts.unshared:
                    raise CoreError("loss.backward() cannot follow a counted backward under no_sync. Use rt.backward.")
                self._tracker.unweighted()
            self.counts.share()
            # Gradients that were assigned by hand pass no hook, so no reducer since the last step calls for one too.
            if reducer.pending or (optimizer is not None and self.marks[id(optimizer)].meetings == reducer.count):
                reducer.meet()
            if optimizer is not None:
                self.marks[id(optimizer)].meetings = reducer.count
        if self.scale and self.scaled:
            gradients = gradients_of(self._models.parameters())
            self.scaled, self._last_factor = False, 1 / self.scale.value
            self._shards.multiply([*gradients, *self.counts.bases()], self._last_factor)
            self.scale.update(overflowed=not self._shards.all_finite(gradients))

    def _check_untouched(self) -> None:
        parameter, version = self._scaled_version or (None, 0)
        self._scaled_version = None
        if parameter is None or parameter.grad is None or parameter.grad._version == version:
            return
        if self._comm.rank == 0 and self._shards.largest([parameter.grad]):
            warn(
                "The gradients were changed while they carried the loss scale of 16-mixed, as by torch's own "
                "clipping. Use rt.clip_grad_norm, which unscales them first."
            )

    def clip(self, parameters: Iterable[Tensor], max_norm: float) -> Tensor:
        if not max_norm >= 0:
            raise CoreError(f"max_norm={max_norm!r} is not valid. Give a number of 0 or more.")
        self.settle()
        return self._shards.clip(list(parameters), max_norm)

    def step(self, optimizer: Optimizer, closure: Closure | None, kwargs: Mapping[str, Any]) -> StepResult:
        if id(optimizer) not in self.marks:
            if not isinstance(optimizer, Optimizer):
                raise CoreError(f"optimizer_step takes a torch.optim.Optimizer, not a {type(optimizer).__name__}.")
            self.adopt(optimizer, place=False)
        self._stepping = True
        try:
            result = (self.step_hook if self._plain else self._guarded_step)(optimizer, closure, kwargs)
        finally:
            self._stepping, self._last_factor = False, 1.0
        if result.skipped:
            self._stepped(optimizer)
        if self._mixed:  # an enclosing autocast holds casts of the old weights
            torch.clear_autocast_cache()
        self._marker.stepped()
        return result

    def _guarded_step(self, optimizer: Optimizer, closure: Closure | None, kwargs: Mapping[str, Any]) -> StepResult:
        if closure is None:
            self.settle(optimizer)
            self._models.sync_buffers()  # before the step, so that a lazy device runs it in the step's graph
            return StepResult(skipped=True) if self._overflowed(optimizer) else self.step_hook(optimizer, None, kwargs)
        try:
            return self.step_hook(optimizer, self._global_closure(optimizer, closure), kwargs)
        except _Overflow as overflow:
            return StepResult(overflow.args[0], skipped=True)

    def _overflowed(self, optimizer: Optimizer) -> bool:
        return self.scale is not None and not self._shards.all_finite(gradients_of(parameters_of(optimizer)))

    def _global_closure(self, optimizer: Optimizer, closure: Closure) -> Closure:
        """The closure as one process would run it, so that a line search takes one path on all ranks."""
        calls = 0

        def run() -> Any:
            nonlocal calls
            calls += 1
            while True:
                self._weight, self._counted = 1.0, None
                loss = closure()
                self.settle(optimizer)
                self._models.sync_buffers()
                loss = self._global_mean(loss)
                if not self._overflowed(optimizer):
                    return loss
                if calls == 1:
                    raise _Overflow(loss)
                # In the middle of a line search it is too late to skip, so try again with the lowered scale.
                if not self.scale or self.scale.clean_steps or self.scale.value == SMALLEST_SCALE:
                    return loss

        return run

    def _global_mean(self, loss: Any) -> Any:
        if loss is None or not self.reducer:
            return loss
        if self._counted is not None:
            self._weight = self._counted / (reduce_numbers(self._comm, [self._counted], "mean")[0] or 1)
        if not isinstance(loss, Tensor):
            return reduce_numbers(self._comm, [loss * self._weight if self._weight else 0.0], "mean")[0]
        share = loss.detach().to(self._comm.device, torch.promote_types(loss.dtype, torch.float32))
        share = share * (self._weight / self._comm.world_size) if self._weight else torch.zeros_like(share)
        return self._comm.reduce(share.reshape(-1), "sum", None).reshape(loss.shape).to(loss.device, loss.dtype)

    def _before_bare_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`optimizer.step()` in place of `rt.optimizer_step` must not let the ranks drift apart."""
        if self._stepping:
            return None
        if self.scale:
            raise CoreError("optimizer.step() cannot skip an overflow of 16-mixed. Call rt.optimizer_step(optimizer).")
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._global_closure(optimizer, args[1]), *args[2:]), kwargs
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._global_closure(optimizer, kwargs["closure"])}
        self.settle(optimizer)
        self._models.sync_buffers()
        return None


@contextmanager
def _only_finite(loss: Tensor) -> Iterator[None]:
    """Let a loss of weight 0 add exact zeros, though 0 times its NaN is NaN.

    Its backward still has to run: other ranks' gradients may come through it, and they wait for its collectives.
    """

    def clean(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
        return tuple(None if each is None else each.nan_to_num(0, 0, 0) for each in gradients)

    nodes, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [following for following, _ in node.next_functions]
    handles = [node.register_prehook(clean) for node in nodes]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()
