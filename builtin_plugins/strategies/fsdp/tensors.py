"""Helpers for the tensors and modules that this strategy changes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

import core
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


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    """Have `wrapper` run in place of a module's forward, which it gets as its first argument.

    It takes a plain function: with a `partial`, `torch.compile` would compile each of the equal blocks anew.
    """
    forward = module.forward
    vars(module)["forward"] = functools.update_wrapper(
        lambda *args, **kwargs: wrapper(forward, *args, **kwargs), forward, assigned=("__doc__",), updated=()
    )


def refuse_double_backward(*gradients: Any) -> None:
    """Raise from a hook if the backward records a graph, which neither freed weights nor a DTensor's steps allow."""
    if torch.is_grad_enabled():
        raise core.CoreError(
            "A backward with create_graph=True, as for a gradient penalty, cannot pass through sharded or split "
            "layers. Prepare this model with plan='whole'."
        )
