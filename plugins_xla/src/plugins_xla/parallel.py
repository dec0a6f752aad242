"""The `xla_parallel` strategy: one replica for each device, started by torch_xla's own launcher."""

from __future__ import annotations

import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextvars import ContextVar
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import core
from plugins_xla import host
from plugins_xla.strategies import FEWER_CHIPS, XlaStrategy
from plugins_xla.turns import take_turns
from plugins_xla.watchdog import Watchdog

if TYPE_CHECKING:
    from torch import Tensor

_OPS = {"sum": "sum", "min": "min", "max": "max", "product": "mul"}
_folder: ContextVar[str | None] = ContextVar("folder", default=None)  # where our launcher looks for the cause


def _replica(rank: int, job: core.Job, folder: str) -> None:
    # torch_xla has spawned this process. Under that method a loader's workers would run the script again.
    multiprocessing.set_start_method(None, force=True)
    _folder.set(folder)
    if code := job.run(rank):
        _end(folder, rank, code, "")


def _end(folder: str | None, rank: int, code: int, report: str) -> NoReturn:
    """End the process, and so all replicas. torch_xla would wait for the others, which wait for this one."""
    if folder:
        Path(folder, f"{rank} {code}").write_text(report)
    elif report:
        print(f"core: {report}", file=sys.stderr)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


def _wait_for(launched: Future[None]) -> int | None:
    """Wait, and return a failed process's exit code. torch_xla's pool may not notice one, and heeds no Ctrl-C."""
    processes: set[BaseProcess] = set()
    try:
        while not wait([launched], 0.1).done and not any(each.exitcode for each in processes):
            processes.update(multiprocessing.active_children())
        codes = [each.exitcode for each in processes if each.exitcode]
        if not codes and not isinstance(launched.exception(), BrokenProcessPool):
            return launched.result()
        return min(codes, default=1)
    finally:
        while not launched.done():
            for process in multiprocessing.active_children():
                process.kill()
            wait([launched], 0.1)


class XlaParallel(XlaStrategy):
    """Every collective is an all-reduce with a pinned layout, which is safe where the replicas' graphs differ.

    Each ends its graph. Reading a lazy tensor runs all that it depends on and leaves that pending, so a collective that
    was left pending would run twice on the replicas that read, and pair up with the next one of the others.
    """

    name = "xla_parallel"
    instead_of_threads = "xla_spmd"
    _watchdog: Watchdog | None = None

    def launch(self, job: core.Job) -> None:
        if self.accelerator.runtime == "CPU":  # each replica needs a thread of the pool while it waits for the others
            os.environ.setdefault("XLA_THREAD_POOL_SIZE", str(max(self.config.device_count or 1, os.cpu_count() or 1)))
        xla = self.accelerator.load(self.config.devices)
        self.require_all_devices()
        if self.accelerator.runtime == "TPU" and host.visible_chips() and not host.is_one_process():
            raise core.CoreError(f"Each replica would take all of TPU_VISIBLE_CHIPS. Unset it, or {FEWER_CHIPS}.")
        with tempfile.TemporaryDirectory(prefix="core-xla-") as folder, ThreadPoolExecutor(1) as thread:
            if (code := _wait_for(thread.submit(xla.launch, _replica, args=(job, folder)))) is None:
                return
            for path in sorted(Path(folder).iterdir(), key=os.path.getmtime):
                (rank, code), report = map(int, path.name.split()), path.read_text()
                raise core.RankError(report, rank) if report else job.explain(rank, code)
            if job.is_stopping():
                raise job.explain(0, code)
            raise core.CoreError("A process of XLA's replicas was killed or crashed. See its output above.")

    def setup(self) -> None:
        if not self.environment.creates_processes_externally:
            super().setup()  # one device, or the message that several need a launcher
            return
        xla = self.accelerator.load(self.config.devices)
        self.device = xla.device()  # the launcher has bound this thread
        self.ranks_share_process = xla.runtime.addressable_device_count() > 1
        self.accelerator.setup(self.device, self.environment)
        if self.accelerator.runtime != "CPU":
            rank = self.environment.global_rank
            self._watchdog = Watchdog(rank, self.config.timeout, partial(_end, _folder.get(), rank, 1))

    def teardown(self) -> None:
        if self._watchdog:
            self._watchdog.close()
        super().teardown()

    def new_group(self, ranks: tuple[int, ...]) -> object:
        """Put the other replicas into groups too, as XLA requires. On a TPU all groups need one size."""
        others = [rank for rank in range(self.environment.world_size) if rank not in ranks]
        size = 1 if self.accelerator.runtime == "CPU" else len(ranks)
        if len(others) % size:
            raise core.CoreError(
                f"On a TPU the size of a group has to divide the {self.environment.world_size} replicas, and {size} "
                "does not. Choose another size, or exchange among all ranks and ignore the others' parts."
            )
        return [list(ranks), *(others[start : start + size] for start in range(0, len(others), size))]

    def all_reduce(self, tensor: Tensor, op: str, group: core.Group | None) -> Tensor:
        import torch_xla
        from torch_xla.core import xla_model

        if op != "sum" and not tensor.is_floating_point():  # a TPU emulates 64-bit integers, and can only add them
            rows = self.all_gather(tensor, group)
            return rows.prod(0) if op == "product" else rows.amin(0) if op == "min" else rows.amax(0)

        def reduce(flat: Tensor) -> Tensor:
            result: Tensor = xla_model.all_reduce(_OPS[op], flat, groups=group.handle if group else None)
            return result

        if self.accelerator.runtime == "CPU":
            members = group.ranks if group else tuple(range(self.environment.world_size))
            wide = tensor.float() if tensor.element_size() == 2 else tensor  # it cannot reduce the half precisions
            return take_turns(reduce, wide, members, self.environment.global_rank, self.config.timeout).to(tensor.dtype)
        if self._watchdog:
            self._watchdog.expect()
        result = reduce(tensor)
        torch_xla.sync()
        return result

    def _add(self, tensor: Tensor, group: core.Group | None) -> Tensor:
        """Sum a tensor that is zero on all replicas but one, in its own dtype."""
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
