"""The default operations, for a strategy and an accelerator that bring none of their own."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import core

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer


@core.hookimpl
def all_gather(runtime: core.Runtime, tensor: Tensor, group: core.Group | None, sync_grads: bool) -> Tensor:
    ranks = len(group.ranks) if group else runtime.world_size
    if ranks == 1 or not tensor.numel():
        return tensor.expand(ranks, *tensor.shape).clone()
    if sync_grads:
        from builtin_plugins.gather import gather_with_gradients

        return gather_with_gradients(runtime, tensor, group)
    if tensor.ndim == 1:
        return runtime.strategy.all_gather(tensor.contiguous(), group)
    return runtime.strategy.all_gather(tensor.reshape(-1).contiguous(), group).reshape(ranks, *tensor.shape)


@core.hookimpl
def optimizer_step(
    runtime: core.Runtime, optimizer: Optimizer, closure: Callable[[], Any] | None, kwargs: Mapping[str, Any]
) -> core.StepResult:
    loss = optimizer.step(**kwargs) if closure is None else optimizer.step(closure, **kwargs)
    if runtime.accelerator.lazy:
        runtime.accelerator.mark_step()
    return _NO_LOSS if loss is None else core.StepResult(loss)


_NO_LOSS = core.StepResult()
