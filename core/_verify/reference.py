"""The script as one process on the CPU, with the global batch. It judges the run under test."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import BatchSampler

from core._contracts.config import PRECISIONS
from core._contracts.hookspecs import hookimpl
from core._contracts.strategy import Strategy
from core._contracts.values import Layout, Offer, StepResult
from core._data.loader import Loader
from core._model.placement import parameters_of
from core._verify import causes, errors
from core._verify.draws import Replay
from core._verify.evidence import on_host
from core._verify.watched import Side, gradients_in, settings_of

_NUMPY = Tensor.numpy
_DOING = {"start": "makes a Runtime", "prepare": "calls prepare", "end": "has ended"}


class _GlobalBatch:
    """Offers a strategy that reads the batches of all replicas on one device."""

    def __init__(self, replicas: int) -> None:
        self._replicas = replicas

    @hookimpl
    def make_strategy(self, config: Any, accelerator: Any, environment: Any) -> Offer:
        layout = Layout(data=[0], model=[0], batches_per_rank=self._replicas)

        class Alone(Strategy):
            def layout(self) -> Layout:
                return layout

        return Offer("reference", -1, lambda: Alone(config, accelerator, environment))


class Reference(Side):
    _run: dict[str, Any]  # the other's settings
    _next: dict[str, Any] | None = None
    _row: dict[str, Any] = {}  # noqa: RUF012

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._replay, self._streaks = Replay(), errors.Streaks()
        self._earlier: dict[str, Tensor] = {}  # the weights that no optimizer may hold, as both runs last had them

    def _peek(self) -> dict[str, Any]:
        if self._next is None:
            self._next = self.channel.receive()
            self._replay.load(self._next.pop("draws", []))
        return self._next

    def note_draw(self, line: str, operator: str, values: Tensor) -> None:
        self._peek()
        self._replay.fill(line, operator, values, in_turn=not self.has_loader)

    def next_step(self, is_over: bool = False) -> None:
        self._replay.joined, self._replay.apart = [], []
        super().next_step(is_over)

    def _receive(self, kind: str) -> dict[str, Any]:
        message, self._next = self._peek(), None
        if message["kind"] != kind:
            theirs, ours = (_DOING.get(each, "makes a step") for each in (message["kind"], kind))
            self._differ("steps", None, causes.other_path(theirs, ours))
        return message

    def _differ(self, name: str, error: float | None, cause: str) -> NoReturn:
        error = error if error is not None and error < torch.inf else None
        difference = {"step": self.step, "name": name, "error": error, "likely_cause": cause}
        self.channel.report({**self._row, "step": self.step, "difference": difference})
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        os._exit(0)  # the script must not catch it

    def settings(self, given: Mapping[str, Any]) -> dict[str, Any]:
        run = self._run = self._receive("start")
        # Where float16 overflows depends on the layout, so the other run says which steps to skip.
        is_here = run["precision"] != "16-mixed" and (run["precision"] in PRECISIONS or run["accelerator"] == "cpu")
        return {
            **given,
            **{"accelerator": "cpu", "strategy": "reference", "environment": "local", "devices": 1, "mesh": None},
            **{name: run[name] for name in ("seed", "memory_format")},
            **{"exact": True, "offload": False, "recompute": False},
            "precision": run["precision"] if is_here else "32",
            "plugins": [*(given.get("plugins") or ()), _GlobalBatch(run["replicas"])],
        }

    def begin(self) -> None:
        self.channel.report({"run": self._run})
        # Plain PyTorch would have no gather to stop a gradient. The script may expect none behind it, and call `numpy`.
        self.gathers_gradients = self._run["parts"] > 1
        if self._run["parts"] > 1 and self.parts.exact:
            self.parts.exact.ignore_order()
        Tensor.numpy = functools.partialmethod(_NUMPY, force=True)  # type: ignore[method-assign,assignment]

    def prepared(self, models: Sequence[nn.Module], loaders: Sequence[Loader]) -> None:
        if not models and not loaders:
            return
        message = self._receive("prepare")
        for loader, size in zip(loaders, message["sizes"], strict=False):
            if size and type(loader.batch_sampler) is BatchSampler:  # the script may have divided it by the ranks
                loader.batch_sampler.batch_size = size
        for name, tensor in self.tensors(models):
            if (theirs := message["weights"].get(name)) is None or theirs.shape != tensor.shape:
                self._differ(name, None, causes.OTHER_MODEL)
            _take(tensor, theirs)
            self._earlier[name] = theirs

    def optimizer_step(self, run: Callable[[], StepResult]) -> StepResult:
        if self._peek()["kind"] != "skipped":
            return run()
        self._receive("skipped")
        assert self.parts.exact is not None
        self.parts.exact.stepped()  # the other's draws move on with a skipped step too
        self.channel.report({"step": self.step, "skipped": True})
        self.next_step()
        return StepResult(skipped=True)

    def _names_in(self, optimizer: Optimizer) -> list[str]:
        names = {id(each): name for name, each in reversed(list(self.tensors()))}
        return [names.get(id(each), f"parameter {at}") for at, each in enumerate(parameters_of(optimizer))]

    def before_update(self, optimizer: Optimizer) -> None:
        message, parameters, names = self._receive("gradients"), parameters_of(optimizer), self._names_in(optimizer)
        self._tolerance = errors.tolerance_of(self._run["precision"], parameters)
        own = self.evidence.summary() | {"joined": self._replay.joined, "apart": self._replay.apart}
        step = causes.Step(self._run, message["ranks"], own, self._tolerance)
        self._row = {"samples": step.samples, "loss": step.losses}
        if cause := causes.of_samples(step, message["reads_unprepared"]):
            self._differ("samples", None, cause)
        self._compare_unheld(message["unheld"])
        ours = [None if each is None else on_host(each) for each in gradients_in(optimizer)]
        if not errors.fit(message["gradients"], parameters):
            self._differ("parameters", None, causes.OTHER_MODEL)
        found = errors.relative(message["gradients"], ours)
        self._judge_gradients(step, found, parameters, names)
        for name, gradient in zip(names, ours, strict=True):
            if gradient is not None and not gradient.isfinite().all():
                self._differ(name, None, causes.NOT_FINITE)
        for parameter, theirs in zip(parameters, message["gradients"], strict=True):
            if parameter.grad is not None and theirs is not None and not parameter.grad.is_sparse:
                _take(parameter.grad, theirs)
        self._before_update = [on_host(each) for each in parameters]

    def _judge_gradients(
        self, step: causes.Step, found: errors.Errors, parameters: Sequence[Tensor], names: Sequence[str]
    ) -> None:
        tolerance = self._tolerance
        self._row["gradients"] = max(found.errors, default=0.0)
        lasting = self._streaks.add(parameters, found.own, tolerance.lasting, self.functions.jumps)
        is_wide = self._row["gradients"] > tolerance.each or found.least > tolerance.closest
        if is_wide or any(lasting):
            worst, error = errors.largest(names, found.own if is_wide else lasting)
            alone = worst if found.least < error / 10 else None
            self._differ(worst, error, causes.of_gradients(step, found.scale, alone))
        if step.has_scaled_loss():
            self._differ("loss", None, causes.of_gradients(step, found.scale, None))

    def _compare_unheld(self, theirs: Mapping[str, Tensor]) -> None:
        """Compare what the script has done by hand, since the last step, to the weights that no optimizer holds."""
        ours = {name: each for name, each in self.unheld().items() if name in theirs}
        found = []
        for name, weight in ours.items():
            if theirs[name].shape != weight.shape:
                self._differ(name, None, causes.OTHER_MODEL)
            if (before := self._earlier.get(name)) is not None and before.shape == weight.shape:
                found.append((errors.of_update(theirs[name], weight, before), name))
            _take(weight, theirs[name])
        error, worst = max(found, default=(0.0, ""))
        if error > self._tolerance.each:
            self._differ(worst, error, causes.of_unheld(self._run))
        self._earlier = {name: theirs[name] for name in ours}

    def after_update(self, optimizer: Optimizer) -> None:
        message, parameters, buffers = self._receive("weights"), parameters_of(optimizer), self.buffers()
        found = map(errors.of_update, message["weights"], parameters, self._before_update)
        worst, error = errors.largest(self._names_in(optimizer), list(found))
        self._row["weights"], settings = error, list(zip(message["settings"], settings_of(optimizer), strict=False))
        if cause := causes.of_settings(self._run, settings):
            self._differ(worst, error, cause)
        if error > self._tolerance.update:
            self._differ(worst, error, causes.of_update(self._run, type(optimizer).__name__))
        theirs = [message["buffers"].get(name) for name in buffers]
        if errors.fit(theirs, list(buffers.values())):  # a cache may have the size of a rank's batch
            worst, error = errors.largest(list(buffers), errors.relative(theirs, list(buffers.values())).errors)
            if error > self._tolerance.each:
                self._differ(worst, error, causes.BUFFER)
            for buffer, each in zip(buffers.values(), theirs, strict=True):
                _take(buffer, each)
        for parameter, each in zip(parameters, message["weights"], strict=True):
            _take(parameter, each)
        self.channel.report({**self._row, "step": self.step})
        self._row, self._before_update = {}, []
        self.next_step()


def _take(tensor: Tensor, theirs: Tensor | None) -> None:
    if theirs is not None:
        tensor.data.copy_(theirs)
