"""What a reader hands to its loader."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Literal

from attrs import define
from torch import Tensor

from core._distributed.communicator import Communicator
from core._distributed.objects import broadcast_object
from core._utils.trees import flatten

Shard = bool | Literal["already", "same"]
Collate = Callable[[], Callable[[Any], Any]]


@define
class Batch:
    content: Any
    sizes: tuple[int, ...]  # how many samples each rank has been dealt
    position: Any  # where to go on after this batch
    digest: int | None = None  # of something that the ranks have to have read alike
    samples: int | None = None  # of the pass, up to the end of this global batch, where the reader knows that


def in_step(batches: Iterator[Batch], comm: Communicator, position: Any) -> Iterator[Batch]:
    """Yield this rank's own batches until all ranks have run dry. One that has repeats its last batch as a filler."""
    content, is_first = None, True
    while True:
        if batch := next(batches, None):
            content, position = batch.content, batch.position
        sizes = tuple(size for (size,) in comm.gather_integers([sum(batch.sizes) if batch else 0]))
        if not any(sizes):
            return
        if is_first and not all(sizes):  # it has no batch yet, so it borrows one
            lent = broadcast_object(comm, content, src=next(rank for rank, size in enumerate(sizes) if size))
            content = content if batch else lent
        is_first = False
        yield Batch(content, sizes, position)


def rows_left(content: Any, dealt: int) -> int | None:
    """Count a batch's rows, if all its tensors have equally many, and fewer than the samples it was dealt."""
    shapes = [leaf.shape for leaf in flatten(content) if isinstance(leaf, Tensor) and leaf.dim()]
    if len({shape[0] for shape in shapes}) != 1 or shapes[0][0] >= dealt:
        return None
    is_time_major = all(len(shape) > 1 and shape[1] == dealt for shape in shapes)
    return None if is_time_major else shapes[0][0]
