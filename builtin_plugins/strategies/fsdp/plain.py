"""Take the sharding out of a model for a while: its hooks, its classes and its state."""

from __future__ import annotations

import functools
from collections.abc import Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule

from builtin_plugins import compat
from builtin_plugins.strategies.fsdp.adoption import MARK


@contextmanager
def as_plain_model(model: nn.Module) -> Iterator[None]:
    """What is left can be called by one rank, copied and pickled, once it has plain weights."""
    with ExitStack() as undo:
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
                kind: type = type(module)
                undo.callback(setattr, module, "__class__", kind)
                original: Any = next(base for base in kind.__bases__ if not issubclass(base, FSDPModule))
                module.__class__ = original
            attributes = vars(module)
            _take_out(attributes, [key for key in attributes if key == MARK or compat.is_fsdp_attribute(key)], undo)
            while _is_for_sharding(wrapper := attributes.get("forward")):
                undo.callback(attributes.update, forward=wrapper)
                attributes["forward"] = wrapper.__wrapped__  # type: ignore[union-attr]
            if attributes.get("forward") == type(module).forward.__get__(module):
                del attributes["forward"]
            for hooks in compat.module_hooks(module):
                _take_out(hooks, [key for key, hook in hooks.items() if _is_for_sharding(hook)], undo)
        yield


def _is_for_sharding(function: Any) -> bool:
    """`fully_shard`, a `ParallelStyle` or this strategy has made it, whoever asked for that."""
    if isinstance(function, nn.Module) or not callable(function):
        return False
    function = function.func if isinstance(function, functools.partial) else getattr(function, "hook", function)
    home = getattr(getattr(function, "__func__", function), "__globals__", {}).get("__name__", "")
    homes = ("torch.distributed.fsdp.", "torch.distributed.tensor.", f"{__package__}.")
    return any(str(each).startswith(homes) for each in (home, getattr(function, "__module__", "")))


def _take_out(items: MutableMapping[Any, Any], keys: list[Any], undo: ExitStack) -> None:
    order, taken = list(items), {key: items.pop(key) for key in dict.fromkeys(keys)}

    def put_back() -> None:
        now = {**items, **taken}
        items.clear()
        items.update({key: now[key] for key in (*order, *now) if key in now})

    if taken:
        undo.callback(put_back)
