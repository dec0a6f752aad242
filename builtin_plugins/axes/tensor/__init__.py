"""The `tensor` axis, whose ranks read the same data and split the work of a layer."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import core
from builtin_plugins.splits import SplittingAxis

if TYPE_CHECKING:
    from torch.nn import Module


class TensorAxis(SplittingAxis):
    name = "tensor"
    position = 30
    styles = ("column", "row", object)

    def setup(self) -> None:
        from builtin_plugins.axes.tensor.layers import Layers

        self._layers = Layers(self)

    def plan(
        self, model: Module, styles: Mapping[str, Any], is_given: bool, optional: Collection[str]
    ) -> Mapping[str, Any]:
        from builtin_plugins.axes.tensor.plans import checked_plan

        return checked_plan(self, model, styles, is_given, optional)

    def apply(self, model: Module, plan: Mapping[str, Any], module: Module) -> None:
        self.note_paths(model)
        self._layers.apply(model, plan, module)


@core.hookimpl
def create_axis() -> core.Offer:
    return core.Offer("tensor", 0, TensorAxis, "its ranks read the same data, and split the work of a layer")
