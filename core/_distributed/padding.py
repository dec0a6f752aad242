"""`pad_value`: give each tensor the same shape on all ranks, before they are gathered."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from core._contracts.errors import CoreError
from core._contracts.values import Group
from core._distributed.communicator import Communicator


def pad_alike(
    comm: Communicator, tensors: Sequence[Tensor], group: Group | None, free_dim: int | None, value: Any
) -> list[Tensor]:
    """Pad all dimensions but `free_dim` at their end. A rank that has nothing along that one does not widen them."""
    value = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    if not isinstance(value, numbers.Real):
        raise CoreError(f"pad_value={value!r} is not valid. Give one number, such as the tokenizer's pad_token_id.")
    dims = [tensor.dim() for tensor in tensors]
    if any(list(row) != dims for row in comm.gather_integers(dims, group)):
        raise CoreError(
            "pad_value makes dimensions longer, but the ranks' tensors differ in how many they have: on rank "
            f"{comm.rank} the shapes are {[tuple(tensor.shape) for tensor in tensors]}. Check for a squeeze()."
        )
    rows = [iter(row) for row in comm.gather_integers([size for each in tensors for size in each.shape] or [0], group)]
    return [_padded(each, [[next(row) for _ in each.shape] for row in rows], free_dim, value) for each in tensors]


def _padded(tensor: Tensor, shapes: list[list[int]], free_dim: int | None, value: Any) -> Tensor:
    if free_dim is not None:
        shapes = [each for each in shapes if each[free_dim]] or shapes
        for each in shapes:
            each[free_dim] = tensor.shape[free_dim]
    shape = [max(sizes) for sizes in zip(*shapes, strict=True)]
    if any(each != shape for each in shapes) and not _holds(tensor.dtype, value):
        raise CoreError(f"A {tensor.dtype} tensor cannot hold pad_value={value!r}. Gather it in a call of its own.")
    if list(tensor.shape) == shape:
        return tensor
    result = tensor.new_full(shape, value if _holds(tensor.dtype, value) else 0)
    box = tuple(slice(min(ours, size)) for ours, size in zip(tensor.shape, shape, strict=True))
    result[box] = tensor[box]
    return result


def _holds(dtype: torch.dtype, value: float) -> bool:
    if dtype.is_floating_point or dtype.is_complex:
        return not torch.finfo(dtype).max < abs(value) < float("inf")
    low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return low <= value <= high and not value % 1
