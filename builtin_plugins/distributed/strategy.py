"""A strategy whose ranks are processes, started by torchelastic and joined by torch.distributed."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

import core
from builtin_plugins.cores import limit_threads
from builtin_plugins.distributed.errors import is_lost_peer
from builtin_plugins.launcher import LAUNCH_OPTIONS

if TYPE_CHECKING:
    from torch import Tensor

    from builtin_plugins.distributed.world import World


class ProcessGroupStrategy(core.Strategy):
    """Works with any accelerator that has a `distributed_backend`, or `collectives_on_cpu`."""

    launch_options = LAUNCH_OPTIONS
    _world: World
    _world_class: type[World] | None = None

    @classmethod
    def offer(
        cls,
        priority: int,
        reason: str,
        config: core.Config,
        accelerator: core.Accelerator,
        environment: core.Environment,
    ) -> core.Offer | core.Decline:
        """Return this class's answer to `make_strategy`: an offer, unless the accelerator has no back end."""
        if not accelerator.distributed_backend and not accelerator.collectives_on_cpu:
            return core.Decline(cls.name, f"accelerator {accelerator.name} names no torch.distributed back end")
        return core.Offer(cls.name, priority, lambda: cls(config, accelerator, environment), reason)

    def launch(self, job: core.Job) -> None:
        from builtin_plugins.launcher.agent import launch

        launch(job, self)

    def setup(self) -> None:
        from builtin_plugins.distributed.world import World

        self.device_indices()  # refuse what cannot be had before waiting for anybody
        with contextlib.ExitStack() as undo:

            def bind() -> None:
                core.Strategy.setup(self)
                undo.callback(core.Strategy.teardown, self)

            self._world = (self._world_class or World)(self, bind)
            undo.callback(self._world.leave)
            if self.config.mesh and not self.accelerator.collectives_on_cpu:
                self.mesh = self._world.device_mesh(self.config.mesh, {name: [name] for name in self.config.mesh})
            undo.pop_all()
        self._free_threads = limit_threads(self.environment)  # else each rank would use all the cores

    def count_collective(self) -> None:
        """Call this on every rank before a collective that goes straight to torch, so that a hang in it is reported."""
        self._world.count(None)

    def explain(self, error: Exception) -> core.CoreError | None:
        return core.LostPeerError(str(error)) if is_lost_peer(error) else super().explain(error)

    def share_failure(self, failure: core.RankError, is_effect: bool) -> core.RankError | None:
        return self._world.share_failure(failure, is_effect)

    def teardown(self) -> None:
        self.mesh = None
        self._world.leave()
        self._free_threads()
        super().teardown()

    def new_group(self, ranks: tuple[int, ...]) -> object:
        return self._world.new_group(ranks)

    def all_gather(self, tensor: Tensor, group: core.Group | None) -> Tensor:
        return self._world.all_gather(tensor, group)

    def all_reduce(self, tensor: Tensor, op: str, group: core.Group | None) -> Tensor:
        return self._world.all_reduce(tensor, op, group)

    def broadcast(self, tensor: Tensor, src: int, group: core.Group | None) -> Tensor:
        return self._world.broadcast(tensor, src, group)

    def all_to_all(self, tensor: Tensor, group: core.Group | None) -> Tensor:
        return self._world.all_to_all(tensor, group)

    def all_to_all_uneven(
        self, tensor: Tensor, sent: Sequence[int], received: Sequence[int], group: core.Group | None
    ) -> Tensor:
        return self._world.all_to_all_uneven(tensor, sent, received, group)

    def all_gather_bytes(self, data: bytes, group: core.Group | None) -> list[bytes]:
        return self._world.all_gather_bytes(data, group)
