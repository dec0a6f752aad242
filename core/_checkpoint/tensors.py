"""Stored tensors. Each is stored as boxes, which any rank may have written, and a rank reads those that it needs."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import torch
from attrs import field, frozen
from torch import Tensor

from core._contracts.errors import CoreError
from core._contracts.strategy import Strategy
from core._distributed.shards import Shards, window

# Where a box starts in each dimension, and its shape.
Extent = tuple[Sequence[int], Sequence[int]]
# A stored box, or a function that waits for it, and where it starts.
Piece = tuple[Tensor | Callable[[], Tensor], tuple[int, ...]]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise CoreError(f"This torch has no dtype {name!r}. Install the version that wrote the checkpoint.")
    return dtype


def overlap(one: Extent, other: Extent) -> Extent | None:
    start = list(map(max, one[0], other[0]))
    ends = [min(a + m, b + n) for a, m, b, n in zip(*one, *other, strict=True)]
    shape = [end - first for first, end in zip(start, ends, strict=True)]
    return (start, shape) if all(size > 0 for size in shape) else None


def is_whole(record: Mapping[str, Any]) -> bool:
    """Tell whether the parts cover it exactly: their corners, with alternating signs, then leave only its own."""
    shape, parts = record["shape"], record["parts"]
    if not math.prod(shape):
        return not parts
    split = [
        dim
        for dim, size in enumerate(shape)
        if any((each["start"][dim], each["shape"][dim]) != (0, size) for each in parts)
    ]
    corners: Counter[tuple[int, ...]] = Counter()
    for part, sign in [*((each, 1) for each in parts), ({"start": [0] * len(shape), "shape": shape}, -1)]:
        for ends in itertools.product((0, 1), repeat=len(split)):
            corner = tuple(part["start"][dim] + end * part["shape"][dim] for dim, end in zip(split, ends, strict=True))
            corners[corner] += sign * (-1) ** sum(ends)
    return not any(corners.values()) and all(min(each["shape"], default=1) > 0 for each in parts)


class Source(Protocol):
    def boxes(self, stored: Stored, wanted: Sequence[Extent]) -> Iterable[Piece]:
        """Fetch and check the stored boxes that overlap any of the `wanted`."""


@frozen
class Stored:
    """A tensor in a checkpoint or in a file of weights. Reading maps a local file, and copies nothing yet."""

    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    on_device: bool = False
    source: Source | Tensor = field(default=None, eq=False, repr=False)
    was_sharded: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self, like: Tensor | None = None, shards: Shards | None = None) -> Pieces:
        """Fetch what this rank needs for a tensor that is sharded as `like` is, or without one all of it."""
        origin = (0,) * len(self.shape)
        if isinstance(self.source, Tensor):
            return Pieces([(self.source, origin)], shards)
        wanted: list[Extent] = [(origin, self.shape)]
        if like is not None and shards is not None:
            wanted = [(start, local.shape) for local, start in shards.boxes(like) if local.numel()]
        return Pieces(list(self.source.boxes(self, wanted)), shards)

    def whole(self) -> Tensor:
        return self.read().copy_to(torch.empty(self.shape, dtype=self.dtype, device="cpu"))


@frozen
class Pieces:
    boxes: list[Piece]
    shards: Shards | None

    @torch.no_grad()
    def copy_to(self, tensor: Tensor) -> Tensor:
        for local, start in self.shards.boxes(tensor) if self.shards else [(tensor, (0,) * tensor.dim())]:
            # A lazy device would compile a graph for each piece, and may go on using the memory that it is given.
            staged = local if local.is_cpu else torch.empty(local.shape, dtype=local.dtype, device="cpu")
            for coming, first in self.boxes if local.numel() else ():
                piece = coming if isinstance(coming, Tensor) else coming()
                if both := overlap((start, local.shape), (first, piece.shape)):
                    _within(staged, start, both).copy_(_within(piece, first, both))
            if staged is not local:
                local.copy_(staged)
        return tensor

    def new_like(self, like: Tensor, dtype: torch.dtype, strategy: Strategy) -> Tensor:
        """Make a tensor of these numbers, which lies on the devices as `like` does."""
        if is_compiler_placed(like, strategy):
            return strategy.place_like(self.copy_to(torch.empty(like.shape, dtype=dtype, device="cpu")), like)
        return self.copy_to(torch.empty_like(like.detach(), dtype=dtype))


def is_compiler_placed(tensor: Tensor, strategy: Strategy) -> bool:
    """Tell whether a tensor is on a lazy device, whose compiler may have split it where `empty_like` would not."""
    return strategy.accelerator.lazy and not tensor.is_cpu and strategy.local_shard(tensor) is None


def _within(box: Tensor, start: Sequence[int], part: Extent) -> Tensor:
    return window(box, [at - first for at, first in zip(part[0], start, strict=True)], part[1])


def bytes_of(tensor: Tensor) -> memoryview:
    """Return a tensor's bytes, without a copy if it is contiguous and on the CPU."""
    flat = tensor.cpu().resolve_conj().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().data


def from_bytes(data: Any, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    flat = torch.from_numpy(data)
    is_aligned = flat.data_ptr() % dtype.itemsize == 0
    return (flat if is_aligned else flat.clone()).view(dtype).reshape(tuple(shape))
