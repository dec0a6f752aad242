"""Read the tensors and the ranks' records of a checkpoint."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor

from core._checkpoint.holders import RANK_FILE, folder_digests, index_name, ranks_with
from core._checkpoint.manifests import MANIFEST, Content, Damaged, read_sealed
from core._checkpoint.stores import Listing, Store
from core._checkpoint.tensors import Extent, Piece, Stored, dtype_named, from_bytes, overlap
from core._checkpoint.transfers import Bytes, Fetcher
from core._contracts.errors import CoreError, describe

_SMALL_BYTES = 2**16


@contextmanager
def malformed(store: Store) -> Iterator[None]:
    """Explain the errors of reading a manifest whose checksum is right, but which something else may have written."""
    try:
        yield
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise CoreError(f"{store.shown(MANIFEST)} does not follow the format ({describe(error)}).") from error


class Reader:
    """Reads the present format. It fetches a rank's index when that is first needed, and checks each part.

    Attributes:
        tensors: The records of the tensors, by key. Those of a rank join them when its `own` records are read.
    """

    def __init__(self, content: Content, fetcher: Fetcher) -> None:
        self._content, self._store, self._folder, self._fetcher = content, fetcher.store, content["folder"], fetcher
        self.tensors: dict[str, Content] = dict(content["tensors"])
        self._indexes: dict[int, Content] = {}
        # Tied weights are fetched once. An export lets go of each tensor before it reads the next.
        self._fetched: WeakValueDictionary[int, Callable[[], Tensor]] = WeakValueDictionary()
        self._kept: list[Piece] = []

    @property
    def ranks(self) -> int:
        return len(self._content["layout"]["data"])

    @property
    def size(self) -> int:
        return int(self._content["bytes"])

    def _shown(self, name: str) -> str:
        return self._store.shown(f"{self._folder}/{name}")

    def _read_index(self, rank: int) -> Content:
        index = read_sealed(self._store, f"{self._folder}/{index_name(rank)}")
        if (index["folder"], index["rank"]) != (self._folder, rank):
            raise Damaged(f"{self._shown(index_name(rank))} is of another save or rank. Restore it from a copy.")
        return index

    def _indexes_of(self, ranks: Iterable[int]) -> list[Content]:
        if missing := [rank for rank in ranks if rank not in self._indexes]:
            self._indexes.update(zip(missing, self._fetcher.map(self._read_index, missing), strict=True))
        return [self._indexes[rank] for rank in ranks]

    def own(self, rank: int) -> Content:
        """Return what a rank has stored of its own."""
        [index] = self._indexes_of([rank])
        self.tensors |= {key: record for key, record in index["tensors"].items() if record.get("is_own")}
        return dict(index["own"])

    def check_files(self, files: Listing) -> None:
        """Stop if the data folder's listing lacks a file, or has another size for one."""
        if folder_digests(files)[0] != self._content["sizes"]:
            for rank in range(self.ranks):
                self._check_sizes(self._read_index(rank)["files"].items(), files)

    def _check_sizes(self, sizes: Iterable[tuple[str, int]], files: Listing) -> None:
        for name, size in sizes:
            if not RANK_FILE.fullmatch(name) or not (file := files.get(name)):
                raise Damaged(f"{self._shown(name)} is missing. Copy the whole checkpoint to every machine.")
            if file.size != size:
                raise Damaged(f"{self._shown(name)} has {file.size} bytes in place of {size}. Restore it from a copy.")

    def verify(self, advance: Callable[[int], object]) -> None:
        """Read and check every part, and keep none."""
        for rank in range(self.ranks):
            self._verify(self._read_index(rank)["tensors"], advance)

    def _verify(self, tensors: dict[str, Content], advance: Callable[[int], object]) -> None:
        for record in tensors.values():
            for part in record["parts"]:
                size = math.prod(part["shape"]) * dtype_named(record["dtype"]).itemsize
                self._request(part, size, lambda data: advance(len(data)))
        self._fetcher.finish()

    def find(self, key: str, on_device: bool) -> Stored:
        record = self.tensors[key]
        return Stored(
            key, tuple(record["shape"]), dtype_named(record["dtype"]), on_device, self, "is_sharded" in record
        )

    def prefetch(self, keys: Iterable[str]) -> None:
        """Ask for those of these tensors that are small and whole, so that reading each costs no request."""
        for stored in (self.find(key, False) for key in keys):
            if stored.size <= _SMALL_BYTES and not stored.was_sharded:
                self._kept += stored.read().boxes

    def _parts(self, key: str, wanted: Sequence[Extent]) -> Iterable[Content]:
        if "parts" in (record := self.tensors[key]):
            return list(record["parts"])
        runs = (run for group in record["groups"] for run in self._content["holders"][group])
        indexes = self._indexes_of(sorted(ranks_with(runs, wanted)))
        return [part for index in indexes for part in index["tensors"][key]["parts"]]

    def boxes(self, stored: Stored, wanted: Sequence[Extent]) -> Iterator[Piece]:
        missing = sum(math.prod(shape) for _, shape in wanted)
        for part in self._parts(stored.key, wanted):
            if common := list(filter(None, (overlap((part["start"], part["shape"]), each) for each in wanted))):
                missing -= sum(math.prod(shape) for _, shape in common)
                yield self._piece(stored, part), tuple(part["start"])
        if missing:
            raise ValueError(f"parts of {stored.key} are missing")

    def _piece(self, stored: Stored, part: Content) -> Tensor | Callable[[], Tensor]:
        if (coming := self._fetched.get(id(part))) is None:
            convert = partial(from_bytes, dtype=stored.dtype, shape=part["shape"])
            size = math.prod(part["shape"]) * stored.dtype.itemsize
            coming = self._fetched[id(part)] = self._request(part, size, convert)
        return coming

    def _request(self, part: Content, size: int, convert: Callable[[Bytes], Any]) -> Callable[[], Any]:
        name, damaged = part["file"], self._damaged(part["file"])
        if not RANK_FILE.fullmatch(name) or part["offset"] < 0:
            raise ValueError(f"a part does not lie in {name}")

        def checked(data: Bytes) -> Any:
            if len(data) != size or zlib.crc32(data.data) != part["crc32"]:
                raise Damaged(damaged)
            return convert(data)

        return self._fetcher.fetch(f"{self._folder}/{name}", part["offset"], size, checked)

    def _damaged(self, name: str) -> str:
        return f"{self._shown(name)} is damaged: its checksum does not match. Restore it from a copy."
