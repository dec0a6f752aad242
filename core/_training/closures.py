"""An optimizer's closure, as one process would run it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from core._contracts.errors import warn
from core._distributed.communicator import Communicator
from core._distributed.reductions import weighted_means
from core._training.scaling import SMALLEST_SCALE, LossScale
from core._training.sets import Members

Closure = Callable[[], Any]


class Overflow(Exception):
    """Leaves `optimizer.step` from inside its closure, before it has changed anything."""


class GlobalClosure:
    """It leaves the gradients settled and returns the loss of all ranks, so that a line search takes one path."""

    def __init__(
        self,
        closure: Closure,
        settle: Callable[[], bool],
        own: Members,
        comm: Communicator,
        scale: LossScale | None,
        may_have_moved: bool,
    ) -> None:
        self._closure, self._settle, self._own, self._comm, self._scale = closure, settle, own, comm, scale
        self._may_have_moved = may_have_moved  # the optimizer has had gradients to change the weights with
        self._weights: list[float] = []
        self._count: float | Tensor | None = None

    def weigh(self, weight: float | Tensor, counted: bool) -> None:
        """Called by each backward inside."""
        if counted:
            self._count = weight if self._count is None else self._count + weight
        else:
            self._weights.append(float(weight))

    def __call__(self) -> Any:
        while True:
            self._weights, self._count = [], None
            loss = self._closure()
            overflowed = self._settle()
            if loss is not None and len(set(self._weights)) > 1:
                warn(
                    "This closure runs over batches that are not split alike among the ranks, so the mean of its loss "
                    "is not one process's. Give each rt.backward a count=, and return the mean over those counts."
                )
            if loss is not None and self._comm.world_size > 1:
                weight = [1.0, *self._weights][-1] if self._count is None else self._count
                (loss,) = weighted_means(self._comm, [loss], weight, of_nothing=0.0)
            if overflowed and not self._may_have_moved:
                raise Overflow(loss)
            self._may_have_moved = True
            if not overflowed or not self._scale or self._scale.value in (SMALLEST_SCALE, self._scale.used):
                return loss
            # It is too late to skip the step, so try again with the lowered scale.
            for parameter in (each for members in self._own.values() for each in members):
                parameter.grad = None
