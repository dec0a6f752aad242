"""Compare now and then what has to be equal on all ranks, and stop if it is not.

The copies of a weight are equal only as long as all that writes to them is equal, which the runtime cannot see.
"""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from core._contracts.errors import CoreError
from core._distributed.objects import gather_objects
from core._model.context import Context
from core._model.placement import KERNEL_OPTIONS
from core._model.statistics import has_statistics
from core._utils.checksums import checksum
from core._utils.seeds import derive

_WEIGHT = (
    "Something wrote to it differently on each rank: a layer that sets itself from its batch, as an Embedding with "
    "max_norm does, random numbers, or a value such as a rank's own loss. Make such writes before prepare, make them "
    "from values that all ranks share, or ask for rank 0's result with rt.broadcast_."
)
_SPLIT = (
    " Or it is used on a tensor that a ParallelStyle has split, and so has only one rank's part of its gradient: "
    "give those layers as 'column' and 'row'."
)
_BUFFER = (
    "It follows each rank's own batches. Update it from sums over all ranks, with rt.all_reduce. Or ask for rank 0's "
    "before each step, with rt.broadcast_(list(model.buffers())). If it is a cache, register it with persistent=False."
)


class Replicas:
    """Listens to the steps and the saves of the ranks that hold copies of one model."""

    def __init__(self, context: Context) -> None:
        self._context, self._comm, self._models = context, context.groups.model, context.models
        context.events.stepping.append(self._before_step)
        context.events.stepped.append(self._after_step)
        context.events.saving.append(self._before_save)

    def _before_step(self, optimizer: Optimizer, is_due: bool) -> None:
        if is_due:
            self.compare_settings([optimizer])

    def _after_step(self, optimizer: Optimizer, is_due: bool) -> None:
        if is_due:
            self.compare_weights()
            self._models.release_dropped()
            if self._comm is self._context.groups.world:
                self._context.randomness.compare_seeds()

    def _before_save(self, optimizers: Sequence[Optimizer], is_within_step: bool) -> None:
        self.compare_settings(optimizers)
        self.compare_weights(buffers=not is_within_step)

    def compare_settings(self, optimizers: Sequence[Optimizer]) -> None:
        ours = {
            (type(optimizer).__name__, at, key): _plain(value)
            for optimizer in optimizers
            for at, group in enumerate(optimizer.param_groups)
            for key, value in group.items()
            if key not in KERNEL_OPTIONS and _is_setting(value)
        }
        first, *others = [ours] if self._comm.are_equal(derive(ours)) else gather_objects(self._comm, ours)
        for rank, other in enumerate(others, 1):
            for key, value in first.items():
                if key in other and repr(value) != repr(other[key]) and value != other[key]:
                    raise CoreError(
                        f"The ranks' {key[0]} optimizers differ: {key[2]} is {value!r} on rank 0 and {other[key]!r} on "
                        f"rank {rank}. A sweep, or a schedule that follows a rank's own loss, may have chosen it on "
                        "each rank. Share the value with rt.broadcast, and reduce a metric before it steers a schedule."
                    )

    def compare_weights(self, buffers: bool = True) -> None:
        weights = [each for each in self._models.parameters() if not each.is_meta]
        modules = (each for each in self._models.modules() if buffers and not has_statistics(each))
        tensors = [*weights, *(each for each in self._models.synced_buffers(modules) if not each.is_meta)]
        if not self._comm.are_equal(len(tensors)):
            raise CoreError(
                "The ranks' models no longer have the same weights and buffers. Make each change to a prepared model "
                "on every rank."
            )
        # The bits of a NaN may differ from rank to rank. It comes from a loss or a gradient, and no write is to blame.
        if self._apart(tensors) and (apart := self._apart(tensors, levels_nans=True)):
            others = f" and {len(apart) - 1} more" if len(apart) > 1 else ""
            at = max(apart, key=lambda at: at >= len(weights))  # a buffer that differs makes weights differ too
            cause = (
                _BUFFER if at >= len(weights) else _WEIGHT + _SPLIT * (self._context.groups.same_data.world_size > 1)
            )
            raise CoreError(f"The ranks hold different values of {self._name(tensors[at])}{others}. {cause}")

    def _apart(self, tensors: Sequence[Tensor], levels_nans: bool = False) -> list[int]:
        """Find the positions of those of which two ranks hold the same boxes, with different numbers in them."""
        boxes, lazy = list(map(self._models.shards.boxes, tensors)), self._comm.strategy.accelerator.lazy
        # A lazy device would compile a graph for the checksums.
        parts = (local.cpu() if lazy else local for each in boxes for local, _ in each)
        found = [checksum(part.to_dense().nan_to_num(0.5) if levels_nans else part) for part in parts]
        sums = iter(torch.stack([each.to(found[0].device) for each in found]).cpu().tolist() if found else [])
        places = [hash(tuple((start, tuple(local.shape)) for local, start in each)) for each in boxes]
        contents = [hash(tuple(next(sums) for _ in each)) for each in boxes]
        if self._sums_agree(tensors, [hash(each) % 2**31 for each in zip(places, contents, strict=True)]):
            return []
        rows = self._comm.gather_integers(places + contents)
        return [
            at
            for at in range(len(tensors))
            if len({(row[at], row[len(tensors) + at]) for row in rows}) > len({row[at] for row in rows})
        ]

    def _sums_agree(self, tensors: Sequence[Tensor], hashes: Sequence[int]) -> bool:
        """Compare the mean of each tensor's hash over all ranks with that over the ranks whose boxes count.

        The two are equal if all copies are, and that takes no rank's numbers to any other.
        """
        counts = [bool(self._models.shards.counted(each)) for each in tensors]
        ours = [[each, each * flag, flag] for each, flag in zip(hashes, counts, strict=True)]
        sums = self._comm.reduce(torch.tensor(ours, device="cpu").reshape(-1).to(self._comm.device), "sum", None)
        ranks = self._comm.world_size
        return all(total * number == part * ranks for total, part, number in sums.cpu().reshape(-1, 3).tolist())

    def _name(self, tensor: Tensor) -> str:
        names = (
            f"{type(model).__name__}.{name}"
            for model in self._models
            for name, each in (*model.named_parameters(), *model.named_buffers())
            if each is tensor
        )
        return next(names, f"a parameter of shape {tuple(tensor.shape)}")


def _is_setting(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_setting, value))
    return (
        value is None or isinstance(value, numbers.Number | str) or (isinstance(value, Tensor) and value.numel() == 1)
    )


def _plain(value: Any) -> Any:
    return tuple(map(_plain, value)) if isinstance(value, tuple) else value.item() if hasattr(value, "item") else value
