"""Put a loader's batches in pinned memory, as far as their tensors can go there."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from attrs import frozen
from torch.utils.data import DataLoader

from core._utils.trees import map_tree


def pin_batches(loader: DataLoader[Any]) -> None:
    """Change a variant of a loader so that it pins. Pass what it yields through `unwrapped`.

    A subclass that iterates by itself keeps its own setting, since it may look into what `collate_fn` returns.
    """
    if type(loader).__iter__ is DataLoader.__iter__:
        vars(loader).update(pin_memory=True, collate_fn=partial(_collated, loader.collate_fn))


def unwrapped(batch: Any) -> Any:
    """Return a batch's content, also where torch has not pinned it because it knows of no such device."""
    return batch.content if isinstance(batch, _Unpinned) else batch


@frozen
class _Unpinned:
    """Holds a batch until torch calls `pin_memory`, which it does in a thread of its own if there are workers."""

    content: Any

    def pin_memory(self) -> Any:
        return map_tree(_pinned, self.content, _can_pin)


def _collated(collate: Callable[[Any], Any], samples: Any) -> _Unpinned:
    return _Unpinned(collate(samples))


def _can_pin(value: Any) -> bool:
    return callable(getattr(type(value), "pin_memory", None))


def _pinned(leaf: Any) -> Any:
    try:
        return leaf.pin_memory() if _can_pin(leaf) else leaf
    except RuntimeError:  # it is on a device already, or its elements share memory, as after `expand`
        return leaf
