"""The dtype rules of `all_reduce`: those of `torch.sum`, whatever the back end can carry."""

from __future__ import annotations

import functools
import math
import numbers
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from core._contracts.errors import CoreError, suggest
from core._contracts.values import Group
from core._distributed.communicator import Communicator

_ON_NUMBERS: dict[str, Callable[[Sequence[Any]], Any]] = {
    "sum": sum,
    "mean": lambda values: sum(values) / len(values),
    "min": lambda values: math.nan if any(value != value for value in values) else min(values),
    "max": lambda values: math.nan if any(value != value for value in values) else max(values),
    "product": math.prod,
}
_NUMBER_TYPES = (bool, int, float)


def check_op(op: str) -> str:
    if (name := str(op).strip().lower()) not in _ON_NUMBERS:
        raise CoreError(f"all_reduce has no op={op!r}. {suggest(name, _ON_NUMBERS)}")
    return name


def reduce_flat(comm: Communicator, flat: Tensor, op: str, group: Group | None) -> Tensor:
    """Reduce a buffer that may be overwritten."""
    dtype, ranks = flat.dtype, comm.size(group)
    if dtype.is_complex:
        if op in ("min", "max"):
            raise CoreError(f"Complex numbers have no {op}. Reduce their abs() or their real part.")
        if op == "product":
            return comm.gather(flat, group).prod(0)
        return torch.view_as_complex(reduce_flat(comm, torch.view_as_real(flat).reshape(-1), op, group).view(-1, 2))
    # Narrow floats add up in float32 and are rounded once. Integers of every width travel as int64.
    wide = flat.to((dtype if dtype.itemsize >= 4 else torch.float32) if dtype.is_floating_point else torch.int64)
    if op in ("min", "max"):
        return _extreme(comm, wide, op, group).to(dtype)
    result = comm.reduce(wide, "sum" if op == "mean" else op, group)
    if op == "mean":
        result = result / ranks
    return result.to(dtype) if dtype.is_floating_point else result


def _extreme(comm: Communicator, flat: Tensor, op: str, group: Group | None) -> Tensor:
    if not flat.is_floating_point() or comm.size(group) == 1:
        return comm.reduce(flat, op, group)
    # A back end keeps or drops a NaN by the order of the ranks, so a mark for each goes along.
    marks = flat.isnan().to(flat.dtype) * (1 if op == "max" else -1)
    values, marks = comm.reduce(torch.cat([flat, marks]), op, group).tensor_split(2)
    return values.masked_fill(marks != 0, math.nan)


def reduce_numbers(comm: Communicator, values: Sequence[Any], op: str, group: Group | None = None) -> list[Any]:
    """Reduce Python numbers as Python would. One rank may hold the int 0 where another holds a float."""
    if not values:
        return []
    rows = comm.gather_integers([word for value in values for word in _encode(value)], group)
    columns = ([_decode(*row[start : start + 2]) for row in rows] for start in range(0, len(rows[0]), 2))
    return [_ON_NUMBERS[op](column) for column in columns]


def weighted_means(
    comm: Communicator,
    values: Sequence[Any],
    weight: float | Tensor,
    of_nothing: float = math.nan,
    add_up: Callable[[Tensor], Tensor] | None = None,
) -> list[Any]:
    """Tensors and Python numbers, averaged over the ranks. One of weight 0 adds nothing, even if it holds NaN.

    The results are detached, unless `add_up` is given: a sum over the ranks that autograd can follow.
    """
    tensors = [each for each in values if isinstance(each, Tensor)]
    plain = [each for each in values if not isinstance(each, Tensor)]
    if plain:
        own = float(weight)
        *sums, total = reduce_numbers(comm, [*(float(each) * own if own else 0.0 for each in plain), own], "sum")
        plain = [each / total if total else of_nothing for each in sums]
    if tensors:
        dtype = functools.reduce(torch.promote_types, (each.dtype for each in tensors), torch.float32)
        flat = torch.cat([(each if add_up else each.detach()).to(comm.device, dtype).reshape(-1) for each in tensors])
        factor = torch.as_tensor(weight, dtype=dtype).to(comm.device).reshape(1)
        flat = torch.cat([torch.where(factor != 0, flat * factor, 0), factor])
        flat = add_up(flat) if add_up else reduce_flat(comm, flat, "sum", None)
        is_some, sizes = flat[-1] != 0, [each.numel() for each in tensors]
        means = torch.where(is_some, flat[:-1] / torch.where(is_some, flat[-1].detach(), 1), of_nothing).split(sizes)
        if add_up:  # autograd refuses a write in place to one of the views that `split` returns
            means = tuple(mean.clone() for mean in means)
        tensors = [
            mean.reshape(each.shape).to(each.device, each.dtype if each.is_floating_point() else dtype)
            for mean, each in zip(means, tensors, strict=True)
        ]
    sources = iter(plain), iter(tensors)
    return [next(sources[isinstance(each, Tensor)]) for each in values]


def _encode(value: Any) -> tuple[int, int]:
    if not isinstance(value, numbers.Integral):
        return _NUMBER_TYPES.index(float), struct.unpack("q", struct.pack("d", value))[0]
    if not -(2**63) <= int(value) < 2**63:
        raise CoreError(f"{value} does not fit in 64 bits. Pass it as a float.")
    return _NUMBER_TYPES.index(bool if isinstance(value, bool) else int), int(value)


def _decode(kind: int, word: int) -> Any:
    return struct.unpack("d", struct.pack("q", word))[0] if _NUMBER_TYPES[kind] is float else _NUMBER_TYPES[kind](word)
