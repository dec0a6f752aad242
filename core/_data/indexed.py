"""Read a map-style dataset in the global order."""

from __future__ import annotations

import itertools
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from core._contracts.errors import CoreError
from core._data.augmentation import BySample, Placed
from core._data.batches import Batch, Collate, Shard, in_step
from core._data.order import Order, Share, Step
from core._data.pinning import pin_batches, unwrapped
from core._data.progress import Reading
from core._data.workers import Seeded, variant
from core._distributed.communicator import Communicator
from core._utils.seeds import derive, drawn_apart, seed_host

_HOST_GENERATORS = threading.Lock()


class _Feed:
    """Stands in for the sampler. It outlives a pass, as persistent workers need."""

    def __init__(self, order: Order) -> None:
        self._order = order
        self.indices: Generator[Any, None, None]

    def __iter__(self) -> Iterator[Any]:
        return self.indices

    def __len__(self) -> int:
        return self._order.length()


class IndexedReader:
    def __init__(
        self, loader: DataLoader[Any], share: Share, shard: Shard, comm: Communicator, collate: Collate
    ) -> None:
        """Take a loader to read. `collate` gives the function that makes a batch."""
        self._collate, self._is_exact = collate, comm.strategy.config.exact
        self._loader, self._share, self._shard, self._comm = loader, share, shard, comm
        self._rank, self._accelerator = comm.rank, comm.strategy.accelerator
        # Reading ahead for a lazy device must not draw from the user's stream early, so it is seeded as a worker is.
        is_seeded = self._is_exact or (self._accelerator.lazy and not comm.strategy.ranks_share_process)
        self._isolated = is_seeded and not loader.num_workers
        self._kept: tuple[DataLoader[Any], _Feed] | None = None
        kind = type(loader)
        if self.size() is None and kind.__len__ is not DataLoader.__len__ and kind.__iter__ is not DataLoader.__iter__:
            raise CoreError(
                f"{kind.__name__} ends its epochs by itself, and its sampler has no length, so the ranks cannot share "
                "an epoch. Prepare a plain DataLoader; with persistent_workers=True it keeps its workers too."
            )
        self.is_random = self._order().is_random
        self.replicated = not shard and not self._order().split_by_user
        self._is_own = shard == "already" and comm.world_size > 1
        self._lengths = comm.gather_integers([self._order().length() if self.size() else 0]) if self._is_own else []

    def _order(self) -> Order:
        """Build the order anew, since a script may change its loader at any time."""
        return Order(self._loader, self._share, self._shard in (True, "same"), self._comm.strategy)

    def size(self) -> int | None:
        return self._order().size()

    def length(self) -> int:
        """Count the batches. Ranks with data of their own go on until the longest has ended."""
        return max([self._order().length(), *(length for (length,) in self._lengths)])

    def batches_before(self, position: int) -> int | None:
        """Unknown for a rank with data of its own, which may have run dry."""
        return None if self._is_own else self._order().steps_before(position)

    def ending(self, position: int | None) -> tuple[int, ...]:
        return () if self._is_own else self._order().ending(position or 0)

    def layout(self) -> dict[str, Any]:
        """Describe what a position counts in."""
        layout = {"kind": "samples" if self._order().cuts_samples else "batches", "length": self.size()}
        return layout | ({"world_size": self._comm.world_size} if self._is_own else {})

    def _inner(self, seed: int) -> tuple[DataLoader[Any], _Feed]:
        feed = _Feed(self._order())
        role = "sampler" if self._loader.batch_sampler is None else "batch_sampler"
        # A generator of its own: starting an iterator draws a seed, which must not come from the user's stream.
        inner = variant(self._loader, **{role: feed}, generator=torch.Generator().manual_seed(seed))
        if self._is_exact:
            vars(inner).update(dataset=BySample(inner.dataset), collate_fn=self._collate())
        if self._accelerator.pin_memory:
            pin_batches(inner)
        return inner, feed

    def read(self, seed: int, reading: Reading) -> Iterator[Batch]:
        epoch, start = reading.epoch, reading.position
        steps = self._order().steps(derive(seed, self._rank) if self._is_own else seed, reading)
        if callable(set_epoch := getattr(self._loader.dataset, "set_epoch", None)):
            set_epoch(epoch)
        batches = self._read(
            steps, derive(seed, "samples", epoch, 0 if self._is_exact and not self._is_own else self._rank)
        )
        return in_step(batches, self._comm, start) if self._is_own else batches

    def _read(self, steps: Iterator[Step], seed: int) -> Iterator[Batch]:
        (inner, feed), self._kept = self._kept or self._inner(seed), None
        asked: deque[Step] = deque()

        def indices() -> Generator[Any, None, None]:
            for step in steps:
                asked.append(step)
                if self._is_exact:
                    yield _placed(step, seed, is_batched=inner.batch_sampler is not None)
                    continue
                if self._isolated:
                    seed_host(derive(seed, step.end))
                yield Seeded(step.index, derive(seed, step.end)) if inner.num_workers else step.index

        feed.indices = indices()
        try:
            contents = drawn_apart(inner, seed) if self._isolated else inner
            for content in (
                _in_turns(contents) if self._isolated and self._comm.strategy.ranks_share_process else contents
            ):
                if not asked:
                    raise self._miscount()
                step = asked.popleft()
                samples = None if step.lengths or self._is_own else step.end
                yield Batch(unwrapped(content), step.sizes, step.end, step.digest, samples)
            if asked:
                raise self._miscount()
        finally:
            feed.indices.close()  # it refers to the loader, whose workers would linger until a garbage collection
            if inner.persistent_workers:
                self._kept = inner, feed

    def _miscount(self) -> CoreError:
        return CoreError(
            f"{type(self._loader).__name__} does not yield one batch for each that its sampler asks for, so the ranks "
            "cannot be kept in step. Prepare a plain DataLoader, and filter or repeat batches in your loop."
        )


def _placed(step: Step, seed: int, is_batched: bool) -> Any:
    """Seed each index by its place: its number in the order, or that of its whole batch and its number in that."""
    if not is_batched:
        return Placed(step.index, derive(seed, step.first, 0))
    lengths = step.lengths or [1] * len(step.index)
    places = ((at, inside) for at, length in enumerate(lengths, step.first) for inside in range(length))
    return [Placed(index, derive(seed, *place)) for index, place in zip(step.index, places, strict=False)]


def _in_turns(batches: Iterable[Any]) -> Iterator[Any]:
    """Load one batch at a time, since ranks that are threads seed the same generators."""
    rest = iter(batches)
    while True:
        with _HOST_GENERATORS:
            found = list(itertools.islice(rest, 1))
        if not found:
            return
        yield found.pop()
