"""What saving and loading share: the runtime's parts, and steps that fail on all ranks or on none."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from attrs import field, frozen

from core._checkpoint.drafts import UNCONFIRMED
from core._contracts.errors import CoreError, describe
from core._data.loader import Loaders
from core._distributed.communicator import Communicator
from core._distributed.objects import broadcast_object, first_problem
from core._model.context import Context
from core._model.preparation import Preparation
from core._training.gradients import Gradients
from core._training.training import Training

T = TypeVar("T")


@frozen(kw_only=True)
class Parts(Context):
    """The runtime's context, with the parts above it whose state a checkpoint holds."""

    preparation: Preparation
    gradients: Gradients
    training: Training
    loaders: Loaders
    doubted: set[str] = field(factory=set)  # the data folders that a load has found damaged, or has passed over

    @property
    def comm(self) -> Communicator:
        return self.groups.world

    def together(self, failure: str, step: Callable[[], T]) -> T:
        """Run `step` on every rank, and return this rank's result. If it raises anywhere, raise everywhere."""
        result: Any = None
        cause = problem = None
        try:
            result = step()
        except Exception as error:
            cause, problem = error, str(error) if isinstance(error, CoreError) else f"{describe(error)}."
        problem, failed = first_problem(self.comm, problem)
        if problem is not None:
            where = f" on rank {failed[0]}" if len(failed) < self.comm.world_size else ""
            message = problem if problem.startswith(UNCONFIRMED) else f"{failure}{where}. {problem}"
            raise CoreError(message) from None if isinstance(cause, CoreError) else cause
        return result  # type: ignore[no-any-return]

    def from_first(self, failure: str, step: Callable[[], T]) -> T:
        """Run `step` on rank 0, and give all ranks its result or its failure."""
        result = self.together(failure, lambda: None if self.comm.rank else step())
        return broadcast_object(self.comm, result) if self.comm.world_size > 1 else result  # type: ignore[return-value]

    def flush(self) -> None:
        """Run a lazy device's pending work on all ranks, so that one alone can read a tensor."""
        if self.comm.strategy.accelerator.lazy:
            self.marker.cut()
