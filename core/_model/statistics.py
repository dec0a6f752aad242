"""Keep one set of running statistics on all ranks, though each rank's norm layers see only its own batches."""

from __future__ import annotations

from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from core._distributed.communicator import Communicator
from core._distributed.reductions import reduce_flat
from core._model.context import Context


def has_statistics(module: nn.Module) -> bool:
    """Whether it is one of torch's batch norms or instance norms."""
    return "track_running_stats" in vars(module)


class RunningStatistics:
    """Averages them at each step and save, and around the passes over a loader, as after `swa_utils.update_bn`."""

    def __init__(self, context: Context) -> None:
        self._comm, self._models, events = context.groups.model, context.models, context.events
        self._copies: WeakKeyDictionary[nn.Module, None] = WeakKeyDictionary()  # of prepared models, called in training
        # A lazy device runs this in the step's graph. Elsewhere it follows the step, and so a closure's last call.
        (events.stepping if self._comm.strategy.accelerator.lazy else events.stepped).append(self._synchronize)
        # Within a step, a checkpoint holds each rank's own, so that saving does not change the run.
        events.saving.append(lambda optimizers, is_within_step: None if is_within_step else self._synchronize())
        events.ranks_meet.append(self._synchronize_with_copies)
        events.calling.append(self._note_copy)

    def _note_copy(self, model: nn.Module) -> None:
        if model.training and model not in self._models:
            self._copies[model] = None

    def _synchronize(self, *_: object) -> None:
        if self._comm.strategy.broadcasts_buffers:
            self._comm.broadcast_into([each.data for each in self._models.synced_buffers(self._models.modules())])
        else:
            _average(self._comm, self._models.synced_buffers(filter(has_statistics, self._models.modules())))

    def _synchronize_with_copies(self) -> None:
        modules = [each for model in self._copies for each in model.modules() if has_statistics(each)]
        self._copies.clear()
        if any(map(has_statistics, self._models.modules())):
            self._synchronize()
            # One rank may have used a copy alone.
            buffers = self._models.synced_buffers(modules)
            if self._comm.are_equal(len(buffers)):
                _average(self._comm, buffers)


@torch.no_grad()
def _average(comm: Communicator, buffers: list[Tensor]) -> None:
    """Average the distances from the largest value, so that equal values stay the same. Counters take the largest."""

    def mean(flat: Tensor) -> Tensor:
        largest = reduce_flat(comm, flat.clone(), "max", None)
        return largest + reduce_flat(comm, flat - largest, "mean", None) if flat.is_floating_point() else largest

    for buffer, average in zip(buffers, comm.exchange(buffers, mean), strict=True):
        buffer.data.copy_(average)  # through `data`, or autograd would refuse a backward that is still to come
