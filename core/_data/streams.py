"""Share out an iterable dataset of unknown length.

Most streams are the same on every rank: each rank reads all of it and collates only its part of each global batch,
with no communication. Some split themselves by rank: then each rank keeps what it reads, and the ranks tell each
other their batch sizes at every step, until all have run dry.

A stream is taken to be of the first kind unless the user says that it is split already. If nobody has said either, the
ranks compare their samples now and then, and stop if those differ.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils import data

from core._contracts.errors import CoreError, warn
from core._data.batches import Batch, Collate, Shard, in_step
from core._data.chunks import Chunker, Place, has_state, in_turns, places_in
from core._data.order import Share
from core._data.pinning import pin_batches, unwrapped
from core._data.progress import Reading
from core._data.workers import variant
from core._distributed.communicator import Communicator
from core._distributed.randomness import shared_by_threads
from core._utils import compat
from core._utils.seeds import derive, drawn_apart

# In the first pass the ranks compare this many batches. After those, and in later passes, 1, 2, 4, 8 and so on.
_FIRST_BATCHES = 32
_CURE = (
    "Say which it is: prepare(loader, shard='already') if it is split by rank, or shard='same' if every rank reads the "
    "same samples in the same order."
)
_REPLAY_CURE = (
    "Seed its shuffling, and keep its data as it was; or leave the loader out of the state. If only an augmentation "
    "differs, give load strict=False."
)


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
        self.replicated, self._is_vouched_for = not shard, shard == "same"  # whose augmentation may differ
        self._first_state = None
        with contextlib.suppress(Exception):  # a dataset may have a state only while it is read
            self._first_state = copy.deepcopy(loader.dataset.state_dict()) if has_state(loader.dataset) else None  # type: ignore[attr-defined]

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

    def read(self, seed: int, reading: Reading) -> Iterator[Batch]:
        loader, seed, start = self._loader, derive(seed, "stream", reading.epoch), reading.position or {}
        if callable(set_epoch := getattr(loader.dataset, "set_epoch", None)):
            set_epoch(reading.epoch)
        if self._is_own and any(start.get("read", ())):
            raise CoreError(
                f"{type(loader.dataset).__name__} splits itself among the ranks, so an epoch that began on one rank "
                "cannot go on here. Resume on one rank, or leave the loader out of the state."
            )
        if "steps" in start and not self._is_own:
            raise CoreError(
                "This loader's stream was split by rank when it was saved. Prepare it with shard='already'."
            )
        (batch_size, drop_last), own_seed = self._batching(), derive(seed, self._comm.rank)
        places = places_in(start, workers := max(loader.num_workers, 1), batch_size or 1)
        chunker = Chunker(
            users=self._collate(),
            users_start=loader.worker_init_fn,
            share=self._share,
            batch_size=batch_size,
            drop_last=drop_last,
            is_own=self._is_own,
            seed=own_seed,
            compared=self._compared,
            dataset=loader.dataset,
            first_state=self._first_state,
            places=list(places),
        )
        # The user's word that the ranks read different samples lets their random draws differ too.
        seed = own_seed if self._is_own else seed
        # Workers are seeded alike on all ranks, so that a stream which shuffles is still one stream. They start anew
        # for each pass, which is how they learn the epoch.
        inner = variant(
            loader,
            batch_sampler=data.BatchSampler(loader.sampler, (batch_size or 1) * self._share.ranks, False),
            collate_fn=chunker,
            worker_init_fn=chunker.start,
            drop_last=False,
            generator=torch.Generator().manual_seed(seed),
            persistent_workers=False,
        )
        if self._comm.strategy.accelerator.pin_memory:
            pin_batches(inner)
        chunks = _iterate(inner) if inner.num_workers else drawn_apart(_started(inner, chunker), seed)
        chunks = self._checked(chunks, [each["until"] if "marks" in each else 0 for each in places], reading)
        # Without a state, formats 1 and 2 do not say whose turn it is. The last turn was of one that has read most.
        turn = (max(range(workers), key=lambda at: (places[at]["until"], at)) + 1) % workers
        chunks = in_turns(chunks, workers, start.get("next", turn))
        return self._read_own(chunks, places, start) if self._is_own else self._read(chunks, places, seed)

    def _checked(self, chunks: Iterator[Any], due: list[int], reading: Reading) -> Iterator[Any]:
        """Yield the chunks, and stop if what is read again is not what was read before the save."""
        for chunk in chunks:
            if chunk["differs"] and not self._is_vouched_for:
                reading.refuse_replay(self._loader.dataset, _REPLAY_CURE)
            due[chunk["worker"]] *= chunk["place"]["until"] < due[chunk["worker"]]
            yield chunk
        if any(due):
            reading.refuse_replay(self._loader.dataset, _REPLAY_CURE)

    def _read(self, chunks: Iterator[Any], places: list[Place], mark: int | None) -> Iterator[Batch]:
        for chunk in self._compare(chunks) if self._compared else chunks:
            for content, sizes in chunk["batches"]:
                places[worker := chunk["worker"]] = chunk["place"]
                read = [each["until"] for each in places]
                position = {"read": read, "places": list(places), "next": (worker + 1) % len(places)}
                yield Batch(content, tuple(sizes), position, mark, sum(read))
                mark = None

    def _read_own(self, chunks: Iterator[Any], places: list[Place], start: Mapping[str, Any]) -> Iterator[Batch]:
        """Yield this rank's own batches, of which a chunk has several."""

        def own() -> Iterator[Batch]:
            for chunk in chunks:
                worker, until = chunk["worker"], chunk["first"]
                for at, (content, size) in enumerate(chunk["batches"], 1):
                    if (until := until + size) > chunk["first"] + chunk["used"]:
                        places[worker] = chunk["place"] | {"until": until}
                        turn = (worker + (at == len(chunk["batches"]))) % len(places)
                        yield Batch(content, (size,), {"places": list(places), "next": turn})

        steps, has_places = start.get("steps", 0), "places" in start or "states" in start
        batches = in_step(own(), self._comm, {"places": list(places), "next": start.get("next", 0)})
        for step, batch in enumerate(itertools.islice(batches, 0 if has_places else steps, None), steps + 1):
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


def _started(loader: data.DataLoader[Any], chunker: Chunker) -> Iterator[Any]:
    chunker.start(0)
    yield from _iterate(loader)


def _iterate(loader: data.DataLoader[Any]) -> Iterator[Any]:
    """Start torch's own iterator. What a subclass does to the batches would be done to our chunks of them."""
    if not isinstance(chunks := iter(loader), compat.LoaderIterator):
        raise _iterates_by_itself(loader)
    return map(unwrapped, chunks)


def _iterates_by_itself(loader: data.DataLoader[Any]) -> CoreError:
    return CoreError(
        f"{type(loader).__name__} has an __iter__ of its own, so its iterable dataset cannot be shared out. "
        "Prepare a plain DataLoader over the dataset, and do the rest in its collate_fn or in your loop."
    )
