"""The `context` axis, whose ranks read the same data and split its activations along the sequence."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import core
from builtin_plugins.splits import SplittingAxis

if TYPE_CHECKING:
    from torch.nn import Module


class ContextAxis(SplittingAxis):
    name = "context"
    position = 20
    shards_weights = True
    styles = ("sequence", "experts")

    def plan(
        self, model: Module, styles: Mapping[str, Any], is_given: bool, optional: Collection[str]
    ) -> Mapping[str, Any]:
        name, sizes = type(model).__name__, self.strategy.config.mesh or {}
        if any(hasattr(each, "device_mesh") for each in model.parameters()):
            raise core.CoreError(
                f"{name} has been sharded or parallelized before prepare, and the context axis cannot split such a "
                f"model. Give prepare the plain model and a plan, or use shard={sizes['shard'] * self.size} in place "
                "of context."
            )
        if "sequence" not in styles.values():
            self.warn(
                f"{name} has no plan for the mesh's context axis, so {self.size} devices repeat the same work. Give "
                "prepare a plan={'path': 'sequence'} that names its embedding, or plan='whole' if that is meant."
            )
        # Only the expert axis finds out whether a user's own experts treat each token alone.
        is_unchecked = is_given and sizes.get("expert", 1) == 1
        return {path: style for path, style in styles.items() if style == "sequence" or not is_unchecked}

    def apply(self, model: Module, plan: Mapping[str, Any], module: Module) -> None:
        from builtin_plugins.axes.context import sequences

        self.note_paths(model)
        sequences.apply(self, model, plan, module)


@core.hookimpl
def create_axis() -> core.Offer:
    return core.Offer("context", 0, ContextAxis, "its ranks read the same data, and split it along the sequence")
