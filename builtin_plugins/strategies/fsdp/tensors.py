"""Helpers for the tensors that this strategy changes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from builtin_plugins import compat

UNSHARDED = "Do that inside `with rt.unsharded(model):`, which every rank has to enter."


def gathered(value: Any) -> Any:
    """Return the whole of a DTensor, and any other value as it is."""
    return value.full_tensor() if isinstance(value, DTensor) else value


def share_memory(one: Tensor, other: Tensor) -> bool:
    return compat.local_tensor(one).untyped_storage() is compat.local_tensor(other).untyped_storage()


def tensors_in(args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> list[Tensor]:
    """Find the tensors among the arguments of one of torch's functions, which nest one level deep."""
    flat = (
        inner
        for each in (*args, *(kwargs or {}).values())
        for inner in (each if isinstance(each, list | tuple) else (each,))
    )
    return [each for each in flat if isinstance(each, Tensor)]


def as_base_class(tensors: Sequence[Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function while `tensors` belong to the classes that ours extend, so that torch's own rules apply."""
    kinds = [(tensor, type(tensor)) for tensor in tensors]
    for tensor, kind in kinds:
        tensor.__class__ = kind.__base__
    try:
        return function(*args, **kwargs)
    finally:
        for tensor, kind in kinds:
            tensor.__class__ = kind
