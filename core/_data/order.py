"""The global order of a map-style dataset, and this rank's share of each step of it."""

from __future__ import annotations

import copy
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy
import torch
from attrs import define, frozen
from torch.utils import data

from core._contracts.errors import CoreError
from core._contracts.strategy import Strategy
from core._data.progress import Reading
from core._distributed.randomness import shared_by_threads
from core._utils.seeds import derive, drawn_apart

_NEED_NO_GENERATOR = (data.SequentialSampler, data.DistributedSampler, list, tuple, range)
_TAKE_A_GENERATOR = (data.RandomSampler, data.WeightedRandomSampler, data.SubsetRandomSampler)
_OPENING = 16  # how many of a sampler's first entries a resume compares
_REPLAY_CURE = (
    "Let its order follow from set_epoch, or from a generator or an int that it holds, and shuffle a copy of its "
    "indices. Leave the sampler itself out of the state. To go on all the same, give load strict=False."
)


@frozen
class Share:
    """Which part of the data a rank reads. `ranks` is 1 for a loader that is not sharded."""

    rank: int
    ranks: int
    devices: int

    def cut(self, total: int) -> tuple[slice, tuple[int, ...]]:
        """Return this rank's part of `total` samples, and every rank's size.

        Where its own is 0, the part is a filler.
        """
        each, extra = divmod(total, self.ranks)
        start = self.rank * each + min(self.rank, extra)
        sizes = _even_sizes(total, self.ranks)
        return slice(start, start + sizes[self.rank]) if sizes[self.rank] else slice(0, 1), sizes


@functools.lru_cache(maxsize=16)
def _even_sizes(total: int, ranks: int) -> tuple[int, ...]:
    each, extra = divmod(total, ranks)
    return (each + 1,) * extra + (each,) * (ranks - extra)


@define
class Step:
    index: Any  # what the dataset is asked for
    sizes: tuple[int, ...]
    end: int  # how much of the order has been read after this step
    digest: int | None = None  # on the first step of a pass: what the ranks must agree on
    first: int = 0  # where in the order this rank's part starts
    lengths: Sequence[int] = ()  # of the whole batches that were dealt to it


class Order:
    """What one process would read with a batch `ranks * devices` times as large.

    A plain `batch_size` is cut from the sampler's order. A batch sampler of the user's, or `batch_size=None`, yields
    whole batches, which are dealt out as they are.
    """

    def __init__(self, loader: data.DataLoader[Any], share: Share, sharded: bool, strategy: Strategy) -> None:
        self._share = share
        self._batched = loader.batch_sampler is not None
        self._batcher: Any = None
        self._source: Any = loader.batch_sampler if self._batched else loader.sampler
        if type(self._source) is data.BatchSampler and self._batched:
            self._batcher, self._source = self._source, self._source.sampler
        self.cuts_samples = self._batcher is not None
        # A subclass of DataLoader may make a batch sampler of its own from `batch_size` and `drop_last`.
        self._drops_last = self._batcher.drop_last if self.cuts_samples else self._batched and loader.drop_last
        self.split_by_user = _is_split(self._source) or _is_split(getattr(self._source, "sampler", None))
        if sharded and self.split_by_user:
            self._source = _whole(self._source)
        self.is_random = type(self._source) is not data.SequentialSampler
        self._custom = type(self._source) not in (*_NEED_NO_GENERATOR, *_TAKE_A_GENERATOR)
        if strategy.ranks_share_process and self._custom:
            raise CoreError(
                f"{type(self._source).__name__} may draw at random, but {shared_by_threads(strategy)}, "
                "or one of torch's own samplers."
            )

    @property
    def _per_step(self) -> int:
        """A script may change the batch size at any time, as torch lets it."""
        per_device = self._batcher.batch_size if self.cuts_samples else 1
        return per_device * (self._share.devices if self._batched else 1) * self._share.ranks

    def size(self) -> int | None:
        try:
            return len(self._source)
        except (TypeError, NotImplementedError):
            return None

    def length(self) -> int:
        return self._steps_in(len(self._source))

    def _steps_in(self, entries: int) -> int:
        steps = entries / self._per_step
        return math.floor(steps) if self._drops_last else math.ceil(steps)

    def steps_before(self, position: int) -> int:
        """Counted from the end, so that it adds up to `length` also where the batch size was another."""
        if (size := self.size()) is None:
            return math.ceil(position / self._per_step)
        return self.length() - self._steps_in(max(size - position, 0))

    def ending(self, position: int) -> tuple[int, ...]:
        """Return the ranks' sizes in the short batch that ends a pass from `position`, if that is known to have one."""
        rest = 0 if self._drops_last else max((self.size() or 0) - position, 0) % self._per_step
        return self._share.cut(rest)[1] if rest else ()

    def steps(self, seed: int, reading: Reading) -> Iterator[Step]:
        """Fix the epoch's order now, and deal it out from the reading's position."""
        epoch, start = reading.epoch, reading.position or 0
        for target in (self._source, getattr(self._source, "sampler", None)):
            if callable(set_epoch := getattr(target, "set_epoch", None)):
                set_epoch(epoch)
        return self._steps(self._chunks(derive(seed, "order", epoch), start, reading), start)

    def _steps(self, chunks: Iterator[Sequence[Any]], end: int) -> Iterator[Step]:
        for number, chunk in enumerate(chunks):
            if self._drops_last and len(chunk) < self._per_step:
                return
            end += len(chunk)
            digest = derive(_digestible(chunk)) if number == 0 and self.is_random else None
            part, sizes = self._share.cut(len(chunk))
            first = end - len(chunk) + part.start
            if self.cuts_samples:
                mine = chunk[part]
                yield Step(mine.tolist() if isinstance(mine, numpy.ndarray) else list(mine), sizes, end, digest, first)
            else:
                lengths = [len(each) for each in chunk[part]] if self._batched else ()
                yield Step(*self._deal(chunk, part, sizes), end, digest, first, lengths)

    def _deal(self, batches: Sequence[Any], part: slice, counts: tuple[int, ...]) -> tuple[Any, tuple[int, ...]]:
        lengths = (len(batch) if self._batched or isinstance(batch, list) else 1 for batch in batches)
        sizes = tuple(sum(itertools.islice(lengths, count)) for count in counts)
        mine = batches[part]
        index = [each for batch in mine for each in batch] if len(mine) > 1 else mine[0]
        return (index if sizes[self._share.rank] or not isinstance(index, list) else index[:1]), sizes

    def _chunks(self, seed: int, start: int, reading: Reading) -> Iterator[Sequence[Any]]:
        source = self._source
        generator = torch.Generator().manual_seed(seed)
        order: Any = None
        if type(source) is data.SequentialSampler:
            order = range(len(source))
        elif type(source) is data.RandomSampler and not source.replacement and len(source) == len(source.data_source):
            # An array takes 8 bytes a sample where a list takes 40, and is quicker to slice than a tensor.
            order = torch.randperm(len(source), generator=generator, device="cpu").numpy()
        elif type(source) in _TAKE_A_GENERATOR:
            source = copy.copy(source)
            source.generator = generator
        if order is not None:
            return self._slices(order, start)
        return (
            drawn_apart(self._read(_checked(source, reading), start), seed)
            if self._custom
            else self._read(source, start)
        )

    def _slices(self, order: Any, start: int) -> Iterator[Sequence[Any]]:
        while len(chunk := order[start : start + self._per_step]):
            start += len(chunk)
            yield chunk if self.cuts_samples else numpy.asarray(chunk).tolist()

    def _read(self, source: Any, start: int) -> Iterator[Sequence[Any]]:
        # Lists are copied, because a batch sampler may refill the one that it has just yielded.
        items = (list(item) if isinstance(item, list) else item for item in itertools.islice(source, start, None))
        while chunk := list(itertools.islice(items, self._per_step)):
            yield chunk


def _checked(sampler: Any, reading: Reading) -> Iterator[Any]:
    """Yield a sampler's entries. Note the first ones, or compare them with those that were noted before a save."""
    noted, reading.opening = reading.opening[: reading.position or 0], []
    for at, entry in enumerate(sampler):
        if at < _OPENING:
            reading.opening.append(derive(_digestible(entry)))
            if at + 1 == len(noted) and reading.opening != noted:
                reading.refuse_replay(sampler, _REPLAY_CURE)
        yield entry
    if len(reading.opening) < len(noted):
        reading.refuse_replay(sampler, _REPLAY_CURE)


def _digestible(index: Any) -> Any:
    """Convert indices to a form whose `repr` is the same in every process."""
    if hasattr(index, "tolist"):
        return index.tolist()
    if isinstance(index, list | tuple):
        return [_digestible(each) for each in index]
    return index if isinstance(index, int | float | str | range) else None


def _is_split(sampler: Any) -> bool:
    replicas = getattr(sampler, "num_replicas", getattr(sampler, "world_size", 1))
    return isinstance(replicas, int) and replicas > 1 and hasattr(sampler, "rank")


def _whole(source: Any) -> Any:
    """Copy a sampler that the user has split among the ranks, so that it yields every rank's samples."""
    whole = copy.copy(source)
    if type(source) is data.DistributedSampler:
        size = len(source.dataset)  # type: ignore[arg-type]
        vars(whole).update(num_replicas=1, rank=0, num_samples=size, total_size=size)
    elif not _is_split(source):
        whole.sampler = _whole(source.sampler)
    else:
        raise CoreError(
            f"{type(source).__name__} already splits the data among the ranks, so it would be split twice. "
            "Make it for one replica and let prepare split it, or keep your own split with shard='already' (or with "
            "shard=False, if the ranks need not keep in step)."
        )
    return whole
