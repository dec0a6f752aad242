"""The calls of a training loop: backward, clipping and the optimizer's step."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from core._contracts.errors import CoreError
from core._contracts.values import StepResult
from core._model.context import Context
from core._model.placement import parameters_of
from core._model.preparation import Preparation
from core._training.closures import Closure, GlobalClosure, Overflow
from core._training.gradients import Gradients
from core._training.optimizers import Optimizers, follow_method
from core._training.states import Stage
from core._utils.checksums import INTERVAL, is_due

StepHook = Callable[[Optimizer, Closure | None, Mapping[str, Any]], StepResult]


class Training:
    def __init__(self, context: Context, preparation: Preparation, gradients: Gradients, step_hook: StepHook) -> None:
        self._context, self._comm, self._models = context, context.groups.model, context.models
        self._preparation, self._gradients, self._step_hook = preparation, gradients, step_hook
        self._strategy, self._hooks = self._comm.strategy, ExitStack()
        self.optimizers = Optimizers(context.models, preparation, gradients, self._listen)
        self._has_stepped = False
        self._stepping = False  # inside `step`
        self._bare: int | None = None  # the id of the optimizer whose own `step` the script has called
        self._closure: GlobalClosure | None = None
        context.events.zeroed.append(lambda model: gradients.changes.zeroed(self._models.parameters_in(model)))
        # An optimizer that was never prepared may call `step` itself. torch has one list of such hooks a process.
        if not self._strategy.ranks_share_process:
            self._hooks.enter_context(register_optimizer_step_pre_hook(self._before_any_step))

    def _listen(self, optimizer: Optimizer) -> None:
        hooks = self.optimizers[optimizer].hooks
        hooks.enter_context(optimizer.register_step_pre_hook(self._before_bare_step))
        hooks.enter_context(optimizer.register_step_post_hook(self._after_bare_step))
        follow_method(optimizer, "add_param_group", self.prepare_optimizer, hooks)
        follow_method(
            optimizer, "zero_grad", lambda zeroed: self._gradients.changes.zeroed(parameters_of(zeroed)), hooks
        )
        self._context.events.registered(optimizer)

    def prepare_optimizer(self, optimizer: Optimizer) -> None:
        self._preparation.prepare_optimizer(optimizer)
        self.watch(self.optimizers.register(optimizer))

    def watch(self, parameters: list[Tensor]) -> None:
        """Listen for a plain backward through these parameters."""
        if self._comm.world_size > 1:
            self._gradients.reducer.watch(parameters)

    def close(self, clean: bool) -> None:
        self._hooks.close()
        self.optimizers.close()
        self._gradients.states.clear()
        self._gradients.reducer.close()
        self._gradients.health.tell_alone(reads=clean)
        if clean:
            self._gradients.counter.check()

    def no_sync(self, model: nn.Module, enabled: bool) -> AbstractContextManager[None]:
        if not isinstance(model, nn.Module) or model not in self._models:
            raise CoreError(f"no_sync needs a prepared model, and this {type(model).__name__} is none. Call prepare.")
        # A sharded model would have to keep whole gradients until then, which is the memory that it is to save.
        is_sharded = self._models.shards.in_use and any(map(self._models.shards.is_sharded, model.parameters()))
        pauses = enabled and self._comm.world_size > 1 and not is_sharded
        return self._gradients.reducer.paused() if pauses else nullcontext()

    def accept_count(self, count: Any) -> int | Tensor | None:
        may_wait = self._strategy.config.debug or not self._has_stepped
        return None if count is None else self._gradients.counter.accept(count, may_wait)

    def backward(self, loss: Tensor, count: Any, kwargs: Mapping[str, Any]) -> None:
        if not isinstance(loss, Tensor):
            raise CoreError(f"backward takes the loss as a tensor, not a {type(loss).__name__}. Leave out .item().")
        self._context.events.backward(loss)
        if count is None and self._gradients.is_idle:
            loss.backward(**kwargs)
            self._gradients.health.note_loss(loss, 1)
            return
        self._context.randomness.split_streams()
        weight = self._gradients.backward(loss, self.accept_count(count), kwargs)
        self._gradients.health.note_loss(loss, weight)
        if self._closure:
            self._closure.weights.append((weight, count is not None))

    def clip(self, what: Any, max_norm: float) -> Tensor:
        if not max_norm >= 0:
            raise CoreError(f"max_norm={max_norm!r} is not valid. Give a number of 0 or more.")
        parameters: dict[int, Tensor] = {}
        for item in what if isinstance(what, Iterable) and not isinstance(what, nn.Module | Tensor) else [what]:
            if not isinstance(item, nn.Module | Tensor):
                raise CoreError(
                    f"clip_grad_norm takes a model, or a flat list of models and parameters, not {type(item).__name__}."
                )
            current = self._preparation.placement.current  # a list from before `prepare` may hold replaced tensors
            found = [current(item)] if isinstance(item, Tensor) else self._models.parameters_in(item)
            parameters.update((id(each), each) for each in found)
        return self._gradients.clip(list(parameters.values()), max_norm)

    def step(self, optimizer: Optimizer, closure: Closure | None, kwargs: Mapping[str, Any]) -> StepResult:
        parameters = self.optimizers.register(optimizer)
        self._comm.announce("optimizer_step")
        self._stepping = True
        try:
            overflowed, closure = self._before_step(optimizer, parameters, closure)
            result = StepResult(skipped=True) if overflowed else self._run_step(optimizer, closure, kwargs)
        except Overflow as overflow:
            result = StepResult(overflow.args[0], skipped=True)
        finally:
            self._stepping, self._closure = False, None
        self._after_step(optimizer, parameters)
        return result

    def _run_step(self, optimizer: Optimizer, closure: Closure | None, kwargs: Mapping[str, Any]) -> StepResult:
        """Call the step's hook, on rank 0's random stream if the optimizer draws, so that all copies stay equal."""
        strategy, record = self._strategy, self.optimizers[optimizer]
        cannot_lend = closure or strategy.accelerator.lazy or strategy.ranks_share_process or strategy.shards_models
        if self._comm.world_size == 1 or cannot_lend or not (record.draws or self._is_due(optimizer)):
            return self._step_hook(optimizer, closure, kwargs)
        result, drew = self._context.randomness.draw_as_rank_zero(partial(self._step_hook, optimizer, None, kwargs))
        record.draws = record.draws or self._comm.on_any_rank([drew])[0]
        return result

    def _is_due(self, optimizer: Optimizer) -> bool:
        """Tell whether the ranks compare themselves at the step that is under way."""
        return self._strategy.config.debug or is_due(self.optimizers[optimizer].steps + 1)

    def _before_step(
        self, optimizer: Optimizer, parameters: list[Tensor], closure: Closure | None
    ) -> tuple[bool, Closure | None]:
        """Settle the gradients. Returns whether they have overflowed, and the closure that the optimizer is to get."""
        gradients = self._gradients
        if gradients.is_idle:
            return False, closure and partial(self._call_alone, closure, parameters)
        compares = self._is_due(optimizer)
        overflowed = gradients.settle(parameters, may_wait=compares)
        self._context.events.stepping(optimizer, compares)
        if closure is None:
            return overflowed, None
        # An optimizer such as SAM uses the gradients that are there before it calls its closure.
        has_gradients = bool(gradients.states.at(parameters, Stage.REDUCED))
        self._closure = GlobalClosure(closure, parameters, gradients, self._context.groups.gradients, has_gradients)
        return overflowed and has_gradients, self._closure

    def _call_alone(self, closure: Closure, parameters: list[Tensor]) -> Any:
        """Call a closure on a lone rank. It may give the run's first count, and then the gradients need settling."""
        loss = closure()
        if not self._gradients.is_idle:
            self._gradients.settle(parameters, may_wait=False)
        return loss

    def _after_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        self._gradients.stepped(parameters)
        self._has_stepped, was_due = True, self._is_due(optimizer)
        self.optimizers[optimizer].steps += 1
        self._context.events.stepped(optimizer, was_due)
        if self.optimizers[optimizer].steps % INTERVAL == 0:
            self._gradients.counter.check()

    def before_save(self, optimizers: list[Optimizer]) -> bool:
        """Check what a checkpoint stores once for all ranks. Returns whether gradients are waiting for their step."""
        self._gradients.counter.check()
        for optimizer in optimizers:
            self._register_unprepared(optimizer)
        sets, states = self._gradients.changes.survey(finds_zeros=True), self._gradients.states
        waiting = (states.at(sets[key], Stage.LOCAL, Stage.REDUCED) for key in sets if states.is_stepped(key))
        [is_within_step] = self._comm.on_any_rank([any(waiting)])
        self._context.events.saving(optimizers, is_within_step)
        return is_within_step

    def _before_any_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        """Register an optimizer that steps by itself. Skip an inner one that a wrapper steps."""
        if not self._stepping and self._bare is None:
            self._register_unprepared(optimizer)

    def _register_unprepared(self, optimizer: Optimizer) -> None:
        """Register an optimizer that was never prepared, if it trains one of our parameters."""
        if optimizer not in self.optimizers:
            self._preparation.catch_up(optimizer)
            # Where rt.backward has scaled nothing, the script may have a GradScaler of its own.
            scale, held = self._gradients.loss_scale, set(map(id, parameters_of(optimizer)))
            if (not scale or scale.is_used) and not held.isdisjoint(map(id, self._models.parameters())):
                self.optimizers.register(optimizer)

    def _before_bare_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Do for `optimizer.step()` what `rt.optimizer_step` does, so that the ranks do not drift apart."""
        if self._stepping:
            return None
        if self._gradients.loss_scale:
            raise CoreError(
                f"{type(optimizer).__name__}.step() cannot skip an overflow of 16-mixed. Call "
                "rt.optimizer_step(optimizer), with a closure if the optimizer takes two passes, or use bf16-mixed."
            )
        self._bare, given = id(optimizer), args[1] if len(args) > 1 else kwargs.get("closure")
        parameters = self.optimizers.register(optimizer)
        _, closure = self._before_step(optimizer, parameters, given if callable(given) else None)
        if closure is None:
            return None
        return ((args[0], closure, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": closure})

    def _after_bare_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not self._stepping:
            self._bare = self._closure = None
            self._after_step(optimizer, self.optimizers.register(optimizer))
