"""Which box of a DTensor this rank holds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from builtin_plugins import compat


class Boxes:
    """Call it as `Strategy.local_shard`."""

    def __init__(self) -> None:
        self._places: dict[Any, tuple[tuple[int, ...], bool]] = {}

    def __call__(self, tensor: Tensor) -> tuple[Sequence[tuple[Tensor, tuple[int, ...]]], bool] | None:
        if not isinstance(tensor, DTensor):
            return None
        if (place := self._places.get(key := (tensor.device_mesh, tensor.placements, tensor.shape))) is None:
            if any(each.is_partial() for each in tensor.placements):  # an optimizer's summary of a weight
                with torch.no_grad():
                    summed = [Replicate() if each.is_partial() else each for each in tensor.placements]
                    return self(tensor.redistribute(placements=summed))
            place = self._places[key] = _start(tensor), self._counts(tensor)
        return [(compat.local_tensor(tensor), place[0])], place[1]

    def fill(self, tensor: Tensor, whole: Tensor) -> None:
        """Give this rank's box its numbers."""
        for local, start in (self(tensor) or ((), True))[0]:
            if local.numel():
                local.copy_(whole[tuple(slice(at, at + size) for at, size in zip(start, local.shape, strict=True))])

    def _counts(self, tensor: DTensor) -> bool:
        """The copy counts that is first along each replicated dimension, in the one mesh that holds rank 0."""
        mesh = tensor.device_mesh
        places = zip(mesh.get_coordinate() or (), tensor.placements, strict=True)
        return bool((mesh.mesh == 0).any()) and not any(at for at, each in places if each.is_replicate())


def _start(tensor: DTensor) -> tuple[int, ...]:
    """torch splits along the mesh's dimensions in turn, as `chunk` does. `fully_shard` comes after a tensor split."""
    mesh, start, sizes = tensor.device_mesh, [0] * tensor.dim(), list(tensor.shape)
    splits = zip(tensor.placements, mesh.shape, mesh.get_coordinate() or (), strict=True)
    for placement, parts, at in sorted(splits, key=lambda each: hasattr(each[0], "split_factor")):
        if (dim := getattr(placement, "dim", None)) is not None:
            each = -(-sizes[dim] // parts)
            skipped = min(sizes[dim], each * at)
            start[dim], sizes[dim] = start[dim] + skipped, min(each, sizes[dim] - skipped)
    return tuple(start)
