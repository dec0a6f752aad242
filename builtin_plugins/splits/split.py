"""The tensor that has its whole shape and holds one rank's part.

Autograd's graph runs through the parts, which are plain tensors, so views and writes in place are torch's own. The
wrapper is tied into that graph as well, for a custom `autograd.Function`, which sees only the wrapper and gets its
gradient as a `Split` too.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from attrs import define, field, frozen
from torch import Tensor
from torch.distributed.tensor import DTensor

import core
from builtin_plugins import compat
from builtin_plugins.splits import SplittingAxis, cuts
from builtin_plugins.splits.cuts import Cut, Cuts


@frozen
class Copy:
    """A view across the ranks' parts, which is no view.

    Attributes:
        witness: Counts the writes to it.
        versions: Its own version and that of its source, when it was made.
    """

    witness: Tensor
    memory: weakref.ref[torch.UntypedStorage]
    versions: tuple[int, int]

    def is_apart_from(self, source: Tensor) -> bool:
        is_stale = compat.version_of(source) != self.versions[1] and self.memory() is not None
        return is_stale or compat.version_of(self.witness) != self.versions[0]


@define
class Aliases:
    """The split tensors that share memory, and the copies that would in one process."""

    members: list[weakref.ref[Split]]
    copies: list[Copy] = field(factory=list)


class Split(Tensor):
    """An activation that ranks hold between them. `dispatch.py` sets the function that runs each call on it."""

    cuts: Cuts
    aliases: Aliases | None = None
    run: Callable[..., Any]
    _part: Tensor
    _node: Any = None  # the wrapper's `grad_fn` when the part was last tied to it
    _leads = False  # the part's gradient flows into the wrapper's, and not the other way round

    @staticmethod
    def __new__(cls, part: Tensor, cuts: Cuts, strides: Sequence[int] | None = None) -> Split:
        """Give it the strides of the whole tensor. They decide, alike on all ranks, whether `reshape` makes a copy."""
        shape = list(part.shape)
        for cut in cuts:
            shape[cut.dim] = cut.size
        self: Split = compat.make_wrapper(cls, shape, strides or _dense_strides(shape, part), part)
        self.cuts, self._part = cuts, part
        return self

    def __init__(self, part: Tensor, cuts: Cuts, strides: Sequence[int] | None = None) -> None:
        """`__new__` has done it all."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        return cls.run(function, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with torch.no_grad():  # autograd has seen this call already
            return cls.run(operator, args, kwargs or {})

    def to_local(self) -> Tensor:
        """Return this rank's part."""
        node, needs_gradient = _own(Tensor.grad_fn, self), _own(Tensor.requires_grad, self)
        if not needs_gradient and self._part.requires_grad:
            self._part = self._part.detach()
        elif needs_gradient and (node is not self._node or not self._part.requires_grad):
            with torch.enable_grad():
                self._part, self._node, self._leads = _Unwrap.apply(self), node, True  # type: ignore[no-untyped-call]
        return self._part

    def full_tensor(self) -> Tensor:
        """Gather the whole tensor. Every rank has to call this."""
        return conform(self, ())

    def note_write(self) -> None:
        """Tie the wrappers of this memory into the graph anew, after a write has changed the parts' history."""
        for alias in [each() for each in self.aliases.members] if self.aliases else [self]:
            if alias is not None and torch.is_grad_enabled() and alias._part.requires_grad:
                _Wrap.apply(alias._part, alias.cuts, None, alias)  # type: ignore[no-untyped-call]
                alias._node, alias._leads = _own(Tensor.grad_fn, alias), False
        self.check_copies()

    def note_view(self, view: Tensor) -> None:
        """Remember a tensor that would share this one's memory in one process."""
        self.aliases = self.aliases or Aliases([weakref.ref(self)])
        part = view._part if isinstance(view, Split) else view
        if isinstance(view, Split) and part.untyped_storage() is self._part.untyped_storage():
            view.aliases = self.aliases
            self.aliases.members = [*(each for each in self.aliases.members if each() is not None), weakref.ref(view)]
        else:
            versions = compat.version_of(part), compat.version_of(self._part)
            self.aliases.copies.append(Copy(cuts.version_witness(part), weakref.ref(part.untyped_storage()), versions))

    def check_copies(self) -> None:
        for copy in self.aliases.copies if self.aliases else ():
            if copy.is_apart_from(self._part):
                cut = self.cuts[0]
                raise core.CoreError(
                    f"The output of {cut.origin[0]} is split along the mesh's {cut.axis.name} axis. Some code takes a "
                    "view across the ranks' parts of it, and writes to one of the two in place. That view is a copy, "
                    "so the other would miss the write. Write to a .clone(), compute out of place, as in "
                    "x[:, 0] = x[:, 0] + y, or leave that layer out of the plan."
                )

    # What a script asks of autograd has to go to the tensor through which all of the gradient flows.

    def in_graph(self) -> Tensor:
        part = self.to_local()
        return self if self._leads else part

    def gradient_from(self, gradient: Tensor) -> Tensor:
        """Turn the gradient of the part into that of the whole."""
        return _as_gradient(gradient, self.cuts)

    def register_hook(self, hook: Callable[[Tensor], Any]) -> Any:
        if (target := self.in_graph()) is self:
            with compat.without_subclasses():
                return super().register_hook(hook)  # type: ignore[no-untyped-call]
        own = self.cuts

        def on_part(gradient: Tensor) -> Tensor | None:
            return None if (changed := hook(_as_gradient(gradient, own))) is None else gradient_of_part(changed, own)

        return target.register_hook(on_part)

    def retain_grad(self) -> None:
        target = self.in_graph()
        with compat.without_subclasses():
            Tensor.retain_grad(target)

    def _get_grad(self) -> Any:
        if self.to_local().retains_grad and self._part.grad is not None:
            return self.gradient_from(self._part.grad)
        return _own(Tensor.grad, self)

    def _set_data(self, value: Tensor) -> None:
        self._part.data = conform(value.detach(), self.cuts)

    grad = property(_get_grad, Tensor.grad.__set__)  # type: ignore[union-attr]
    grad_fn = property(lambda self: _own(Tensor.grad_fn, self.in_graph()))
    output_nr = property(lambda self: _own(Tensor.output_nr, self.in_graph()))
    data = property(lambda self: Split(self._part.data, self.cuts, self.stride()), _set_data)
    T = property(lambda self: self.permute(*reversed(range(self.dim()))))
    mT = property(lambda self: self.transpose(-2, -1))
    _version = property(lambda self: compat.version_of(self._part))

    def data_ptr(self) -> int:
        raise core.CoreError(
            f"A kernel asks for the memory of a tensor that is split along the mesh's {self.cuts[0].axis.name} axis. "
            "Give it tensor.full_tensor(), or make it an operator with torch.library."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        """Show only this rank's numbers, since a debugger or one rank alone may ask."""
        axes = " and ".join(cut.axis.name for cut in self.cuts)
        return f"Split({tuple(self.shape)} along {axes}, this rank has {self._part!r})"


def _dense_strides(shape: Sequence[int], part: Tensor) -> list[int]:
    """Lay out the whole tensor with its dimensions in the order that the part has them in memory."""
    own, sizes, strides, step = part.stride(), part.shape, [0] * len(shape), 1
    for dim in sorted(range(len(shape)), key=lambda dim: (own[dim], sizes[dim] > 1, -dim)):
        strides[dim], step = step, step * max(shape[dim], 1)
    return strides


def _own(attribute: Any, tensor: Tensor) -> Any:
    with compat.without_subclasses():
        return attribute.__get__(tensor)


def _as_gradient(gradient: Tensor, own: Cuts) -> Tensor:
    return Split(cuts.scaled(gradient, 1 / math.prod(cut.axis.gradient_scale for cut in own)), own)


def gradient_of_part(gradient: Tensor, own: Cuts) -> Tensor:
    return cuts.scaled(conform(gradient, own), math.prod(cut.axis.gradient_scale for cut in own))


class _Wrap(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, part: Tensor, own: Cuts, strides: Sequence[int] | None, written: Split | None) -> Split:
        context.cuts = own
        if written is None:
            return Split(part, own, strides)
        context.mark_dirty(written)
        return written

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return gradient_of_part(gradient, context.cuts), None, None, None


class _Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Split) -> Tensor:
        context.cuts = tensor.cuts
        return tensor._part.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _as_gradient(gradient, context.cuts)


def wrap(part: Tensor, own: Collection[Cut], strides: Sequence[int] | None = None) -> Tensor:
    """Return the tensor of which this rank holds `part`. Without a cut, that is the part itself."""
    if not own:
        return part
    own = tuple(sorted(own, key=lambda cut: cut.axis.position))
    if not (part.requires_grad and torch.is_grad_enabled()):
        return Split(part, own, strides)
    tensor: Split = _Wrap.apply(part, own, strides, None)  # type: ignore[no-untyped-call]
    tensor._node = _own(Tensor.grad_fn, tensor)
    return tensor


def cuts_of(value: Any) -> Cuts:
    return value.cuts if type(value) is Split else ()


def conform(tensor: Tensor, wanted: Collection[Cut], apart: Collection[SplittingAxis] = ()) -> Tensor:
    """Return this rank's part of any tensor for the cuts `wanted`, with whatever exchanges that takes.

    `apart` has the axes whose ranks will each use the result on a part of their own.
    """
    held = list(cuts_of(tensor))
    if isinstance(tensor, Split):
        tensor.check_copies()
        tensor = tensor.to_local()
    elif isinstance(tensor, DTensor):
        tensor = tensor.full_tensor()
    missing = [cut for cut in wanted if cut not in held]
    shared = [axis for axis in apart if all(cut.axis is not axis for cut in wanted)]
    for old in [cut for cut in reversed(held) if cut not in wanted]:
        held.remove(old)
        new = next((cut for cut in missing if cut.axis is old.axis), None)
        if new and all(cut.dim != new.dim for cut in (old, *held)):
            missing.remove(new)
            tensor = cuts.swap(tensor, old, new)
        else:
            tensor = cuts.gather(tensor, old)
    if axes := [cut.axis for cut in missing] + shared:
        of_weights = tensor.requires_grad and cuts.comes_from_weights(tensor, axes[0].strategy)
        for cut in missing:
            tensor = cuts.take(tensor, cut, of_weights)
        for axis in shared:
            tensor = cuts.share(tensor, axis, of_weights)
    return tensor


def recut(tensor: Tensor, wanted: Collection[Cut]) -> Tensor:
    """Return the same numbers, divided in another way."""
    return tensor if set(wanted) == set(cuts_of(tensor)) else wrap(conform(tensor, wanted), wanted)


def without(axis: core.Axis, value: Any) -> Any:
    """Gather a tensor along one axis. Any other value is returned as it is."""
    return recut(value, [cut for cut in value.cuts if cut.axis is not axis]) if type(value) is Split else value
