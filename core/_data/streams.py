"""Share out an iterable dataset of unknown length.

Most streams are the same on every rank: each rank reads all of it and collates only its part of each global batch,
with no communication. Some split themselves by rank: then each rank keeps what it reads, and the ranks tell each
other their batch sizes at every step, until all have run dry. The first batch shows which kind this is.
"""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from attrs import define
from torch.utils import data

from core._contracts.errors import CoreError, warn
from core._data.indexed import Batch
from core._data.order import Share
from core._data.workers import variant
from core._distributed.communicator import Communicator
from core._distributed.objects import broadcast_object
from core._distributed.randomness import shared_by_threads
from core._utils.seeds import derive, drawn_apart
from core._utils.trees import flatten

UNKNOWN, SAME, OWN = range(3)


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
    read: int = 0

    def __call__(self, samples: list[Any]) -> dict[str, Any]:
        worker = info.id if (info := data.get_worker_info()) else 0
        self.read += len(samples)
        result: dict[str, Any] = {"worker": worker, "read": self.read}
        kind = int(self.kind)
        if kind == UNKNOWN:
            result["digest"] = _digest(samples)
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


def _digest(samples: list[Any]) -> int:
    digest = hashlib.blake2b(digest_size=7)
    for leaf in flatten(samples):
        if isinstance(leaf, torch.Tensor):
            leaf = leaf.detach().cpu().to_dense().contiguous().reshape(-1).view(torch.uint8).numpy()
        if hasattr(leaf, "tobytes") and getattr(leaf, "dtype", None) != "O":
            digest.update(leaf.tobytes())
        elif isinstance(leaf, str | bytes | int | float):
            digest.update(repr(leaf).encode())
        elif hasattr(leaf, "__dict__"):
            plain = (str, bytes, int, float, torch.Tensor)
            digest.update(str(_digest([each for each in flatten(vars(leaf)) if isinstance(each, plain)])).encode())
    return int.from_bytes(digest.digest(), "little")


class StreamReader:
    is_random = True

    def __init__(self, loader: data.DataLoader[Any], share: Share, sharded: bool, comm: Communicator) -> None:
        if comm.strategy.ranks_share_process:
            raise CoreError(f"An iterable dataset may draw at random, but {shared_by_threads(comm.strategy)}.")
        if type(loader).__iter__ is not data.DataLoader.__iter__:
            raise CoreError(
                f"{type(loader).__name__} has an __iter__ of its own, so its iterable dataset cannot be shared out. "
                "Prepare a plain DataLoader over the dataset, and do the rest in its collate_fn or in your loop."
            )
        self._loader, self._share, self._comm = loader, share, comm
        self._batch_size = loader.batch_size and loader.batch_size * share.devices
        self._kind = torch.tensor(UNKNOWN if share.ranks > 1 else SAME, device="cpu")
        if loader.num_workers:
            self._kind.share_memory_()
        self.replicated = not sharded

    def size(self) -> None:
        """Ranks may report different lengths, so there is nothing to compare."""

    def layout(self) -> dict[str, Any]:
        """What a position counts in. The ranks matter only to a stream that splits itself."""
        return {"kind": "stream", "num_workers": max(self._loader.num_workers, 1), "ranks": self._share.ranks}

    def length(self) -> int:
        ranks = 1 if self._kind == OWN else self._share.ranks
        steps = len(self._loader.dataset) / ((self._batch_size or 1) * ranks)  # type: ignore[arg-type]
        return math.floor(steps) if self._loader.drop_last else math.ceil(steps)

    def read(self, seed: int, epoch: int, start: Any) -> Iterator[Batch]:
        loader, seed = self._loader, derive(seed, "stream", epoch)
        if callable(set_epoch := getattr(loader.dataset, "set_epoch", None)):
            set_epoch(epoch)
        read = list(start["read"]) if start and "read" in start else [0] * max(loader.num_workers, 1)
        own_seed = derive(seed, self._comm.rank)
        collate = _Collate(
            loader.collate_fn, self._share, self._batch_size, loader.drop_last, self._kind, read, own_seed
        )
        # Workers are seeded alike on all ranks, so that a stream which shuffles is still one stream. They start anew
        # for each pass, which is how they learn the epoch.
        inner = variant(
            loader,
            batch_sampler=data.BatchSampler(loader.sampler, (self._batch_size or 1) * self._share.ranks, False),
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
            first = list(itertools.islice(chunks, 1))
            self._find_kind(first[0]["digest"] if first else -1)
            chunks = itertools.chain(first, chunks)
        if self._kind == OWN:
            if any(read):
                raise CoreError(
                    f"{type(self._loader.dataset).__name__} splits itself among the ranks, so an epoch that began on "
                    "one rank cannot go on here. Resume on one rank, or leave the loader out of the state."
                )
            yield from itertools.islice(self._in_step(each for chunk in chunks for each in chunk["own"]), steps, None)
            return
        digest: int | None = seed
        for chunk in chunks:
            for content, sizes in chunk["same"]:
                read[chunk["worker"]] = chunk["read"]
                yield Batch(content, tuple(sizes), {"read": list(read)}, digest)
                digest = None

    def _find_kind(self, digest: int) -> None:
        same = all(row == [digest] for row in self._comm.gather_integers([digest]))
        self._kind.fill_(SAME if same else OWN)
        if not same and self._comm.rank == 0:
            warn(
                f"{type(self._loader.dataset).__name__} yields other samples on each rank, so it is taken to split "
                "itself, and is not split again. If it only shuffles, seed its generator alike on all ranks."
            )

    def _in_step(self, batches: Iterator[tuple[Any, int]]) -> Iterator[Batch]:
        """A rank that has run dry repeats its last batch as a filler."""
        content = None
        for step in itertools.count(1):
            content, size = next(batches, (content, 0))
            sizes = tuple(size for (size,) in self._comm.gather_integers([size]))
            if not any(sizes):
                return
            if step == 1 and not all(sizes):  # it has no batch yet, so it borrows one
                lent = broadcast_object(self._comm, content, src=next(rank for rank, n in enumerate(sizes) if n))
                content = content if size else lent
            yield Batch(content, sizes, {"steps": step})
