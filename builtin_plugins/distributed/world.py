"""The process group of one runtime, and its collectives."""

from __future__ import annotations

import functools
import gc
import math
import os
import socket
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

import core
from builtin_plugins import compat
from builtin_plugins.distributed.network import LOOPBACK, interface_of, listening_on
from builtin_plugins.distributed.rendezvous import adopt_ranks, join_ranks, share_launch_variables
from builtin_plugins.distributed.watchdog import MARGIN_SECONDS, Watchdog

_OPS = {"sum": dist.ReduceOp.SUM, "min": dist.ReduceOp.MIN, "max": dist.ReduceOp.MAX, "product": dist.ReduceOp.PRODUCT}
# gloo's all-reduce takes several round trips whatever the size. A gather takes one, and each rank can add up the rest.
_FEW_RANKS, _FEW_BYTES = 8, 2**18
_LOCAL_OPS: dict[str, Any] = {"sum": torch.add, "min": torch.minimum, "max": torch.maximum, "product": torch.mul}
# What every back end carries. Other dtypes travel as their bytes.
_CARRIED = {torch.uint8, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64}
_gather_into = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor

# A closed runtime's process groups may linger in garbage. Their threads are not in a forked child, such as a loader's
# worker, which would hang or crash if it collected them.
os.register_at_fork(after_in_child=gc.freeze)


def _name_of(ranks: tuple[int, ...]) -> str:
    return f"ranks {hash(ranks)}"


def _grid(sizes: Mapping[str, int], order: Sequence[str]) -> Tensor:
    """Lay out the ranks of a mesh, with its axes in another order."""
    ranks = torch.arange(math.prod(sizes.values()), device="cpu").reshape(*sizes.values())
    return ranks.permute([list(sizes).index(name) for name in order]).contiguous()


def _lines(sizes: Mapping[str, int], names: Sequence[str]) -> list[tuple[int, ...]]:
    """List the sets of ranks that differ only along these axes."""
    grid = _grid(sizes, [*(name for name in sizes if name not in names), *names])
    return list(map(tuple, grid.reshape(-1, math.prod(sizes[name] for name in names)).tolist()))


class World:
    def __init__(self, strategy: core.Strategy, bind: Callable[[], None]) -> None:
        """Join the other ranks. `bind` sets the device, after the rendezvous, which may reveal the local rank."""
        accelerator, environment = strategy.accelerator, strategy.environment
        self._size, self._via_cpu = environment.world_size, accelerator.collectives_on_cpu
        self._timeout = timedelta(seconds=strategy.config.timeout + MARGIN_SECONDS)
        self._groups: dict[tuple[tuple[int, ...], str | None], Any] = {}  # by their ranks and back end
        self._has_subgroups = accelerator.has_subgroups
        self._begun = Counter({"all ranks": 0})  # our own collectives, by the ranks of their group
        self._meshes: list[DeviceMesh] = []
        self._of_meshes: set[Any] = set()  # the process groups along the axes
        self._has_failed = False
        self._has_host_groups = False  # whether each group has a second one, of gloo, for `all_gather_bytes`
        self._interface: str | None = None
        self.watchdog: Watchdog | None = None
        self._backend = "gloo" if self._via_cpu else str(accelerator.distributed_backend)
        self._is_gloo, self._strategy = self._backend == "gloo", weakref.proxy(strategy)
        self._adopted = dist.is_available() and dist.is_initialized()
        self._join(strategy, bind)

    def _join(self, strategy: core.Strategy, bind: Callable[[], None]) -> None:
        accelerator, environment, backend = strategy.accelerator, strategy.environment, self._backend
        rendezvous = join_ranks(strategy, backend) if self._size > 1 and not self._adopted else None
        if self._size > 1:
            share_launch_variables(strategy, rendezvous.store if rendezvous else None)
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
        self._interface = interface_of((rendezvous and rendezvous.address) or LOOPBACK)
        store = rendezvous.store if rendezvous else dist.HashStore()
        excepthook = sys.excepthook  # torch puts in a hook of its own, one more for each group
        with listening_on(self._interface):
            dist.init_process_group(
                backend, store=store, rank=environment.global_rank, world_size=self._size, timeout=self._timeout
            )
            sys.excepthook = excepthook
            self._make_host_group()
            if rendezvous:
                self.watchdog = Watchdog(
                    environment, rendezvous, strategy.config.timeout, self._count_calls, not self._is_gloo
                )
            if not self._is_gloo:  # NCCL connects at its first collective, which has to see the interface
                self.all_reduce(torch.zeros(1).to(self._device), "sum", None).item()

    def count(self, group: core.Group | None) -> None:
        """Note that a collective begins. torch keeps that count only for its own back ends."""
        self._begun[_name_of(group.ranks) if group else "all ranks"] += 1

    def _count_calls(self) -> dict[str, int]:
        return {**compat.count_collectives(), **self._begun}

    def _make_host_group(self) -> None:
        if self._size > 1 and dist.get_backend() != "gloo":
            self._has_host_groups = True
            self._group(tuple(range(self._size)), "gloo")

    def _adopt(self, strategy: core.Strategy) -> None:
        environment = strategy.environment
        if (dist.get_rank(), dist.get_world_size()) != (environment.global_rank, self._size):
            raise core.CoreError(
                f"The existing process group makes this rank {dist.get_rank()} of {dist.get_world_size()}, but the "
                f"environment {environment.name!r} says {environment.global_rank} of {self._size}. "
                "Make the group from the launcher's values, or leave making it to the Runtime."
            )
        self._via_cpu |= self._device.type != "cpu" and dist.get_backend() == "gloo"
        self._make_host_group()
        name = torch.tensor(list(socket.gethostname().encode().ljust(256, b"\0")), dtype=torch.uint8)
        rows = self.all_gather(name.to(self._device), None).cpu().tolist()
        environment.hosts = hosts = [bytes(row).rstrip(b"\0").decode() for row in rows]
        environment.locate(hosts)
        if self._size > 1 and (rendezvous := adopt_ranks(environment, hosts)):
            # The report has to come before the group gives up. A longer timeout of the group's beats our default.
            timeout, own = strategy.config.timeout, compat.timeout_of_world(self._device)
            if own is not None:
                own -= min(MARGIN_SECONDS, own / 4)
                timeout = own if timeout == core.Config().timeout else min(timeout, own)
            self.watchdog = Watchdog(environment, rendezvous, timeout, self._count_calls, returns_at_once=False)

    def share_failure(self, failure: core.RankError, is_effect: bool) -> core.RankError | None:
        """Tell the other ranks of a failure. An adopted group outlives the runtime, so its owner handles errors."""
        self._has_failed = True
        return self.watchdog.share_failure(failure, is_effect) if self.watchdog and not self._adopted else None

    def leave(self) -> None:
        watchdog, self.watchdog = self.watchdog, None
        # The ranks may go on with an adopted group, so what this one has begun so far would mislead.
        with watchdog.leaving({} if self._adopted else self._count_calls()) if watchdog else nullcontext():
            is_failing = self._has_failed or sys.exc_info()[0]
            if dist.is_initialized() and is_failing and not self._adopted and not self._is_gloo:
                compat.abort_groups()  # an orderly end would wait for ranks that are stuck in a collective
            elif dist.is_initialized():
                ours = [group for (ranks, _), group in self._groups.items() if dist.get_rank() in ranks]
                for group in ours if self._adopted else [None]:
                    dist.destroy_process_group(group)
        self._groups.clear()
        self._of_meshes.clear()
        for mesh in self._meshes:
            compat.let_go_of_groups(mesh)

    def _group(self, ranks: tuple[int, ...], backend: str | None = None) -> Any:
        if (ranks, backend) not in self._groups:
            with listening_on(self._interface):
                self._groups[ranks, backend] = dist.new_group(list(ranks), timeout=self._timeout, backend=backend)
        return self._groups[ranks, backend]

    def new_group(self, ranks: tuple[int, ...]) -> object:
        if dist.get_rank() in ranks:
            self._begun[_name_of(ranks)] += 0
        if self._has_host_groups:
            self._group(ranks, "gloo")
        return self._group(ranks, "gloo" if self._has_host_groups and self._is_served_by_host(ranks) else None)

    def _is_served_by_host(self, ranks: tuple[int, ...]) -> bool:
        return self._via_cpu or (not self._has_subgroups and len(ranks) < self._size)

    def spare_group(self, sizes: Mapping[str, int] | None = None, names: Sequence[str] = ()) -> Any:
        """Make a gloo group that no collective of the runtime uses: of all ranks, or of those along some axes."""
        for ranks in _lines(sizes, names) if sizes else [tuple(range(self._size))]:
            with listening_on(self._interface):
                group = dist.new_group(list(ranks), self._timeout, "gloo")
            if dist.get_rank() in ranks:
                own = self._groups[ranks, f"spare {names}"] = group
        return own

    def own_group(self, sizes: Mapping[str, int], names: Sequence[str]) -> core.Group:
        """Make the groups along some axes of a mesh, and return this rank's. Any back end has to serve these."""
        groups = [core.Group(ranks, self._group(ranks)) for ranks in _lines(sizes, names)]
        own = next(group for group in groups if dist.get_rank() in group.ranks)
        self._of_meshes.add(own.handle)
        return own

    def device_mesh(self, sizes: Mapping[str, int], dims: Mapping[str, Sequence[str]]) -> DeviceMesh:
        """Build a mesh from our own groups, which have the run's timeout and network interface, and end with it.

        `dims` has the axes of `sizes` that each dimension of the mesh spans.
        """
        groups = [self.own_group(sizes, names).handle for names in dims.values()]
        grid = _grid(sizes, [name for names in dims.values() for name in names])
        grid = grid.reshape([math.prod(sizes[name] for name in names) for names in dims.values()])
        self._meshes.append(DeviceMesh.from_group(groups, self._device.type, grid, mesh_dim_names=tuple(dims)))
        return self._meshes[-1]

    def _to_wire(self, tensor: Tensor, group: core.Group | None) -> Tensor:
        """Count a collective, and return its tensor on a device and in a dtype that the group's back end carries."""
        self.count(group)
        is_special = group is not None and group.handle not in self._of_meshes
        via_cpu = self._is_served_by_host(group.ranks) if group and is_special else self._via_cpu
        if not via_cpu and tensor.dtype in _CARRIED and not tensor.is_neg():
            return tensor
        tensor = (tensor.cpu() if via_cpu else tensor).resolve_conj().resolve_neg()
        return tensor if tensor.dtype in _CARRIED else tensor.as_strided(tensor.shape, (1,)).view(torch.uint8)

    def _from_wire(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return (tensor if tensor.dtype == dtype else tensor.view(dtype)).to(self._device)

    def all_gather(self, tensor: Tensor, group: core.Group | None) -> Tensor:
        sent, ranks = self._to_wire(tensor, group), len(group.ranks) if group else self._size
        received = sent.new_empty(ranks * sent.numel())
        with self._strategy.waiting():
            _gather_into(received, sent, group.handle if group else None)
        return (received if sent is tensor else self._from_wire(received, tensor.dtype)).view(ranks, -1)

    def all_gather_bytes(self, data: bytes, group: core.Group | None) -> list[bytes]:
        """Gather through gloo on the CPU, so that no rank waits for its device."""
        ranks = group.ranks if group else tuple(range(self._size))
        if len(ranks) == 1:  # a lone rank has no group on the host
            return [data]
        rows = bytearray(len(data) * len(ranks))
        sent, received = (torch.frombuffer(each, dtype=torch.uint8) for each in (bytearray(data), rows))
        with self._strategy.waiting():
            _gather_into(
                received, sent, self._groups[ranks, "gloo"] if self._has_host_groups else group and group.handle
            )
        return [bytes(rows[start : start + len(data)]) for start in range(0, len(rows), len(data))]

    def all_reduce(self, tensor: Tensor, op: str, group: core.Group | None) -> Tensor:
        ranks = len(group.ranks) if group else self._size
        if self._is_gloo and ranks <= _FEW_RANKS and tensor.nbytes * ranks <= _FEW_BYTES:
            return functools.reduce(_LOCAL_OPS[op], self.all_gather(tensor, group).unbind())
        sent = self._to_wire(tensor, group)
        with self._strategy.waiting():
            dist.all_reduce(sent, _OPS[op], group.handle if group else None)
        return sent if sent is tensor else self._from_wire(sent, tensor.dtype)

    def broadcast(self, tensor: Tensor, src: int, group: core.Group | None) -> Tensor:
        sent = self._to_wire(tensor, group)
        with self._strategy.waiting():
            dist.broadcast(sent, src, group.handle if group else None)
        return self._from_wire(sent, tensor.dtype)

    def all_to_all(self, tensor: Tensor, group: core.Group | None) -> Tensor:
        received = torch.empty_like(sent := self._to_wire(tensor, group))
        with self._strategy.waiting():
            dist.all_to_all_single(received, sent, group=group.handle if group else None)
        return self._from_wire(received, tensor.dtype)

    def all_to_all_uneven(
        self, tensor: Tensor, sent: Sequence[int], received: Sequence[int], group: core.Group | None
    ) -> Tensor:
        wire = self._to_wire(tensor, group)
        unit = tensor.element_size() // wire.element_size()
        incoming, outgoing = ([unit * count for count in counts] for counts in (received, sent))
        result = wire.new_empty(sum(incoming))
        with self._strategy.waiting():
            dist.all_to_all_single(result, wire, incoming, outgoing, group.handle if group else None)
        return self._from_wire(result, tensor.dtype)
