"""An optimizer's closure, as one process would run it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from attrs import define, field
from torch import Tensor

from core._contracts.errors import CoreError
from core._distributed.communicator import Communicator
from core._distributed.reductions import weighted_means
from core._training.gradients import Gradients

Closure = Callable[[], Any]


class Overflow(Exception):
    """Leaves `optimizer.step` from inside its closure, before it has changed anything."""


@define
class GlobalClosure:
    """Leaves the gradients settled and returns the loss of all ranks, so that a line search takes one path.

    Attributes:
        may_have_moved: The optimizer has had gradients to change the weights with.
        weights: What each backward inside has weighed this rank by, and whether that is a count.
    """

    closure: Closure
    parameters: list[Tensor]
    gradients: Gradients
    comm: Communicator
    may_have_moved: bool
    weights: list[tuple[float | Tensor, bool]] = field(factory=list)

    def __call__(self) -> Any:
        scale = self.gradients.loss_scale
        while True:
            self.weights, used = [], scale and scale.value
            loss = self.closure()
            overflowed = self.gradients.settle(self.parameters, may_wait=False)
            if loss is not None and self.comm.world_size > 1:
                (loss,) = weighted_means(self.comm, [loss], self._weight(), of_nothing=0.0)
            if overflowed and not self.may_have_moved:
                raise Overflow(loss)
            self.may_have_moved = True
            if not overflowed or not scale or scale.value == used:
                return loss
            # It is too late to skip the step, so try again with the lowered scale.
            for parameter in self.parameters:
                parameter.grad = None

    def _weight(self) -> float | Tensor:
        if counts := [weight for weight, is_count in self.weights if is_count]:
            return sum(counts)
        if len(self.weights) > 1 and len({float(weight) for weight, _ in self.weights}) > 1:
            raise CoreError(
                "This closure runs over batches that are not split alike among the ranks, so the mean of its loss "
                "would not be one process's. Give each rt.backward a count=, and return the mean over those counts."
            )
        return self.weights[0][0] if self.weights else 1.0
