"""The process group of one runtime, and its collectives."""

from __future__ import annotations

import functools
import socket
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

import core
from builtin_plugins import compat
from builtin_plugins.distributed.lines import MOST_BYTES, MOST_RANKS, Lines
from builtin_plugins.distributed.network import LOOPBACK, interface_of, listening_on
from builtin_plugins.distributed.rendezvous import adopt_ranks, join_ranks
from builtin_plugins.distributed.watchdog import MARGIN_SECONDS, Watchdog

_OPS = {"sum": dist.ReduceOp.SUM, "min": dist.ReduceOp.MIN, "max": dist.ReduceOp.MAX, "product": dist.ReduceOp.PRODUCT}
# gloo's all-reduce takes several round trips whatever the size. A gather takes one, and each rank can add up the rest.
_FEW_RANKS, _FEW_BYTES = 8, 2**18
_LOCAL_OPS: dict[str, Any] = {"sum": torch.add, "min": torch.minimum, "max": torch.maximum, "product": torch.mul}
# What every back end carries. Other dtypes travel as their bytes.
_CARRIED = {torch.uint8, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64}
_gather_into = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


class World:
    def __init__(self, strategy: core.Strategy, bind: Callable[[], None]) -> None:
        """`bind` sets the strategy's device. It comes after the rendezvous, which may reveal the local rank."""
        accelerator, environment = strategy.accelerator, strategy.environment
        self._size, self._staged = environment.world_size, accelerator.collectives_on_cpu
        self._timeout = timedelta(seconds=strategy.config.timeout + MARGIN_SECONDS)
        self._groups: dict[tuple[tuple[int, ...], str | None], Any] = {}  # by their ranks and back end
        self._mesh: DeviceMesh | None = None
        self._has_failed = False
        self._is_for_devices = False  # so each group has a second one, of gloo, for what the hosts exchange
        self._lines: Lines | None = None
        self._interface: str | None = None
        self._gather_all: Callable[[Tensor, Tensor], Any] | None = None
        self.watchdog: Watchdog | None = None
        backend = "gloo" if self._staged else str(accelerator.distributed_backend)
        self._is_gloo = backend == "gloo"
        self._adopted = dist.is_available() and dist.is_initialized()
        rendezvous = join_ranks(strategy, backend) if self._size > 1 and not self._adopted else None
        bind()
        self._device = strategy.device
        if self._adopted:
            self._adopt(strategy)
            return
        if not dist.is_available() or not all(
            dist.is_backend_available(each.split(":")[-1]) for each in backend.split(",")
        ):
            raise core.CoreError(
                f"Accelerator {accelerator.name!r} needs the torch.distributed back end {backend!r}, which this torch "
                f"({torch.__version__}) lacks. Install a build that has it, or the vendor's package that adds it."
            )
        self._interface = interface_of(rendezvous.address if rendezvous else LOOPBACK)
        store = rendezvous.store if rendezvous else dist.HashStore()
        excepthook = sys.excepthook  # torch puts in a hook of its own, one more for each group
        with listening_on(self._interface):
            dist.init_process_group(
                backend, store=store, rank=environment.global_rank, world_size=self._size, timeout=self._timeout
            )
            sys.excepthook = excepthook
            if self._is_gloo:  # past torch's checks of the arguments, which take a tenth as long as a small gather
                self._gather_all = getattr(dist.group.WORLD, "all_gather_single", None)
            self._join_hosts()
            if rendezvous:
                if rendezvous.address == LOOPBACK and self._size <= MOST_RANKS:
                    self._lines = Lines(rendezvous.store, dist.get_rank(), self._size, self._timeout.total_seconds())
                timeout = strategy.config.timeout
                self.watchdog = Watchdog(environment, rendezvous, timeout, self._count_calls, not self._is_gloo)
            if not self._is_gloo:  # it makes its connections now
                self.all_reduce(torch.zeros(1).to(self._device), "sum", None).item()

    def _count_calls(self) -> dict[str, int]:
        try:
            return compat.count_collectives() | {"lines": 0, **(self._lines.calls if self._lines else {})}
        except (RuntimeError, AttributeError):  # a back end that keeps no count never looks idle
            return {"now": time.monotonic_ns()}

    def _join_hosts(self) -> None:
        if self._size > 1 and dist.get_backend() != "gloo":
            self._is_for_devices = True
            self._group(tuple(range(self._size)), "gloo")

    def _adopt(self, strategy: core.Strategy) -> None:
        environment = strategy.environment
        if (dist.get_rank(), dist.get_world_size()) != (environment.global_rank, self._size):
            raise core.CoreError(
                f"The existing process group makes this rank {dist.get_rank()} of {dist.get_world_size()}, but the "
                f"environment {environment.name!r} says {environment.global_rank} of {self._size}. "
                "Make the group from the launcher's values, or leave making it to the Runtime."
            )
        self._staged |= self._device.type != "cpu" and dist.get_backend() == "gloo"
        self._join_hosts()
        name = torch.tensor(list(socket.gethostname().encode().ljust(256, b"\0")), dtype=torch.uint8)
        rows = self.all_gather(name.to(self._device), None).tolist()
        environment.locate(hosts := [bytes(row).rstrip(b"\0").decode() for row in rows])
        if self._size > 1 and (rendezvous := adopt_ranks(environment, hosts)):
            # The report has to come before the group gives up. A longer timeout of the group's beats our default.
            timeout, own = strategy.config.timeout, compat.timeout_of_world(self._device)
            if own is not None:
                own -= min(MARGIN_SECONDS, own / 4)
                timeout = own if timeout == core.Config().timeout else min(timeout, own)
            self.watchdog = Watchdog(environment, rendezvous, timeout, self._count_calls, returns_at_once=False)

    def share_failure(self, failure: core.RankError, is_effect: bool) -> core.RankError | None:
        """A group that we have adopted outlives the runtime, so its errors are its owner's."""
        self._has_failed = True
        return self.watchdog.share_failure(failure, is_effect) if self.watchdog and not self._adopted else None

    def leave(self) -> None:
        self._gather_all = None
        watchdog, self.watchdog = self.watchdog, None
        # The ranks may go on with an adopted group, so what this one has begun so far would mislead.
        with watchdog.leaving({} if self._adopted else self._count_calls()) if watchdog else nullcontext():
            if self._lines:
                self._lines.close()
            is_failing = self._has_failed or sys.exc_info()[0]
            if dist.is_initialized() and is_failing and not self._adopted and not self._is_gloo:
                compat.abort_groups()  # an orderly end would wait for ranks that are stuck in a collective
            elif dist.is_initialized():
                ours = [group for (ranks, _), group in self._groups.items() if dist.get_rank() in ranks]
                for group in ours if self._adopted else [None]:
                    dist.destroy_process_group(group)
        self._groups.clear()
        compat.let_go_of_groups(self._mesh)

    def _group(self, ranks: tuple[int, ...], backend: str | None = None) -> Any:
        if (ranks, backend) not in self._groups:
            with listening_on(self._interface):
                self._groups[ranks, backend] = dist.new_group(list(ranks), timeout=self._timeout, backend=backend)
        return self._groups[ranks, backend]

    def new_group(self, ranks: tuple[int, ...]) -> object:
        if self._is_for_devices:
            self._group(ranks, "gloo")
        return self._group(ranks)

    def device_mesh(self, sizes: Mapping[str, int]) -> DeviceMesh:
        """Its groups are ours, so they have the run's timeout and network interface, and end with it."""
        grid, ours = torch.arange(self._size, device="cpu").reshape(*sizes.values()), []
        for axis, size in enumerate(sizes.values()):
            for ranks in map(tuple, grid.movedim(axis, -1).reshape(-1, size).tolist()):
                group = self._group(ranks)
                ours += [group] * (dist.get_rank() in ranks)
        self._mesh = DeviceMesh.from_group(ours, self._device.type, grid, mesh_dim_names=tuple(sizes))
        return self._mesh

    def _out(self, tensor: Tensor) -> Tensor:
        if not self._staged and tensor.dtype in _CARRIED and not tensor.is_neg():
            return tensor
        tensor = (tensor.cpu() if self._staged else tensor).resolve_conj().resolve_neg()
        return tensor if tensor.dtype in _CARRIED else tensor.as_strided(tensor.shape, (1,)).view(torch.uint8)

    def _back(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return (tensor if tensor.dtype == dtype else tensor.view(dtype)).to(self._device)

    def all_gather(self, tensor: Tensor, group: core.Group | None) -> Tensor:
        sent, ranks = self._out(tensor), len(group.ranks) if group else self._size
        received = sent.new_empty(ranks * sent.numel())
        if self._gather_all and not group:
            self._gather_all(received, sent).wait()
        else:
            _gather_into(received, sent, group.handle if group else None)
        return (received if sent is tensor else self._back(received, tensor.dtype)).view(ranks, -1)

    def all_gather_bytes(self, data: bytes, group: core.Group | None) -> list[bytes]:
        if self._lines and len(data) <= MOST_BYTES:
            return self._lines.all_gather(data, group.ranks if group else None)
        ranks = group.ranks if group else tuple(range(self._size))
        rows = bytearray(len(data) * len(ranks))
        sent, received = (torch.frombuffer(each, dtype=torch.uint8) for each in (bytearray(data), rows))
        if self._gather_all and not group:
            self._gather_all(received, sent).wait()
        else:
            _gather_into(
                received, sent, self._groups[ranks, "gloo"] if self._is_for_devices else group and group.handle
            )
        return [bytes(rows[start : start + len(data)]) for start in range(0, len(rows), len(data))]

    def all_reduce(self, tensor: Tensor, op: str, group: core.Group | None) -> Tensor:
        ranks = len(group.ranks) if group else self._size
        if self._is_gloo and ranks <= _FEW_RANKS and tensor.nbytes * ranks <= _FEW_BYTES:
            return functools.reduce(_LOCAL_OPS[op], self.all_gather(tensor, group).unbind())
        dist.all_reduce(sent := self._out(tensor), _OPS[op], group.handle if group else None)
        return sent if sent is tensor else self._back(sent, tensor.dtype)

    def broadcast(self, tensor: Tensor, src: int, group: core.Group | None) -> Tensor:
        dist.broadcast(sent := self._out(tensor), src, group.handle if group else None)
        return self._back(sent, tensor.dtype)

    def all_to_all(self, tensor: Tensor, group: core.Group | None) -> Tensor:
        received = torch.empty_like(sent := self._out(tensor))
        dist.all_to_all_single(received, sent, group=group.handle if group else None)
        return self._back(received, tensor.dtype)
