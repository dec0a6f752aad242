"""Take in what a script has done to its gradients between two calls of the runtime: zeroing, edits and assignments."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from core._contracts.errors import CoreError
from core._data.tracker import BatchTracker
from core._distributed.shards import gradients_of
from core._model.context import Context
from core._training.counts import Counter
from core._training.states import GradientSet, Members, Stage, States

_EDITED_LOCALLY = (
    "The gradients were changed before they were averaged over the ranks, as after a backward inside no_sync, so the "
    "change saw only this rank's part. Make the last backward with rt.backward, outside no_sync. To clip, "
    "rt.clip_grad_norm works anywhere."
)
_EDITED_APART = (
    "The ranks have changed their averaged gradients differently, as by adding noise or a gradient of their own. "
    "Draw such noise from a torch.Generator that is seeded alike on all ranks. Average anything else with rt.mean "
    "before you add it, or add its loss to a backward."
)
_ASSIGNED_UNEVENLY = (
    "Each rank has assigned gradients of its own, which would weigh the ranks equally, but this loader splits a batch "
    "unevenly. Average them with rt.mean before you assign them, or set drop_last=True."
)


class Changes:
    """What a rank sees here is its own, so the ranks exchange it before it leads to a collective.

    Attributes:
        norms: By the stop that follows if the ranks differ in it, a hash of the norms of the changed gradients.
        dropped: The overflow flags of gradients that were zeroed without a step.
    """

    def __init__(self, context: Context, tracker: BatchTracker, states: States, counter: Counter) -> None:
        self._comm, self._models, self._shards = context.groups.model, context.models, context.models.shards
        self._tracker, self._states, self._counter = tracker, states, counter
        self.norms = dict.fromkeys((_EDITED_APART, _ASSIGNED_UNEVENLY), 0)
        self.dropped: list[Tensor] = []

    def survey(self, finds_zeros: bool = False) -> Members:
        """Take in the script's changes, and return all sets with their members, in an order that the ranks share."""
        sets = self._states.grouped(self._models.parameters())
        for gradient_set, members in sets.items():
            if changed := list(filter(self._states.has_changed, members)):
                # Only the numbers tell `grad.zero_()` from other edits. They are read where the difference matters.
                matters = finds_zeros or gradient_set.has_history or self._states.at(members, Stage.LOCAL)
                if not gradients_of(changed) or (matters and not self.has_numbers(changed)):
                    self.zeroed(changed)
                else:
                    self._take_edit(gradient_set, changed)
        return sets

    def has_numbers(self, parameters: list[Tensor]) -> bool:
        """Tell whether a gradient is not zero. This rank's shards alone may be empty, or zero by chance."""
        largest = self._shards.norm(gradients := gradients_of(parameters), torch.inf).reshape(1).float()
        is_sharded = any(map(self._shards.is_sharded, gradients))
        return bool(self._comm.reduce(largest.to(self._comm.device), "sum", None) if is_sharded else largest)

    def _take_edit(self, gradient_set: GradientSet, changed: list[Tensor]) -> None:
        """Restage changed gradients. Those that a backward made have to stay equal, and any others get averaged."""
        states, edited = self._states, [each for each in changed if id(each) in self._states.reached]
        if states.is_stepped(gradient_set) and (self._counter.is_local or states.at(edited, Stage.LOCAL)):
            raise CoreError(_EDITED_LOCALLY)
        whole = [each for each in gradients_of(changed) if not self._shards.is_sharded(each)]
        if whole and (edited or self._tracker.expects_uneven) and not self._comm.strategy.accelerator.lazy:
            fault, norm = _EDITED_APART if edited else _ASSIGNED_UNEVENLY, self._shards.norm(whole, 2).nan_to_num()
            self.norms[fault] = hash((self.norms[fault], norm.item()))
        gradient_set.close_count()
        states.stamp(changed, Stage.REDUCED if edited else Stage.LOCAL)

    def check_norms(self, by_rank: Sequence[set[int]]) -> None:
        """Stop if the ranks' `norms` differ, among those that have one."""
        self.norms = dict.fromkeys(self.norms, 0)
        for fault, values in zip(self.norms, by_rank, strict=True):
            if len(values - {0}) > 1:
                raise CoreError(fault)

    def zeroed(self, parameters: list[Tensor]) -> None:
        """Note that gradients were zeroed. A set starts anew once it has none left."""
        states = self._states
        shared = parameters if self._comm.world_size > 1 else []
        local = [each for each in shared if states.stage(each) is Stage.LOCAL or states.is_assigned(each)]
        self.forget(parameters, Stage.EMPTY)
        for each in (each for each in states.grouped(parameters) if each.has_history):
            if not states.at(states.grouped(self._models.parameters()).get(each, []), Stage.LOCAL, Stage.REDUCED):
                self.dropped += [] if each.overflow is None else [each.overflow]
                each.count = each.overflow = None
        states.stamp(local, Stage.LOCAL)  # this rank may have zeros where another has None

    def forget(self, parameters: list[Tensor], stage: Stage) -> None:
        """Forget which backwards have made these gradients."""
        self._states.stamp(parameters, stage)
        self._states.reached.difference_update(map(id, parameters))
        for parameter in parameters if self._counter.base else ():
            self._counter.base.pop(id(parameter), None)
