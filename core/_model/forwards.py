"""Wrap a module's `forward` in its instance dict, which changes neither its class nor its `state_dict` keys."""

from __future__ import annotations

import copy
import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from torch import nn

Owner = TypeVar("Owner")


class WrappedForward(Generic[Owner]):
    """Stands in a module's `forward`, inside its hooks. A copy of the module gets its own, and a pickle none.

    Subclasses define `__call__`. The `owner` is the part of the runtime that has prepared the module last.
    """

    def __init__(self, module: nn.Module, inner: Callable[..., Any] | None, owner: Owner) -> None:
        self.module, self._inner, self.owner = module, inner, owner

    @classmethod
    def put_on(cls, module: nn.Module, owner: Owner) -> None:
        """Wrap a module's forward, or hand the wrapper that it has to a new owner. Others may lie around that one."""
        inner: Any = vars(module).get("forward")
        if isinstance(found := inspect.unwrap(inner, stop=lambda each: isinstance(each, cls)), cls):
            found.owner = owner
        else:
            vars(module)["forward"] = cls(module, inner, owner)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The forward that the instance had, or else that of its present class, which sharding may have replaced."""
        # After a graph break, torch.compile would look a bound method up by its name, and find this wrapper.
        return self._inner or functools.partial(type(self.module).forward, self.module)

    def __deepcopy__(self, memo: dict[int, Any]) -> WrappedForward[Owner]:
        return type(self)(copy.deepcopy(self.module, memo), copy.deepcopy(self._inner, memo), self.owner)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._inner is None:
            return getattr, (self.module, "forward")  # the module has no attributes yet when this is read
        return operator.getitem, ((self._inner,), 0)
