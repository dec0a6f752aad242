"""Backward, clipping and the optimizer step."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from core._data.ledger import Ledger
from core._errors import CoreError
from core._runtime.calls import Pacer
from core._runtime.meeting import Meeting
from core._runtime.models import Models
from core._runtime.placement import parameters_of
from core._runtime.precision import HALVES
from core._runtime.reductions import reduce_numbers
from core._runtime.scaling import SMALLEST_SCALE, LossScale, all_finite, multiply
from core._runtime.wire import Wire
from core._values import StepResult

Closure = Callable[[], Any]
StepHook = Callable[[Optimizer, Closure | None, Mapping[str, Any]], StepResult]


class _Overflow(Exception):
    """Leaves `optimizer.step` from inside its closure, before it has changed anything."""


def _gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


class Training:
    def __init__(self, wire: Wire, models: Models, ledger: Ledger, pacer: Pacer, step_hook: StepHook) -> None:
        self._wire, self._models, self._ledger, self._pacer, self._step_hook = wire, models, ledger, pacer, step_hook
        config, accelerator = wire.strategy.config, wire.strategy.accelerator
        self.meeting = Meeting(wire, models) if wire.world_size > 1 else None
        first_scale = accelerator.loss_scale if config.precision == "16-mixed" else None
        self.scale = LossScale(first_scale) if first_scale else None
        self._mixed = config.precision.endswith("mixed")
        self._plain = self.meeting is None and self.scale is None
        self._scaled = False  # the gradients carry the loss scale
        self._last_factor = 1.0
        self._stepping = False
        self._weight = 1.0
        self._met_at: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._hooks: list[Any] = []

    def adopt(self, optimizer: Optimizer, place: bool = True) -> None:
        if optimizer in self._met_at:
            return
        new = self._models.prepare_optimizer(optimizer, place)
        self._met_at[optimizer] = self.meeting.count if self.meeting else 0
        if not place and not self._scaled:  # first seen at its step, after clipping has unscaled the others
            multiply(_gradients(new), self._last_factor)
        if not self._plain:
            self._hooks.append(optimizer.register_step_pre_hook(self._before_bare_step))

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        if self.meeting:
            self.meeting.close()

    def backward(self, loss: Tensor, kwargs: Mapping[str, Any]) -> None:
        if not isinstance(loss, Tensor):
            raise CoreError(f"backward takes the loss as a tensor, not a {type(loss).__name__}. Leave out .item().")
        if self._plain:
            loss.backward(**kwargs)
            return
        factor = self._weight = self._ledger.weight(check_order=not self.meeting.is_paused) if self.meeting else 1.0
        if self.scale:
            if not self._scaled:  # what is left from before is added to, so it has to be in the same units
                multiply(_gradients(self._models.parameters()), self.scale.value)
                self._scaled = True
            factor *= self.scale.value
        if factor != 1:
            loss = (loss.float() if loss.dtype in HALVES else loss) * factor
        with _only_finite(loss) if factor == 0 else nullcontext():
            if self.meeting:
                self.meeting.backward(loss, kwargs)
            else:
                loss.backward(**kwargs)

    def settle(self, optimizer: Optimizer | None = None) -> None:
        """Make the gradients what one process would hold: averaged over the ranks, and unscaled."""
        if meeting := self.meeting:
            if meeting.bypassed:
                meeting.bypassed = False
                self._ledger.unweighted()
            # Gradients that were assigned by hand pass no hook, so no meeting since the last step calls for one too.
            if meeting.pending or (optimizer is not None and self._met_at[optimizer] == meeting.count):
                meeting.meet()
            if optimizer is not None:
                self._met_at[optimizer] = meeting.count
        if self.scale and self._scaled:
            gradients = _gradients(self._models.parameters())
            self._scaled, self._last_factor = False, 1 / self.scale.value
            multiply(gradients, self._last_factor)
            self.scale.update(overflowed=not all_finite(gradients))

    def clip(self, parameters: Iterable[Tensor], max_norm: float) -> Tensor:
        if not max_norm >= 0:
            raise CoreError(f"max_norm={max_norm!r} is not valid. Give a number of 0 or more.")
        self.settle()
        parameters = list(parameters)
        norm = nn.utils.get_total_norm(_gradients(parameters))
        nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
        return norm

    def step(self, optimizer: Optimizer, closure: Closure | None, kwargs: Mapping[str, Any]) -> StepResult:
        if optimizer not in self._met_at:
            if not isinstance(optimizer, Optimizer):
                raise CoreError(f"optimizer_step takes a torch.optim.Optimizer, not a {type(optimizer).__name__}.")
            self.adopt(optimizer, place=False)
        if self._plain:
            result = self._step_hook(optimizer, closure, kwargs)
        else:
            self._stepping = True
            try:
                result = self._guarded_step(optimizer, closure, kwargs)
            finally:
                self._stepping, self._last_factor = False, 1.0
        if self._mixed:  # an enclosing autocast holds casts of the old weights
            torch.clear_autocast_cache()
        self._pacer.stepped()
        return result

    def _guarded_step(self, optimizer: Optimizer, closure: Closure | None, kwargs: Mapping[str, Any]) -> StepResult:
        if closure is None:
            self.settle(optimizer)
            self._models.sync_buffers()  # before the step, so that a lazy device runs it in the step's graph
            return StepResult(skipped=True) if self._overflowed(optimizer) else self._step_hook(optimizer, None, kwargs)
        try:
            return self._step_hook(optimizer, self._global_closure(optimizer, closure), kwargs)
        except _Overflow as overflow:
            return StepResult(overflow.args[0], skipped=True)

    def _overflowed(self, optimizer: Optimizer) -> bool:
        return self.scale is not None and not all_finite(_gradients(parameters_of(optimizer)))

    def _global_closure(self, optimizer: Optimizer, closure: Closure) -> Closure:
        """The closure as one process would run it, so that a line search takes one path on all ranks."""
        calls = 0

        def run() -> Any:
            nonlocal calls
            calls += 1
            while True:
                self._weight = 1.0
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
        if loss is None or not self.meeting:
            return loss
        if not isinstance(loss, Tensor):
            return reduce_numbers(self._wire, [loss * self._weight if self._weight else 0.0], "mean")[0]
        share = loss.detach().to(self._wire.device, torch.promote_types(loss.dtype, torch.float32))
        share = share * (self._weight / self._wire.world_size) if self._weight else torch.zeros_like(share)
        return self._wire.reduce(share.reshape(-1), "sum", None).reshape(loss.shape).to(loss.device, loss.dtype)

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
