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
from core._distributed.layout import Groups
from core._distributed.randomness import Randomness
from core._model.calls import Calls
from core._model.models import Models
from core._model.placement import parameters_of
from core._model.preparation import Preparation
from core._model.view import unwrap
from core._training.closures import Closure, GlobalClosure, Overflow
from core._training.gradients import Gradients
from core._training.optimizers import Optimizers, Record, follow_method
from core._training.replicas import Replicas
from core._training.sets import Members, Stage
from core._utils.checksums import INTERVAL, is_due

StepHook = Callable[[Optimizer, Closure | None, Mapping[str, Any]], StepResult]


class Training:
    def __init__(
        self,
        groups: Groups,
        models: Models,
        preparation: Preparation,
        calls: Calls,
        randomness: Randomness,
        gradients: Gradients,
        replicas: Replicas | None,
        step_hook: StepHook,
    ) -> None:
        self._groups, comm = groups, groups.model
        self._comm, self._models, self._preparation, self._calls = comm, models, preparation, calls
        self._randomness, self._gradients, self._replicas, self._step_hook = randomness, gradients, replicas, step_hook
        self._debug, self._lazy = comm.strategy.config.debug, comm.strategy.accelerator.lazy
        self.optimizers, self._hooks = Optimizers(models, preparation, gradients, self._listen), ExitStack()
        self._has_stepped = False
        self._stepping = False  # inside `step`
        self._bare: int | None = None  # the id of the optimizer whose own `step` the script has called
        self._closure: GlobalClosure | None = None
        # Until gradients are reduced, scaled or counted, they are torch's business alone.
        self._manages = False
        if groups.world.world_size > 1 or gradients.loss_scale or calls.exact:
            self.manage()

    def manage(self) -> None:
        """From now on, see what the script does with its optimizers."""
        if not self._manages:
            self._manages, self._calls.on_zero_grad = True, self._model_zeroed
            for optimizer in self._models.optimizers:
                self._observe(optimizer)
            self._expect_unprepared(True)

    def _expect_unprepared(self, expects: bool) -> None:
        """An optimizer that was never prepared may call `step` itself. torch has one list of such hooks a process."""
        self._hooks.close()
        if expects and not self._comm.strategy.ranks_share_process:
            self._hooks.enter_context(register_optimizer_step_pre_hook(self._before_any_step))

    def _listen(self, optimizer: Optimizer) -> None:
        hooks = self.optimizers[optimizer].hooks
        hooks.enter_context(optimizer.register_step_post_hook(self._after_bare_step))
        follow_method(optimizer, "add_param_group", self.prepare_optimizer, hooks)
        if self._manages:
            self._observe(optimizer)

    def prepare_optimizer(self, optimizer: Optimizer) -> None:
        self._preparation.prepare_optimizer(optimizer)
        self.optimizers.adopt(optimizer)
        self.watch()

    def watch(self) -> None:
        """After anything has been prepared."""
        if not self._manages:
            held = self._gradients.sets.by_parameter
            has_loose = any(each.requires_grad and id(each) not in held for each in self._models.parameters())
            self._expect_unprepared(has_loose or self._preparation.placement.has_replaced)
        if self._gradients.reducer:
            self._gradients.reducer.watch(self._models.by_owner())

    def _observe(self, optimizer: Optimizer) -> None:
        hooks = self.optimizers[optimizer].hooks
        hooks.enter_context(optimizer.register_step_pre_hook(self._before_bare_step))
        follow_method(optimizer, "zero_grad", lambda zeroed: self._gradients.zeroed(parameters_of(zeroed)), hooks)

    def _model_zeroed(self, model: nn.Module) -> None:
        self._gradients.zeroed(self._models.parameters_in(model))

    def close(self, clean: bool) -> None:
        self._hooks.close()
        self.optimizers.close()
        self._gradients.sets.clear()
        if self._gradients.reducer:
            self._gradients.reducer.close()
        if clean:
            self._gradients.counter.check()

    def no_sync(self, model: nn.Module, enabled: bool) -> AbstractContextManager[None]:
        if not isinstance(model, nn.Module) or model not in self._models:
            raise CoreError(f"no_sync needs a prepared model, and this {type(model).__name__} is none. Call prepare.")
        # A sharded model would have to keep whole gradients until then, which is the memory that it is to save.
        reducer = None if self._models.shards.in_use else self._gradients.reducer
        return reducer.paused(unwrap(model)) if reducer and enabled else nullcontext()

    def accept_count(self, count: Any) -> int | Tensor | None:
        if count is None:
            return None
        return self._gradients.counter.accept(count, may_wait=self._debug or not self._has_stepped)

    def backward(self, loss: Tensor, count: Any, kwargs: Mapping[str, Any]) -> None:
        if not isinstance(loss, Tensor):
            raise CoreError(f"backward takes the loss as a tensor, not a {type(loss).__name__}. Leave out .item().")
        if count is not None:
            count = self.accept_count(count)
            self.manage()
        if not self._manages:
            loss.backward(**kwargs)
            return
        if self._calls.exact:
            self._calls.exact.look_for_outside_draws()
        self._randomness.part()
        weight = self._gradients.backward(loss, count, kwargs)
        if self._closure:
            self._closure.weigh(weight, counted=count is not None)

    def clip(self, what: Any, max_norm: float) -> Tensor:
        if not max_norm >= 0:
            raise CoreError(f"max_norm={max_norm!r} is not valid. Give a number of 0 or more.")
        parameters: dict[int, Tensor] = {}
        for item in what if isinstance(what, Iterable) and not isinstance(what, nn.Module | Tensor) else [what]:
            if not isinstance(item, nn.Module | Tensor):
                raise CoreError(
                    f"clip_grad_norm takes a model, or a flat list of models and parameters, not {type(item).__name__}."
                )
            found = [item] if isinstance(item, Tensor) else self._models.parameters_in(item)
            parameters.update((id(each), each) for each in found)
        clip = self._gradients.clip if self._manages else self._models.shards.clip
        return clip(list(parameters.values()), max_norm)

    def step(self, optimizer: Optimizer, closure: Closure | None, kwargs: Mapping[str, Any]) -> StepResult:
        own = self.optimizers.adopt(optimizer) if self._manages else self.optimizers.last_seen(optimizer)
        self._stepping = True
        try:
            if self._manages:
                self._comm.announce("optimizer_step")
                result = self._managed_step(optimizer, own, closure, kwargs)
            else:
                result = self._step_hook(optimizer, closure, kwargs)
        finally:
            self._stepping, self._closure = False, None
        self._after_step(optimizer, own)
        return result

    def _managed_step(
        self, optimizer: Optimizer, own: Members, closure: Closure | None, kwargs: Mapping[str, Any]
    ) -> StepResult:
        record = self.optimizers[optimizer]
        overflowed, closure = self._before_step(optimizer, own, closure)
        if overflowed:
            return StepResult(skipped=True)
        step = partial(self._step_hook, optimizer, closure, kwargs)
        # An optimizer that rounds at random or adds noise has to draw alike for all copies of a weight.
        strategy = self._comm.strategy
        can_lend = self._replicas and not (
            closure or self._lazy or strategy.ranks_share_process or strategy.shards_models
        )
        if can_lend and (record.draws or self._is_due(record)):
            result, drew = self._randomness.draw_as_rank_zero(step)
            record.draws |= drew
            return result
        try:
            return step()
        except Overflow as overflow:
            return StepResult(overflow.args[0], skipped=True)

    def _is_due(self, record: Record) -> bool:
        """The ranks compare themselves at the step that is under way."""
        return self._debug or is_due(record.steps + 1)

    def _before_step(self, optimizer: Optimizer, own: Members, closure: Closure | None) -> tuple[bool, Closure | None]:
        """Returns whether the gradients have overflowed, and the closure that the optimizer is to get."""
        record = self.optimizers[optimizer]
        if self._replicas and self._is_due(record) and self._replicas.compare_settings(optimizer):
            record.differed = True
        if closure is None:
            return self._settle(own), None
        # An optimizer such as SAM uses the gradients that are there before it calls its closure.
        has_gradients = any(one.stage is not Stage.EMPTY for one in own)
        overflowed = self._settle(own) and has_gradients
        self._closure = GlobalClosure(
            closure, partial(self._settle, own), own, self._groups.gradients, self._gradients.loss_scale, has_gradients
        )
        return overflowed, self._closure

    def _settle(self, own: Members) -> bool:
        overflowed = self._gradients.settle(own)
        if self._replicas:
            self._models.sync_buffers()  # before the step, so that a lazy device runs it in the step's graph
        return overflowed

    def _after_step(self, optimizer: Optimizer, own: Members) -> None:
        self._gradients.stepped(own)
        if self._calls.follows_steps:
            self._calls.stepped()
        self._has_stepped = True
        if self._manages:
            self._count_step(optimizer)

    def _count_step(self, optimizer: Optimizer) -> None:
        record = self.optimizers[optimizer]
        if self._replicas and self._is_due(record):
            if self._comm is self._groups.world:
                self._randomness.compare_seeds()
            record.differed |= self._replicas.compare_weights([optimizer], record.new)
            record.new = []
            self._models.release_dropped()
        if self._replicas:
            self._replicas.compare_batches()
        # A cause that has made the ranks differ may do so again, so the comparisons start over.
        record.steps, record.differed = 0 if record.differed else record.steps + 1, False
        if record.steps and record.steps % INTERVAL == 0:
            self._gradients.counter.check()

    def before_save(self, optimizers: list[Optimizer]) -> None:
        """What is stored once has to hold for every rank."""
        self._gradients.counter.check()
        for optimizer in optimizers if self._manages else ():
            self._meet(optimizer)
        if self._replicas:
            if len({count for (count,) in self._comm.gather_integers([len(optimizers)])}) > 1:
                return  # the save says that the ranks give different names
            for optimizer in optimizers:
                self._replicas.compare_settings(optimizer)
            # Within a step, each rank's buffers follow its own batches.
            within = any(one.stage is not Stage.EMPTY for one in self._gradients.survey(may_wait=True) if one.size)
            self._replicas.compare_weights(optimizers, buffers=not self._comm.on_any_rank([within])[0])

    def _before_any_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        """One that runs inside another's step is a part of that one."""
        if not self._stepping and self._bare is None:
            self._meet(optimizer)

    def _meet(self, optimizer: Optimizer) -> None:
        """Take in one that was never prepared, if it trains what we do."""
        if optimizer in self.optimizers:
            return
        self._preparation.catch_up(optimizer)
        # Where rt.backward has scaled nothing, the script may have a GradScaler of its own.
        scale, held = self._gradients.loss_scale, set(map(id, parameters_of(optimizer)))
        if (not scale or scale.used) and not held.isdisjoint(map(id, self._models.parameters())):
            self.optimizers.adopt(optimizer)

    def _before_bare_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`optimizer.step()` in place of `rt.optimizer_step` must not let the ranks drift apart."""
        if self._stepping:
            return None
        if self._gradients.loss_scale:
            raise CoreError(
                f"{type(optimizer).__name__}.step() cannot skip an overflow of 16-mixed. Call "
                "rt.optimizer_step(optimizer), with a closure if the optimizer takes two passes, or use bf16-mixed."
            )
        self._bare, given = id(optimizer), args[1] if len(args) > 1 else kwargs.get("closure")
        _, closure = self._before_step(optimizer, self.optimizers.adopt(optimizer), given if callable(given) else None)
        if closure is None:
            return None
        return ((args[0], closure, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": closure})

    def _after_bare_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not self._stepping:
            self._bare = self._closure = None
            self._after_step(optimizer, self.optimizers.adopt(optimizer))
