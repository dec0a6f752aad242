"""Batch norm over the global batch, from differentiable sums over the ranks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from core._distributed.communicator import Communicator


class _Sum(torch.autograd.Function):
    """Sums over the ranks. Every rank's loss depends on the sum, so the backward sums their gradients too."""

    @staticmethod
    def forward(context: Any, flat: Tensor, comm: Communicator) -> Tensor:
        context.comm = comm
        return comm.reduce(flat.clone(memory_format=torch.contiguous_format), "sum", None)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return summed(gradient, context.comm), None


def summed(flat: Tensor, comm: Communicator | None) -> Tensor:
    result: Tensor = _Sum.apply(flat, comm) if comm else flat  # type: ignore[no-untyped-call]
    return result


def batch_norm(
    comm: Communicator | None,
    is_filler: bool,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalize as torch does in training. The mean comes first, since a sum of raw squares loses digits."""
    values = input.to(torch.promote_types(input.dtype, torch.float32))
    dims, shape = [0, *range(2, input.dim())], [-1, *[1] * (input.dim() - 2)]
    share = 0.0 if is_filler else 1.0
    own = values.sum(dims)
    sums = summed(torch.cat([own, torch.full_like(own[:1], input.numel() // input.shape[1])]) * share, comm)
    count = sums[-1].detach()
    mean = sums[:-1] / count
    centred = values - mean.reshape(shape)
    squares = summed((centred * centred).sum(dims) * share, comm)
    if running_mean is not None and running_var is not None:
        # Through `data`, as torch's kernel does it: a backward that is still to come may have saved them.
        running_mean.data.lerp_(mean.detach().to(running_mean.dtype), momentum)
        running_var.data.lerp_((squares.detach() / (count - 1).clamp(min=1)).to(running_var.dtype), momentum)
    scale = (squares / count + eps).rsqrt()
    scale = (scale if weight is None else scale * weight).reshape(shape)
    result = centred * scale if bias is None else torch.addcmul(bias.to(scale.dtype).reshape(shape), centred, scale)
    return result.to(input.dtype)
