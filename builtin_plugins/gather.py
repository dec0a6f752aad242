"""A gather that autograd can follow."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import core


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, runtime: core.Runtime, group: core.Group | None) -> Tensor:
        context.runtime, context.group = runtime, group
        rows = runtime.strategy.all_gather(tensor.reshape(-1).contiguous(), group)
        return rows.reshape(len(rows), *tensor.shape).detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        runtime, group = context.runtime, context.group
        row = group.ranks.index(runtime.global_rank) if group else runtime.global_rank
        if gradient.is_complex():
            return runtime.all_reduce(gradient, "sum", group)[row], None, None
        total = runtime.strategy.all_reduce(gradient.detach().reshape(-1).clone(), "sum", group)
        return total.reshape(gradient.shape)[row], None, None


def gather_with_gradients(runtime: core.Runtime, tensor: Tensor, group: core.Group | None) -> Tensor:
    if torch.is_grad_enabled() and not tensor.requires_grad and (tensor.is_floating_point() or tensor.is_complex()):
        # Another rank's input may need a gradient, and its backward would wait for this one's.
        tensor = tensor.detach().requires_grad_()
    result: Tensor = _Gather.apply(tensor, runtime, group)  # type: ignore[no-untyped-call]
    return result
