"""Arithmetic on tensors of which a rank may hold only some rows."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from core._distributed.communicator import Communicator
from core._utils import compat


def gradients_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def clip_factor(norm: Tensor, max_norm: float) -> Tensor:
    """By torch's own rule."""
    return (max_norm / (norm + 1e-6)).clamp(max=1)


class Shards:
    def __init__(self, comm: Communicator) -> None:
        self._comm, self._shard_of = comm, comm.strategy.shard_of
        self.in_use = comm.strategy.shards_models
        self.version_of = self._version_of_shard if self.in_use else compat.version_of

    def _version_of_shard(self, tensor: Tensor) -> int:
        """A script writes to the sharded tensor, and a strategy to the rows inside it."""
        return compat.version_of(tensor) + compat.version_of(self.rows(tensor)[0])

    def is_sharded(self, tensor: Tensor) -> bool:
        return self.in_use and self._shard_of(tensor) is not None

    def rows(self, tensor: Tensor) -> tuple[Tensor, int]:
        """What this rank holds of any tensor, and the index of its first row."""
        return (self._shard_of(tensor) if self.in_use else None) or (tensor, 0)

    def local(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        return [self.rows(tensor)[0] for tensor in tensors] if self.in_use else list(tensors)

    @torch.no_grad()
    def fill(self, tensor: Tensor, whole: Tensor) -> Tensor:
        local, start = self.rows(tensor)
        local.copy_(whole[start : start + len(local)] if local.dim() else whole)
        return tensor

    @torch.no_grad()
    def multiply(self, tensors: Sequence[Tensor], factor: float | Tensor) -> None:
        if isinstance(factor, Tensor):
            for device in {each.device for each in tensors}:
                compat.multiply_each(self.local(each for each in tensors if each.device == device), factor.to(device))
        elif tensors and factor != 1:
            compat.multiply_each(self.local(tensors), factor)

    @torch.no_grad()
    def largest(self, tensors: Sequence[Tensor]) -> Tensor:
        """The largest magnitude among this rank's numbers."""
        values = [tensor.coalesce().values() if tensor.is_sparse else tensor for tensor in self.local(tensors)]
        return torch.nn.utils.get_total_norm([tensor for tensor in values if tensor.numel()], torch.inf)

    def overflow(self, tensors: Sequence[Tensor]) -> Tensor:
        """Whether any of this rank's numbers is not finite. The answer stays on the device."""
        return ~self.largest(tensors).isfinite().to(self._comm.device)

    @torch.no_grad()
    def clip(self, parameters: Sequence[Tensor], max_norm: float) -> Tensor:
        gradients = gradients_of(parameters)
        if not any(map(self.is_sharded, parameters)):
            norm = torch.nn.utils.get_total_norm(gradients)
            torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
            return norm
        counted = self.local(each for each in gradients if self.is_sharded(each) or self._comm.rank == 0)
        dtype = torch.float64 if any(each.dtype == torch.float64 for each in parameters) else torch.float32
        square = torch.nn.utils.get_total_norm(counted).to(self._comm.device, dtype).square()
        norm = self._comm.reduce(square.reshape(1), "sum", None).sqrt().reshape(())
        factor = clip_factor(norm, max_norm)
        for gradient in self.local(gradients):
            gradient.mul_(factor)
        return norm
