"""`ddp` and `fsdp` as they are, over process groups whose other members are pretended."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch.distributed as dist

import core
from builtin_plugins.distributed import ProcessGroupStrategy
from builtin_plugins.distributed.world import World
from builtin_plugins.dry import NAME
from builtin_plugins.dry.groups import DryGroup
from builtin_plugins.strategies.ddp import Ddp
from builtin_plugins.strategies.fsdp.strategy import Fsdp


class DryWorld(World):
    def _join(self, strategy: core.Strategy, bind: Callable[[], None]) -> None:
        bind()
        self._device = strategy.device
        self.sent: Counter[tuple[int, ...]] = Counter()
        dist.Backend.register_backend(NAME, lambda store, rank, size, timeout: DryGroup(rank, size), devices=["cpu"])
        dist.init_process_group(NAME, store=dist.HashStore(), rank=0, world_size=self._size)
        self._counted(dist.group.WORLD, tuple(range(self._size)))

    def _counted(self, group: Any, ranks: tuple[int, ...]) -> Any:
        group.note = lambda size: self.sent.update({ranks: size})
        return group

    def _group(self, ranks: tuple[int, ...], backend: str | None = None) -> Any:
        if 0 in ranks and (ranks, None) not in self._groups:
            self._groups[ranks, None] = self._counted(dist.new_group(list(ranks)), ranks)
        return self._groups.get((ranks, None))

    def spare_group(self, sizes: Mapping[str, int] | None = None, names: Sequence[str] = ()) -> Any:
        return dist.group.WORLD


class _Dry(ProcessGroupStrategy):
    _world_class = DryWorld
    _world: DryWorld

    @property
    def sent(self) -> Mapping[tuple[int, ...], float]:
        """The bytes that this rank has sent so far, by the ranks of each group. `core plan` reads it."""
        return self._world.sent


class DryDdp(_Dry, Ddp):
    pass


class DryFsdp(_Dry, Fsdp):
    pass
