"""A model's weights: in a checkpoint, and in a plain file."""

from __future__ import annotations

import pickle
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from core._checkpoint.tensors import Stored
from core._contracts.errors import CoreError, describe
from core._distributed.shards import Shards
from core._model.view import unwrap
from core._utils import compat
from core._utils.trees import map_tree


def _plain(key: str) -> str:
    """Without the level that `torch.compile` adds."""
    return ".".join(part for part in key.split(".") if part != compat.COMPILED_MODULE)


def weights_of(model: nn.Module) -> dict[str, Any]:
    """Its `state_dict`, with the tensors themselves, so that ties show."""
    return {_plain(key): value for key, value in unwrap(model).state_dict(keep_vars=True).items()}


def read_weights(path: Path) -> dict[str, Any]:
    """A `.safetensors` file, or one of `torch.save`, whose loader is told to run no code."""
    try:
        with path.open("rb") as file:
            is_safetensors = path.suffix == ".safetensors" or file.read(9)[8:] == b"{"
        if is_safetensors:
            weights = load_file(path)
        else:
            weights = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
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
        _plain(key): Stored(key, tuple(each.shape), each.dtype, source=each) if _is_dense(each) else each
        for key, each in weights.items()
    }


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


def materialise(tree: Any) -> Any:
    return map_tree(lambda leaf: leaf.whole() if isinstance(leaf, Stored) else leaf, tree)


def plan_weights(name: str, model: nn.Module, stored: Mapping[str, Any], shards: Shards) -> Callable[[], None]:
    """Check that the weights fit, and return the function that loads them."""
    model = unwrap(model)
    live = model.state_dict(keep_vars=True)
    if all(key.startswith("module.") for key in stored) and not any(key.startswith("module.") for key in live):
        stored = {key.removeprefix("module."): each for key, each in stored.items()}  # saved from inside DDP
    sources = _match(name, live, stored)
    copies, others = {}, {}
    for key, target in live.items():
        source = sources[key]
        if isinstance(target, Tensor) and target.is_meta:
            raise CoreError(f"{name}'s {key} is on the meta device. Prepare the model before you load it.")
        if not isinstance(source, Stored) or not _is_weight(key, target):
            others[key] = materialise(source)
        elif source.shape != tuple(target.shape) or _kind(source.dtype) != _kind(target.dtype):
            raise CoreError(
                f"It is for another model: {name}'s {_plain(key)} is {tuple(target.shape)} {target.dtype} here, and "
                f"{source.shape} {source.dtype} there. Build the model as it was when it was saved."
            )
        else:
            copies[id(target)] = target, source.read(target, shards)

    def load() -> None:
        for target, pieces in copies.values():
            pieces.copy_to(target)
        live.update(others)
        model.load_state_dict(
            live
        )  # for the module's own hooks and extra state; the weights are copied onto themselves

    return load


def _is_weight(key: str, value: Any) -> bool:
    return _is_dense(value) and not nn.parameter.is_lazy(value) and not key.endswith("_extra_state")


def _kind(dtype: torch.dtype) -> tuple[bool, bool]:
    return dtype.is_floating_point, dtype.is_complex


def _match(name: str, live: Mapping[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
    """What is stored for each key. Of tied weights one is enough, and all have to be equal."""
    tied: dict[int, str] = {}
    for key, value in live.items():
        if isinstance(value, Tensor) and _plain(key) in stored:
            first = tied.setdefault(id(value), _plain(key))
            one, other = stored[first], stored[_plain(key)]
            if isinstance(one, Stored) and one != other and not torch.equal(one.whole(), materialise(other)):
                raise CoreError(f"It is for another model: {name} ties {key} to {first}, and there they differ.")
    keys = {key: _plain(key) if _plain(key) in stored else tied.get(id(value)) for key, value in live.items()}
    missing, known = [key for key, found in keys.items() if found is None], set(keys.values())
    unknown = [key for key in stored if key not in known]
    if missing or unknown:
        lists = {f"it lacks {name}'s": missing, f"{name} has no": unknown}
        facts = [f"{words} {_some(found)}" for words, found in lists.items() if found]
        raise CoreError(
            f"It is for another model: {', and '.join(facts)}. Build the model as it was when it was saved."
        )
    return {key: stored[str(found)] for key, found in keys.items()}


def _some(keys: list[str]) -> str:
    return ", ".join(keys[:3]) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")
