"""A `Runtime` that shows a `Side` what the script does, and what both sides have in common."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook
from torch.optim import Optimizer

from core._checkpoint.parts import Parts
from core._checkpoint.weights import weights_of
from core._contracts.values import Group, StepResult
from core._model.placement import parameters_of
from core._utils.events import FetchedBatch
from core._utils.trees import flatten
from core._verify.channel import Channel
from core._verify.evidence import Evidence
from core._watch.runtime import Watched, Watcher


class Side(Watcher):
    """Watches one rank of one of the two runs."""

    saves = True
    gathers_gradients = False  # `all_gather` lets gradients through, also without `sync_grads`

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.channel, self.last_step, self.step = Channel(folder), self.request["steps"], 1
        self.evidence = Evidence()
        self.stepping: Optimizer | None = None
        self._batches: list[FetchedBatch] = []
        self._rows = 1
        self._names: dict[int, str] = {}
        self.refusals: list[str] = []  # what exact mode would have stopped at

    def begin(self) -> None:
        """Start, once the Runtime exists."""

    def optimizer_step(self, run: Callable[[], StepResult]) -> StepResult:
        raise NotImplementedError

    def before_update(self, optimizer: Optimizer) -> None:
        """Send or compare the gradients, which are reduced, unscaled and clipped."""
        raise NotImplementedError

    def after_update(self, optimizer: Optimizer) -> None:
        raise NotImplementedError

    def attach(self, parts: Parts, hooks: ExitStack) -> None:
        super().attach(parts, hooks)
        parts.events.batch_fetched.append(self._note_batch)
        parts.events.registered.append(self._watch_steps)
        assert parts.exact is not None
        parts.exact.refusals = self.refusals
        if parts.comm.rank == 0:
            warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global hooks")
            hooks.enter_context(register_module_forward_hook(torch.compiler.disable(self._note_output)))
        self.begin()

    def tensors(self, models: Sequence[nn.Module] | None = None) -> Iterator[tuple[str, Tensor]]:
        """Yield the weights and buffers of these models, or of all, by the names that the user is shown."""
        known = list(self.parts.models)
        for at, model in enumerate(known):
            if models is None or any(vars(each) is vars(model) or model in each.modules() for each in models):
                prefix = f"{type(model).__name__.removeprefix('FSDP')}[{at}]." if at else ""
                self._names |= {id(vars(each)): prefix + (path or "the model") for path, each in model.named_modules()}
                for key, value in weights_of(model).items():
                    if isinstance(value, Tensor) and value.layout == torch.strided and not nn.parameter.is_lazy(value):
                        yield prefix + key, value

    def buffers(self) -> dict[str, Tensor]:
        own = {id(each) for model in self.parts.models for each in model.buffers()}
        return {name: each for name, each in self.tensors() if id(each) in own}

    def _note_batch(self, batch: FetchedBatch) -> None:
        self._batches = [batch]

    def use_batch(self) -> None:
        """Note the latest batch for comparison, now that a backward or a step has followed it."""
        if self._batches:
            self.evidence.note_batch(self._batches.pop(), self.parts.groups.data.rank)
            self._rows = self.evidence.batches[-1]["rows"]

    def note_backward(self, loss: Tensor, count: Any) -> None:
        self.use_batch()
        self.evidence.losses.append((loss.detach(), self._rows if count is None or not self._rows else count))
        self.evidence.is_counted |= count is not None

    def _note_output(self, module: nn.Module, inputs: Any, output: Any) -> None:
        name = self._names.get(id(vars(module)))
        if name and name not in self.evidence.outputs and torch.is_grad_enabled():
            self.evidence.note_output(name, module, output)

    def _watch_steps(self, optimizer: Optimizer) -> None:
        """Add hooks that run after the runtime's own, which reduce the gradients for a bare `optimizer.step()`."""
        hooks = self.parts.training.optimizers[optimizer].hooks
        hooks.enter_context(optimizer.register_step_pre_hook(self._before_step))
        hooks.enter_context(optimizer.register_step_post_hook(self._after_step))

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.stepping is not None:  # it runs inside another's step
            return None
        self.stepping, pending = optimizer, [optimizer]
        given: Any = args[1] if len(args) > 1 else kwargs.get("closure")

        def compare() -> None:
            self.use_batch()
            self.before_update(pending.pop())

        def closure() -> Any:
            loss = given()
            if pending:
                compare()
            return loss

        if not callable(given):
            compare()
            return None
        return ((args[0], closure, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": closure})

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self.stepping is optimizer:
            self.stepping = None
            self.after_update(optimizer)

    def next_step(self, is_over: bool = False) -> None:
        self.evidence, self.step = Evidence(), self.step + 1
        if is_over or self.step > self.last_step:
            raise SystemExit(0)


def settings_of(optimizer: Optimizer) -> list[tuple[str, float]]:
    """List the settings that have torch's names. An adaptive optimizer keeps others, which follow the rounding."""
    return [
        (name, float(each))
        for group in optimizer.param_groups
        for name in ("lr", "weight_decay", "momentum", "betas", "eps")
        for each in flatten(group.get(name))
        if isinstance(each, int | float | Tensor)
    ]


def gradients_in(optimizer: Optimizer) -> list[Tensor | None]:
    return [each.grad for each in parameters_of(optimizer)]


class Verified(Watched):
    _watcher: Side

    def backward(self, loss: Tensor, count: Any = None, **kwargs: Any) -> None:
        super().backward(loss, count, **kwargs)
        self._watcher.note_backward(loss, count)

    def all_gather(
        self, tree: Any, group: Group | None = None, sync_grads: bool = False, *others: Any, **named: Any
    ) -> Any:
        if not sync_grads and any(getattr(each, "requires_grad", False) and each.dim() for each in flatten(tree)):
            self._watcher.evidence.gathers, sync_grads = True, self._watcher.gathers_gradients
        return super().all_gather(tree, group, sync_grads, *others, **named)

    def optimizer_step(self, optimizer: Optimizer, closure: Any = None, **kwargs: Any) -> StepResult:
        step = super().optimizer_step
        return self._watcher.optimizer_step(lambda: step(optimizer, closure, **kwargs))
