"""What each rank writes of a checkpoint's tensors. Ranks that hold the same boxes share them out evenly."""

from __future__ import annotations

import math
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from attrs import frozen
from torch import Tensor

from core._checkpoint.holders import group_name, index_name, sizes_digest
from core._checkpoint.manifests import Content, sealed
from core._checkpoint.staging import Staging
from core._checkpoint.stores import Store
from core._checkpoint.tensors import bytes_of, dtype_name
from core._checkpoint.transfers import in_threads
from core._distributed.shards import Shards
from core._utils.seeds import derive

FILE_BYTES = 256 * 2**20
PART_BYTES = 16 * 2**20  # the unit that is checked and read, and the most that a thread copies to the host at once
MOST_WRITERS = 64  # of the same boxes. Whoever loads them has to read each writer's index
# For the sharded boxes and for the whole tensors: a digest of what a rank holds, and a bit for each kind that counts.
_HOLDINGS = struct.Struct("4q")
_KINDS = 62


@frozen(eq=False)
class _Box:
    key: str
    numbers: Tensor
    start: tuple[int, ...]
    counts: bool  # of the ranks that hold it, this is true on exactly one

    @property
    def rows(self) -> int:
        return len(self.numbers) if self.numbers.dim() else 1

    @property
    def kind(self) -> int:
        """Return a bit that stands for its place and shape. Boxes that share one mostly count on the same rank."""
        return 1 << hash((self.start, *self.numbers.shape)) % _KINDS


class Writer:
    """Holds this rank's part of a save.

    Attributes:
        tensors: By key, the record of each tensor that this rank may write a part of.
        files: The size of each of this rank's data files.
        watched: The keys of the tensors that must not be NaN, each with whether it must not be infinite either.
    """

    def __init__(
        self, shards: Shards, rank: int, is_lazy: bool, to_host: Callable[[Tensor], Tensor] = Tensor.cpu
    ) -> None:
        self._shards, self._rank, self._is_lazy, self._to_host = shards, rank, is_lazy, to_host
        self._keys: dict[tuple[int, str], tuple[str, Tensor]] = {}
        self._sharded, self._copied, self._alone = list[_Box](), list[_Box](), list[_Box]()
        # Each file's parts, with key, record and numbers. A staged part may lie in several pieces.
        self._contents: dict[str, list[tuple[str, Content, list[Tensor]]]] = {}
        self._groups: dict[tuple[tuple[int, ...], ...], list[str]] = {}  # by a shape, and the start and shape of a box
        self._taken, self._not_finite = set[str](), set[str]()
        self.tensors: dict[str, Content] = {}
        self.files: dict[str, int] = {}
        self.watched: dict[str, bool] = {}

    def add(self, prefix: str, key: str, tensor: Tensor, counts: bool, is_copy: bool = False) -> str:
        """Add a tensor, and return its key.

        Of a whole tensor, the one that `counts` is stored. If this rank's `is_copy` of that, it may help to write it.
        """
        if (id(tensor), prefix) in self._keys:  # tied weights
            return self._keys[id(tensor), prefix][0]
        key = (prefix + key).encode(errors="backslashreplace").decode()
        while key in self._taken:
            key += f"#{len(self._taken)}"
        self._taken.add(key)
        self._keys[id(tensor), prefix] = key, tensor
        if (is_sharded := self._shards.is_sharded(tensor)) or counts or is_copy:
            self.tensors[key] = {"dtype": dtype_name(tensor.dtype), "shape": list(tensor.shape), "parts": []}
            self.tensors[key] |= {"is_sharded": True} if is_sharded else {}
            counts = bool(self._shards.counted(tensor)) if is_sharded else counts
            held = self._sharded if is_sharded else self._copied if is_copy else self._alone
            boxes = self._shards.boxes(tensor)
            held += [_Box(key, local.detach(), tuple(start), counts) for local, start in boxes if local.numel()]
        return key

    def add_own(self, key: str, tensor: Tensor) -> str:
        """Add a whole tensor that belongs to this rank, and so stays out of the manifest."""
        self.tensors[key := self.add(f"rank-{self._rank}/", key, tensor, counts=True)]["is_own"] = True
        return key

    def holdings(self) -> bytes:
        """Tell the other ranks, in a few bytes, which boxes this one could write."""
        words = []
        for boxes in (self._sharded, self._copied):
            counting, others = ({each.kind for each in boxes if each.counts == flag} for flag in (True, False))
            places = sorted((each.key, each.start, *each.numbers.shape) for each in boxes)
            words += [derive(places), sum(counting - others)]
        return _HOLDINGS.pack(*words)

    def _share(self, boxes: list[_Box], holdings: Sequence[bytes], at: int) -> Iterator[tuple[_Box, range]]:
        """Choose this rank's rows.

        The ranks that hold the same boxes lay those that count on one of them end to end, and cut them into equal
        lengths. Any other box is written by the rank on which it counts.
        """
        digest, kinds, members = _HOLDINGS.unpack(holdings[self._rank])[at], 0, []
        for rank, words in enumerate(map(_HOLDINGS.unpack, holdings)):
            if words[at] == digest:
                members.append(rank)
                kinds |= words[at + 1]
        yield from ((each, range(each.rows)) for each in boxes if each.counts and not each.kind & kinds)
        if self._rank in (writers := members[:: math.ceil(len(members) / MOST_WRITERS)]):
            shared = sorted((each for each in boxes if each.kind & kinds), key=lambda each: (each.key, each.start))
            total, place, passed = sum(each.numbers.nbytes for each in shared), writers.index(self._rank), 0
            for box in shared:
                row = box.numbers.nbytes // box.rows
                first, end = (-((passed - total * each // len(writers)) // row) for each in (place, place + 1))
                yield box, range(max(first, 0), min(end, box.rows))
                passed += box.numbers.nbytes

    def _parts(self, holdings: Sequence[bytes]) -> Iterator[tuple[str, Tensor, list[int]]]:
        """Cut this rank's rows into parts. Wider dtypes come first, so that each is aligned without padding."""
        shares = [*self._share(self._sharded, holdings, 0), *self._share(self._copied, holdings, 2)]
        shares += [(each, range(each.rows)) for each in self._alone]
        for box, rows in sorted((each for each in shares if each[1]), key=lambda each: -each[0].numbers.element_size()):
            # A lazy device would compile a graph for each slice.
            numbers = self._to_host(box.numbers) if self._is_lazy else box.numbers
            start = [first + rows.start * (dim == 0) for dim, first in enumerate(box.start)]
            if not (record := self.tensors[box.key]).get("is_own"):
                shape = (len(rows), *numbers.shape[1:])[: numbers.dim()]
                self._groups.setdefault((tuple(record["shape"]), tuple(start), shape), []).append(box.key)
            step = max(1, min(PART_BYTES, FILE_BYTES) * box.rows // numbers.nbytes)
            for at in rows[::step]:
                part = numbers[at : min(at + step, rows.stop)] if numbers.dim() else numbers
                yield box.key, part, [first + at * (dim == 0) for dim, first in enumerate(box.start)]

    def plan(self, holdings: Sequence[bytes], file_bytes: int) -> None:
        """Lay this rank's share out in files."""
        name = ""
        for key, part, start in self._parts(holdings):
            if not name or self.files[name] + part.nbytes > min(file_bytes, FILE_BYTES):
                name = f"rank-{self._rank}-{len(self.files)}.bin"
                self.files[name], self._contents[name] = 0, []
            record = {"file": name, "offset": self.files[name], "start": start, "shape": [*part.shape]}
            self.tensors[key]["parts"].append(record)
            self._contents[name].append((key, record, [part]))
            self.files[name] += part.nbytes
        for held in (self._sharded, self._copied, self._alone, self._keys):
            held.clear()

    @property
    def size(self) -> int:
        """The bytes that `copy_into` needs."""
        return sum(map(_aligned, self.files.values()))

    @torch.no_grad()
    def copy_into(self, staging: Staging) -> None:
        """Copy the parts to the host, after which the tensors may change. A device may still be copying on return."""
        copy = staging.begin(self.size)
        for parts in self._contents.values():
            parts[:] = [(key, record, copy(part)) for key, record, (part,) in parts]

    def write_data(self, store: Store, folder: str, advance: Callable[[int], object]) -> None:
        """Check, hash and write each file in a thread, straight from the tensors' memory."""

        def chunks(name: str) -> Iterator[memoryview]:
            for key, record, pieces in self._contents.pop(name):
                for piece in pieces:
                    data = bytes_of(on_host := piece.cpu())
                    record["crc32"] = zlib.crc32(data, record.get("crc32", 0))
                    if key in self.watched and not _is_sound(on_host, self.watched[key]):
                        self._not_finite.add(key)
                    yield data
                    advance(len(data))

        in_threads(lambda name: store.write(f"{folder}/{name}", chunks(name)), self.files, store.threads)

    def write_index(self, store: Store, folder: str, own: Any) -> Content:
        """Write this rank's records, with the `own` entries of its state. Returns its receipt, which is for rank 0."""
        not_finite = sorted(self._not_finite)
        groups = {group_name(keys): keys for keys in (*self._groups.values(), not_finite)}
        is_first = self._rank == 0  # it lists every tensor, so that one which nobody has written is noticed
        tensors = {key: each for key, each in self.tensors.items() if is_first or each["parts"] or "is_own" in each}
        index = {"folder": folder, "rank": self._rank, "own": own, "files": self.files, "groups": groups}
        store.write(f"{folder}/{index_name(self._rank)}", [data := sealed(index | {"tensors": tensors})])
        return {
            "boxes": [[group_name(keys), list(start), list(shape)] for (_, start, shape), keys in self._groups.items()],
            "not_finite": group_name(not_finite),
            "bytes": sum(self.files.values()),
            "sizes": sizes_digest([*self.files.items(), (index_name(self._rank), len(data))]),
        }


def _is_sound(part: Tensor, is_bounded: bool) -> bool:
    """Tell whether no number is NaN, nor infinite if it `is_bounded`. The extremes show that without a temporary."""
    part = torch.view_as_real(part.resolve_conj()) if part.is_complex() else part
    if not part.is_floating_point():
        return True
    extremes = torch.stack(torch.aminmax(part.float() if part.element_size() == 1 else part))
    return bool(extremes.isfinite().all() if is_bounded else not extremes.isnan().any())


def _aligned(size: int) -> int:
    return -(-size // 64) * 64
