"""The `expert` axis, whose ranks read different data and hold different experts, to which the tokens travel."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import core

if TYPE_CHECKING:
    from torch.nn import Module


class ExpertAxis(core.Axis):
    name = "expert"
    position = 10
    same_data = False
    shards_weights = True
    styles = ("experts",)

    def __init__(self) -> None:
        self._trusted: WeakSet[Module] = WeakSet()  # a library has named them

    def plan(
        self, model: Module, styles: Mapping[str, Any], is_given: bool, optional: Collection[str]
    ) -> Mapping[str, Any]:
        name = type(model).__name__
        if any(hasattr(each, "device_mesh") for each in model.parameters()):
            raise core.CoreError(
                f"{name} has been sharded or parallelized before prepare, and the expert axis cannot split such a "
                f"model. Give prepare the plain model and a plan. {self.other_mesh()}"
            )
        for path in styles:
            self._check(model, path)
        if not is_given:
            self._trusted.update(map(model.get_submodule, styles))
        if not styles and any("expert" in path for path, _ in model.named_parameters()):
            self.warn(
                f"{name} has no plan for the mesh's expert axis, so its experts are sharded and gathered as other "
                "weights are. Give prepare a plan={'path': 'experts'} for each module whose weights count experts in "
                "their first dimension."
            )
        return styles

    def _check(self, model: Module, path: str) -> None:
        from torch import nn

        experts = model.get_submodule(path)
        weights, subject = dict(experts.named_parameters()), f"The experts {path} ({type(experts).__name__})"
        counts = {each.shape[:1] for each in weights.values()}
        if hasattr(experts, "base_layer") or any(hasattr(each, "parametrizations") for each in experts.modules()):
            raise core.CoreError(
                f"{subject} have an adapter or a parametrization, which needs all of their weights. Keep adapters to "
                f"the other layers, such as those of attention. {self.other_mesh()}"
            )
        if len(counts) != 1 or () in counts or isinstance(experts, nn.ModuleList | nn.ModuleDict | nn.Linear):
            shapes = ", ".join(f"{name} {tuple(each.shape)}" for name, each in list(weights.items())[:4])
            raise core.CoreError(
                f"{subject} need weights that all count experts in their first dimension, and have {shapes or 'none'}. "
                f"Stack each kind of weight into one parameter, and keep the router outside. {self.other_mesh()}"
            )
        [(count,)] = counts
        if buffers := [name for name, each in experts.named_buffers() if each.shape[:1] == (count,)]:
            raise core.CoreError(
                f"{subject} have a buffer {buffers[0]} for each expert, which the expert axis cannot split. Keep it in "
                f"the router, or make it a frozen parameter. {self.other_mesh()}"
            )
        if count % self.size:
            fitting = [size for size in range(2, count + 1) if count % size == 0]
            best = max((size for size in fitting if self.size % size == 0), default=1)
            raise core.CoreError(
                f"The mesh's expert={self.size} does not divide the {count} experts of {path}. These sizes do: "
                f"{', '.join(map(str, [1, *fitting]))}. {self.other_mesh(best)}"
            )

    def other_mesh(self, size: int = 1) -> str:
        """Name the mesh for the same devices in which this axis has another size."""
        sizes = dict(self.strategy.config.mesh or {})
        sizes |= {"shard": sizes["shard"] * self.size // size, self.name: size}
        return f"The mesh {','.join(f'{name}={each}' for name, each in sizes.items() if each > 1)} would do."

    def apply(self, model: Module, plan: Mapping[str, Any], module: Module) -> None:
        from builtin_plugins.axes.expert.routing import Experts

        for path in (path for path in plan if model.get_submodule(path) is module):
            self.wrap_forward(module, Experts(self, module, path, module in self._trusted).run)


@core.hookimpl
def create_axis() -> core.Offer:
    return core.Offer("expert", 0, ExpertAxis, "its ranks read different data, and hold different experts")
