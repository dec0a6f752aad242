"""`gather_samples`: the current batch's outputs from all ranks, without the fillers."""

from __future__ import annotations

from typing import Any

from core._data.ledger import Ledger
from core._errors import CoreError
from core._runtime.collectives import Collectives, as_tensor
from core._runtime.objects import gather_objects
from core._runtime.trees import flatten, unflatten


def _is_list(value: Any) -> bool:
    return isinstance(value, list)


def gather_samples(tree: Any, collectives: Collectives, ledger: Ledger) -> Any:
    wire = collectives.wire
    leaves = [leaf if _is_list(leaf) else as_tensor(leaf, "gather_samples") for leaf in flatten(tree, _is_list)]
    if any(not _is_list(leaf) and leaf.dim() == 0 for leaf in leaves):
        raise CoreError(
            "gather_samples takes one entry for each sample, but found a single number. "
            "Pass the values before their mean (reduction='none'), or use all_reduce."
        )
    if not leaves:
        return tree
    split = ledger.match_outputs(lambda: [length for (length,) in wire.gather_integers([len(leaves[0])])])
    if split and split.replicated:  # every rank has every sample already
        return unflatten(tree, [list(leaf) if _is_list(leaf) else leaf.detach().clone() for leaf in leaves], _is_list)
    if split and not split.sizes[wire.rank]:
        leaves = [leaf[:0] for leaf in leaves]
    tensors = iter(collectives.gather_tensors([leaf for leaf in leaves if not _is_list(leaf)], None, False, 0))
    lists = [leaf for leaf in leaves if _is_list(leaf)]
    columns = zip(*gather_objects(wire, lists), strict=True) if lists else iter(())
    joined = ([item for part in column for item in part] for column in columns)
    return unflatten(tree, [next(joined) if _is_list(leaf) else next(tensors) for leaf in leaves], _is_list)
