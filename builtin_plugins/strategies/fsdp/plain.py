"""Take the sharding out of a model for a while: its hooks, its classes and its state."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule

import core
from builtin_plugins import compat
from builtin_plugins.strategies.fsdp.adoption import MARK


@contextmanager
def as_plain_model(model: nn.Module) -> Iterator[None]:
    """Strip a model, so that once it has plain weights one rank can call, copy and pickle it."""
    with ExitStack() as undo:
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
                undo.callback(setattr, module, "__class__", type(module))
                module.__class__ = type(module).__bases__[-1]
            forward = inspect.unwrap(module.forward, stop=lambda each: not _is_for_sharding(each))
            ours = [key for key in vars(module) if key in (MARK, "forward") or compat.is_fsdp_attribute(key)]
            undo.callback(vars(module).update, {key: vars(module).pop(key) for key in ours})
            if forward != module.forward:  # the script or a library has set its own
                vars(module)["forward"] = forward
            for hooks in compat.module_hooks(module):
                order = list(hooks)
                undo.callback(
                    _put_back, hooks, order, {key: hooks.pop(key) for key in order if _is_for_sharding(hooks[key])}
                )
        yield


def _is_for_sharding(function: Any) -> bool:
    """Say whether `fully_shard`, a `ParallelStyle`, an axis or this strategy has made a function."""
    homes = ("torch.distributed.fsdp.", "torch.distributed.tensor.", "builtin_plugins.", core.Axis.__module__)
    return str(getattr(function, "__module__", "")).startswith(homes)


def _put_back(hooks: MutableMapping[int, Any], order: list[int], taken: dict[int, Any]) -> None:
    """Restore hooks in their old order. The script may have added or removed others meanwhile."""
    now = {**hooks, **taken}
    hooks.clear()
    hooks.update({key: now[key] for key in (*order, *now) if key in now})
