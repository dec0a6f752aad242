"""`core export`."""

from __future__ import annotations

import argparse
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from core._checkpoint import hub
from core._checkpoint.manifests import Content, choose
from core._checkpoint.reader import malformed, open_tensors
from core._checkpoint.stores import Store, open_store
from core._checkpoint.tensors import Stored
from core._checkpoint.transfers import Fetcher, progress
from core._checkpoint.values import decode
from core._contracts.errors import CoreError, UsageError, suggest
from core._utils.trees import flatten, map_tree

_HUB_FILE = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
_UNITS = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
Read = Callable[[Stored], torch.Tensor]


def main(arguments: argparse.Namespace) -> int:
    source, target, file_bytes = (
        open_store(arguments.checkpoint),
        open_store(arguments.file),
        _size(arguments.shard_size),
    )
    with target.explaining():
        is_folder = arguments.file.endswith("/") or bool(target.listing())
        suffix = "" if is_folder else re.sub(r"^[^.]*$|^.*(?=\.)", "", arguments.file.rpartition("/")[2])
        old = [name for name in target.listing() if _HUB_FILE.fullmatch(name)]
        if suffix not in ("", ".pt", ".pth", ".safetensors"):
            raise UsageError(f"{target} has to end in .pt or .safetensors, or in / for a folder in the hub's layout.")
        if (old or target.is_file()) and not (arguments.force and target.is_file() == bool(suffix)):
            raise UsageError(f"{target} exists. Choose another name, or add --force to replace its weights.")
    content = choose(source, arguments.back)
    assert content is not None
    with malformed(source), Fetcher(source.threads) as fetcher:
        entry, reader = _model_of(source, content, arguments.name), open_tensors(source, content, fetcher)
        weights = dict(decode(entry["state"], lambda key, on_device, _: reader.find(key, False)))
        size = sum(hub.size_of(each) for each in flatten(weights) if isinstance(each, Stored))
        with progress("exporting", size) as advance:

            def read(stored: Stored) -> torch.Tensor:
                tensor = stored.whole()
                fetcher.finish(None)
                source.forget()
                advance(tensor.nbytes)
                return tensor

            with target.explaining():
                if suffix:
                    target.make_parent()
                    _write_file(target, weights, read, suffix)
                else:
                    _write_folder(target, _dense(weights), read, file_bytes, old, entry.get("config"))
    left_out = f" Its {len(skipped)} frozen weights were not saved." if (skipped := entry.get("skipped")) else ""
    print(f"Wrote {len(weights)} entries to {target}.{left_out}")
    return 0


def _size(text: str) -> int:
    found = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?) *([a-z]*)", text.strip().lower())
    if not found or found[2] not in _UNITS or not (size := int(float(found[1]) * _UNITS[found[2]])):
        raise UsageError(f"--shard-size {text} is not valid. Give a size such as 5GB or 500MB.")
    return size


def _model_of(source: Store, content: Content, name: str | None) -> dict[str, Any]:
    models = [each for each, entry in content["entries"].items() if entry["kind"] == "model"]
    if not models:
        raise CoreError(f"{source} holds no model. Pass the model itself to rt.save, not its state_dict().")
    if name is None and len(models) > 1:
        raise UsageError(f"{source} holds several models. Choose one with --name: {', '.join(models)}.")
    if name is not None and name not in models:
        raise UsageError(f"{source} holds no model named {name!r}. {suggest(name, models)}")
    return dict(content["entries"][name or models[0]])


def _dense(weights: Mapping[str, Any]) -> Mapping[str, Stored]:
    if key := next((key for key, each in weights.items() if not isinstance(each, Stored)), None):
        raise CoreError(f"{key} is not a dense tensor, so safetensors cannot hold it. Export to a .pt file.")
    return weights


def _write_file(target: Store, weights: Mapping[str, Any], read: Read, suffix: str) -> None:
    if suffix == ".safetensors":
        target.write("", hub.file_chunks(_dense(weights), read))
        return
    once = functools.cache(read)  # tied weights stay one tensor
    with target.creating("") as file:
        torch.save(map_tree(lambda leaf: once(leaf) if isinstance(leaf, Stored) else leaf, weights), file)


def _write_folder(
    target: Store, weights: Mapping[str, Stored], read: Read, file_bytes: int, old: list[str], config: str | None
) -> None:
    """Write the weights to a folder. The index comes last, so a folder with one is whole."""
    files, index = hub.in_files(weights, file_bytes)
    target.make_folder("")
    target.remove([hub.INDEX] * (hub.INDEX in old))
    for name, tensors in files.items():
        target.write(name, hub.file_chunks(tensors, read))
    if config and "config.json" not in target.listing():
        target.write("config.json", [config.encode()])
    if index:
        target.write(hub.INDEX, [index])
    target.remove([name for name in old if name not in (*files, hub.INDEX)])
