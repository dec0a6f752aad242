"""Arithmetic on tensors of which a rank may hold only some boxes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from core._distributed.communicator import Communicator
from core._distributed.reductions import reduce_flat
from core._utils import compat

# Some of a tensor's numbers, and the index of the first one in each dimension.
Box = tuple[Tensor, tuple[int, ...]]


def gradients_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def clip_factor(norm: Tensor, max_norm: float) -> Tensor:
    """Return what clipping multiplies the gradients by, following torch's own rule."""
    return (max_norm / (norm + 1e-6)).clamp(max=1)


def window(whole: Tensor, start: Sequence[int], shape: Sequence[int]) -> Tensor:
    """Return a view of one box."""
    if tuple(shape) == whole.shape:
        return whole
    return whole[tuple(slice(first, first + size) for first, size in zip(start, shape, strict=True))]


class Shards:
    """`comm` joins the ranks that hold one model between them."""

    def __init__(self, comm: Communicator) -> None:
        self._comm, self._local_shard = comm, comm.strategy.local_shard
        self.in_use = comm.strategy.shards_models
        self.version_of = self._version_of_shard if self.in_use else compat.version_of

    def _version_of_shard(self, tensor: Tensor) -> int:
        """Add the versions of a sharded tensor, which a script writes to, and of its boxes, which a strategy does."""
        return compat.version_of(tensor) + sum(compat.version_of(local) for local, _ in self.boxes(tensor))

    def is_sharded(self, tensor: Tensor) -> bool:
        return self.in_use and self._local_shard(tensor) is not None

    def boxes(self, tensor: Tensor) -> Sequence[Box]:
        """Return what this rank holds of any tensor."""
        found = self._local_shard(tensor) if self.in_use else None
        return [(tensor, (0,) * tensor.dim())] if found is None else found[0]

    def counted(self, tensor: Tensor) -> Sequence[Box]:
        """Return this rank's boxes that count. Over all ranks, they hold each of the tensor's numbers once."""
        boxes, counts = self._local_shard(tensor) or (self.boxes(tensor), self._comm.rank == 0)
        return boxes if counts else ()

    def local(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        return [local for tensor in tensors for local, _ in self.boxes(tensor)] if self.in_use else list(tensors)

    @torch.no_grad()
    def fill(self, tensor: Tensor, whole: Tensor) -> Tensor:
        for local, start in self.boxes(tensor):
            if local.numel():
                local.copy_(window(whole, start, local.shape))
        return tensor

    @torch.no_grad()
    def whole(self, tensor: Tensor) -> Tensor:
        """Build a plain copy from the boxes that count. It is a collective."""
        result = torch.zeros(tensor.shape, dtype=tensor.dtype, device=self._comm.device)
        for local, start in self.counted(tensor):
            if local.numel():
                window(result, start, local.shape).copy_(local)
        return reduce_flat(self._comm, result.reshape(-1), "sum", None).to(tensor.dtype).reshape(tensor.shape)

    def separate(self, parameters: Sequence[Tensor]) -> None:
        """Copy a gradient that autograd has put in the same memory as another's, before either is written to."""
        owners: dict[int, Tensor] = {}
        for parameter in () if self._comm.strategy.accelerator.lazy else parameters:
            is_plain = type(grad := parameter.grad) is Tensor and grad.layout is torch.strided and grad.is_contiguous()
            if is_plain and grad is not None and owners.setdefault(grad.data_ptr(), parameter) is not parameter:
                parameter.grad = grad.clone()

    @contextmanager
    def dividing(self, tensors: Sequence[Tensor], factor: float | Tensor) -> Iterator[None]:
        """Divide what the backward inside adds to these tensors' gradients by `factor`."""
        self.multiply(gradients_of(tensors), factor)
        try:
            yield
        finally:
            self.separate(tensors)
            self.multiply(gradients_of(tensors), 1 / factor)

    @torch.no_grad()
    def multiply(self, tensors: Sequence[Tensor], factor: float | Tensor) -> None:
        if isinstance(factor, Tensor):
            tensors = self.local(tensors)
            for device in {each.device for each in tensors}:
                compat.multiply_each([each for each in tensors if each.device == device], factor.to(device))
        elif factor != 1 and (tensors := self.local(tensors)):
            compat.multiply_each(tensors, factor)

    @torch.no_grad()
    def norm(self, tensors: Sequence[Tensor], order: float) -> Tensor:
        """Return the norm of this rank's numbers."""
        values = [tensor.coalesce().values() if tensor.is_sparse else tensor for tensor in self.local(tensors)]
        return torch.nn.utils.get_total_norm([tensor for tensor in values if tensor.numel()], order)

    def overflow(self, tensors: Sequence[Tensor]) -> Tensor:
        """Tell whether any of this rank's numbers is not finite. The answer stays on the device."""
        return ~self.norm(tensors, torch.inf).isfinite().to(self._comm.device)

    @torch.no_grad()
    def clip(self, parameters: Sequence[Tensor], max_norm: float) -> Tensor:
        gradients = gradients_of(parameters)
        if not any(map(self.is_sharded, parameters)):
            norm = torch.nn.utils.get_total_norm(gradients)
            torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
            return norm
        counted = [local for each in gradients for local, _ in self.counted(each)]
        dtype = torch.float64 if any(each.dtype == torch.float64 for each in parameters) else torch.float32
        square = torch.nn.utils.get_total_norm(counted).to(self._comm.device, dtype).square()
        norm = self._comm.reduce(square.reshape(1), "sum", None).sqrt().reshape(())
        self.multiply(gradients, clip_factor(norm, max_norm))
        return norm
