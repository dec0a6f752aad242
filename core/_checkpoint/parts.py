"""What saving and loading share: the runtime's parts, and steps that fail on all ranks or on none."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from attrs import frozen

from core._contracts.errors import CoreError, describe
from core._data.loader import Loaders
from core._distributed.communicator import Communicator
from core._distributed.objects import gather_objects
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

    @property
    def comm(self) -> Communicator:
        return self.groups.world

    def together(self, failure: str, step: Callable[[], T]) -> list[T]:
        """Run `step` on every rank, and return all results. If it raises anywhere, raise everywhere."""
        result: Any = None
        cause = problem = None
        try:
            result = step()
        except Exception as error:
            cause, problem = error, str(error) if isinstance(error, CoreError) else f"{describe(error)}."
        rows = gather_objects(self.comm, (problem, result))
        if failed := [rank for rank, (each, _) in enumerate(rows) if each]:
            where = f" on rank {failed[0]}" if len(failed) < len(rows) else ""
            raise CoreError(f"{failure}{where}. {rows[failed[0]][0]}") from (
                None if isinstance(cause, CoreError) else cause
            )
        return [each for _, each in rows]

    def flush(self) -> None:
        """Run a lazy device's pending work on all ranks, so that one alone can read a tensor."""
        if self.comm.strategy.accelerator.lazy:
            self.marker.cut()
