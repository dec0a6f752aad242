"""A model's weights: how stored ones are matched to it, and loaded."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from attrs import frozen
from torch import Tensor, nn

from core._checkpoint.tensors import Stored, is_compiler_placed
from core._contracts.errors import CoreError
from core._contracts.strategy import Strategy
from core._distributed.shards import Shards
from core._model.view import unwrap
from core._utils import compat
from core._utils.trees import map_tree


def plain_key(key: str) -> str:
    """Remove the level that `torch.compile` adds to a key."""
    return ".".join(part for part in key.split(".") if part != compat.COMPILED_MODULE)


def weights_of(model: nn.Module) -> dict[str, Any]:
    """Return the model's `state_dict` with the tensors themselves, so that ties show."""
    return {plain_key(key): value for key, value in unwrap(model).state_dict(keep_vars=True).items()}


def is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


def materialise(tree: Any) -> Any:
    return map_tree(lambda leaf: leaf.whole() if isinstance(leaf, Stored) else leaf, tree)


@frozen
class Matching:
    """How stored keys meet a model's. What `strict=False` lets pass goes into `notices`."""

    strict: bool
    rename: Callable[[str], str | None] | None
    notices: list[str]

    def require(self, fact: str, cure: str) -> None:
        """Stop at something that would keep the run from going on as it was saved, unless the script allows that."""
        if self.strict:
            raise CoreError(f"{fact} {cure} To go on all the same, give load strict=False.")
        self.notices.append(fact)

    def key(self, stored: str) -> str | None:
        return self.rename(plain_key(stored)) if self.rename else plain_key(stored)

    def renamed(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        found: dict[str, str] = {}
        for key in stored:
            if (new := self.key(key)) is None:
                continue
            if not isinstance(new, str) or new in found:
                fault = f"{new!r} for both {found[new]} and" if isinstance(new, str) else f"{new!r} for"
                raise CoreError(f"rename returned {fault} {key}. It has to return a key of its own for each, or None.")
            found[new] = key
        return {new: stored[key] for new, key in found.items()}


def plan_weights(
    name: str,
    model: nn.Module,
    stored: Mapping[str, Any],
    shards: Shards,
    strategy: Strategy,
    matching: Matching,
    skipped: Mapping[str, list[float]],
) -> Callable[[], None]:
    """Check that the weights fit, and return the function that loads them.

    `skipped` has the `first_numbers` of those that the save has left out.
    """
    model, stored, skipped = unwrap(model), matching.renamed(stored), matching.renamed(skipped)
    live = model.state_dict(keep_vars=True)
    if all(key.startswith("module.") for key in stored) and not any(key.startswith("module.") for key in live):
        stored = {key.removeprefix("module."): each for key, each in stored.items()}  # saved from inside DDP
    sources = _match(name, live, stored, matching, skipped)
    kept = {key: each for key, each in live.items() if key not in sources and plain_key(key) in skipped}
    if changed := [key for key, each in kept.items() if not _starts_alike(each, skipped[plain_key(key)], shards)]:
        matching.require(
            f"{name}'s {_some(changed, 3)} were left out by skip_frozen, and had other values then.",
            "Load the base weights first. What they learnt before they were frozen is not here.",
        )
    copies, others = {}, {}
    for key, source in sources.items():
        target = live[key]
        if isinstance(target, Tensor) and target.is_meta:
            raise CoreError(f"{name}'s {key} is on the meta device. Prepare the model before you load it.")
        if not isinstance(source, Stored) or not _is_weight(key, target) or _grows(model, key, target, source):
            others[key] = materialise(source)
        elif source.shape != tuple(target.shape) or _kind(source.dtype) != _kind(target.dtype):
            raise CoreError(
                f"It is for another model: {name}'s {plain_key(key)} is {tuple(target.shape)} {target.dtype} here, and "
                f"{source.shape} {source.dtype} there. Build the model as it was when it was saved. To leave that "
                "weight as it is, give load strict=False and a rename= that returns None for its key."
            )
        else:
            copies[id(target)] = target, source.read(target, shards)

    def load() -> None:
        for target, pieces in copies.values():
            if is_compiler_placed(target, strategy):  # a copy from the host would be whole on every device at first
                with torch.no_grad():
                    target.copy_(pieces.new_like(target, target.dtype, strategy))
            else:
                pieces.copy_to(target)
        live.update(others)
        # This is for the module's own hooks and extra state. The weights are copied onto themselves.
        model.load_state_dict(live)

    return load


def _is_weight(key: str, value: Any) -> bool:
    return is_dense(value) and not nn.parameter.is_lazy(value) and not key.endswith("_extra_state")


def _grows(model: nn.Module, key: str, target: Tensor, source: Stored) -> bool:
    """Tell whether a buffer is a placeholder until the first forward, which its module resizes when it loads."""
    if source.shape == tuple(target.shape) or target.numel() > 1 or isinstance(target, nn.Parameter):
        return False
    return compat.loads_in_its_own_way(model.get_submodule(key.rpartition(".")[0]))


def _kind(dtype: torch.dtype) -> tuple[bool, bool]:
    return dtype.is_floating_point, dtype.is_complex


def _match(
    name: str, live: Mapping[str, Any], stored: Mapping[str, Any], matching: Matching, skipped: Collection[str]
) -> dict[str, Any]:
    """Find what is stored for each key. Of tied weights one is enough, and all have to be equal."""
    tied: dict[int, str] = {}
    for key, value in live.items():
        if isinstance(value, Tensor) and plain_key(key) in stored:
            first = tied.setdefault(id(value), plain_key(key))
            one, other = stored[first], stored[plain_key(key)]
            if isinstance(one, Stored) and one != other and not torch.equal(one.whole(), materialise(other)):
                raise CoreError(f"It is for another model: {name} ties {key} to {first}, and there they differ.")
    keys = {key: plain_key(key) if plain_key(key) in stored else tied.get(id(value)) for key, value in live.items()}
    missing = [key for key, found in keys.items() if found is None and plain_key(key) not in skipped]
    known = set(keys.values()) - {None}
    lists = {f"it lacks {name}'s": missing, f"{name} has no": [key for key in stored if key not in known]}
    if facts := ", and ".join(
        f"{words} {_some(found, 3 if matching.strict else 12)}" for words, found in lists.items() if found
    ):
        if matching.strict or not known:
            cure = "or give load strict=False or rename=" if matching.strict else "or give load a rename="
            raise CoreError(f"It is for another model: {facts}. Build the model as it was when it was saved, {cure}.")
        matching.notices.append(f"The weights were loaded in part: {facts}.")
    return {key: stored[found] for key, found in keys.items() if found is not None}


def first_numbers(weight: Tensor, shards: Shards) -> list[float]:
    """Return up to four numbers from a weight's start, if this rank holds them. They tell base models apart."""
    for local, start in shards.boxes(weight):
        is_plain = type(local) in (Tensor, nn.Parameter) and is_dense(local) and local.is_floating_point()
        if is_plain and local.numel() and not local.is_meta and not any(start):
            return list(torch.atleast_1d(local.detach()[(0,) * (local.dim() - 1)])[:4].cpu().tolist())
    return []


def _starts_alike(weight: Tensor, stored: list[float], shards: Shards) -> bool:
    pairs = zip(first_numbers(weight, shards), stored, strict=False)
    return all(math.isclose(*pair, rel_tol=0.02, abs_tol=1e-6) for pair in pairs)  # another dtype may round


def _some(keys: list[str], most: int) -> str:
    return ", ".join(keys[:most]) + (f" and {len(keys) - most} more" if len(keys) > most else "")
