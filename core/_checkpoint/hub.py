"""Weights in the layout of the Hugging Face hub: `model.safetensors`, or several such files and their index.

The safetensors library reads and writes whole local files. Here a rank fetches only its rows from any store, and an
export holds one tensor at a time, so this follows the file's layout itself: a length, a JSON header, and the bytes.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from attrs import frozen
from torch import Tensor, nn

from core._checkpoint.stores import Bytes, Store
from core._checkpoint.tensors import Extent, Piece, Stored, bytes_of, from_bytes
from core._checkpoint.transfers import Fetcher
from core._contracts.errors import CoreError, describe, log

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
_MOST_HEADER_BYTES = 100 * 2**20
_DTYPES = {"BOOL": torch.bool, "F64": torch.float64, "F32": torch.float32, "F16": torch.float16}
_DTYPES |= {
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
}
_DTYPES |= {"F8_E8M0": torch.float8_e8m0fnu}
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

    def __init__(self, store: Store, name: str, size: int, fetcher: Fetcher) -> None:
        self._store, self._name, self._fetcher = store, name, fetcher
        try:
            self.entries = read_header(self._range, size)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise CoreError(
                f"{store.shown(name)} cannot be read as weights ({describe(error)}). Download or write it again."
            ) from None

    def _range(self, offset: int, size: int) -> Bytes:
        with self._store.explaining():
            return self._store.read_range(self._name, offset, size)

    def _read(self, entry: Entry) -> Tensor:
        return from_bytes(self._range(entry.offset, entry.size), entry.dtype, entry.shape)

    def boxes(self, stored: Stored, wanted: Sequence[Extent]) -> Iterator[Piece]:
        entry = self.entries[stored.key]
        for start, shape in wanted if entry.size else ():
            first, row = start[0] if start else 0, entry.size // (entry.shape or (1,))[0]
            rows = Entry(entry.dtype, (*shape[:1], *entry.shape[1:]), entry.offset + first * row)
            yield self._fetcher.fetch(partial(self._read, rows), rows.size), (*start[:1], *[0] * len(start[1:]))


def read_files(store: Store, sizes: Mapping[str, int], fetcher: Fetcher) -> dict[str, Stored]:
    files = fetcher.map(lambda name: _File(store, name, sizes[name], fetcher), sizes)
    return {
        key: Stored(key, each.shape, each.dtype, source=file) for file in files for key, each in file.entries.items()
    }


def read_folder(store: Store, fetcher: Fetcher) -> dict[str, Stored] | None:
    """Find the weights in a folder, or return `None` if it is not in this layout."""
    with store.explaining():
        listing = store.listing()
        index = store.read(INDEX) if INDEX in listing and WEIGHTS not in listing else None
    if index is None and WEIGHTS not in listing:
        return None
    try:
        homes = json.loads(index)["weight_map"] if index else {}
        names = sorted(set(homes.values())) if index else [WEIGHTS]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise CoreError(
            f"{store.shown(INDEX)} is no index of weights ({describe(error)}). Download it again."
        ) from None
    if missing := [name for name in names if listing.get(name) is None]:
        raise CoreError(f"{store.shown(missing[0])} is missing, though {INDEX} names it. Download the whole model.")
    return read_files(store, {name: listing[name] or 0 for name in names}, fetcher)


def file_chunks(weights: Mapping[str, Stored], read: Callable[[Stored], Tensor]) -> Iterator[bytes | memoryview]:
    """Yield the bytes of a safetensors file."""
    codes, header, offset = {dtype: code for code, dtype in _DTYPES.items()}, {}, 0
    ordered = sorted(weights.items(), key=lambda each: -each[1].dtype.itemsize)  # so that each is aligned
    for key, stored in ordered:
        if stored.dtype not in codes:
            raise CoreError(f"{key} is of {stored.dtype}, which safetensors cannot hold. Export to a .pt file.")
        end = offset + size_of(stored)
        header[key], offset = {"dtype": codes[stored.dtype], "shape": stored.shape, "data_offsets": [offset, end]}, end
    text = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for _, stored in ordered:
        if size_of(stored):
            yield bytes_of(read(stored))


def size_of(stored: Stored) -> int:
    return math.prod(stored.shape) * stored.dtype.itemsize


def in_files(weights: Mapping[str, Stored], file_bytes: int) -> tuple[dict[str, dict[str, Stored]], bytes | None]:
    """Share the tensors out among files. Also returns their index, if there are several."""
    groups: list[dict[str, Stored]] = [{}]
    size = 0
    for key, stored in weights.items():
        if groups[-1] and size + size_of(stored) > file_bytes:
            groups.append({})
            size = 0
        groups[-1][key], size = stored, size + size_of(stored)
    if len(groups) == 1:
        return {WEIGHTS: groups[0]}, None
    files = {f"model-{at:05}-of-{len(groups):05}.safetensors": group for at, group in enumerate(groups, 1)}
    homes = {key: name for name, group in files.items() for key in group}
    index = {"metadata": {"total_size": sum(map(size_of, weights.values()))}, "weight_map": homes}
    return files, json.dumps(index, indent=2).encode()


def config_of(model: nn.Module) -> str | None:
    """Return the `config.json` of a transformers model, with the dtype and the class that `from_pretrained` needs."""
    config: Any = getattr(model, "config", None)
    if not hasattr(config, "to_json_string"):
        return None
    try:
        fields = json.loads(config.to_json_string())
    except (TypeError, ValueError) as error:  # a script may keep anything in it, which is no reason to lose a save
        log("The config of %s is not saved: %s", type(model).__name__, describe(error))
        return None
    if dtype := next((each.dtype for each in model.parameters() if each.is_floating_point()), None):
        fields["torch_dtype" if "torch_dtype" in fields else "dtype"] = str(dtype).removeprefix("torch.")
    fields["architectures"] = [type(model).__name__.removeprefix("FSDP")]
    return json.dumps(fields, indent=2)
