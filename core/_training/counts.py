"""`backward(count=)`: keep the gradients at the exact mean over everything that was counted since the last step.

The total is known only at the step. Rather than add up sums, which could overflow float16 and would mislead whoever
reads `.grad`, each call shrinks what is there and adds its own share. Between two exchanges a rank's gradients are a
mean over `shared / ranks + local` items: its part of what all ranks know of, and what it has counted alone since.
"""

from __future__ import annotations

import reprlib
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import attrs
import torch
from attrs import define, field
from torch import Tensor
from torch.optim import Optimizer

from core._contracts.errors import CoreError
from core._distributed.communicator import Communicator
from core._distributed.shards import Shards, gradients_of
from core._model.models import Models
from core._model.placement import parameters_of


def whole_number(count: Any) -> int:
    value = count.item() if hasattr(count, "item") and count.reshape(-1).shape == (1,) else count
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 2**40 or value % 1:
        raise CoreError(
            f"count={reprlib.repr(count)} is not valid. Give the number of samples or tokens that the loss is the "
            "mean of, such as (labels != -100).sum()."
        )
    return int(value)


@define(eq=False)
class Window:
    """What has been counted into one optimizer's gradients."""

    shared: int = 0
    local: int = 0
    closed: bool = False  # a call without a count has been added
    base: dict[Tensor, Tensor] = field(factory=dict)  # this rank's rows of gradients that were there before
    witnesses: list[tuple[Tensor, int]] = field(factory=list)  # parameters, and the versions of their gradients

    def witness(self, parameters: list[Tensor]) -> None:
        self.witnesses = [(each, each.grad._version) for each in parameters if each.grad is not None]


_Open = list[tuple[Window, list[Tensor]]]


class Counts:
    def __init__(self, comm: Communicator, models: Models, shards: Shards) -> None:
        self._comm, self._models, self._shards = comm, models, shards
        # Optimizers may step at different times. Parameters without a known one are under `self`.
        self.windows: weakref.WeakKeyDictionary[Any, Window] = weakref.WeakKeyDictionary()
        self.in_use = False
        self.unshared = False  # the ranks' gradients are means over different counts

    def _groups(self) -> Iterator[tuple[Any, list[Tensor]]]:
        seen: set[int] = set()
        for owner in (*self._models.optimizers, self):
            candidates = parameters_of(owner) if isinstance(owner, Optimizer) else self._models.parameters()
            yield owner, [each for each in candidates if id(each) not in seen]
            seen.update(map(id, candidates))

    def _open(self) -> _Open:
        return [(self.windows[owner], parameters) for owner, parameters in self._groups() if owner in self.windows]

    def bases(self) -> list[Tensor]:
        return [base for window in self.windows.values() for base in window.base.values()]

    @contextmanager
    def adding(self, count: int, exchange: bool) -> Iterator[float]:
        """Around one counted backward. Yields the weight of its loss."""
        self.in_use = True
        windows = [(self._window(owner, parameters), parameters) for owner, parameters in self._groups() if parameters]
        before = self._masses(windows)
        for window, _ in windows:
            window.local += count
        if exchange:
            self._exchange(windows)
        self.unshared = not exchange
        after = self._masses(windows)
        # One backward has one weight, so windows with different totals share a unit while it runs.
        unit = max(after, default=0) or 1
        self._rescale(windows, [mass / unit for mass in before], take_base=True)
        try:
            yield count * self._comm.world_size / unit
        finally:
            self._rescale(windows, [unit / mass if mass else 1 for mass in after], add_base=True)

    def share(self) -> None:
        """Weigh the ranks' gradients so that their plain mean is the mean over all that they have counted."""
        if self.unshared:
            self.unshared, windows = False, self._open()
            before = self._masses(windows)
            self._exchange(windows)
            factors = [old / new if new else 1 for old, new in zip(before, self._masses(windows), strict=True)]
            self._rescale(windows, factors, take_base=True, add_base=True)

    def close(self) -> None:
        """A backward without a count comes next."""
        self.share()
        for window in self.windows.values():
            window.closed = True

    def adopt(self, optimizer: Optimizer) -> None:
        if self in self.windows:
            self.windows[optimizer] = attrs.evolve(self.windows[self])

    def stepped(self, optimizer: Optimizer) -> None:
        for owner, parameters in self._groups():
            if owner is optimizer or not gradients_of(parameters):
                self.windows.pop(owner, None)
        self.in_use = bool(self.windows)

    def current(self, owner: Any) -> Window | None:
        """Its window, unless the user has zeroed the gradients since, as when a step is dropped."""
        window = self.windows.get(owner)
        witnesses = window.witnesses if window else []
        touched = witnesses and all(each.grad is None or each.grad._version != version for each, version in witnesses)
        return None if touched and not self._shards.largest(gradients_of(each for each, _ in witnesses)) else window

    def _window(self, owner: Any, parameters: list[Tensor]) -> Window:
        if (window := self.current(owner)) is None:
            window = self.windows[owner] = Window()
            left = {each: each.grad for each in parameters if each.grad is not None}
            # Usually they are zeros. Asking a lazy device would cut its graph.
            if left and (self._comm.strategy.accelerator.lazy or self._shards.largest(list(left.values()))):
                window.base = {each: self._shards.rows(grad)[0].detach().clone() for each, grad in left.items()}
        if window.closed:
            raise CoreError(
                "Since the last step, a backward without count= has come between two that have one, so the mean cannot "
                "be kept exact. Add that loss to a counted one, or make its call the first or the last before the step."
            )
        return window

    def _masses(self, windows: _Open) -> list[int]:
        """In units of 1 / ranks, which keeps them whole."""
        return [window.shared + window.local * self._comm.world_size for window, _ in windows]

    def _exchange(self, windows: _Open) -> None:
        comm, totals = self._comm, self._masses(windows)
        if comm.world_size > 1:
            totals = comm.reduce(torch.tensor(totals, dtype=torch.int64).to(comm.device), "sum", None).tolist()
        for (window, _), total in zip(windows, totals, strict=True):
            window.shared, window.local = total // comm.world_size, 0

    @torch.no_grad()
    def _rescale(self, windows: _Open, factors: list[float], take_base: bool = False, add_base: bool = False) -> None:
        for (window, parameters), factor in zip(windows, factors, strict=True):
            based = [
                (self._shards.rows(each.grad)[0], window.base[each])
                for each in (parameters if window.base else ())
                if each.grad is not None and each in window.base
            ]
            for gradient, base in based if take_base else ():
                gradient.sub_(base)
            self._shards.multiply(gradients_of(parameters), factor)
            for gradient, base in based if add_base else ():
                gradient.add_(base)
            window.witness(parameters)
