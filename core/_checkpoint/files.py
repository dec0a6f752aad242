"""Find and read one model's weights, in a file or in a folder that a library wrote."""

from __future__ import annotations

import io
import json
import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from core._checkpoint.hub import read_safetensors
from core._checkpoint.stores import Folder, Listing, Store
from core._checkpoint.tensors import Stored
from core._checkpoint.transfers import Fetcher
from core._checkpoint.weights import is_dense
from core._contracts.errors import CoreError, describe

# Such as model.safetensors, pytorch_model.bin.index.json and diffusion_pytorch_model.fp16.safetensors.
_WEIGHTS = r"({stem}|(?:\w+_)?model)(\.\w+)?\.(safetensors|bin)(?:(\.\w+)?(\.index)(\.\w+)?\.json)?"


def find_weights(store: Store, names: Listing, stem: str) -> str | None:
    """Choose the file or the index among a folder's `names`. The model's library would call it `stem`."""
    ranked: dict[tuple[bool, ...], list[str]] = {}
    pattern = re.compile(_WEIGHTS.format(stem=re.escape(stem)))
    for found in filter(None, (pattern.fullmatch(name) for name in sorted(names) if names[name])):
        name, early, suffix, middle, index, late = found.groups()
        is_own, is_adapter = name in (stem, f"pytorch_{stem}"), name.startswith("adapter")
        rank = not is_own, is_adapter, bool(early or middle or late), suffix == "bin", bool(index)
        ranked.setdefault(rank, []).append(found[0])
    if len(best := ranked[min(ranked)] if ranked else []) > 1:
        raise CoreError(f"{store} holds {' and '.join(best)}. Give the path of the one that you mean.")
    return best[0] if best else None


def read_weights(name: str, fetcher: Fetcher) -> dict[str, Any]:
    """Read a file of weights, or the files that an index names."""
    store = fetcher.store
    if not name.endswith(".json"):
        return _read_file(name, fetcher)
    with store.explaining():
        index = store.read(name)
    try:
        files = sorted(set(json.loads(index)["weight_map"].values()))
        if outside := [each for each in files if each.startswith("/") or ".." in each.split("/")]:
            raise ValueError(f"{outside[0]} is outside its folder")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise CoreError(f"{store.shown(name)} is no index of weights ({describe(error)}). Download it again.") from None
    with store.explaining():
        listings = {folder: store.listing(folder) for folder in {each.rpartition("/")[0] for each in files}}
    for folder, _, file in (each.rpartition("/") for each in files):
        if not listings[folder].get(file):
            missing = store.shown(f"{folder}/{file}".lstrip("/"))
            raise CoreError(f"{missing} is missing, though {name} names it. Download the whole model.")
    parts = fetcher.map(lambda each: _read_file(each, fetcher), files)
    return {key: each for part in parts for key, each in part.items()}


def _read_file(name: str, fetcher: Fetcher) -> dict[str, Any]:
    """Read a `.safetensors` file, or one of `torch.save`, whose loader is told to run no code."""
    store, path = fetcher.store, fetcher.store.shown(name)
    with store.explaining():
        if path.endswith(".safetensors") or (store.size(name) > 8 and store.read_range(name, 8, 1).tobytes() == b"{"):
            return read_safetensors(name, fetcher)
        file = store.path / name if isinstance(store, Folder) else io.BytesIO(store.read(name))
    try:
        weights = torch.load(file, "cpu", weights_only=True, mmap=isinstance(file, Path) and zipfile.is_zipfile(file))
    except Exception as error:
        cause = "it holds more than weights" if isinstance(error, pickle.UnpicklingError) else describe(error)
        raise CoreError(
            f"{path} cannot be read as weights ({cause}). Give a checkpoint's folder, a .safetensors file, or a file "
            "of torch.save(model.state_dict())."
        ) from None
    if not isinstance(weights, Mapping) or not all(isinstance(key, str) for key in weights):
        raise CoreError(f"{path} holds a {type(weights).__name__}. Write it with torch.save(model.state_dict()).")
    for key, each in weights.items():
        if hasattr(each, "full_tensor"):
            raise CoreError(f"{key} in {path} is one rank's part of a sharded weight. Use rt.save, and `core export`.")
        if isinstance(each, Mapping) and not key.endswith("_extra_state"):
            raise CoreError(f"{path} holds more than weights: {list(weights)[:5]}. Save the part with the model alone.")
    return {
        key: Stored(key, tuple(each.shape), each.dtype, source=each) if is_dense(each) else each
        for key, each in weights.items()
    }
