"""The prepared loader."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch.utils.data import DataLoader, IterableDataset, Subset

from core._contracts.errors import CoreError, suggest, warn
from core._data.augmentation import watched_collate
from core._data.batches import Batch, Shard, rows_left
from core._data.indexed import IndexedReader
from core._data.norms import allow_lone_sample
from core._data.order import Share
from core._data.prefetch import Prefetcher
from core._data.progress import Progress, Reading, generator_states, set_generator_states
from core._data.streams import StreamReader
from core._data.tracker import BatchTracker, Pass, Split
from core._distributed.objects import gather_objects
from core._distributed.randomness import shared_by_threads
from core._model.calls import Calls
from core._model.context import Context
from core._utils.events import FetchedBatch
from core._utils.seeds import derive


class Loaders:
    """Prepares a runtime's loaders, and holds what they share."""

    def __init__(self, context: Context, calls: Calls, tracker: BatchTracker) -> None:
        self.context, self.calls, self.tracker = context, calls, tracker
        self.prefetcher = Prefetcher(context.groups.world.strategy, calls.to_device)
        self.prepared: dict[str, int] = {}  # how many of each family, whose members would share their order
        self.progress: WeakKeyDictionary[DataLoader[Any], dict[bool, Progress]] = WeakKeyDictionary()
        self.alive: WeakSet[Loader] = WeakSet()
        self.generators: list[torch.Generator] = []

    def prepare(self, loader: DataLoader[Any] | Loader, shard: Shard) -> Loader:
        if not isinstance(loader, Loader):
            return Loader(loader, self, shard)
        is_done = loader._loaders is self and (shard == loader._shard or (shard is True and loader._shard))
        return loader if is_done else Loader(loader._loader, self, shard)


def parse_shard(shard: Any) -> Shard:
    if not isinstance(shard, str):
        return bool(shard)
    if (word := shard.strip().lower()) not in ("already", "same"):
        raise CoreError(f"shard={shard!r} is not valid. {suggest(word, ('already', 'same'))} Or give True or False.")
    return "already" if word == "already" else "same"


class _Offer(NamedTuple):
    """What a rank tells the others of a loader that they prepare together."""

    seed: int
    number: int
    size: int | None
    generators: Mapping[str, Any]
    subset: int | None  # a digest of a Subset's indices


class Loader:
    """Yields this rank's share of each global batch, on its device. Other attributes are the DataLoader's."""

    def __init__(self, loader: DataLoader[Any], loaders: Loaders, shard: Shard) -> None:
        comm, is_stream = loaders.context.groups.data, isinstance(loader.dataset, IterableDataset)
        self._loader, self._loaders, self._shard = loader, loaders, shard
        is_cut = shard and (is_stream or shard != "already")
        self._share = Share(
            *((comm.rank, comm.world_size) if is_cut else (0, 1)), loaders.context.groups.layout.batches_per_rank
        )
        refuses_draws = (exact := loaders.context.exact) is not None and exact.refusals is None
        collate = partial(watched_collate, loader, refuses_draws and self._share.ranks > 1)
        self._reader = (StreamReader if is_stream else IndexedReader)(loader, self._share, shard, comm, collate)
        if loader.num_workers > 1 and not loader.in_order and comm.is_global_zero:
            warn(
                "A prepared loader keeps its batches in order, though in_order=False: the ranks' batches have to "
                "belong together, and a checkpoint has to know which have been used. For slow samples, raise "
                "prefetch_factor."
            )
        progress = loaders.progress.setdefault(loader, {})
        self._seed, self._family, number = self._agree(progress.get(bool(shard)))
        self._progress = progress.setdefault(bool(shard), Progress(number, loader))
        self._number = number
        loaders.alive.add(self)

    def _agree(self, earlier: Progress | None) -> tuple[int, str, int]:
        """Agree with the other ranks on the order's seed. Also returns this loader's family, and its number in that."""
        loaders, loader, shard = self._loaders, self._loader, self._shard
        comm, given = loaders.context.groups.world, loaders.context.groups.world.strategy.config.seed
        seed, source = derive(torch.initial_seed() if given is None else given), None
        if isinstance(generator := getattr(loader.sampler, "generator", None) or loader.generator, torch.Generator):
            loaders.generators += [] if generator in loaders.generators else [generator]
            # Reading its seed leaves its stream alone. Two generators with one seed are meant to give one order.
            seed, source = derive(generator.initial_seed()), loaders.generators.index(generator)
        family = str(derive(seed, source, bool(shard), self._reader.size(), self._reader.is_random))
        number = earlier.number if earlier else loaders.prepared.get(family, 0)
        loaders.prepared[family] = max(loaders.prepared.get(family, 0), number + 1)
        if not shard and (given is not None or not self._reader.is_random):
            return seed, family, number  # one rank alone may prepare this
        dataset = loader.dataset
        is_shared = self._share.ranks > 1 or (shard in (True, "same") and comm.world_size > 1)
        subset = derive(list(map(int, dataset.indices))) if is_shared and type(dataset) is Subset else None
        # A sampler may have seeded a generator of its own from this rank's stream. All ranks go on with rank 0's.
        lends = is_shared and comm.rank == 0 and not isinstance(dataset, IterableDataset)
        states = generator_states(loader) if lends else {}
        first, *others = gather_objects(comm, _Offer(seed, number, self._reader.size(), states, subset))
        set_generator_states(loader, first.generators)
        for rank, other in enumerate(others if is_shared else (), 1):
            if other.size != first.size:
                raise CoreError(
                    f"A loader's sampler has {first.size} entries on rank 0 but {other.size} on rank {rank}. Give "
                    "every rank the whole dataset and let prepare split it, or keep your split with shard='already'."
                )
            if other.subset != first.subset:
                threads = comm.strategy.ranks_share_process
                raise CoreError(
                    f"A loader's Subset holds other samples on rank {rank} than on rank 0, so a random split differs: "
                    + (shared_by_threads(comm.strategy) if threads else "split before training starts, with seed= set")
                    + ", or give the split a generator that is seeded alike on all ranks."
                )
        return first.seed, family, first.number

    def _order_seed(self) -> int:
        if self._progress.seed is not None:
            return self._progress.seed
        return derive(self._seed, self._number) if self._number else self._seed

    def __len__(self) -> int:
        return self._reader.length()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            setattr(self._loader, name, value)

    @property
    def position(self) -> int:
        """How many batches of this epoch have been handed out, those before a resume included. 0 between epochs."""
        return self._progress.batches(self._loader)

    def set_epoch(self, epoch: int) -> None:
        """Give the next pass this number, and so this epoch's order. Passes count on from it."""
        if not isinstance(epoch, int) or epoch < 0:
            raise CoreError(f"set_epoch({epoch!r}) is not valid. Give a whole number of 0 or more.")
        self._progress.note(self._loader)
        self._progress.epoch = epoch
        # A loader that takes the place of a dropped one, and is told its epoch, goes on with that one's orders.
        siblings = {each._progress.number for each in self._loaders.alive if each._family == self._family}
        self._number = sum(number < self._progress.number for number in siblings)

    def state_dict(self) -> dict[str, Any]:
        """Return the order's seed, the epoch, and how far a pass under way has got.

        One left by `break` is under way.
        """
        return {"seed": self._order_seed(), **self._progress.state(self._loader), "layout": self._reader.layout()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Let the next pass finish the one that was under way."""
        check_resumable(self, state)
        batches = 0 if state["position"] is None else self._reader.batches_before(state["position"])
        self._progress.restore(self._loader, state, state.get("batches", 0) if batches is None else batches)

    def __iter__(self) -> Iterator[Any]:
        self._loaders.context.randomness.split_streams()
        progress = self._progress
        reading = progress.begin(self._loader)
        batches = self._reader.read(self._order_seed(), reading)
        progress.note(self._loader)
        return self._hand_out(batches, reading)

    def _hand_out(self, batches: Iterator[Batch], reading: Reading) -> Iterator[Any]:
        loaders, context, lone, exhausted = self._loaders, self._loaders.context, ExitStack(), False
        comm, events, lazy = context.groups.data, context.events, context.groups.world.strategy.accelerator.lazy
        is_shared, even = bool(self._shard) and comm.world_size > 1, loaders.tracker.even
        current = Pass(Split(even.sizes, self._reader.replicated), Split(self._reader.ending(reading.position)))
        if is_shared and not torch.is_grad_enabled():
            events.ranks_meet()
        if loaders.calls.moves_batches or lazy:
            batches = loaders.prefetcher.moved(batches, self._loader.num_workers > 0)
        try:
            for batch in () if reading.overtaken else batches:
                reading.position, reading.batches = batch.position, reading.batches + 1
                if lazy:
                    context.marker.between_batches()
                if is_shared:
                    self._take_share(batch, current, lone)
                elif comm.world_size > 1:
                    loaders.tracker.hand_out(current, current.last, None)
                if events.batch_fetched:
                    events.batch_fetched(self._describe(batch, current, reading.epoch))
                yield batch.content
                if reading.overtaken:  # loading one more batch might draw from the restored generators
                    break
            if (exhausted := not reading.overtaken) and is_shared:
                events.ranks_meet()
            context.marker.between_batches()
        finally:
            loaders.tracker.finish(current)
            lone.close()
            events.pass_ended(current, exhausted)
        if reading.overtaken:  # a `load` in the middle of a pass moves that very iterator
            del batches
            yield from self
        elif self._progress.reading is reading:
            self._progress.reading = None

    def _take_share(self, batch: Batch, current: Pass, lone: ExitStack) -> None:
        """Tell the tracker how the batch was split, and let batch norm cope if this rank has a single sample."""
        context = self._loaders.context
        dealt = batch.sizes[context.groups.data.rank]
        current.order = current.order if batch.digest is None else batch.digest
        current.rows = None if (rows := rows_left(batch.content, dealt)) is None else (rows, dealt)
        lone.close()
        if dealt < min(self._loader.batch_size or 2, 2) and not (
            context.exact and context.groups.gradients.world_size > 1
        ):
            allow_lone_sample(context.models.modules(), lone)
        split = current.last if batch.sizes is current.last.sizes else Split(batch.sizes)
        self._loaders.tracker.hand_out(current, split, batch.content)

    def _describe(self, batch: Batch, current: Pass, epoch: int) -> FetchedBatch:
        if batch.samples is not None:
            start = batch.samples - sum(batch.sizes)
        else:  # its position counts batches
            start = (batch.position["steps"] if isinstance(batch.position, Mapping) else batch.position or 0) * 2**24
        return FetchedBatch(batch.content, batch.sizes, current, (self._order_seed(), epoch), start)


def check_resumable(loader: Loader, state: Mapping[str, Any]) -> None:
    """Stop if a stored position would mean other samples here, because what it counts in has changed."""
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
