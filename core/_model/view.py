"""A prepared model: a second object over the module's own attributes, whose calls go through the runtime.

It is an instance of a subclass of the module's class and shares the module's `__dict__`. So `isinstance`, indexing,
hooks, attributes and `state_dict` keys need no forwarding, and calls inside the module stay plain.
"""

from __future__ import annotations

import copy
import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any, ClassVar, Protocol, cast

from torch import nn

from core._utils import compat


class Caller(Protocol):
    def call(self, model: nn.Module, function: Callable[..., Any], args: Any, kwargs: Any) -> Any: ...

    def call_method(self, model: nn.Module, name: str, method: Callable[..., Any], args: Any, kwargs: Any) -> Any: ...

    def zeroed(self, model: nn.Module) -> None: ...


class Prepared:
    """Routes a view's calls. It is the first base of the view's class, which holds what `__dict__` must not."""

    _core_module: ClassVar[nn.Module]
    _core_forward: ClassVar[nn.Module]
    _core_caller: ClassVar[Caller]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Hide the subclass from the user's class, which might enter it in a registry."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return type(cls._core_module)(*args, **kwargs)  # `type(model)(...)` makes a plain model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        kind = type(self)
        return kind._core_caller.call(kind._core_module, kind._core_forward, args, kwargs)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        kind = type(self)
        kind._core_module.zero_grad(*args, **kwargs)
        kind._core_caller.zeroed(kind._core_module)

    @property
    def __class__(self) -> type:
        """Show the module's class, so that code which replaces it, as `parametrize` does, changes the module."""
        return type(type(self)._core_module)

    @__class__.setter
    def __class__(self, new: type) -> None:
        kind = type(self)
        kind._core_module.__class__ = new
        vars(object)["__class__"].__set__(
            self, type(make_view(kind._core_module, kind._core_forward, kind._core_caller))
        )

    def __copy__(self) -> nn.Module:
        module = copy.copy(type(self)._core_module)
        return make_view(module, module, type(self)._core_caller)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        module = copy.deepcopy(type(self)._core_module, memo)
        return make_view(module, module, type(self)._core_caller)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.getitem, ((type(self)._core_module,), 0)  # unpickles as the plain module, without `core`


def _through_runtime(view: Prepared, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    kind = type(view)

    @functools.wraps(function, updated=())
    def method(*args: Any, **kwargs: Any) -> Any:
        result = kind._core_caller.call_method(unwrap(kind._core_module), name, function, args, kwargs)
        return view if result is kind._core_module else result

    return method


def _method(name: str) -> property:
    # A property, because it also wins over a function that was set on the instance.
    def get(view: Prepared) -> Any:
        function = getattr(type(view)._core_module, name)
        return _through_runtime(view, name, function) if callable(function) else function

    return property(get, lambda view, value: vars(view).update({name: value}), lambda view: vars(view).pop(name))


def _forwarded(view: Prepared, name: str) -> Any:
    """Route the methods that a wrapper, such as peft's, hands on from the model inside it."""
    found = getattr(type(view)._core_module, name)
    is_method = inspect.ismethod(found) and isinstance(found.__self__, nn.Module) and not name.startswith("_")
    return _through_runtime(view, name, found) if is_method else found


def _on_module(name: str) -> Callable[..., Any]:
    def method(view: Prepared, *args: Any, **kwargs: Any) -> Any:
        result = getattr(type(view)._core_module, name)(*args, **kwargs)
        return view if result is type(view)._core_module else result

    return method


def _mixed_in(kind: type) -> list[str]:
    """List the methods that torch has added to a class, as `fully_shard` does. They need the module itself."""
    bases = [base for base in kind.__mro__ if _is_torch(base) and not issubclass(base, nn.Module)]
    return [
        name for base in bases for name, each in vars(base).items() if inspect.isfunction(each) and name[:2] != "__"
    ]


def own_methods(module: nn.Module) -> list[str]:
    """List the public methods that the module's authors wrote, besides `forward`."""
    kind = type(unwrap(module))
    return [
        name
        for name in dict.fromkeys(name for base in kind.__mro__ if not _is_torch(base) for name in vars(base))
        if not name.startswith("_") and not hasattr(nn.Module, name)
        if inspect.isfunction(inspect.getattr_static(kind, name))
    ]


def _is_torch(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == "torch"


def make_view(module: nn.Module, forward: nn.Module, caller: Caller) -> nn.Module:
    kind = type(module)
    namespace: dict[str, Any] = {name: _method(name) for name in ("forward", *own_methods(module))}
    namespace |= {name: _on_module(name) for name in _mixed_in(kind)}
    if type(unwrap(module)).__getattr__ is not nn.Module.__getattr__:
        namespace["__getattr__"] = _forwarded
    namespace |= {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__doc__": kind.__doc__}
    namespace |= {"_core_module": module, "_core_forward": forward, "_core_caller": caller}
    metaclass: Any = type(kind)
    view = object.__new__(type.__new__(metaclass, kind.__name__, (Prepared, kind), namespace))
    object.__setattr__(view, "__dict__", vars(module))
    return cast(nn.Module, view)


def is_prepared(model: nn.Module) -> bool:
    return any(isinstance(layer, Prepared) for layer in _layers(model))


def unwrap(model: nn.Module) -> nn.Module:
    """Return the module inside any views and any `torch.compile`."""
    return _layers(model)[-1]


def _layers(model: nn.Module) -> list[nn.Module]:
    layers = [model]
    while True:
        if isinstance(model, Prepared):
            model = type(model)._core_module
        elif type(model).__name__ == "OptimizedModule" and _is_torch(type(model)):
            model = model.get_submodule(compat.COMPILED_MODULE)
        else:
            return layers
        layers.append(model)
