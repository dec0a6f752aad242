"""How far two sets of tensors are apart, and how far rounding can take them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from attrs import frozen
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
    """

    each: float
    closest: float
    update: float


_BY_BITS = {64: Tolerance(1e-5, 1e-5, 1e-5), 32: Tolerance(5e-2, 2e-3, 5e-2), 16: Tolerance(0.5, 0.05, 5e-2)}


def tolerance_of(precision: str, parameters: Sequence[Tensor]) -> Tolerance:
    """Choose by the precision and by the weights' dtypes, since a script may have cast its model itself."""
    bits = min(torch.finfo(each.dtype).bits for each in parameters if each.is_floating_point() or each.is_complex())
    return _BY_BITS[max(bits, 16) if precision in ("32", "64") else 16]


@frozen
class Errors:
    """Holds the relative error of each tensor of a set.

    Attributes:
        least: The smallest error of a tensor that is large enough to tell.
        scale: The factor between the two sets, if that is all that parts them. Else 0.
    """

    errors: list[float]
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
    return Errors(errors, min(telling, default=0.0), scale if is_parallel else 0.0)


def of_update(theirs: Tensor, ours: Tensor, before: Tensor) -> float:
    """Measure a weight's error against the size of its change, without the rounding of storing it."""
    rounding = 2 * torch.finfo(ours.dtype).eps * _norm(ours) if ours.is_floating_point() else 0
    return _ratio(max(0.0, distance(theirs, ours) - rounding), distance(before, ours))


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else math.inf if part else 0.0


def largest(names: Sequence[str], errors: Sequence[float]) -> tuple[str, float]:
    return max(zip(names, errors, strict=True), key=lambda each: each[1], default=("", 0.0))
