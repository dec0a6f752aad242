"""What each rank writes of a checkpoint's tensors. Ranks that hold the same box share it out evenly."""

from __future__ import annotations

import zlib
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from attrs import frozen
from torch import Tensor

from core._checkpoint.stores import Store
from core._checkpoint.tensors import bytes_of, dtype_name
from core._checkpoint.transfers import in_threads
from core._distributed.shards import Shards
from core._utils.seeds import derive

FILE_BYTES = 256 * 2**20
PART_BYTES = 16 * 2**20  # the unit that is checked and read, and the most that a thread copies to the host at once


@frozen(eq=False)
class _Held:
    key: str
    numbers: Tensor
    start: tuple[int, ...]

    @property
    def identity(self) -> int:
        return derive(self.key, self.start, tuple(self.numbers.shape))

    @property
    def rows(self) -> int:
        return len(self.numbers) if self.numbers.dim() else 1


class Writer:
    def __init__(self, shards: Shards, rank: int, is_lazy: bool) -> None:
        self._shards, self._rank, self._is_lazy = shards, rank, is_lazy
        self._keys: dict[tuple[int, str], tuple[str, Tensor]] = {}
        self._held: list[_Held] = []
        self._contents: dict[str, list[tuple[dict[str, Any], Tensor]]] = {}  # each file's parts, with their records
        self._taken: set[str] = set()
        self.tensors: dict[str, dict[str, Any]] = {}
        self.files: dict[str, dict[str, Any]] = {}

    def add(self, prefix: str, key: str, tensor: Tensor, holds: bool) -> str:
        """Add a tensor, and return its key. This rank `holds` a whole tensor if its copy may be stored."""
        if (id(tensor), prefix) in self._keys:  # tied weights
            return self._keys[id(tensor), prefix][0]
        key = (prefix + key).encode(errors="backslashreplace").decode()
        while key in self._taken:
            key += f"#{len(self._taken)}"
        self._taken.add(key)
        self._keys[id(tensor), prefix] = key, tensor
        if holds or self._shards.is_sharded(tensor):
            self.tensors[key] = {"dtype": dtype_name(tensor.dtype), "shape": list(tensor.shape), "parts": []}
            boxes = self._shards.boxes(tensor)
            self._held += [_Held(key, local.detach(), tuple(start)) for local, start in boxes if local.numel()]
        return key

    def holdings(self) -> bytes:
        """Tell the other ranks which boxes this one could write."""
        return array("q", sorted(each.identity for each in self._held)).tobytes()

    def _share(self, holdings: Sequence[bytes]) -> Iterator[tuple[_Held, range]]:
        """Choose this rank's rows.

        The boxes that the same ranks hold are laid end to end, and cut into equal lengths.
        """
        alike: dict[bytes, list[int]] = {}
        for rank, each in enumerate(holdings):
            alike.setdefault(each, []).append(rank)
        ours = {each.identity: each for each in self._held}
        holders: dict[int, list[int]] = {identity: [] for identity in sorted(ours)}
        for identities, ranks in alike.items():
            for identity in ours.keys() & array("q", identities):
                holders[identity] += ranks
        by_holders: dict[tuple[int, ...], list[_Held]] = {}
        for identity, ranks in holders.items():
            by_holders.setdefault(tuple(ranks), []).append(ours[identity])
        for members, boxes in by_holders.items():
            total, at, passed = sum(each.numbers.nbytes for each in boxes), members.index(self._rank), 0
            for box in boxes:
                row = box.numbers.nbytes // box.rows
                first, end = (-((passed - total * each // len(members)) // row) for each in (at, at + 1))
                yield box, range(max(first, 0), min(end, box.rows))
                passed += box.numbers.nbytes

    def _parts(self, holdings: Sequence[bytes]) -> Iterator[tuple[str, Tensor, tuple[int, ...]]]:
        """Wider dtypes come first, so that each part is aligned in its file without padding."""
        for box, rows in sorted(self._share(holdings), key=lambda each: -each[0].numbers.element_size()):
            # A lazy device would compile a graph for each slice.
            numbers = box.numbers.cpu() if self._is_lazy and rows else box.numbers
            step = max(1, min(PART_BYTES, FILE_BYTES) * box.rows // numbers.nbytes)
            for at in rows[::step]:
                part = numbers[at : min(at + step, rows.stop)] if numbers.dim() else numbers
                yield box.key, part, tuple(first + at * (dim == 0) for dim, first in enumerate(box.start))

    def plan(self, holdings: Sequence[bytes], file_bytes: int) -> None:
        """Lay this rank's share out in files."""
        name = ""
        for key, part, start in self._parts(holdings):
            if not name or self.files[name]["bytes"] + part.nbytes > min(file_bytes, FILE_BYTES):
                name = f"rank-{self._rank}-{len(self.files)}.bin"
                self.files[name], self._contents[name] = {"bytes": 0}, []
            record = {"file": name, "offset": self.files[name]["bytes"], "start": list(start), "shape": [*part.shape]}
            self.tensors[key]["parts"].append(record)
            self._contents[name].append((record, part))
            self.files[name]["bytes"] += part.nbytes
        self._held.clear()
        self._keys.clear()

    @property
    def size(self) -> int:
        """Of a buffer for `copy_into`."""
        return sum(_aligned(each["bytes"]) for each in self.files.values())

    @torch.no_grad()
    def copy_into(self, buffer: Tensor) -> None:
        """Copy the parts into `buffer`, after which the tensors may change. A device may still be copying on return."""
        for name, parts in self._contents.items():
            for at, (record, part) in enumerate(parts):
                copy = buffer[record["offset"] :][: part.nbytes].view(part.dtype).view(part.shape)
                parts[at] = record, copy.copy_(part, non_blocking=True)
            buffer = buffer[_aligned(self.files[name]["bytes"]) :]

    def write(self, store: Store, folder: str, advance: Callable[[int], object]) -> None:
        """Hash and write each file in a thread, straight from the tensors' memory."""

        def chunks(name: str) -> Iterator[memoryview]:
            for record, part in self._contents.pop(name):
                record["crc32"] = zlib.crc32(data := bytes_of(part))
                yield data
                advance(len(data))

        in_threads(lambda name: store.write(f"{folder}/{name}", chunks(name)), self.files, store.threads)


def _aligned(size: int) -> int:
    return -(-size // 64) * 64
