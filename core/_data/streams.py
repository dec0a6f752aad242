"""Share out an iterable dataset of unknown length.

Most streams are the same on every rank: each rank reads all of it and collates only its part of each global batch,
with no communication. Some split themselves by rank: then each rank keeps what it reads, and the ranks tell each
other their batch sizes at every step, until all have run dry.

A stream is taken to be of the first kind unless the user says that it is split already. If nobody has said either, the
ranks compare their samples now and then, and stop if those differ.

A dataset with `state_dict` gives its state with each global batch, in the worker that read it, and resumes from that.
Any other is read again up to its position.
"""

from __future__ import annotations

import copy
import inspect
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from attrs import Factory, define
from torch.utils import data

from core._contracts.errors import CoreError, warn
from core._data.batches import Batch, Collate, Shard, in_step
from core._data.order import Share
from core._data.workers import variant
from core._distributed.communicator import Communicator
from core._distributed.randomness import shared_by_threads
from core._utils import compat
from core._utils.checksums import digest
from core._utils.seeds import derive, drawn_apart, seed_host

# In the first pass the ranks compare this many batches. After those, and in later passes, 1, 2, 4, 8 and so on.
_FIRST_BATCHES = 32
_OF_STATES = ("states", "next", "used")  # the keys of a position that only a dataset with a state has
_CURE = (
    "Say which it is: prepare(loader, shard='already') if it is split by rank, or shard='same' if every rank reads the "
    "same samples in the same order."
)


@define
class _Collate:
    """Turns one global batch of samples into this rank's batches, in the worker that read them."""

    users: Callable[[Any], Any]
    share: Share
    batch_size: int | None
    drop_last: bool
    is_own: bool  # the stream splits itself
    skip: list[int]  # samples of each worker that were used before a resume
    seed: int
    compared: int  # how many first batches the ranks compare; 0 if the user has said what kind of stream it is
    stateful: Any  # the dataset, if it gives its state
    states: list[Any]  # each worker's, to go on from
    users_start: Callable[[int], None] | None
    last: dict[str, Any] = Factory(dict)  # this worker's
    read: int = 0
    calls: int = 0

    def start(self, worker: int) -> None:
        """Restore the dataset's state before the first sample, in the process that will read it."""
        info = data.get_worker_info()
        if info and self.users_start:
            self.users_start(worker)
        if self.stateful is not None:
            self.stateful = info.dataset if info else self.stateful
            self.last = self.states[worker] or {}
            if "state" in self.last:
                self.stateful.load_state_dict(copy.deepcopy(self.last["state"]))
                self.read = self.last["read"]
                seed_host(self.last["seed"])

    def _state(self, samples: int) -> dict[str, Any]:
        """Take the dataset's state, with a seed from which the global generators start anew.

        A stream that has run out may have gone back to its start. So a resume reads its last samples again, unused.
        """
        if samples < (self.batch_size or 1) * self.share.ranks:
            return self.last | {"has_ended": True}
        seed_host(seed := int(torch.randint(2**62, (), device="cpu")))
        self.last = {"state": copy.deepcopy(self.stateful.state_dict()), "read": self.read, "seed": seed}
        return self.last

    def __call__(self, samples: list[Any]) -> dict[str, Any]:
        worker = info.id if (info := data.get_worker_info()) else 0
        samples = [] if self.last.get("has_ended") else samples
        self.read += len(samples)
        result: dict[str, Any] = {"worker": worker, "read": self.read}
        result["state"] = None if self.stateful is None else self._state(len(samples))
        self.calls += 1
        if self.compared and (self.calls <= self.compared or self.calls & (self.calls - 1) == 0):
            result["digest"] = digest(samples)
        unseen = samples[max(0, len(samples) - self.read + self.skip[worker]) :]
        made = self._all(samples) if self.is_own else self._part(unseen, len(samples))
        return result | {"batches": self._made(made, worker)}

    def _made(self, batches: Iterator[Any], worker: int) -> list[Any]:
        if self.users in (data.default_collate, data.default_convert):
            return list(batches)
        # It may be random, and would then shift the stream's own draws differently on each rank.
        return list(drawn_apart(batches, derive(self.seed, worker, self.read)))

    def _collated(self, samples: list[Any]) -> Any:
        return self.users(samples if self.batch_size else samples[0])

    def _part(self, samples: list[Any], read: int) -> Iterator[tuple[Any, tuple[int, ...]]]:
        if samples and not (self.drop_last and read < (self.batch_size or 1) * self.share.ranks):
            part, sizes = self.share.cut(len(samples))
            yield self._collated(samples[part]), sizes

    def _all(self, samples: list[Any]) -> Iterator[tuple[Any, int]]:
        size = self.batch_size or 1
        for batch in (samples[start : start + size] for start in range(0, len(samples), size)):
            if len(batch) == size or not self.drop_last:
                yield self._collated(batch), len(batch)


class StreamReader:
    is_random = True

    def __init__(
        self, loader: data.DataLoader[Any], share: Share, shard: Shard, comm: Communicator, collate: Collate
    ) -> None:
        if comm.strategy.ranks_share_process:
            raise CoreError(f"An iterable dataset may draw at random, but {shared_by_threads(comm.strategy)}.")
        if inspect.isgeneratorfunction(type(loader).__iter__):
            raise _iterates_by_itself(loader)
        self._loader, self._share, self._comm, self._collate = loader, share, comm, collate
        self._is_own = shard == "already" and share.ranks > 1
        self._compared = _FIRST_BATCHES if shard is True and share.ranks > 1 else 0
        self.replicated = not shard

    def _batching(self) -> tuple[int | None, bool]:
        """Return a rank's batch size, and `drop_last`. A script may change both between two passes."""
        batcher: Any = self._loader.batch_sampler
        return (None, False) if batcher is None else (batcher.batch_size * self._share.devices, batcher.drop_last)

    def size(self) -> None:
        """Return nothing to compare, since ranks may report different lengths."""

    def ending(self, position: Any) -> tuple[int, ...]:
        """Return no sizes, since where a stream ends is not known beforehand."""
        return ()

    def layout(self) -> dict[str, Any]:
        """Describe what a position counts in. The ranks matter only to a stream that splits itself."""
        return {"kind": "stream", "num_workers": max(self._loader.num_workers, 1), "ranks": self._share.ranks}

    def length(self) -> int:
        ranks = 1 if self._is_own else self._share.ranks
        batch_size, drop_last = self._batching()
        steps = len(self._loader.dataset) / ((batch_size or 1) * ranks)  # type: ignore[arg-type]
        return math.floor(steps) if drop_last else math.ceil(steps)

    def batches_before(self, position: Mapping[str, Any]) -> int:
        if "steps" in position:
            return int(position["steps"])
        per_step = (self._batching()[0] or 1) * self._share.ranks
        return sum(math.ceil(read / per_step) for read in position["read"])

    def read(self, seed: int, epoch: int, start: Any) -> Iterator[Batch]:
        loader, seed = self._loader, derive(seed, "stream", epoch)
        if callable(set_epoch := getattr(loader.dataset, "set_epoch", None)):
            set_epoch(epoch)
        read = list(start["read"]) if start and "read" in start else [0] * max(loader.num_workers, 1)
        if self._is_own and any(read):
            raise CoreError(
                f"{type(loader.dataset).__name__} splits itself among the ranks, so an epoch that began on one rank "
                "cannot go on here. Resume on one rank, or leave the loader out of the state."
            )
        (batch_size, drop_last), own_seed = self._batching(), derive(seed, self._comm.rank)
        start = start or {"states": [None] * len(read)}
        has_state = all(callable(getattr(loader.dataset, name, None)) for name in ("state_dict", "load_state_dict"))
        start = start if has_state else {key: each for key, each in start.items() if key not in _OF_STATES}
        if "steps" in start and not self._is_own:
            raise CoreError(
                "This loader's stream was split by rank when it was saved. Prepare it with shard='already'."
            )
        stateful = loader.dataset if "states" in start else None
        collate = _Collate(
            *(self._collate(), self._share, batch_size, drop_last, self._is_own, read, own_seed, self._compared),
            *(stateful, start.get("states", []), loader.worker_init_fn),
        )
        # The user's word that the ranks read different samples lets their random draws differ too.
        seed = own_seed if self._is_own else seed
        # Workers are seeded alike on all ranks, so that a stream which shuffles is still one stream. They start anew
        # for each pass, which is how they learn the epoch.
        inner = variant(
            loader,
            batch_sampler=data.BatchSampler(loader.sampler, (batch_size or 1) * self._share.ranks, False),
            collate_fn=collate,
            worker_init_fn=collate.start,
            drop_last=False,
            generator=torch.Generator().manual_seed(seed),
            persistent_workers=False,
        )
        inner.pin_memory |= self._comm.strategy.accelerator.pin_memory
        chunks = _iterate(inner) if inner.num_workers else drawn_apart(_started(inner, collate), seed)
        return self._read(_from_worker(chunks, start.get("next", 0)), seed, list(read), start)

    def _read(self, chunks: Iterator[Any], seed: int, read: list[int], start: Mapping[str, Any]) -> Iterator[Batch]:
        states = list(start["states"]) if "states" in start else None
        if self._is_own:
            yield from self._read_own(chunks, states, start)
            return
        mark: int | None = seed
        for chunk in self._compare(chunks) if self._compared else chunks:
            if states:
                states[chunk["worker"]] = chunk["state"]
            for content, sizes in chunk["batches"]:
                read[chunk["worker"]] = chunk["read"]
                resume = {"states": list(states), "next": (chunk["worker"] + 1) % len(states)} if states else {}
                yield Batch(content, tuple(sizes), {"read": list(read), **resume}, mark, sum(read))
                mark = None

    def _read_own(self, chunks: Iterator[Any], states: list[Any] | None, start: Mapping[str, Any]) -> Iterator[Batch]:
        """Yield this rank's own batches.

        A position is the state before a chunk, and how many of its batches were used.
        """

        def own() -> Iterator[Batch]:
            for chunk in chunks:
                for used, (content, size) in enumerate(chunk["batches"], 1):
                    resume = {"states": list(states), "next": chunk["worker"], "used": used} if states else {}
                    yield Batch(content, (size,), resume)
                if states:
                    states[chunk["worker"]] = chunk["state"]

        steps, position = start.get("steps", 0), {key: start[key] for key in _OF_STATES if key in start}
        batches = in_step(itertools.islice(own(), start.get("used", 0), None), self._comm, position)
        for step, batch in enumerate(batches if states else itertools.islice(batches, steps, None), steps + 1):
            yield Batch(batch.content, batch.sizes, {"steps": step, **batch.position})

    def _compare(self, chunks: Iterator[Any]) -> Iterator[Any]:
        """Yield the chunks, and stop at one that differs between the ranks, or where only some ranks have ended."""
        name, is_first, self._compared = type(self._loader.dataset).__name__, self._compared > 1, 1
        if is_first and self._comm.is_global_zero and _has_shards_for(self._loader.dataset, self._share.ranks):
            warn(
                f"Every rank reads and maps all of this {name}, though its shards divide among the ranks. For each to "
                "read its own, split it, as with datasets.distributed.split_dataset_by_node(dataset, rt.data_rank, "
                "rt.data_world_size), and prepare with shard='already'. To keep one process's order, say shard='same'."
            )
        for chunk in itertools.chain(chunks, [{"digest": (-1, True)}]):
            rows = self._comm.gather_integers(chunk.get("digest", ()))
            if any(row and not row[1] for row in rows):
                raise CoreError(f"The samples of {name} cannot be pickled, so the ranks cannot compare them. {_CURE}")
            if any(row != rows[0] for row in rows):
                raise CoreError(
                    f"{name} yields other samples on each rank. Either it splits itself, or it shuffles or augments "
                    f"with a generator that is not seeded alike on all ranks. {_CURE} To shuffle, seed it alike."
                )
            if "batches" in chunk:
                yield chunk


def _has_shards_for(dataset: Any, ranks: int) -> bool:
    return isinstance(shards := getattr(dataset, "num_shards", None), int) and shards > 0 and shards % ranks == 0


def _started(loader: data.DataLoader[Any], collate: _Collate) -> Iterator[Any]:
    collate.start(0)
    yield from _iterate(loader)


def _iterate(loader: data.DataLoader[Any]) -> Iterator[Any]:
    """Start torch's own iterator. What a subclass does to the batches would be done to our chunks of them."""
    if not isinstance(chunks := iter(loader), compat.LoaderIterator):
        raise _iterates_by_itself(loader)
    return chunks


def _iterates_by_itself(loader: data.DataLoader[Any]) -> CoreError:
    return CoreError(
        f"{type(loader).__name__} has an __iter__ of its own, so its iterable dataset cannot be shared out. "
        "Prepare a plain DataLoader over the dataset, and do the rest in its collate_fn or in your loop."
    )


def _from_worker(chunks: Iterator[Any], first: int) -> Iterator[Any]:
    """Reorder the chunks so that the workers take turns from number `first` on, as they have to after a resume."""
    held: deque[Any] = deque()
    last = -1
    for chunk in chunks:
        while held and chunk["worker"] <= last:  # the next round has begun
            yield held.popleft()
        last = chunk["worker"]
        if last < first:
            held.append(chunk)
        else:
            yield chunk
    yield from held
