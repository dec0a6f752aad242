"""The contract for an axis of the mesh."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

from core._contracts.errors import warn

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.nn import Module

    from core import Group, Strategy


class Axis:
    """One way in which ranks share the work on a model. `replicate` and `shard` belong to the strategy itself.

    The class attributes say what its ranks share. `plan` chooses the modules to change, and `apply` changes each. The
    rule for gradients is that each rank computes that of its own loss, and the strategy averages those of the weights
    that it shards. A weight that the axis has split is not averaged along it, so that gradient has to be complete.

    Attributes:
        name: The offer's name, which users write in `mesh`. Filled in if left empty.
        position: Its place in the mesh. The higher, the closer its ranks lie. `shard` is outermost but for `replicate`,
            `expert` has 10, `context` 20 and `tensor` 30.
        same_data: Its ranks read the same batch, and share one random stream. Otherwise each reads its own.
        shards_weights: The weights that it does not split are sharded along it too, and their gradients averaged.
            That always holds for ranks that read different data.
        styles: The styles of a plan that are for this axis. A class stands for its instances.
        size: How many ranks lie along it. The runtime sets this and `strategy`, and at 1 calls no method.
        strategy: The strategy, whose flat collectives take `group`.
        group: The ranks along it, this one among them. The strategy sets this, `rank` and `mesh` before `setup`.
        rank: This rank's place among those.
        mesh: torch's mesh of those ranks, on which a weight that the axis splits has to be a `DTensor`.
    """

    name: str = ""
    position: int = 50
    same_data: bool = True
    shards_weights: bool = False
    styles: Collection[str | type] = ()
    size: int
    strategy: Strategy
    group: Group
    rank: int
    mesh: DeviceMesh

    def setup(self) -> None:
        """Start, once the ranks have met. Only a strategy that will call `apply` calls this."""

    def takes(self, style: object) -> bool:
        """Say whether a style of a plan is for this axis."""
        if isinstance(style, str):
            return style in self.styles
        return any(isinstance(kind, type) and isinstance(style, kind) for kind in self.styles)

    def plan(
        self, model: Module, styles: Mapping[str, Any], is_given: bool, optional: Collection[str]
    ) -> Mapping[str, Any]:
        """Check this axis's part of a model's plan, and return the part to carry out. It must not change the model.

        Args:
            model: The whole model, which may be on the meta device.
            styles: One of `self.styles` by the full path of each module that the plan has matched.
            is_given: The plan is the user's. Otherwise it comes from the model's library, and may be empty.
            optional: The paths that the library would rather have left out than refused.

        Raises:
            CoreError: The model cannot be split this way. Name a mesh that would do.
        """
        return styles

    def apply(self, model: Module, plan: Mapping[str, Any], module: Module) -> None:
        """Change one module of `model` in place, once it is on the device with rank 0's weights.

        It is called once for every module, and before the block around that is sharded. `plan` is what `plan` returned.
        """

    def warn(self, message: str) -> None:
        """Tell the user, on rank 0 only, of something that costs time or memory."""
        if self.strategy.environment.global_rank == 0:
            warn(message)

    @staticmethod
    def wrap_forward(module: Module, wrapper: Callable[..., Any]) -> None:
        """Have `wrapper(forward, *args, **kwargs)` run in place of a module's forward, except inside `rt.unsharded`."""
        forward = module.forward
        # It takes a plain function: with a `partial`, `torch.compile` would compile each of the equal blocks anew.
        vars(module)["forward"] = functools.update_wrapper(
            lambda *args, **kwargs: wrapper(forward, *args, **kwargs), forward, assigned=("__doc__",), updated=()
        )
