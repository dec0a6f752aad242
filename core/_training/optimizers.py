"""What is known of each optimizer, and which parameters it holds now."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from attrs import define, field
from torch import Tensor
from torch.optim import Optimizer

from core._contracts.errors import CoreError
from core._model.models import Models
from core._model.placement import parameters_of
from core._model.preparation import Preparation
from core._training.gradients import Gradients


@define(eq=False)
class Record:
    """What is known of an optimizer. It does not refer to it, so that one which the script drops is freed."""

    number: int
    steps: int = 0  # since its parameters last changed
    draws: bool = False  # its step draws random numbers
    ids: list[int] = field(factory=list)  # of its parameters, when they were last taken in
    hooks: ExitStack = field(factory=ExitStack)


class Optimizers:
    """The optimizers that train a runtime's models. `on_new` is called for each one when it is registered."""

    def __init__(
        self, models: Models, preparation: Preparation, gradients: Gradients, on_new: Callable[[Optimizer], None]
    ) -> None:
        self._models, self._preparation, self._gradients, self._on_new = models, preparation, gradients, on_new
        self._records: dict[int, Record] = {}  # by the optimizer's id, which is quicker than a weak key
        self._numbers = itertools.count()

    def __contains__(self, optimizer: Optimizer) -> bool:
        return id(optimizer) in self._records

    def __getitem__(self, optimizer: Optimizer) -> Record:
        return self._records[id(optimizer)]

    def register(self, optimizer: Optimizer) -> list[Tensor]:
        """Take note of an optimizer and of the parameters that it holds now, which it returns."""
        if (record := self._records.get(id(optimizer))) is None:
            if not isinstance(optimizer, Optimizer):
                raise CoreError(f"optimizer_step takes a torch.optim.Optimizer, not a {type(optimizer).__name__}.")
            self._preparation.follow(optimizer)
            record = self._records[id(optimizer)] = Record(next(self._numbers))
            weakref.finalize(optimizer, self._records.pop, id(optimizer), None)
            self._models.optimizers[optimizer] = None
            self._on_new(optimizer)
        parameters = parameters_of(optimizer)
        if (ids := list(map(id, parameters))) != record.ids:
            record.ids, record.steps = ids, 0
            self._gradients.take_in(parameters)
            self._gradients.states.add_optimizer(record.number, parameters)
        return parameters

    def close(self) -> None:
        for record in list(self._records.values()):
            record.hooks.close()


def follow_method(optimizer: Optimizer, name: str, then: Callable[[Optimizer], None], undo: ExitStack) -> None:
    """Call `then` after each call of one of the optimizer's methods, for which torch has no hook."""
    reference, earlier = weakref.ref(optimizer), vars(optimizer).get(name)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def method(*args: Any, **kwargs: Any) -> Any:
        if (target := reference()) is not None:
            result = earlier(*args, **kwargs) if earlier else getattr(type(target), name)(target, *args, **kwargs)
            then(target)
            return result

    def restore() -> None:
        if (target := reference()) is not None and vars(target).get(name) is method:
            vars(target).update({name: earlier}) if earlier else vars(target).pop(name)

    vars(optimizer)[name] = method
    undo.callback(restore)
