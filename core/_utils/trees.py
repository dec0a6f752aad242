"""Walk nested containers, keeping their types."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

from torch import Tensor
from torch.nn import Module

from core._contracts.errors import CoreError


def map_tree(
    function: Callable[[Any], Any], tree: Any, is_leaf: Callable[[Any], bool] | None = None, sort: bool = False
) -> Any:
    """Apply `function` to each leaf. A container in which nothing changed is returned itself.

    With `sort`, mappings are visited by key, so that ranks which filled them in different orders agree.
    """
    try:
        return _map(function, tree, is_leaf, sort)
    except RecursionError:
        raise CoreError(
            f"This {type(tree).__name__} contains itself, or is nested hundreds of levels deep, so its tensors cannot "
            "be visited. Pass the tensors in containers that do not refer back to themselves."
        ) from None


def _map(function: Callable[[Any], Any], tree: Any, is_leaf: Callable[[Any], bool] | None, sort: bool) -> Any:
    if isinstance(tree, Tensor) or (is_leaf and is_leaf(tree)):
        return function(tree)
    if isinstance(tree, list | tuple):
        items = [_map(function, item, is_leaf, sort) for item in tree]
        if all(new is old for new, old in zip(items, tree, strict=True)):
            return tree
        if isinstance(tree, tuple):
            return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
        result: Any = copy.copy(tree)
        result[:] = items
        return result
    if isinstance(tree, Mapping):
        old = {key: tree[key] for key in (sorted(tree, key=repr) if sort else tree)}
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type | Module):
        old = {each.name: getattr(tree, each.name) for each in dataclasses.fields(tree) if hasattr(tree, each.name)}
    else:
        return function(tree)
    mapped = ((key, _map(function, value, is_leaf, sort)) for key, value in old.items())
    changes = {key: value for key, value in mapped if value is not old[key]}
    return _changed(tree, changes) if changes else tree


def _changed(container: Any, changes: dict[Any, Any]) -> Any:
    if isinstance(container, Mapping) and not isinstance(container, MutableMapping):
        return type(container)({**container, **changes})  # type: ignore[call-arg]
    result = copy.copy(container)
    for key, value in changes.items():
        if isinstance(result, MutableMapping):
            result[key] = value
        else:
            object.__setattr__(result, key, value)  # a dataclass may be frozen
    return result


def flatten(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> list[Any]:
    """List the leaves other than `None`, in an order that all ranks share."""
    leaves: list[Any] = []

    def collect(leaf: Any) -> Any:
        if leaf is not None:
            leaves.append(leaf)
        return leaf

    map_tree(collect, tree, is_leaf, sort=True)
    return leaves


def tensor_leaves(tree: Any) -> list[Tensor]:
    """List the leaves that are tensors with a shape, which nested ones lack."""
    return [each for each in flatten(tree) if isinstance(each, Tensor) and not each.is_nested]


def unflatten(tree: Any, leaves: Iterable[Any], is_leaf: Callable[[Any], bool] | None = None) -> Any:
    """Build a tree like `tree`, with `leaves` in place of what `flatten` found."""
    remaining = iter(leaves)
    return map_tree(lambda leaf: None if leaf is None else next(remaining), tree, is_leaf, sort=True)


def _moves_itself(value: Any) -> bool:
    # Its own `to` knows best: a PackedSequence is a tuple, but part of it has to stay on the CPU.
    return callable(getattr(type(value), "to", None)) and not isinstance(value, Mapping)


def move_tree(tree: Any, move: Callable[[Tensor], Tensor], device: Any, modules: bool = True) -> Any:
    """Take tensors to the device with `move`, and other objects with their own `to`."""

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return move(leaf)
        if not _moves_itself(leaf) or (not modules and isinstance(leaf, Module)):
            return leaf
        moved = leaf.to(device)
        return leaf if moved is None else moved

    return map_tree(visit, tree, _moves_itself)


def find_copies(old: Any, new: Any) -> list[tuple[Any, Any, Any]]:
    """Find the lists and dicts that mapping `old` to `new` copied: each original, its copy, and that one's items."""
    if new is old or not isinstance(old, list | tuple | dict) or type(new) is not type(old):
        return []
    keys = old if isinstance(old, dict) else range(len(old))
    inner = [found for key in keys for found in find_copies(old[key], new[key])]
    return inner if isinstance(old, tuple) else [*inner, (old, new, dict(new) if isinstance(old, dict) else list(new))]


def write_back(copies: list[tuple[Any, Any, Any]]) -> None:
    """Do to the originals what has since been done to their copies, such as adding to a cache."""
    for original, used, before in copies:
        if isinstance(original, dict):
            for key in before:
                if key not in used:
                    del original[key]
            for key, value in used.items():
                if key not in before or value is not before[key]:
                    original[key] = value
        else:
            original[:] = [
                original[at] if at < len(before) and new is before[at] else new for at, new in enumerate(used)
            ]
