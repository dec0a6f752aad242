"""`Runtime.prepare`: hand each object to the part that prepares its kind."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from core._contracts.errors import CoreError
from core._data.loader import Loader, Loaders, parse_shard
from core._model.plans import resolve_plans
from core._model.preparation import Preparation
from core._model.view import unwrap
from core._training.training import Training


def prepare(
    objects: Sequence[Any], shard: Any, plan: Any, preparation: Preparation, training: Training, loaders: Loaders
) -> Any:
    shard, context = parse_shard(shard), loaders.context
    for item in objects:
        is_scheduler = hasattr(item, "optimizer") and hasattr(item, "step")
        if not (isinstance(item, nn.Module | Optimizer | DataLoader | Loader) or is_scheduler):
            if any(isinstance(each, DataLoader) for each in getattr(item, "__dict__", {}).values()):
                raise CoreError(
                    f"{type(item).__name__} is a wrapper around a DataLoader. Prepare a DataLoader itself, which then "
                    "copies batches to the device ahead of their use. In timm: create_loader(use_prefetcher=False)."
                )
            raise CoreError(
                f"prepare takes models, optimizers, DataLoaders and schedulers, not a {type(item).__name__}. "
                "Pass each as an argument of its own, put a dataset in a DataLoader, and use to_device for tensors."
            )
    new = [unwrap(item) for item in objects if isinstance(item, nn.Module) and item not in context.models]
    preparation.note_plan(plan, [unwrap(item) for item in objects if isinstance(item, nn.Module)])
    for model in new:
        preparation.convert(model)
    plans = resolve_plans(plan, new, context.groups.world.strategy)
    if new:
        context.models.release_dropped()
        context.randomness.compare_seeds()
    # Models go first, so that an optimizer finds its parameters in their place.
    results = [
        preparation.prepare_model(item, plans.get(unwrap(item))) if isinstance(item, nn.Module) else item
        for item in objects
    ]
    for position, item in enumerate(objects):
        if isinstance(item, Optimizer):
            training.prepare_optimizer(item)
        elif isinstance(item, DataLoader | Loader):
            results[position] = loaders.prepare(item, shard)
    training.watch([each for item in objects if isinstance(item, nn.Module) for each in item.parameters()])
    return results[0] if len(results) == 1 else tuple(results)
