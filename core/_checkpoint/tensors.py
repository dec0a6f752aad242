"""Tensors in safetensors files. A tensor is stored as ranges of its rows, which any rank may have written."""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from attrs import field, frozen
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from core._checkpoint.folder import sync
from core._contracts.errors import CoreError
from core._distributed.shards import Shards

FILE_BYTES = 256 * 2**20  # also the most that a save copies to the host at once
_FILE = re.compile(r"rank-\d+-\d+\.safetensors")
# What every version of safetensors holds. Other dtypes are stored as their bytes, in one more dimension.
_NATIVE = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_NATIVE |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise CoreError(f"This torch has no dtype {name!r}. Install the version that wrote the checkpoint.")
    return dtype


def _file_checksum(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def write_safetensors(tensors: dict[str, Tensor], path: Path) -> None:
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, {"format": "pt"})
    path.chmod(mode)  # safetensors may have put a private temporary file in its place


class Writer:
    """Collects what this rank has to write."""

    def __init__(self, shards: Shards, rank: int) -> None:
        self._shards, self._rank = shards, rank
        self._keys: dict[tuple[int, bool], tuple[str, Tensor]] = {}
        self._rows: list[tuple[str, Tensor, int]] = []
        self._taken: set[str] = set()
        self.tensors: dict[str, dict[str, Any]] = {}
        self.files: dict[str, dict[str, Any]] = {}

    def add(self, key: str, tensor: Tensor, own: bool) -> str:
        """Returns the key that it is stored under. Unless it is this rank's `own` or sharded, rank 0's is stored."""
        if (id(tensor), own) in self._keys:  # tied weights
            return self._keys[id(tensor), own][0]
        key = key.encode(errors="backslashreplace").decode()
        while key in self._taken:
            key += "'"
        self._taken.add(key)
        self._keys[id(tensor), own] = key, tensor
        local, start = self._shards.rows(tensor)
        if own or self._rank == 0 or local.shape != tensor.shape:
            self.tensors[key] = {"dtype": dtype_name(tensor.dtype), "shape": list(tensor.shape), "parts": []}
            self._rows.append((key, local.detach(), start))
        return key

    def _pieces(self) -> Iterator[tuple[str, Tensor, int]]:
        for key, local, start in self._rows:
            if local.nbytes > FILE_BYTES:
                step = max(1, FILE_BYTES // local[0].nbytes)
                yield from ((key, local[at : at + step], start + at) for at in range(0, len(local), step))
            elif local.numel():
                yield key, local, start

    def write(self, folder: Path) -> None:
        held: dict[str, Tensor] = {}
        size = 0
        for key, piece, start in self._pieces():
            if held and (key in held or size + piece.nbytes > FILE_BYTES):
                self._flush(folder, held)
                size = 0
            piece = piece.cpu().resolve_conj().resolve_neg()
            # A copy, since safetensors refuses tensors that share memory.
            held[key] = torch.empty(piece.shape, dtype=piece.dtype, device="cpu").copy_(piece)
            if piece.dtype not in _NATIVE:
                held[key] = held[key].reshape(-1).view(torch.uint8).reshape(*piece.shape, -1)
            size += piece.nbytes
            stop = start + (len(piece) if piece.dim() else 1)
            self.tensors[key]["parts"].append({"file": self._name, "start": start, "stop": stop})
        if held:
            self._flush(folder, held)

    @property
    def _name(self) -> str:
        return f"rank-{self._rank}-{len(self.files)}.safetensors"

    def _flush(self, folder: Path, held: dict[str, Tensor]) -> None:
        write_safetensors(held, path := folder / self._name)
        held.clear()
        sync(path)
        self.files[path.name] = {"bytes": path.stat().st_size, "sha256": _file_checksum(path)}


def is_whole(record: Mapping[str, Any]) -> bool:
    """Its parts cover its rows exactly."""
    edges = [0, *(edge for part in record["parts"] for edge in (part["start"], part["stop"]))]
    edges.append((record["shape"] or [1])[0] if math.prod(record["shape"]) else 0)
    return edges[::2] == edges[1::2]


class Reader:
    def __init__(self, path: Path, content: Mapping[str, Any]) -> None:
        self._folder, self._files, self._tensors = path / content["folder"], content["files"], content["tensors"]
        self._opened: dict[str, Any] = {}

    def check_sizes(self) -> None:
        for name, record in self._files.items():
            if not _FILE.fullmatch(name) or not (path := self._folder / name).is_file():
                raise CoreError(f"{self._folder / name} is missing. Copy the whole checkpoint to every machine.")
            if (size := path.stat().st_size) != record["bytes"]:
                raise CoreError(f"{path} has {size} bytes in place of {record['bytes']}. Restore it from a copy.")

    def verify(self, rank: int, ranks: int) -> None:
        """Check this rank's share of the files. Those that it reads are checked when it does."""
        self.check_sizes()
        for name in list(self._files)[rank::ranks]:
            self._open(name)

    def _open(self, name: str) -> Any:
        if name not in self._opened:
            if self._files[name]["sha256"] != _file_checksum(path := self._folder / name):
                raise CoreError(f"{path} is damaged: its checksum does not match. Restore it from a copy.")
            self._opened[name] = safe_open(path, "pt")
        return self._opened[name]

    def find(self, key: str, on_device: bool) -> Stored:
        if not is_whole(record := self._tensors[key]):
            raise ValueError(f"parts of {key} are missing")
        return Stored(key, tuple(record["shape"]), dtype_named(record["dtype"]), on_device, self)

    def pieces(self, stored: Stored, start: int, stop: int) -> Iterator[tuple[int, Tensor]]:
        for part in self._tensors[stored.key]["parts"]:
            if part["start"] < stop and start < part["stop"]:
                piece = self._open(part["file"]).get_tensor(stored.key)
                if stored.dtype not in _NATIVE:
                    piece = piece.clone().view(stored.dtype).squeeze(-1)
                rows = (part["stop"] - part["start"], *stored.shape[1:]) if stored.shape else ()
                if (tuple(piece.shape), piece.dtype) != (rows, stored.dtype):
                    raise ValueError(f"{stored.key} in {part['file']} is not what the manifest says")
                first = max(start, part["start"])
                yield first - start, piece[first - part["start"] : stop - part["start"]] if stored.shape else piece


@frozen
class Stored:
    """A tensor in a checkpoint or in a file of weights. Reading maps the file, and copies nothing yet."""

    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    on_device: bool = False
    source: Reader | Tensor = field(default=None, eq=False, repr=False)

    def rows(self, start: int = 0, count: int | None = None) -> Rows:
        count = (self.shape or (1,))[0] if count is None else count
        if isinstance(self.source, Tensor):
            return Rows([(0, self.source[start : start + count] if self.shape else self.source)])
        return Rows(list(self.source.pieces(self, start, start + count)))

    def rows_for(self, tensor: Tensor, shards: Shards) -> Rows:
        """The rows that this rank holds of a tensor of the same shape."""
        local, start = shards.rows(tensor)
        return self.rows(start, len(local) if local.dim() else 1)

    def whole(self) -> Tensor:
        return self.rows().copy_to(torch.empty(self.shape, dtype=self.dtype, device="cpu"))


@frozen
class Rows:
    pieces: list[tuple[int, Tensor]]

    @torch.no_grad()
    def copy_to(self, local: Tensor) -> Tensor:
        for start, piece in self.pieces:
            if not local.is_cpu:  # a lazy device may go on using the memory, and the file may be replaced
                piece = piece.to(local.dtype, copy=True)
            (local if piece.shape == local.shape else local[start : start + len(piece)]).copy_(piece)
        return local
