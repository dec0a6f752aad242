"""A process group in which every other member is taken to hand in what this one does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class _Done(dist.Work):
    def __init__(self, result: Any) -> None:
        super().__init__()
        self._future: Any = torch.futures.Future()
        self._future.set_result(result)

    def get_future(self) -> Any:
        return self._future

    def wait(self, timeout: Any = None) -> bool:
        return True


class DryGroup(dist.ProcessGroup):
    """Counts what a ring would send of floating-point tensors. The ranks' few integers of agreement are left out."""

    note: Callable[[float], None]

    def __init__(self, rank: int, size: int) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._count, self._name = size, ""

    def getBackendName(self) -> str:
        return "dry"

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:
        return self._name

    def _sends(self, whole: Tensor, times: int = 1) -> None:
        if whole.is_floating_point():
            self.note(times * whole.nbytes * (self._count - 1) / self._count)

    def allreduce(self, tensors: Sequence[Tensor], options: Any = None) -> _Done:  # type: ignore[override]
        for tensor in tensors:
            self._sends(tensor, 2)
            if options is None or options.reduceOp == dist.ReduceOp.SUM:
                tensor.detach().mul_(self._count)
        return _Done(tensors)

    def broadcast(self, tensors: Sequence[Tensor], options: Any = None) -> _Done:  # type: ignore[override]
        for tensor in tensors:
            self._sends(tensor)
        return _Done(tensors)

    def all_gather_single(self, output: Tensor, tensor: Tensor, options: Any = None) -> _Done:
        self._sends(output)
        output.detach().view(self._count, -1)[1:].copy_(own := tensor.detach().reshape(-1))
        if output.data_ptr() != tensor.data_ptr():  # `fully_shard` gathers in place
            output.detach().view(self._count, -1)[0].copy_(own)
        return _Done([output])

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, options: Any = None) -> _Done:
        self._sends(tensor)
        output.detach().view(-1).copy_(tensor.detach().view(self._count, -1)[0])
        return _Done([output])

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, received: Sequence[int], sent: Sequence[int], options: Any = None
    ) -> _Done:
        """Receive from each member what this one sends to itself, if that fits."""
        self._sends(tensor)
        own = tensor.detach()[: sent[0] if sent else len(tensor) // self._count]
        if output.numel() == own.numel() * self._count:
            output.detach().view(self._count, *own.shape).copy_(own)
        else:
            output.detach().fill_(output.is_floating_point())
        return _Done([output])

    def allgather(self, outputs: Any, tensors: Sequence[Tensor], options: Any = None) -> _Done:  # type: ignore[override]
        for rows, tensor in zip(outputs, tensors, strict=True):
            self._sends(tensor, self._count)
            for row in rows:
                row.detach().copy_(tensor)
        return _Done(outputs)

    def all_gather_single_coalesced(self, outputs: Any, tensors: Any, options: Any = None) -> _Done:
        return _Done(list(map(self.all_gather_single, outputs, tensors)) and outputs)

    def reduce_scatter_single_coalesced(self, outputs: Any, tensors: Any, options: Any = None) -> _Done:
        return _Done(list(map(self.reduce_scatter_single, outputs, tensors)) and outputs)

    def barrier(self, options: Any = None) -> _Done:
        return _Done([])
