"""Which box of a DTensor this rank holds."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DeviceMesh, DTensor, Replicate

from builtin_plugins import compat


def boxes_of(tensor: Tensor) -> tuple[Sequence[tuple[Tensor, tuple[int, ...]]], bool] | None:
    """Answer `Strategy.local_shard`."""
    if not isinstance(tensor, DTensor):
        return None
    if (place := _place(tensor.device_mesh, tensor.placements, tensor.shape)) is None:
        summed = [Replicate() if each.is_partial() else each for each in tensor.placements]
        return boxes_of(tensor.redistribute(placements=summed))
    return [(compat.local_tensor(tensor), place[0])], place[1]


def fill(tensor: Tensor, whole: Tensor) -> None:
    """Give this rank's box its numbers."""
    for local, start in (boxes_of(tensor) or ((), True))[0]:
        local.copy_(whole[tuple(slice(at, at + size) for at, size in zip(start, local.shape, strict=True))])


@functools.lru_cache(4096)
def _place(mesh: DeviceMesh, placements: tuple[Any, ...], shape: torch.Size) -> tuple[tuple[int, ...], bool] | None:
    """Return where the box starts, and whether it counts. A partial sum, as an optimizer may keep, has no box.

    torch splits along the mesh's dimensions in turn, as `chunk` does, and `fully_shard` comes after a tensor split.
    The copy that counts is the first along each replicated dimension, in the one mesh that holds rank 0.
    """
    if any(each.is_partial() for each in placements):
        return None
    start, sizes = [0] * len(shape), list(shape)
    splits = list(zip(placements, mesh.shape, mesh.get_coordinate() or (), strict=True))
    for placement, parts, at in sorted(splits, key=lambda each: hasattr(each[0], "split_factor")):
        if (dim := getattr(placement, "dim", None)) is not None:
            each = -(-sizes[dim] // parts)
            skipped = min(sizes[dim], each * at)
            start[dim], sizes[dim] = start[dim] + skipped, min(each, sizes[dim] - skipped)
    return tuple(start), bool((mesh.mesh == 0).any()) and not any(at for each, _, at in splits if each.is_replicate())
