"""Compare now and then what should be equal on all ranks, and make it so.

The copies of a weight are equal only as long as all that writes to them is equal, which the runtime cannot see.
"""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from core._contracts.errors import CoreError, log, warn
from core._data.tracker import BatchTracker
from core._distributed.layout import Groups
from core._distributed.objects import broadcast_object, gather_objects
from core._model.calls import Calls
from core._model.models import Models
from core._model.placement import KERNEL_OPTIONS
from core._utils.checksums import checksum
from core._utils.trees import flatten

_NEW = "It came after prepare, with each rank's own values. Call rt.prepare(model) again before you use a new layer."
_WRITTEN = (
    "Something wrote to it differently on each rank: a layer that sets itself from its first batch, random numbers, or "
    "a value such as a rank's own loss. Make such writes before prepare, or share their result with rt.broadcast_."
)
_SPLIT = (
    " Or it is used on a tensor that a ParallelStyle has split, and so has only one rank's part of its gradient: "
    "give those layers as 'column' and 'row'."
)
_SETTING = (
    "A sweep, or a schedule that follows a rank's own loss, may have chosen it on each rank. Share the value with "
    "rt.broadcast, and reduce a metric before it steers a schedule."
)


class Replicas:
    """Each `compare` is a collective, and returns whether the ranks differed. With `debug` that is an error."""

    def __init__(self, groups: Groups, models: Models, calls: Calls, tracker: BatchTracker) -> None:
        comm, self._shards = groups.model, models.shards
        self._comm, self._models, self._calls, self._tracker = comm, models, calls, tracker
        self._debug, self._lazy = comm.strategy.config.debug, comm.strategy.accelerator.lazy
        self._told: set[str] = set()
        self._inputs: list[list[int]] = []
        self._steps = 0
        self._may_repeat = comm.strategy.config.seed is not None and groups.gradients.world_size > 1
        self._written = _WRITTEN + _SPLIT * (groups.same_data.world_size > 1)
        calls.on_inputs = self._note_inputs if self._may_repeat else None

    def _report(self, fact: str, cause: str, remedy: str) -> None:
        if self._debug:
            raise CoreError(f"{fact}. {cause}")
        log("%s", fact)
        if cause not in self._told and self._comm.rank == 0:
            self._told.add(cause)
            warn(f"{fact}, so all ranks go on from rank 0's {remedy}. {cause}")

    def compare_settings(self, optimizer: Optimizer) -> bool:
        ours = [
            {key: _plain(value) for key, value in group.items() if key not in KERNEL_OPTIONS and _is_setting(value)}
            for group in optimizer.param_groups
        ]
        first, *others = gather_objects(self._comm, ours)
        differences = [
            f"{key} is {one[key]!r} on rank 0 and {other[key]!r} on rank {rank}"
            for rank, groups in enumerate(others, 1)
            for one, other in zip(first, groups, strict=False)
            for key in one
            if key in other and repr(one[key]) != repr(other[key]) and one[key] != other[key]
        ]
        if differences:
            self._report(
                f"The ranks' {type(optimizer).__name__} optimizers differ: {differences[0]}", _SETTING, "settings"
            )
            shared = [
                {key: group[key] for key in keys} for group, keys in zip(optimizer.param_groups, ours, strict=True)
            ]
            for group, settings in zip(optimizer.param_groups, broadcast_object(self._comm, shared), strict=False):
                for key, value in settings.items():
                    group[key] = group[key].copy_(value) if isinstance(group.get(key), Tensor) else value
        return bool(differences)

    def compare_weights(
        self, optimizers: Iterable[Optimizer], new: Sequence[Tensor] = (), buffers: bool = True
    ) -> bool:
        """`new` are the parameters that have not been prepared. The `optimizers` get rank 0's state with a weight."""
        # Running statistics follow each rank's own batches, until the next step.
        modules = (each for each in self._models.modules() if buffers and not hasattr(each, "running_mean"))
        tensors = [*self._models.parameters(), *self._models.synced_buffers(modules)]
        tensors = [each for each in tensors if not each.is_meta]
        if len({count for (count,) in self._comm.gather_integers([len(tensors)])}) > 1:
            raise CoreError(
                "The ranks' models no longer have the same weights and buffers. Make each change to a prepared model "
                "on every rank."
            )
        if not (apart := self._apart(tensors)):
            return False
        others = f" and {len(apart) - 1} more" if len(apart) > 1 else ""
        cause = _NEW if any(each is apart[0] for each in new) else self._written
        self._report(f"The ranks hold different values of {self._name(apart[0])}{others}", cause, "weights")
        sharded = [each for each in apart if self._shards.is_sharded(each)]
        whole = [each for each in apart if not self._shards.is_sharded(each)]
        self._comm.broadcast_into([each.data if not self._lazy else each for each in whole if not each.is_sparse])
        for optimizer in optimizers:
            states = broadcast_object(self._comm, [optimizer.state.get(each) for each in whole])
            for tensor, state in zip(whole, states if self._comm.rank else (), strict=False):
                if state:
                    optimizer.state[tensor].update(state)
            held = flatten([optimizer.state.get(each) for each in sharded])
            sharded += [each for each in held if isinstance(each, Tensor) and self._shards.is_sharded(each)]
        for tensor in sharded:
            self._shards.fill(tensor, self._shards.whole(tensor))
        return True

    def _apart(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Those of which two ranks hold the same boxes, with different numbers in them."""
        boxes = list(map(self._shards.boxes, tensors))
        sums = iter(self._checksums([local for each in boxes for local, _ in each]))
        places = [hash(tuple((start, tuple(local.shape)) for local, start in each)) for each in boxes]
        contents = [hash(tuple(next(sums) for _ in each)) for each in boxes]
        rows = self._comm.gather_integers(places + contents)
        return [
            tensor
            for at, tensor in enumerate(tensors)
            if len({(row[at], row[len(tensors) + at]) for row in rows}) > len({row[at] for row in rows})
        ]

    def _checksums(self, tensors: Sequence[Tensor]) -> list[int]:
        """A lazy device would compile a graph for them."""
        sums = [checksum(each.cpu() if self._lazy else each) for each in tensors]
        return torch.stack([each.to(sums[0].device) for each in sums]).tolist() if sums else []

    def _name(self, tensor: Tensor) -> str:
        for model in self._models:
            for name, each in (*model.named_parameters(), *model.named_buffers()):
                if each is tensor:
                    return f"{type(model).__name__}.{name}"
        return f"a parameter of shape {tuple(tensor.shape)}"

    def _note_inputs(self, inputs: Any) -> None:
        """Of the first call that trains in a step."""
        if torch.is_grad_enabled() and not self._tracker.has_seen_batch:
            self._inputs.append(self._checksums([each for each in flatten(inputs) if isinstance(each, Tensor)]))
            self._calls.on_inputs = None

    def compare_batches(self) -> None:
        """With a seed, what a script draws before training is alike on all ranks, and that may be its batches."""
        self._steps += 1
        if self._steps > 2 or not self._may_repeat:
            return
        self._calls.on_inputs = self._note_inputs if self._steps == 1 else None
        rows = gather_objects(self._comm, self._inputs) if self._steps == 2 else [[]]
        alike = len(rows[0]) == 2 and rows[0][0] != rows[0][1] and all(row == rows[0] for row in rows)
        if alike and self._comm.rank == 0:
            warn(
                "All ranks train on the same batches, so the work is only repeated. With seed=, what is drawn before "
                "training is alike on all ranks. Use a prepared DataLoader, or take each rank's part of a batch's "
                "indices: indices[rt.data_rank :: rt.data_world_size]."
            )


def _is_setting(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_setting, value))
    return (
        value is None or isinstance(value, numbers.Number | str) or (isinstance(value, Tensor) and value.numel() == 1)
    )


def _plain(value: Any) -> Any:
    return tuple(map(_plain, value)) if isinstance(value, tuple) else value.item() if hasattr(value, "item") else value
