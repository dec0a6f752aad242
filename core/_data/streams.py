"""Share out an iterable dataset of unknown length.

Most streams are the same on every rank: each rank reads all of it and collates only its part of each global batch,
with no communication. Some split themselves by rank: then each rank keeps what it reads, and the ranks tell each
other their batch sizes at every step, until all have run dry.

Unless the user says which kind it is, the ranks compare their first samples. A difference settles it. Equal samples do
not, so the ranks go on comparing a batch now and then, and stop if the stream turns out to differ after all.
"""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from attrs import define
from torch.utils import data

from core._contracts.errors import CoreError, log, warn
from core._data.batches import Batch, Shard, in_step
from core._data.order import Share
from core._data.workers import variant
from core._distributed.communicator import Communicator
from core._distributed.randomness import shared_by_threads
from core._utils.checksums import digest
from core._utils.seeds import derive, drawn_apart

UNKNOWN, SAME, OWN = range(3)
# The ranks compare this many samples or batches, whichever comes first, before they take a stream to be the same.
_FIRST_SAMPLES, _FIRST_BATCHES = 256, 32
CURE = "Say which it is: prepare(loader, shard='already') if it is split by rank, or shard='same' if it is not."


@define
class _Collate:
    """Turns one global batch of samples into this rank's batches, in the worker that read them."""

    users: Callable[[Any], Any]
    share: Share
    batch_size: int | None
    drop_last: bool
    kind: torch.Tensor  # in shared memory, so that workers learn it too
    skip: list[int]  # samples of each worker that were used before a resume
    seed: int
    checks: bool  # nobody has said that the stream is the same on all ranks
    read: int = 0
    calls: int = 0

    def __call__(self, samples: list[Any]) -> dict[str, Any]:
        worker = info.id if (info := data.get_worker_info()) else 0
        self.read += len(samples)
        result: dict[str, Any] = {"worker": worker, "read": self.read}
        kind = int(self.kind)
        self.calls += 1
        result |= {"size": len(samples), "is_compared": self.checks and self.calls & (self.calls - 1) == 0}
        if kind == UNKNOWN or (kind == SAME and result["is_compared"]):
            result["digest"], result["is_whole"] = digest(samples)
        if kind != OWN:
            unseen = samples[max(0, len(samples) - self.read + self.skip[worker]) :]
            result["same"] = self._made(self._part(unseen, len(samples)), worker)
        if kind != SAME:
            result["own"] = self._made(self._all(samples), worker)
        return result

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

    def __init__(self, loader: data.DataLoader[Any], share: Share, shard: Shard, comm: Communicator) -> None:
        if comm.strategy.ranks_share_process:
            raise CoreError(f"An iterable dataset may draw at random, but {shared_by_threads(comm.strategy)}.")
        if type(loader).__iter__ is not data.DataLoader.__iter__:
            raise CoreError(
                f"{type(loader).__name__} has an __iter__ of its own, so its iterable dataset cannot be shared out. "
                "Prepare a plain DataLoader over the dataset, and do the rest in its collate_fn or in your loop."
            )
        self._loader, self._share, self._comm = loader, share, comm
        self._checks = shard is True and share.ranks > 1
        self._kind = torch.tensor(
            UNKNOWN if self._checks else OWN if shard == "already" and share.ranks > 1 else SAME, device="cpu"
        )
        self.replicated = not shard

    def _batching(self) -> tuple[int | None, bool]:
        """A rank's batch size, and `drop_last`. A script may change both between two passes."""
        batcher: Any = self._loader.batch_sampler
        return (None, False) if batcher is None else (batcher.batch_size * self._share.devices, batcher.drop_last)

    def size(self) -> None:
        """Ranks may report different lengths, so there is nothing to compare."""

    def layout(self) -> dict[str, Any]:
        """What a position counts in. The ranks matter only to a stream that splits itself."""
        return {"kind": "stream", "num_workers": max(self._loader.num_workers, 1), "ranks": self._share.ranks}

    def length(self) -> int:
        ranks = 1 if self._kind == OWN else self._share.ranks
        batch_size, drop_last = self._batching()
        steps = len(self._loader.dataset) / ((batch_size or 1) * ranks)  # type: ignore[arg-type]
        return math.floor(steps) if drop_last else math.ceil(steps)

    def read(self, seed: int, epoch: int, start: Any) -> Iterator[Batch]:
        loader, seed = self._loader, derive(seed, "stream", epoch)
        if callable(set_epoch := getattr(loader.dataset, "set_epoch", None)):
            set_epoch(epoch)
        read = list(start["read"]) if start and "read" in start else [0] * max(loader.num_workers, 1)
        if loader.num_workers:
            self._kind.share_memory_()
        (batch_size, drop_last), own_seed = self._batching(), derive(seed, self._comm.rank)
        collate = _Collate(
            loader.collate_fn, self._share, batch_size, drop_last, self._kind, read, own_seed, self._checks
        )
        # The user's word that the ranks read different samples lets their random draws differ too.
        seed = own_seed if self._kind == OWN and not self._checks else seed
        # Workers are seeded alike on all ranks, so that a stream which shuffles is still one stream. They start anew
        # for each pass, which is how they learn the epoch.
        inner = variant(
            loader,
            batch_sampler=data.BatchSampler(loader.sampler, (batch_size or 1) * self._share.ranks, False),
            collate_fn=collate,
            drop_last=False,
            generator=torch.Generator().manual_seed(seed),
            persistent_workers=False,
        )
        inner.pin_memory |= self._comm.strategy.accelerator.pin_memory
        return self._read(inner, seed, list(read), start["steps"] if start and "steps" in start else 0)

    def _read(self, inner: data.DataLoader[Any], seed: int, read: list[int], steps: int) -> Iterator[Batch]:
        chunks: Iterator[Any] = iter(inner) if inner.num_workers else drawn_apart(inner, seed)
        if self._kind == UNKNOWN:
            chunks = itertools.chain(self._find_kind(chunks), chunks)
        if self._kind == OWN:
            if any(read):
                raise CoreError(
                    f"{type(self._loader.dataset).__name__} splits itself among the ranks, so an epoch that began on "
                    "one rank cannot go on here. Resume on one rank, or leave the loader out of the state."
                )
            own = (Batch(content, (size,), None) for chunk in chunks for content, size in chunk["own"])
            for step, batch in itertools.islice(enumerate(in_step(own, self._comm, None), 1), steps, None):
                yield Batch(batch.content, batch.sizes, {"steps": step})
            return
        mark: int | None = seed
        for chunk in chunks:
            for content, sizes in chunk["same"]:
                read[chunk["worker"]] = chunk["read"]
                mark = derive(mark, chunk["digest"]) if chunk["is_compared"] else mark
                yield Batch(content, tuple(sizes), {"read": list(read)}, mark)
                mark = None

    def _find_kind(self, chunks: Iterator[Any]) -> Iterator[Any]:
        """Compare the ranks' first samples. Returns the chunks that have been read for that."""
        first: deque[Any] = deque()
        is_same = is_whole = True
        while is_same and len(first) < _FIRST_BATCHES and sum(each["size"] for each in first) < _FIRST_SAMPLES:
            chunk = next(chunks, None)
            rows = self._comm.gather_integers([chunk["digest"], chunk["is_whole"]] if chunk else [-1, True])
            is_same, is_whole = all(row == rows[0] for row in rows), is_whole and all(whole for _, whole in rows)
            if not chunk:
                break
            first.append(chunk)
        self._kind.fill_(SAME if is_same else OWN)
        name = type(self._loader.dataset).__name__
        log("%s is taken to %s", name, "be the same on all ranks" if is_same else "split itself by rank")
        if not is_same and self._comm.is_global_zero:
            warn(
                f"{name} yields other samples on each rank, so it is taken to split itself, and is not split again. "
                f"If it only shuffles, seed its generator alike on all ranks. {CURE}"
            )
        elif not is_whole and self._comm.is_global_zero:
            warn(f"The samples of {name} cannot be pickled, so the ranks cannot compare them, and split it. {CURE}")
        return (first.popleft() for _ in range(len(first)))
