"""Read the tensors of a checkpoint, in each format that has been released."""

from __future__ import annotations

import hashlib
import math
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from core._checkpoint.tensors import Extent, Stored, dtype_named, is_whole, overlap
from core._contracts.errors import CoreError
from core._distributed.shards import Box

_FILE = re.compile(r"rank-\d+-\d+\.(bin|safetensors)")


def open_tensors(path: Path, content: Mapping[str, Any]) -> Reader:
    return (_Format1 if content["version"] == 1 else Reader)(path, content)


class Reader:
    """It checks the sizes of all files at once, and each part when that is first read."""

    def __init__(self, path: Path, content: Mapping[str, Any]) -> None:
        self._folder, self._files, self._tensors = path / content["folder"], content["files"], content["tensors"]
        self._opened: dict[str, Any] = {}
        self._checked: set[tuple[str, int]] = set()
        for name, record in self._files.items():
            if not _FILE.fullmatch(name) or not (path := self._folder / name).is_file():
                raise CoreError(f"{self._folder / name} is missing. Copy the whole checkpoint to every machine.")
            if (size := path.stat().st_size) != record["bytes"]:
                raise CoreError(f"{path} has {size} bytes in place of {record['bytes']}. Restore it from a copy.")

    def find(self, key: str, on_device: bool) -> Stored:
        if not is_whole(record := self._tensors[key]):
            raise ValueError(f"parts of {key} are missing")
        return Stored(key, tuple(record["shape"]), dtype_named(record["dtype"]), on_device, self)

    def boxes(self, stored: Stored, wanted: Sequence[Extent]) -> Iterator[Box]:
        for part in self._tensors[stored.key]["parts"]:
            if any(overlap((part["start"], part["shape"]), each) for each in wanted):
                yield self._read(stored, part), tuple(part["start"])

    def _damaged(self, name: str) -> CoreError:
        return CoreError(f"{self._folder / name} is damaged: its checksum does not match. Restore it from a copy.")

    def _read(self, stored: Stored, part: Mapping[str, Any]) -> Tensor:
        name, offset, size = part["file"], part["offset"], math.prod(part["shape"]) * stored.dtype.itemsize
        if not 0 <= offset <= self._files[name]["bytes"] - size or offset % stored.dtype.itemsize:
            raise ValueError(f"a part of {stored.key} does not lie in {name}")
        if name not in self._opened:
            # Python's own mmap would keep a descriptor open, and there may be a file from each of thousands of ranks.
            with (self._folder / name).open("rb") as file:
                whole = self._files[name]["bytes"]
                self._opened[name] = torch.from_file(
                    f"/dev/fd/{file.fileno()}", False, whole, dtype=torch.uint8, device="cpu"
                )
        data: Tensor = self._opened[name][offset : offset + size]
        if (name, offset) not in self._checked and zlib.crc32(data.numpy().data) != part["crc32"]:
            raise self._damaged(name)
        self._checked.add((name, offset))
        return data.view(stored.dtype).reshape(part["shape"])


class _Format1(Reader):
    """Its parts are ranges of rows, in safetensors files that each have one checksum."""

    def __init__(self, path: Path, content: Mapping[str, Any]) -> None:
        super().__init__(path, content)
        self._tensors = {
            key: record | {"parts": [self._as_box(part, record["shape"]) for part in record["parts"]]}
            for key, record in self._tensors.items()
        }

    @staticmethod
    def _as_box(part: Mapping[str, Any], shape: list[int]) -> dict[str, Any]:
        start, rows = [part["start"], *[0] * len(shape)], [part["stop"] - part["start"], *shape[1:]]
        return {"file": part["file"], "start": start[: len(shape)], "shape": rows[: len(shape)]}

    def _read(self, stored: Stored, part: Mapping[str, Any]) -> Tensor:
        if (name := part["file"]) not in self._opened:
            digest, expected = hashlib.sha256(), self._files[name]["sha256"]
            with (self._folder / name).open("rb") as file:
                while block := file.read(2**20):
                    digest.update(block)
            if digest.hexdigest() != expected:
                raise self._damaged(name)
            self._opened[name] = safe_open(self._folder / name, "pt")
        piece: Tensor = self._opened[name].get_tensor(stored.key)
        if piece.dtype == torch.uint8 != stored.dtype:  # a dtype that safetensors lacks, as bytes in one more dimension
            piece = piece.clone().view(stored.dtype).squeeze(-1)
        if (list(piece.shape), piece.dtype) != (part["shape"], stored.dtype):
            raise ValueError(f"{stored.key} in {name} is not what the manifest says")
        return piece
