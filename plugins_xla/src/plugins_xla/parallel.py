"""The `xla_parallel` strategy: one replica for each device, started by torch_xla's own launcher."""

from __future__ import annotations

import os
import sys
import tempfile
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import TYPE_CHECKING

import core
from plugins_xla.strategies import XlaStrategy
from plugins_xla.turns import take_turns

if TYPE_CHECKING:
    from torch import Tensor

_OPS = {"sum": "sum", "min": "min", "max": "max", "product": "mul"}


def _replica(rank: int, job: core.Job, folder: str) -> None:
    if code := job.run(rank):
        # torch_xla would wait for the other replicas, which wait for this one. Ending the process ends them all.
        Path(folder, f"{rank} {code}").touch()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)


class XlaParallel(XlaStrategy):
    """Every collective is an all-reduce with a pinned layout, which is safe where the replicas' graphs differ."""

    name = "xla_parallel"
    instead_of_threads = "xla_spmd"

    def launch(self, job: core.Job) -> None:
        if self.accelerator.runtime == "CPU":  # each replica needs a thread of the pool while it waits for the others
            os.environ.setdefault("XLA_THREAD_POOL_SIZE", str(max(self.config.device_count or 1, os.cpu_count() or 1)))
        xla = self.accelerator.load(self.config.devices)
        self.require_all_devices()
        with tempfile.TemporaryDirectory(prefix="core-xla-") as folder:
            try:
                xla.launch(_replica, args=(job, folder))
            except BrokenProcessPool:
                for rank, code in (map(int, name.split()) for name in os.listdir(folder)):
                    raise job.explain(rank, code) from None
                raise core.CoreError(
                    "A process of XLA's replicas was killed or crashed. See its output above."
                ) from None

    def setup(self) -> None:
        if not self.environment.creates_processes_externally:
            super().setup()  # one device, or the message that several need a launcher
            return
        xla = self.accelerator.load(self.config.devices)
        self.device = xla.device()  # the launcher has bound this thread
        self.ranks_share_process = xla.runtime.addressable_device_count() > 1
        self.accelerator.setup(self.device, self.environment)

    def all_reduce(self, tensor: Tensor, op: str, group: core.Group | None) -> Tensor:
        from torch_xla.core import xla_model

        everyone = range(self.environment.world_size)
        # XLA wants every replica in some group.
        groups = [list(group.ranks), *([rank] for rank in everyone if rank not in group.ranks)] if group else None

        def reduce(flat: Tensor) -> Tensor:
            result: Tensor = xla_model.all_reduce(_OPS[op], flat, groups=groups)
            return result

        if self.accelerator.runtime == "CPU":
            members = group.ranks if group else tuple(everyone)
            wide = tensor.float() if tensor.element_size() == 2 else tensor  # it cannot reduce the half precisions
            return take_turns(reduce, wide, members, self.environment.global_rank, self.config.timeout).to(tensor.dtype)
        return reduce(tensor)

    def _add(self, tensor: Tensor, group: core.Group | None) -> Tensor:
        """The sum of a tensor that is zero on all replicas but one, in its own dtype."""
        import torch

        if tensor.is_complex():
            return torch.complex(*self._add(torch.cat([tensor.real, tensor.imag]), group).chunk(2))
        narrow = not tensor.is_floating_point() and tensor.element_size() < 4
        return self.all_reduce(tensor.to(torch.int32) if narrow else tensor, "sum", group).to(tensor.dtype)

    def all_gather(self, tensor: Tensor, group: core.Group | None) -> Tensor:
        import torch

        members = group.ranks if group else range(self.environment.world_size)
        rows = [tensor if rank == self.environment.global_rank else torch.zeros_like(tensor) for rank in members]
        return self._add(torch.cat(rows), group).reshape(len(members), -1)

    def broadcast(self, tensor: Tensor, src: int, group: core.Group | None) -> Tensor:
        return self._add(tensor, group)
