"""A slice across the ranks' parts of a DTensor is a copy, where a plain tensor's is a view. This keeps writes to it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from builtin_plugins import compat
from builtin_plugins.strategies.fsdp.boxes import Boxes

_AUGMENTED = {
    f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "div", "floordiv", "mod", "pow", "and", "or", "xor")
}


def as_plain(tensor: Tensor) -> Tensor:
    """This rank's numbers."""
    return compat.local_tensor(tensor) if isinstance(tensor, DTensor) else tensor


def gathered(value: Any) -> Any:
    return value.full_tensor() if isinstance(value, DTensor) else value


def share_memory(one: Tensor, other: Tensor) -> bool:
    return as_plain(one).untyped_storage() is as_plain(other).untyped_storage()


def written_by(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """The tensor that a call of one of torch's functions writes to, if any."""
    name = getattr(function, "__name__", "")
    by_name = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    in_place = by_name or name in _AUGMENTED or name == "__setitem__" or kwargs.get("inplace")
    target = kwargs.get("out", next(iter((*args, *kwargs.values())), None) if in_place else None)
    return target if isinstance(target, Tensor) and target.layout is torch.strided else None


class Mirrors:
    """Whole copies of split activations. A write to either side reaches the other."""

    def __init__(self, replicated: Callable[[Tensor], DTensor]) -> None:
        self._replicated = replicated
        self.pairs: list[tuple[DTensor, Tensor, bool]] = []

    def of(self, split: DTensor) -> Tensor:
        has_grad = torch.is_grad_enabled()
        whole = next((whole for each, whole, had_grad in self.pairs if each is split and had_grad == has_grad), None)
        if whole is None:
            self.pairs.append((split, whole := split.full_tensor().clone(), has_grad))
        return whole

    def follow(self, written: Tensor) -> None:
        source = next((pair for pair in self.pairs if share_memory(pair[1], written)), None)
        if source:
            written = source[0].copy_(self._replicated(source[1]))
        for pair in self.pairs:
            if pair is not source and share_memory(pair[0], written):
                pair[1].copy_(pair[0].full_tensor())


class _Slice(DTensor):
    """Of a sharded weight, as in `weight[0].zero_()`."""

    write_back: Callable[[], None]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        ours = [each for each in compat.tree_leaves((args, kwargs)) if type(each) is _Slice]
        for each in ours:  # DTensor's rules are for its own class
            each.__class__ = DTensor  # type: ignore[assignment]
        try:
            result = function(*args, **(kwargs or {}))
        finally:
            for each in ours:
                each.__class__ = _Slice
        if isinstance(target := written_by(function, args, kwargs or {}), _Slice):
            target.write_back()
        elif ours and type(result) is DTensor and share_memory(result, ours[0]):
            _mark(result, ours[0].write_back)
        return result


def _mark(tensor: Any, write_back: Callable[[], None]) -> None:
    tensor.__class__, tensor.write_back = _Slice, write_back


def slicing_methods(boxes: Boxes) -> dict[str, Callable[..., Any]]:
    """For the class DTensor, in place of those that it inherits. What autograd follows is left alone."""

    @torch.no_grad()
    def write(tensor: DTensor, change: Callable[[Tensor], object]) -> None:
        change(whole := tensor.full_tensor().clone())
        boxes.fill(tensor, whole)
        if isinstance(tensor, _Slice):
            tensor.write_back()

    def is_followed(tensor: Tensor) -> bool:
        return torch.is_grad_enabled() and tensor.requires_grad

    def slicing(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def call(tensor: DTensor, *args: Any, **kwargs: Any) -> Tensor:
            result = method(tensor, *args, **kwargs)
            # autograd takes a slice for a view, though it is a copy. An index of tensors never gives one.
            is_slice = type(result) is DTensor and not is_followed(result) and compat.is_view(result)
            if is_slice and not share_memory(result, tensor):
                alias = result.detach()  # so that the slice does not refer to itself
                _mark(
                    result, lambda: write(tensor, lambda whole: method(whole, *args, **kwargs).copy_(gathered(alias)))
                )
            return result

        return call

    def assign(tensor: DTensor, index: Any, value: Any) -> None:
        if is_followed(tensor) or torch.overrides.has_torch_function((tensor,)):
            Tensor.__setitem__(tensor, index, value)
        else:
            write(tensor, lambda whole: whole.__setitem__(compat.tree_map(gathered, index), gathered(value)))

    methods = {name: slicing(getattr(Tensor, name)) for name in ("__getitem__", "narrow", "select")}
    return {**methods, "__setitem__": assign}
