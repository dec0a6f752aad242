"""Follow, through a model's call, along which dimension each tensor holds the samples.

Sizes alone would mislead: a sequence or a weight may happen to be as long as the batch.
"""

from __future__ import annotations

import enum
import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import attrs
import torch
from attrs import frozen
from torch import Tensor, nn

from core._utils import compat


@frozen
class Axis:
    """Dimension `dim` holds `outer` runs of the samples, as after sequence and batch were flattened into one.

    Attributes:
        guessed_in: The module that drew it, if only its sizes say so.
    """

    dim: int
    outer: int = 1
    guessed_in: nn.Module | None = None


class Kind(enum.Enum):
    WEIGHTS = enum.auto()  # it comes from parameters alone, so it is the same for all samples
    LOST = enum.auto()  # it comes from the samples, which no longer lie along one dimension


Tag = Axis | Kind | None  # `None` for what was made from sizes and numbers

_RESHAPES = {"view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze"}
_BROADCASTS = {"expand", "repeat", "copy"}
_TURNS = {"flip": 1, "roll": 2}  # where their dimensions are among the arguments
_REORDERS = {"sort", "topk", "index_select", "gather", "index", *_TURNS}


@frozen
class _Operator:
    name: str
    broadcasts: bool
    selects: bool  # the size of its result depends on the data
    dim_at: int | None


@functools.cache
def _described(operator: Any) -> _Operator:
    name, names = (
        compat.operator_name(operator).removesuffix("_").removesuffix("_copy"),
        compat.argument_names(operator),
    )
    broadcasts = torch.Tag.pointwise in operator.tags or name in _BROADCASTS
    selects = torch.Tag.dynamic_output_shape in operator.tags
    return _Operator(name, broadcasts, selects, names.index("dim") if "dim" in names else None)


def tensors_in(values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple) and value and not isinstance(value[0], int):
            found += [each for each in value if isinstance(each, Tensor)]
    return found


class Axes:
    """Holds a tag for each tensor of one call.

    Attributes:
        refuted: Modules whose draw was taken to be for each sample, and was then used otherwise.
        has_loop: The call has taken its samples one by one.
    """

    def __init__(self, rows: int, is_lazy: bool) -> None:
        self._rows, self._is_lazy = rows, is_lazy
        # A DTensor is gathered outside the operators that we see, so the result is known by its shape.
        self._gathered: dict[torch.Size, Tag] = {}
        self._tags: dict[int, tuple[weakref.ref[Tensor], Tag]] = {}
        self.refuted: list[nn.Module] = []
        self.has_loop = False

    def __getitem__(self, tensor: Tensor) -> Tag:
        if (found := self._tags.get(id(tensor))) and found[0]() is tensor:
            return found[1]
        if isinstance(tensor, nn.Parameter):
            return Kind.WEIGHTS
        with torch.no_grad():  # where `to_local` returns the very tensor that a DTensor was made from
            tag = self[tensor.to_local()] if hasattr(tensor, "to_local") else None
        return tag or (self._gathered.get(tensor.shape) if self._gathered else None)

    def __setitem__(self, tensor: Tensor, tag: Tag) -> None:
        if len(self._tags) % 4096 == 4095:
            self._tags = {key: each for key, each in self._tags.items() if each[0]() is not None}
        self._tags[id(tensor)] = weakref.ref(tensor), tag
        if tag is not Kind.WEIGHTS and hasattr(tensor, "to_local"):
            self._gathered[tensor.shape] = tag

    def follow(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        """Tag an operator's results from the tags of its operands."""
        described, operands = _described(operator), tensors_in(args)
        tags = [self[each] for each in operands]
        if compat.is_collective(operator):  # it stacks the ranks' parts, whose shapes say nothing
            for output in tensors_in([result]):
                self[output] = None
            return
        if not any(tags) or described.name.startswith("new_"):
            return
        tied = [(each, tag) for each, tag in zip(operands, tags, strict=True) if isinstance(tag, Axis)]
        if any(axis.guessed_in is not None for _, axis in tied):
            self._check_guesses(described, operands, tags)
        tied.sort(key=lambda each: (each[1].guessed_in is not None, -each[0].numel()))
        at = described.dim_at
        default = -1 if described.name in ("sort", "topk") else None if "dim" in operator.__name__ else 0
        dim = None if at is None else args[at] if at < len(args) else kwargs.get("dim", default)
        is_masked = described.selects and (
            described.name != "index" or any(each.dtype == torch.bool for each in operands[1:])
        )
        if tied and self._rows > 1 and isinstance(first := tags[0], Axis) and operands[0] is args[0]:
            is_along = isinstance(dim, int) and dim % max(args[0].dim(), 1) == first.dim
            self.has_loop |= is_along and (described.name == "unbind" or (described.name == "select" and args[2] == 1))
            is_masked |= described.name in _REORDERS and self._reorders(described.name, args, first.dim, is_along)
        # With a lone sample, a weight that is repeated for each sample does not grow.
        is_repeated = self._rows == 1 and described.name in ("expand", "repeat") and list(args[1][:1]) == [1]
        for output in tensors_in([result]):
            if any(output is each for each, _ in tied) and described.name not in (*_RESHAPES, "t", "transpose"):
                continue
            moved = (self._moved(described, args, dim, each.shape, axis, output.shape) for each, axis in tied)
            if not is_masked and (axis := next(filter(None, moved), None)):
                self[output] = axis
            elif tied or Kind.LOST in tags:
                self[output] = Kind.LOST
            elif all(tags) and not is_repeated and output.numel() <= max(each.numel() for each in operands):
                self[output] = Kind.WEIGHTS
        if self._rows > 1 and compat.writes_in_place(operator) and (base := compat.base_of(operands[0])) is not None:
            self[base] = self[base] or self._tag_of_base(base, operands[0])

    def _tag_of_base(self, base: Tensor, view: Tensor) -> Tag:
        """Find the samples in a preallocated tensor from a write to a part of it, such as `outputs[t] = hidden`."""
        if isinstance(axis := self[view], Axis) and axis.dim < view.dim():
            for dim in range(base.dim()):
                if (base.size(dim), base.stride(dim)) == (view.size(axis.dim), view.stride(axis.dim)):
                    return attrs.evolve(axis, dim=dim)
        return Kind.LOST if axis and axis is not Kind.WEIGHTS and base.shape.count(self._rows) > 1 else None

    def _reorders(self, name: str, args: Any, at: int, is_along: bool) -> bool:
        """Whether an operator changes the order of the samples, which lie along dimension `at`."""
        if name in _TURNS:
            dims = args[_TURNS[name]] if len(args) > _TURNS[name] else ()
            return not dims or any(each % args[0].dim() == at for each in dims)
        if name == "index":
            return at < len(args[1]) and args[1][at] is not None and self._may_shuffle(args[1][at])
        return is_along and (name in ("sort", "topk") or self._may_shuffle(args[2]))

    def _may_shuffle(self, index: Tensor) -> bool:
        """Whether an index depends on the data or is out of order, unlike the first in `x[arange(len(x)), last]`."""
        return self[index] is not None or (not self._is_lazy and bool((index.flatten().diff() < 0).any()))

    def _moved(
        self, operator: _Operator, args: Any, dim: Any, before: torch.Size, axis: Axis, after: torch.Size
    ) -> Axis | None:
        """Return where an operand's samples lie in a result of the shape `after`, if they still lie along one axis."""
        if self._rows == 1:  # any dimension gives a lone sample the same numbers
            return attrs.evolve(axis, dim=0) if after or axis.guessed_in is not None else None
        if axis.dim >= len(before):  # it has been reshaped in place
            return None
        if operator.name in _RESHAPES:
            return self._reshaped(math.prod(before[: axis.dim]) * axis.outer, axis, after)
        at, added = axis.dim, len(after) - len(before)
        if operator.name == "t":
            at = len(before) - 1 - at
        elif operator.name == "transpose":
            one, other = args[1] % len(before), args[2] % len(before)
            at = other if at == one else one if at == other else at
        elif operator.name == "permute":
            at = [each % len(before) for each in args[1]].index(at)
        elif operator.broadcasts:
            at += added
        elif operator.name in ("stack", "select_scatter") and added:
            at += dim % len(after) <= at
        elif added < 0 and operator.dim_at is not None:
            removed = [each % len(before) for each in ([dim] if isinstance(dim, int) else dim or range(len(before)))]
            at = -1 if at in removed else at - sum(each < at for each in removed)
        elif added and after[at : at + 1] != before[at : at + 1]:
            at += added
        if not 0 <= at < len(after) or after[at] != before[axis.dim]:
            return None
        return axis if at == axis.dim else attrs.evolve(axis, dim=at)

    def _reshaped(self, runs: int, axis: Axis, shape: torch.Size) -> Axis | None:
        """Find the samples after a reshape, which keeps their `runs` repetitions in row-major order."""
        for dim, size in enumerate(shape):
            if size and size % (runs * self._rows) == 0:
                return axis if (dim, runs) == (axis.dim, axis.outer) else Axis(dim, runs, axis.guessed_in)
            if not size or runs % size:
                break
            runs //= size
        return None

    def _check_guesses(self, operator: _Operator, operands: Sequence[Tensor], tags: Sequence[Tag]) -> None:
        """Note each draw whose guessed samples meet another dimension of the data, or one of a weight."""
        for tensor, axis in zip(operands, tags, strict=True):
            if not isinstance(axis, Axis) or axis.guessed_in is None:
                continue
            is_refuted, place = operator.name == "_local_scalar_dense", axis.dim - tensor.dim()
            for other, tag in zip(operands, tags, strict=True) if operator.broadcasts and self._rows > 1 else ():
                if isinstance(tag, Axis):
                    is_refuted |= tag.dim - other.dim() != place
                elif tag is Kind.WEIGHTS:
                    is_refuted |= other.dim() >= -place and other.shape[place] > 1
            if is_refuted:
                self.refuted.append(axis.guessed_in)
