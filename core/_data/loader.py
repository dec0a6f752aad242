"""The prepared loader."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import attrs
import torch
from attrs import field, frozen
from torch.utils.data import DataLoader, IterableDataset, Subset

from core._contracts.errors import CoreError
from core._data.indexed import Batch, IndexedReader
from core._data.order import Share
from core._data.progress import Progress, Reading
from core._data.streams import StreamReader
from core._data.tracker import BatchTracker, Pass, Split
from core._distributed.communicator import Communicator
from core._distributed.objects import gather_objects
from core._distributed.randomness import Randomness, shared_by_threads
from core._model.calls import Calls, StepMarker
from core._model.models import Models
from core._utils.seeds import derive


@frozen
class Services:
    """The parts of a runtime that its loaders use."""

    comm: Communicator
    calls: Calls
    marker: StepMarker
    randomness: Randomness
    tracker: BatchTracker
    models: Models
    progress: WeakKeyDictionary[DataLoader[Any], dict[bool, Progress]] = field(factory=WeakKeyDictionary)


class Loader:
    """Yields this rank's share of each global batch, on its device. Other attributes are the DataLoader's."""

    def __init__(self, loader: DataLoader[Any], services: Services, shard: bool) -> None:
        comm, strategy = services.comm, services.comm.strategy
        self._loader, self._services = loader, services
        self._share = Share(*((comm.rank, comm.world_size) if shard else (0, 1)), strategy.devices_per_rank)
        self._reader = (
            StreamReader(loader, self._share, shard, comm)
            if isinstance(loader.dataset, IterableDataset)
            else IndexedReader(loader, self._share, shard, strategy)
        )
        self._seed = self._agree(shard)
        self._progress = services.progress.setdefault(loader, {}).setdefault(shard, Progress())

    @classmethod
    def of(cls, loader: DataLoader[Any] | Loader, services: Services, shard: bool) -> Loader:
        if not isinstance(loader, Loader):
            return cls(loader, services, shard)
        same = loader._services.comm is services.comm and loader._share.ranks == (
            services.comm.world_size if shard else 1
        )
        return loader if same else cls(loader._loader, services, shard)

    def _agree(self, shard: bool) -> int:
        """Rank 0's seed for the order. Reading a generator's seed leaves its stream alone."""
        comm, loader = self._services.comm, self._loader
        given = comm.strategy.config.seed
        generator = getattr(loader.sampler, "generator", None) or loader.generator
        own = generator.initial_seed() if isinstance(generator, torch.Generator) else None
        seed = derive(own) if own is not None else derive(torch.initial_seed() if given is None else given)
        if not shard and (given is not None or not self._reader.is_random):
            return seed  # one rank alone may prepare this
        dataset = loader.dataset
        subset = derive(list(map(int, dataset.indices))) if self._share.ranks > 1 and type(dataset) is Subset else None
        rows = gather_objects(comm, (seed, self._reader.size(), subset))
        for rank, (_, size, subset) in enumerate(rows if shard else ()):
            if size != rows[0][1]:
                raise CoreError(
                    f"A loader's sampler has {rows[0][1]} entries on rank 0 but {size} on rank {rank}. Give every rank "
                    "the whole dataset and let prepare split it, or keep your own split with shard=False."
                )
            if subset != rows[0][2]:
                threads = comm.strategy.ranks_share_process
                raise CoreError(
                    f"A loader's Subset holds other samples on rank {rank} than on rank 0, so a random split differs: "
                    + (shared_by_threads(comm.strategy) if threads else "split before training starts, with seed= set")
                    + ", or give the split a generator that is seeded alike on all ranks."
                )
        agreed: int = rows[0][0]
        return agreed

    def _order_seed(self) -> int:
        return self._seed if self._progress.seed is None else self._progress.seed

    def __len__(self) -> int:
        return self._reader.length()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def set_epoch(self, epoch: int) -> None:
        """Give the next pass this number, and so this epoch's order. Passes count on from it."""
        if not isinstance(epoch, int) or epoch < 0:
            raise CoreError(f"set_epoch({epoch!r}) is not valid. Give a whole number of 0 or more.")
        self._progress.note(self._loader)
        self._progress.epoch = epoch

    def state_dict(self) -> dict[str, Any]:
        """The order's seed, the epoch, and how far a pass under way has got. One left by `break` is under way."""
        return {"seed": self._order_seed(), **self._progress.state(self._loader), "layout": self._reader.layout()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Let the next pass finish the one that was under way."""
        check_resumable(self, state)
        self._progress.restore(self._loader, state)

    def __iter__(self) -> Iterator[Any]:
        self._services.randomness.part()
        progress = self._progress
        reading = progress.begin(self._loader)
        batches = self._reader.read(self._order_seed(), reading.epoch, reading.position)
        progress.note(self._loader)
        return self._hand_out(batches, reading)

    def _hand_out(self, batches: Iterator[Batch], reading: Reading) -> Iterator[Any]:
        services, current, exhausted = self._services, Pass(), False
        comm, tracker, lazy = services.comm, services.tracker, services.comm.strategy.accelerator.lazy
        sharded, lone = self._share.ranks > 1, False
        split = Split((1,) * comm.world_size, self._reader.replicated)
        if services.calls.moves_batches or lazy:
            batches = self._on_device(batches)
        try:
            for batch in () if reading.overtaken else batches:
                reading.position = batch.position
                if lazy:
                    services.marker.between_batches()
                if comm.world_size > 1:
                    if sharded and batch.digest is not None:
                        current.order = batch.digest
                    if sharded and batch.sizes is not split.sizes:
                        split = Split(batch.sizes)
                    tracker.hand_out(current, split)
                    if lone != (sharded and batch.sizes[comm.rank] < min(self._loader.batch_size or 2, 2)):
                        services.models.allow_lone_sample(lone := not lone)
                yield batch.content
                if reading.overtaken:  # loading one more batch might draw from the restored generators
                    break
            services.marker.between_batches()
            exhausted = not reading.overtaken
        finally:
            tracker.finish(current, exhausted)
            if lone:
                services.models.allow_lone_sample(False)
        if reading.overtaken:  # a `load` in the middle of a pass moves that very iterator
            del batches
            yield from self
        elif self._progress.reading is reading:
            self._progress.reading = None

    def _on_device(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """A lazy device computes while the host goes on, so the next batch is sent to it early."""
        calls = self._services.calls
        ahead = int(self._services.comm.strategy.accelerator.lazy)
        ready: deque[Batch] = deque()
        for batch in batches:
            content = calls.to_device(batch.content)
            ready.append(batch if content is batch.content else attrs.evolve(batch, content=content))
            if len(ready) > ahead:
                yield ready.popleft()
        yield from ready


def check_resumable(loader: Loader, state: Mapping[str, Any]) -> None:
    """A position means the same samples only if what it counts has not changed."""
    if state["position"] is None:
        return
    ours = loader._reader.layout()
    for what, theirs in state["layout"].items():
        if ours.get(what) != theirs and (what != "ranks" or "steps" in state["position"]):
            raise CoreError(
                f"The loader was saved in the middle of an epoch with {what}={theirs!r}, and this one has "
                f"{what}={ours.get(what)!r}, so it cannot go on from there. Make them alike, or leave the loader out "
                "of the state."
            )
