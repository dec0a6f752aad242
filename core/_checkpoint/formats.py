"""Open a checkpoint of any format that has been released."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from core._checkpoint.hub import Entry, read_header
from core._checkpoint.manifests import Content, Damaged
from core._checkpoint.reader import Reader, malformed
from core._checkpoint.stores import Listing, Store
from core._checkpoint.tensors import Stored, from_bytes
from core._checkpoint.transfers import Bytes, Fetcher, progress
from core._checkpoint.versions import Version


def open_reader(content: Content, fetcher: Fetcher) -> Reader:
    return {1: _Format1, 2: _Format2}.get(content["version"], Reader)(content, fetcher)


def damage_of(store: Store, version: Version, fully: bool, title: str | None = None) -> str | None:
    """Say what is wrong with a version, if anything. Unless it is read `fully`, only its files' sizes are checked."""
    if not version.content:
        return version.damage
    try:
        with malformed(store), Fetcher(store) as fetcher:
            (reader := open_reader(version.content, fetcher)).check_files(version.files)
            with progress(title, reader.size) as advance:
                reader.verify(advance) if fully else None
    except Damaged as error:
        return str(error)
    return None


class _Format2(Reader):
    """Has no indexes: its manifest holds the records of all ranks."""

    @property
    def ranks(self) -> int:
        return len(self._content["ranks"])

    @property
    def size(self) -> int:
        return sum(each["bytes"] for each in self._content["files"].values())

    def own(self, rank: int) -> Content:
        return dict(self._content["ranks"][rank])

    def check_files(self, files: Listing) -> None:
        self._check_sizes(((name, each["bytes"]) for name, each in self._content["files"].items()), files)

    def verify(self, advance: Callable[[int], object]) -> None:
        self._verify(self.tensors, advance)

    def prefetch(self, keys: Iterable[str]) -> None:
        """Leave out what is in several parts, since this format does not say which tensors were sharded."""
        super().prefetch(key for key in keys if len(self.tensors[key]["parts"]) == 1)


class _Format1(_Format2):
    """Has parts that are ranges of rows, in safetensors files that each have one checksum."""

    def __init__(self, content: Content, fetcher: Fetcher) -> None:
        super().__init__(content, fetcher)
        self._opened: dict[str, tuple[Bytes, dict[str, Entry]]] = {}
        self.tensors = {
            key: record | {"parts": [self._as_box(part, record["shape"]) for part in record["parts"]]}
            for key, record in self.tensors.items()
        }

    @staticmethod
    def _as_box(part: Content, shape: list[int]) -> Content:
        start, rows = [part["start"], *[0] * len(shape)], [part["stop"] - part["start"], *shape[1:]]
        return {"file": part["file"], "start": start[: len(shape)], "shape": rows[: len(shape)]}

    def _checked(self, name: str) -> Bytes:
        with self._store.explaining():
            data = self._store.read_range(f"{self._folder}/{name}", 0, self._content["files"][name]["bytes"])
        if hashlib.sha256(data.data).hexdigest() != self._content["files"][name]["sha256"]:
            raise Damaged(self._damaged(name))
        return data

    def verify(self, advance: Callable[[int], object]) -> None:
        for name in self._content["files"]:
            advance(len(self._checked(name)))

    def _piece(self, stored: Stored, part: Content) -> Tensor:
        if (name := part["file"]) not in self._opened:
            data = self._checked(name)
            self._opened[name] = data, read_header(lambda offset, size: data[offset : offset + size], len(data))
        data, entries = self._opened[name]
        entry = entries[stored.key]
        piece = from_bytes(data[entry.offset :][: entry.size], entry.dtype, entry.shape)
        if piece.dtype == torch.uint8 != stored.dtype:  # a dtype that safetensors lacks, as bytes in one more dimension
            piece = piece.clone().view(stored.dtype).squeeze(-1)
        if (list(piece.shape), piece.dtype) != (part["shape"], stored.dtype):
            raise ValueError(f"{stored.key} in {name} is not what the manifest says")
        return piece
