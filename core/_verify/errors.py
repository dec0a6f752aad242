"""How far two sets of tensors are apart, and how far rounding can take them."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

import torch
from attrs import define, field, frozen
from torch import Tensor

Tensors = Sequence[Tensor | None]


@frozen
class Tolerance:
    """Relative errors.

    Rounding can put a unit on the other side of a ReLU, which changes the gradients of all layers before it by far more
    than the rounding itself. It leaves the last layers alone, whereas a wrong loss or forward changes them all.

    Attributes:
        each: For every gradient and buffer.
        closest: For the gradient that agrees best, and for losses and outputs.
        update: For each weight's change in a step, from equal gradients.
        lasting: For a gradient that is off in one step after another.
    """

    each: float
    closest: float
    update: float
    lasting: float = math.inf


_BY_BITS = {64: Tolerance(1e-5, 1e-5, 1e-5), 32: Tolerance(5e-2, 2e-3, 5e-2, 1e-3), 16: Tolerance(0.5, 0.05, 5e-2)}


def tolerance_of(precision: str, parameters: Sequence[Tensor]) -> Tolerance:
    """Choose by the precision and by the weights' dtypes, since a script may have cast its model itself."""
    bits = min(torch.finfo(each.dtype).bits for each in parameters if each.is_floating_point() or each.is_complex())
    return _BY_BITS[max(bits, 16) if precision in ("32", "64") else 16]


@frozen
class Errors:
    """Holds the relative error of each tensor of a set.

    Attributes:
        own: The same, but a small tensor counts against itself, unless it is mere rounding.
        least: The smallest error of a tensor that is large enough to tell.
        scale: The factor between the two sets, if that is all that parts them. Else 0.
    """

    errors: list[float]
    own: list[float]
    least: float
    scale: float


def _norm(tensor: Tensor | None) -> float:
    if tensor is None:
        return 0.0
    wide = tensor.detach().to(torch.complex128 if tensor.is_complex() else torch.float64)
    return float(torch.linalg.vector_norm(wide.nan_to_num(0, 0, 0)))


def distance(theirs: Tensor | None, ours: Tensor | None) -> float:
    if theirs is None or ours is None:
        return _norm(theirs) + _norm(ours)
    if not torch.equal(theirs.isfinite(), ours.isfinite()):
        return math.inf
    return _norm(theirs.to(torch.promote_types(theirs.dtype, torch.float64)) - ours.detach())


def fit(theirs: Tensors, ours: Sequence[Tensor]) -> bool:
    return len(theirs) == len(ours) and all(
        one is None or one.shape == other.shape for one, other in zip(theirs, ours, strict=True)
    )


def relative(theirs: Tensors, ours: Tensors) -> Errors:
    """Measure each tensor's error. One that is nearly zero, as a bias before a norm has, counts against the others."""
    norms = [_norm(each) for each in ours]
    sizes = [max(0 if each is None else each.numel() for each in pair) for pair in zip(theirs, ours, strict=True)]
    total = math.hypot(*norms)
    floors = [0.1 * total * (size / max(sum(sizes), 1)) ** 0.5 for size in sizes]
    distances = list(map(distance, theirs, ours))
    errors = [_ratio(each, max(norm, floor)) for each, norm, floor in zip(distances, norms, floors, strict=True)]
    telling = [error for error, norm, floor in zip(errors, norms, floors, strict=True) if norm > floor]
    scale = _ratio(math.hypot(*map(_norm, theirs)), total)
    is_parallel = math.hypot(*distances) <= 1.1 * abs(1 - scale) * total
    own = [
        _ratio(each, max(norm, floor / 100)) if each < norm / 2 else error
        for each, norm, floor, error in zip(distances, norms, floors, errors, strict=True)
    ]
    return Errors(errors, own, min(telling, default=0.0), scale if is_parallel else 0.0)


@define
class Streaks:
    """Finds gradients that are a little off in one step after another.

    About one in a million of the numbers that pass a ReLU is rounded to its other side. Where a step has few such
    numbers, that does not happen several times in a row. Where it has many, it happens always, and nothing is found.
    """

    _errors: dict[int, list[float]] = field(factory=dict)  # by parameter, since the last step in which it agreed

    def add(self, parameters: Sequence[Tensor], errors: Sequence[float], limit: float, jumps: int) -> list[float]:
        """Add a step in which `jumps` numbers passed such functions. Returns each parameter's lasting error, or 0."""
        needed, lasting = 3 if jumps < 20_000 else 6, []
        for parameter, error in zip(parameters, errors, strict=True):
            streak = [*self._errors.get(id(parameter), ()), error] if error > limit and jumps < 200_000 else []
            self._errors[id(parameter)] = streak
            lasting.append(statistics.median(streak) if len(streak) >= needed else 0.0)
        return lasting


def of_update(theirs: Tensor, ours: Tensor, before: Tensor) -> float:
    """Measure a weight's error against the size of its change, without the rounding of storing it."""
    rounding = 2 * torch.finfo(ours.dtype).eps * _norm(ours) if ours.is_floating_point() else 0
    return _ratio(max(0.0, distance(theirs, ours) - rounding), distance(before, ours))


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else math.inf if part else 0.0


def largest(names: Sequence[str], errors: Sequence[float]) -> tuple[str, float]:
    return max(zip(names, errors, strict=True), key=lambda each: each[1], default=("", 0.0))
