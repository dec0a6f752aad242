"""Remember things about tensors without keeping them alive, and without hindering torch.

`Module.to` swaps the insides of a tensor subclass, such as a DTensor, and refuses one that has a weak reference. So
those are held strongly.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

V = TypeVar("V")


class _Weak(weakref.ref[Tensor]):
    __slots__ = ("key", "owner")
    key: int
    owner: weakref.ref[TensorMap[Any]]


def _forget(reference: _Weak) -> None:
    if (owner := reference.owner()) is not None:
        owner.by_id.pop(reference.key, None)
        owner.references.pop(reference.key, None)


class TensorMap(Generic[V]):
    """A value for each tensor, in `by_id`. An entry goes with its tensor."""

    def __init__(self) -> None:
        self.by_id: dict[int, V] = {}
        self.references: dict[int, Callable[[], Tensor | None]] = {}

    def __contains__(self, tensor: Tensor) -> bool:
        return id(tensor) in self.by_id

    def __getitem__(self, tensor: Tensor) -> V:
        return self.by_id[id(tensor)]

    def __setitem__(self, tensor: Tensor, value: V) -> None:
        is_new, self.by_id[id(tensor)] = tensor not in self, value
        if is_new and (
            hasattr(tensor, "__tensor_flatten__") or torch.__future__.get_swap_module_params_on_conversion()
        ):
            self.references[id(tensor)] = lambda: tensor
        elif is_new:
            reference = self.references[id(tensor)] = _Weak(tensor, _forget)
            reference.key, reference.owner = id(tensor), weakref.ref(self)

    def tensors(self) -> list[Tensor]:
        return [tensor for reference in list(self.references.values()) if (tensor := reference()) is not None]

    def clear(self) -> None:
        self.by_id.clear()
        self.references.clear()


def hold_strongly(tensor: Tensor) -> None:
    """Replace the weak references to a tensor in every map that has it, so that it can be swapped."""
    for reference in weakref.getweakrefs(tensor):
        if isinstance(reference, _Weak) and (owner := reference.owner()) is not None:
            owner.references[reference.key] = lambda: tensor
