"""The meshes on which `fsdp` shards. Each weight has its own, which follows from the axis that has split it."""

from __future__ import annotations

from collections.abc import Sequence

import torch.distributed as dist
from torch.distributed.tensor import DeviceMesh

import core
from builtin_plugins.distributed.world import World


class Meshes:
    """Gives each axis its ranks. Every rank has to make this at the same time.

    Attributes:
        axes: The plugins' axes that are in use.
        dense: The ranks over which a weight is sharded and averaged, or `None` if that is only this one.
        of_axes: The same for the weights that an axis has split, if others are sharded along that axis.
    """

    def __init__(self, strategy: core.Strategy, world: World) -> None:
        self.axes = [axis for axis in strategy.mesh_axes if axis.size > 1]
        self._strategy, self._world = strategy, world
        self.of_axes: dict[core.Axis, DeviceMesh | None] = {}
        if strategy.mesh is None or strategy.config.mesh is None:
            self.dense: DeviceMesh | None = DeviceMesh.from_group(dist.group.WORLD, strategy.device.type)  # type: ignore[arg-type]
            return
        self._sizes = strategy.config.mesh
        folded = [axis for axis in self.axes if axis.shards_weights or not axis.same_data]
        root = self._folding(folded) if folded else strategy.mesh
        self.dense = self._data_mesh(root, is_needed=not self.axes)
        for axis in self.axes:
            own = self._folding([each for each in folded if each is not axis]) if axis in folded else root
            axis.mesh, axis.rank = own[axis.name], own.get_local_rank(axis.name)
            axis.group = world.own_group(self._sizes, [axis.name])
            if axis in folded:
                self.of_axes[axis] = self._data_mesh(own, is_needed=False)

    def _folding(self, axes: Sequence[core.Axis]) -> DeviceMesh:
        """Make a mesh whose axis `shard` spans these axes too."""
        folded = ["shard", *(axis.name for axis in axes)]
        dims = {name: folded if name == "shard" else [name] for name in self._sizes if name not in folded[1:]}
        return self._world.device_mesh(self._sizes, dims)

    def _data_mesh(self, root: DeviceMesh, is_needed: bool) -> DeviceMesh | None:
        if self._sizes["replicate"] > 1:
            return root["replicate", "shard"]
        return root["shard"] if root["shard"].size() > 1 or is_needed or self._strategy.config.offload else None

    def same_data(self) -> list[str]:
        """Name the axes whose ranks read the same data."""
        return [axis.name for axis in self.axes if axis.same_data]
