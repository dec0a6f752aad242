"""`gather_samples` and `mean`: the current batch's outputs from all ranks, without the fillers."""

from __future__ import annotations

import numbers
from typing import Any

import torch
from torch import Tensor

from core._contracts.errors import CoreError
from core._data.tracker import BatchTracker, Split
from core._distributed.collectives import Collectives, as_tensor
from core._distributed.layout import Groups
from core._distributed.objects import gather_objects
from core._distributed.reductions import weighted_means
from core._exact.norms import summed
from core._utils.trees import flatten, unflatten


def _is_list(value: Any) -> bool:
    """Tell whether a value has an item for each sample. torch's default collation makes a tuple of strings."""
    if type(value) is tuple:
        return bool(value) and all(isinstance(item, str | bytes) for item in value)
    return isinstance(value, list)


def _leaves(tree: Any) -> list[Any]:
    leaves = [leaf if _is_list(leaf) else as_tensor(leaf, "gather_samples") for leaf in flatten(tree, _is_list)]
    if any(not _is_list(leaf) and leaf.dim() == 0 for leaf in leaves):
        raise CoreError(
            "gather_samples takes one entry for each sample, but found a single number. "
            "Pass the values before their mean (reduction='none'), or use rt.mean."
        )
    return leaves


def _holds_columns(items: Any, size: int) -> bool:
    """Tell whether a list looks like `[x, y]`: each of its parts has one entry for each of `size` samples."""
    parts = [part for item in items for part in flatten(item, _is_list)]
    return any(isinstance(part, Tensor) for part in parts) and all(
        (_is_list(part) or (isinstance(part, Tensor) and part.dim())) and len(part) == size for part in parts
    )


class Samples:
    def __init__(self, collectives: Collectives, tracker: BatchTracker, groups: Groups) -> None:
        self._collectives, self._tracker, self._groups, self._comm = collectives, tracker, groups, groups.data
        self._were_columns: dict[int, bool] = {}

    def mean(self, tree: Any, count: int | Tensor | None, sync_grads: bool) -> Any:
        leaves = [leaf if isinstance(leaf, numbers.Real) else as_tensor(leaf, "mean") for leaf in flatten(tree)]
        share = (
            self._tracker.weight_in_forward(count is not None) if sync_grads else self._tracker.weight_in_mean(count)
        )
        weight = share if count is None else count * bool(share)
        add_up = self._add_up if sync_grads and torch.is_grad_enabled() else None
        return unflatten(tree, weighted_means(self._comm, leaves, weight, add_up=add_up))

    def _add_up(self, flat: Tensor) -> Tensor:
        """Sum over the ranks, with a backward on each of them, since another rank's value may need a gradient."""
        self._groups.mixes_gradients = True
        return summed(flat if flat.requires_grad else flat.detach().requires_grad_(), self._comm)

    def gather(self, tree: Any, pad_value: float | None) -> Any:
        if not (leaves := _leaves(tree)):
            return tree
        split = self._tracker.match_outputs(len(leaves[0]))
        if split and split.replicated:  # every rank has every sample already
            copies = [list(leaf) if _is_list(leaf) else leaf.detach().clone() for leaf in leaves]
            return unflatten(tree, copies, _is_list)
        return unflatten(tree, self._gather(leaves, split, self._find_columns(leaves, split), pad_value), _is_list)

    def _find_columns(self, leaves: list[Any], split: Split | None) -> set[int]:
        """Find the lists that hold columns, like a loader's own `[x, y]`, and not samples.

        The batch's size tells which.
        """
        lists = [position for position, leaf in enumerate(leaves) if _is_list(leaf)]
        if not lists or not split:
            return set()
        size = split.sizes[self._comm.rank] or 1
        ours = [(len(leaves[at]) == size) + 2 * _holds_columns(leaves[at], size) for at in lists]
        for at, *votes in zip(lists, *self._comm.gather_integers(ours), strict=True):
            samples, columns = all(vote & 1 for vote in votes), all(vote & 2 for vote in votes)
            if not (samples and columns):  # where both fit by chance, it is what it was the last time
                self._were_columns[at] = columns
            elif at not in self._were_columns:
                raise CoreError(
                    f"gather_samples cannot tell whether a list of {size} tensors of length {size} holds samples or "
                    "columns of them. Pass columns as a tuple, and samples stacked into one tensor."
                )
        return {at for at in lists if self._were_columns[at]}

    def _gather(self, leaves: list[Any], split: Split | None, columns: set[int], pad_value: float | None) -> list[Any]:
        if columns:
            nested = tuple(tuple(leaf) if at in columns else leaf for at, leaf in enumerate(leaves))
            nested = unflatten(nested, self._gather(_leaves(nested), split, set(), pad_value), _is_list)
            return [list(leaf) if at in columns else leaf for at, leaf in enumerate(nested)]
        if split and not split.sizes[self._comm.rank]:
            leaves = [leaf[:0] if isinstance(leaf, Tensor) else [] for leaf in leaves]
        tensors = iter(
            self._collectives.gather_tensors(
                [each for each in leaves if not _is_list(each)], self._comm.group, False, 0, pad_value
            )
        )
        lists = [leaf for leaf in leaves if _is_list(leaf)]
        parts = zip(*gather_objects(self._comm, lists), strict=True) if lists else iter(())
        joined = ([item for part in column for item in part] for column in parts)
        return [next(joined) if _is_list(leaf) else next(tensors) for leaf in leaves]
