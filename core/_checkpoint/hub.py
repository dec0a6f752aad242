"""Files of safetensors, and the index of a model that is in several.

The safetensors library reads and writes whole local files. Here a rank fetches only its rows from any store, and an
export holds one tensor at a time, so this follows the file's layout itself: a length, a JSON header, and the bytes.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import torch
from attrs import frozen
from torch import Tensor

from core._checkpoint.tensors import Extent, Piece, Stored, bytes_of, from_bytes
from core._checkpoint.transfers import Bytes, Fetcher
from core._contracts.errors import CoreError, describe

_MOST_HEADER_BYTES = 100 * 2**20
_DTYPES = {"BOOL": torch.bool, "F64": torch.float64, "F32": torch.float32, "F16": torch.float16}
_DTYPES |= {
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
}
_DTYPES |= {"F8_E8M0": torch.float8_e8m0fnu, "F8_E4M3FNUZ": torch.float8_e4m3fnuz, "F8_E5M2FNUZ": torch.float8_e5m2fnuz}
_DTYPES |= {
    f"{code}{bits}": getattr(torch, f"{kind}{bits}")
    for code, kind in (("I", "int"), ("U", "uint"))
    for bits in (8, 16, 32, 64)
}


@frozen
class Entry:
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int  # in the file

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def read_header(read: Callable[[int, int], Bytes], file_size: int) -> dict[str, Entry]:
    length = int.from_bytes(read(0, 8).tobytes(), "little") if file_size >= 8 else file_size
    if length > min(_MOST_HEADER_BYTES, file_size - 8):
        raise ValueError("it has no whole header")
    entries = {}
    for key, record in json.loads(read(8, length).tobytes()).items():
        if key != "__metadata__":
            first, end = record["data_offsets"]
            entries[key] = entry = Entry(_DTYPES[record["dtype"]], tuple(record["shape"]), 8 + length + first)
            if not 0 <= first <= end <= file_size - 8 - length or end - first != entry.size:
                raise ValueError(f"{key} does not lie in it, so it may have been cut short")
    return entries


class _File:
    """The `Source` of the tensors in one file."""

    def __init__(self, name: str, fetcher: Fetcher) -> None:
        self._name, self._fetcher, store = name, fetcher, fetcher.store

        def read(offset: int, size: int) -> Bytes:
            with store.explaining():
                return store.read_range(name, offset, size)

        with store.explaining():
            size = store.size(name)
        try:
            self.entries = read_header(read, size)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise CoreError(
                f"{store.shown(name)} cannot be read as weights ({describe(error)}). Download or write it again."
            ) from None

    def boxes(self, stored: Stored, wanted: Sequence[Extent]) -> Iterator[Piece]:
        entry = self.entries[stored.key]
        for start, shape in wanted if entry.size else ():
            first, row = start[0] if start else 0, entry.size // (entry.shape or (1,))[0]
            rows = Entry(entry.dtype, (*shape[:1], *entry.shape[1:]), entry.offset + first * row)
            convert = partial(from_bytes, dtype=rows.dtype, shape=rows.shape)
            yield self._fetcher.fetch(self._name, rows.offset, rows.size, convert), (*start[:1], *[0] * len(start[1:]))


def read_safetensors(name: str, fetcher: Fetcher) -> dict[str, Stored]:
    file = _File(name, fetcher)
    return {key: Stored(key, each.shape, each.dtype, source=file) for key, each in file.entries.items()}


def file_chunks(weights: Mapping[str, Stored], read: Callable[[Stored], Tensor]) -> Iterator[bytes | memoryview]:
    """Yield the bytes of a safetensors file."""
    codes, header, offset = {dtype: code for code, dtype in _DTYPES.items()}, {}, 0
    ordered = sorted(weights.items(), key=lambda each: -each[1].dtype.itemsize)  # so that each is aligned
    for key, stored in ordered:
        if stored.dtype not in codes:
            raise CoreError(f"{key} is of {stored.dtype}, which safetensors cannot hold. Export to a .pt file.")
        end = offset + stored.size
        header[key], offset = {"dtype": codes[stored.dtype], "shape": stored.shape, "data_offsets": [offset, end]}, end
    text = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for _, stored in ordered:
        if stored.size:
            yield bytes_of(read(stored))


def in_files(
    weights: Mapping[str, Stored], stem: str, file_bytes: int
) -> tuple[dict[str, dict[str, Stored]], bytes | None]:
    """Share the tensors out among files. Also returns their index, if there are several."""
    groups: list[dict[str, Stored]] = [{}]
    size = 0
    for key, stored in weights.items():
        if groups[-1] and size + stored.size > file_bytes:
            groups.append({})
            size = 0
        groups[-1][key], size = stored, size + stored.size
    if len(groups) == 1:
        return {f"{stem}.safetensors": groups[0]}, None
    files = {f"{stem}-{at:05}-of-{len(groups):05}.safetensors": group for at, group in enumerate(groups, 1)}
    homes = {key: name for name, group in files.items() for key in group}
    index = {"metadata": {"total_size": sum(each.size for each in weights.values())}, "weight_map": homes}
    return files, json.dumps(index, indent=2).encode()
