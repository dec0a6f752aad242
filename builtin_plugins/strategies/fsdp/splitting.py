"""Let the mesh's axes change a model, block by block, as the blocks get their weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

import core
from builtin_plugins import compat


class Splitting:
    """One model's plan."""

    def __init__(self, model: nn.Module, plan: Mapping[str, Any], axes: Sequence[core.Axis]) -> None:
        self._model, self._done = model, set[nn.Module]()
        entries = [(path, style) for path, each in plan.items() for style in (each if type(each) is tuple else [each])]
        self._plans = {axis: {path: style for path, style in entries if axis.takes(style)} for axis in _in_turn(axes)}

    def split_within(self, block: nn.Module) -> None:
        before = [(module, *each) for module in block.modules() for each in module.named_parameters(recurse=False)]
        for module in [each for each in block.modules() if each not in self._done]:
            self._done.add(module)
            for axis, plan in self._plans.items():
                axis.apply(self._model, plan, module)
        successors: dict[int, Tensor] = {}
        for module, name, old in before:
            new = successors.setdefault(id(old), getattr(module, name))
            if getattr(new, "placements", None) != getattr(getattr(module, name), "placements", None):
                raise core.CoreError(
                    f"{type(module).__name__}.{name} is tied to a weight that the plan splits in another way. Split "
                    "both along the same dimension, or neither."
                )
            if new is not getattr(module, name):
                setattr(module, name, new)
            elif new is not old:
                for hook in compat.gradient_hooks(old).values():
                    new.register_hook(hook)


def _in_turn(axes: Sequence[core.Axis]) -> list[core.Axis]:
    """Order the axes as their wrappers nest, from the inside: those that split weights, then those of activations."""
    return sorted(axes, key=lambda axis: (axis.same_data and axis.shards_weights, -axis.position))
