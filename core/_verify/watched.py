"""A `Runtime` that shows a `Side` what the script does, and what both sides have in common."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook
from torch.optim import Optimizer

from core._checkpoint.parts import Parts
from core._checkpoint.weights import weights_of
from core._contracts.values import Group, StepResult
from core._distributed.debug import users_frames, users_line
from core._model.placement import parameters_of
from core._utils.events import FetchedBatch
from core._utils.trees import flatten
from core._verify.causes import WHOLE_MODEL
from core._verify.channel import Channel
from core._verify.draws import Functions, Recording
from core._verify.evidence import Evidence
from core._verify.trails import Trail
from core._watch.runtime import Watched, Watcher


class Side(Watcher):
    """Watches one rank of one of the two runs."""

    saves = True
    gathers_gradients = False  # `all_gather` lets gradients through, also without `sync_grads`
    trail: Trail | None = None

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.channel, self.last_step, self.step = Channel(folder), self.request["steps"], 1
        self.evidence = Evidence()
        self.stepping: Optimizer | None = None
        self._batches: list[FetchedBatch] = []
        self._rows = 1
        self._names: dict[int, str] = {}
        self.refusals: list[str] = []  # what exact mode would have stopped at
        self.functions, self.recording = Functions(self.note_draw), Recording()
        self.has_loader = self.is_filler = False

    def begin(self) -> None:
        """Start, once the Runtime exists."""

    def note_draw(self, line: str, operator: str, values: Tensor) -> None:
        """Keep or replace the numbers that the script has drawn outside its models' calls."""
        raise NotImplementedError

    def note_call(self, deed: str) -> None:
        """Note that the script is about to do something that all ranks have to do."""
        if self.trail and isinstance(sys.exc_info()[1], StopIteration | None):
            self.trail.note(deed, users_line())
        elif self.trail:  # the rank is tidying up after an exception, and that is the cause of what follows
            self.trail.is_over = True

    def finish(self) -> None:
        self.note_call("closes its Runtime")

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
        parts.exact.refusals, parts.exact.allows_loop_draws = self.refusals, True
        parts.exact.calling.append(self._note_input)
        hooks.enter_context(self.functions)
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
                self._names |= {id(vars(each)): prefix + (path or WHOLE_MODEL) for path, each in model.named_modules()}
                for key, value in weights_of(model).items():
                    if isinstance(value, Tensor) and value.layout == torch.strided and not nn.parameter.is_lazy(value):
                        yield prefix + key, value

    def buffers(self) -> dict[str, Tensor]:
        own = {id(each) for model in self.parts.models for each in model.buffers()}
        return {name: each for name, each in self.tensors() if id(each) in own}

    def unheld(self) -> dict[str, Tensor]:
        """Return the weights that no optimizer holds. Quantized ones are left out."""
        held = {id(each) for optimizer in self.parts.models.optimizers for each in parameters_of(optimizer)}
        others = {id(each) for model in self.parts.models for each in model.parameters()} - held
        found = {name: each for name, each in self.tensors() if id(each) in others}
        return {name: each for name, each in found.items() if each.is_floating_point() and each.element_size() > 1}

    def _note_batch(self, batch: FetchedBatch) -> None:
        self._batches, self.has_loader = [batch], True
        self.is_filler = not batch.sizes[self.parts.groups.data.rank % len(batch.sizes)]

    def _note_input(self, inputs: Sequence[Tensor]) -> None:
        if torch.is_grad_enabled() and not self._batches and not self.evidence.batches:
            self.evidence.note_input(inputs)

    def use_batch(self) -> None:
        """Note the latest batch for comparison, now that a backward or a step has followed it."""
        if self._batches:
            self.evidence.note_batch(self._batches.pop(), self.parts.groups.data.rank)
            self._rows = self.evidence.batches[-1]["rows"]

    def note_backward(self, loss: Tensor, count: Any) -> None:
        self.use_batch()
        self.evidence.losses.append((loss.detach(), self._rows if count is None or not self._rows else count))
        self.evidence.is_counted |= count is not None
        self.recording.note_backward()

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
        if self.trail:
            self.trail.watch_loops(users_frames())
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
        self.evidence, self.step, self.functions.jumps = Evidence(), self.step + 1, 0
        if self.trail:
            self.trail.step = self.step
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
    _pauses = 0  # how many blocks of `no_sync` are open, inside which the ranks' backwards may differ in number

    def _begin(self, call: str, /, *details: Any, **options: Any) -> None:
        # Some ranks may leave out a group's calls.
        if not details or details[0] is None:
            self._watcher.note_call(f"calls rt.{call}")
        super()._begin(call, *details, **options)

    def prepare(self, *objects: Any, **options: Any) -> Any:
        result = super().prepare(*objects, **options)
        self._watcher.functions.is_on |= any(isinstance(each, nn.Module) for each in objects)
        return result

    def broadcast(self, value: Any, src: int = 0, group: Group | None = None) -> Any:
        if not isinstance(value, str | bool):
            self._watcher.recording.note_broadcast()
        return super().broadcast(value, src, group)

    def broadcast_(self, value: Any, src: int = 0, group: Group | None = None) -> Any:
        self._watcher.recording.note_broadcast()
        return super().broadcast_(value, src, group)

    @contextmanager
    def no_sync(self, model: nn.Module, enabled: bool = True) -> Iterator[None]:
        with super().no_sync(model, enabled):
            self._pauses += bool(enabled)
            try:
                yield
            finally:
                self._pauses -= bool(enabled)

    def backward(self, loss: Tensor, count: Any = None, **kwargs: Any) -> None:
        if not self._pauses:
            self._watcher.note_call("calls rt.backward")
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
        self._watcher.note_call("calls rt.optimizer_step")
        return self._watcher.optimizer_step(lambda: step(optimizer, closure, **kwargs))
