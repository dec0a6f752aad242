"""Read the tensors of a checkpoint, in each format that has been released."""

from __future__ import annotations

import hashlib
import math
import re
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from core._checkpoint.hub import Entry, read_header
from core._checkpoint.manifests import MANIFEST, Damaged
from core._checkpoint.stores import Bytes, Store
from core._checkpoint.tensors import Extent, Piece, Stored, dtype_named, from_bytes, is_whole, overlap
from core._checkpoint.transfers import Fetcher, progress
from core._contracts.errors import CoreError, describe

_FILE = re.compile(r"rank-\d+-\d+\.(bin|safetensors)")


def open_tensors(store: Store, content: Mapping[str, Any], fetcher: Fetcher) -> Reader:
    return (_Format1 if content["version"] == 1 else Reader)(store, content, fetcher)


@contextmanager
def malformed(store: Store) -> Iterator[None]:
    """Explain the errors of reading a manifest whose checksum is right, but which something else may have written."""
    try:
        yield
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise CoreError(f"{store.shown(MANIFEST)} does not follow the format ({describe(error)}).") from error


def damage_of(store: Store, content: Mapping[str, Any], title: str, fully: bool = True) -> str | None:
    """Say what is wrong with a version, if anything. Unless it is read `fully`, only its files' sizes are checked."""
    try:
        with malformed(store), Fetcher(store.threads) as fetcher:
            reader = open_tensors(store, content, fetcher)
            with progress(title, sum(each["bytes"] for each in content["files"].values())) as advance:
                if fully:
                    reader.verify(advance)
    except Damaged as error:
        return str(error)
    return None


class Reader:
    """It checks the sizes of all files at once, and each part when that is first read."""

    def __init__(self, store: Store, content: Mapping[str, Any], fetcher: Fetcher) -> None:
        self._store, self._folder, self._fetcher = store, content["folder"], fetcher
        self._files, self._tensors = content["files"], content["tensors"]
        # Tied weights are fetched once. An export lets go of each tensor before it reads the next.
        self._fetched: WeakValueDictionary[int, Future[Tensor]] = WeakValueDictionary()
        with store.explaining():
            sizes = store.listing(self._folder)
        for name, record in self._files.items():
            if not _FILE.fullmatch(name) or sizes.get(name) is None:
                raise Damaged(f"{self._shown(name)} is missing. Copy the whole checkpoint to every machine.")
            if sizes[name] != record["bytes"]:
                raise Damaged(
                    f"{self._shown(name)} has {sizes[name]} bytes in place of {record['bytes']}. "
                    "Restore it from a copy."
                )

    def _shown(self, name: str) -> str:
        return self._store.shown(f"{self._folder}/{name}")

    def verify(self, advance: Callable[[int], object]) -> None:
        """Read and check every part, and keep none."""
        parts = [(self.find(key, False), part) for key, record in self._tensors.items() for part in record["parts"]]
        for size in self._fetcher.map(lambda each: self._read(*each).nbytes, parts):
            advance(size)

    def find(self, key: str, on_device: bool) -> Stored:
        if not is_whole(record := self._tensors[key]):
            raise ValueError(f"parts of {key} are missing")
        return Stored(key, tuple(record["shape"]), dtype_named(record["dtype"]), on_device, self)

    def boxes(self, stored: Stored, wanted: Sequence[Extent]) -> Iterator[Piece]:
        for part in self._tensors[stored.key]["parts"]:
            if any(overlap((part["start"], part["shape"]), each) for each in wanted):
                if (coming := self._fetched.get(id(part))) is None:
                    size = math.prod(part["shape"]) * stored.dtype.itemsize
                    coming = self._fetched[id(part)] = self._fetcher.fetch(partial(self._read, stored, part), size)
                yield coming, tuple(part["start"])

    def _damaged(self, name: str) -> CoreError:
        return Damaged(f"{self._shown(name)} is damaged: its checksum does not match. Restore it from a copy.")

    def _range(self, name: str, offset: int, size: int) -> Bytes:
        with self._store.explaining():
            return self._store.read_range(f"{self._folder}/{name}", offset, size)

    def _read(self, stored: Stored, part: Mapping[str, Any]) -> Tensor:
        name, offset, size = part["file"], part["offset"], math.prod(part["shape"]) * stored.dtype.itemsize
        if not 0 <= offset <= self._files[name]["bytes"] - size:
            raise ValueError(f"a part of {stored.key} does not lie in {name}")
        if zlib.crc32((data := self._range(name, offset, size)).data) != part["crc32"]:
            raise self._damaged(name)
        return from_bytes(data, stored.dtype, part["shape"])


class _Format1(Reader):
    """Its parts are ranges of rows, in safetensors files that each have one checksum."""

    def __init__(self, store: Store, content: Mapping[str, Any], fetcher: Fetcher) -> None:
        super().__init__(store, content, fetcher)
        self._opened: dict[str, tuple[Bytes, dict[str, Entry]]] = {}
        self._lock = threading.Lock()
        self._tensors = {
            key: record | {"parts": [self._as_box(part, record["shape"]) for part in record["parts"]]}
            for key, record in self._tensors.items()
        }

    @staticmethod
    def _as_box(part: Mapping[str, Any], shape: list[int]) -> dict[str, Any]:
        start, rows = [part["start"], *[0] * len(shape)], [part["stop"] - part["start"], *shape[1:]]
        return {"file": part["file"], "start": start[: len(shape)], "shape": rows[: len(shape)]}

    def _read(self, stored: Stored, part: Mapping[str, Any]) -> Tensor:
        with self._lock:
            if (name := part["file"]) not in self._opened:
                data = self._range(name, 0, self._files[name]["bytes"])
                if hashlib.sha256(data.data).hexdigest() != self._files[name]["sha256"]:
                    raise self._damaged(name)
                self._opened[name] = data, read_header(lambda offset, size: data[offset : offset + size], len(data))
        data, entries = self._opened[name]
        entry = entries[stored.key]
        piece = from_bytes(data[entry.offset :][: entry.size], entry.dtype, entry.shape)
        if piece.dtype == torch.uint8 != stored.dtype:  # a dtype that safetensors lacks, as bytes in one more dimension
            piece = piece.clone().view(stored.dtype).squeeze(-1)
        if (list(piece.shape), piece.dtype) != (part["shape"], stored.dtype):
            raise ValueError(f"{stored.key} in {name} is not what the manifest says")
        return piece
