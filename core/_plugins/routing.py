"""Build, once, the chain that an operation goes through."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pluggy

from core._contracts import hookspecs
from core._contracts.description import Description
from core._contracts.errors import CoreError, describe
from core._plugins.discovery import ARGUMENTS, Implementation, Plugin
from core._plugins.selection import Selection

DEFAULTS = "operations"

Operation = Callable[..., Any]


def route(selection: Selection, hook: str, expected: type) -> Operation:
    """Return a function from the hook's arguments, in their order, to its first answer, which is an `expected`."""
    loaded = [plugin for plugin in selection.plugins if plugin.status == "loaded"]
    default = [plugin for plugin in loaded if plugin.name == DEFAULTS]
    asked = [selection.plugin_of("strategy"), selection.plugin_of("accelerator"), *default]
    answerers = [pair for plugin in dict.fromkeys(asked) for pair in _of(plugin, hook, wrapper=False)]
    wrappers = [pair for plugin in loaded for pair in _of(plugin, hook, wrapper=True)]

    names = ARGUMENTS[hook]

    def answer(*arguments: Any) -> Any:
        values = dict(zip(names, arguments, strict=True))
        for plugin, implementation in answerers:
            if (result := implementation(values)) is not None:
                if not isinstance(result, expected):
                    raise CoreError(
                        f"{hook} of plugin {plugin} answered with {type(result).__name__}. "
                        f"It has to return a {expected.__name__}, or None to pass."
                    )
                return result
        raise CoreError(f"No plugin answered {hook}. The default is in {DEFAULTS!r}: check CORE_DISABLE_PLUGINS.")

    if not wrappers:
        return answer

    caller = _caller(hook, answer, wrappers)

    def wrapped(*arguments: Any) -> Any:
        if not isinstance(result := caller(**dict(zip(names, arguments, strict=True))), expected):
            raise CoreError(
                f"A wrapper of {hook} turned its result into {type(result).__name__}. It has to `return (yield)`. "
                f"The wrappers are in: {', '.join(str(plugin) for plugin, _ in wrappers)}."
            )
        return result

    return wrapped


def describer(selection: Selection) -> Callable[[Any], Description | None]:
    """Return the function that asks the plugins about a model. Those marked `trylast` come last."""
    loaded = [plugin for plugin in selection.plugins if plugin.status == "loaded"]
    answerers = [pair for plugin in loaded for pair in _of(plugin, "describe_model", wrapper=False)]
    answerers.sort(key=lambda pair: pair[1].is_last)

    def answer(model: Any) -> Description | None:
        for plugin, implementation in answerers:
            cure = f"Repair the plugin, or block it with CORE_DISABLE_PLUGINS={plugin.name}."
            try:
                result = implementation({"model": model})
            except Exception as error:
                raise CoreError(f"describe_model of plugin {plugin} raised {describe(error)}. {cure}") from error
            if isinstance(result, Description):
                return result
            if result is not None:
                raise CoreError(f"describe_model of plugin {plugin} returned {result!r}, not a Description. {cure}")
        return None

    return answer


def _of(plugin: Plugin, hook: str, *, wrapper: bool) -> list[tuple[Plugin, Implementation]]:
    return [(plugin, each) for each in plugin.implementations if (each.hook, each.wrapper) == (hook, wrapper)]


def _caller(hook: str, answer: Operation, wrappers: list[tuple[Plugin, Implementation]]) -> pluggy.HookCaller:
    """Let pluggy nest the wrappers around `answer`. The order of the answers is ours, whatever `tryfirst` says."""

    class Holder:
        def __init__(self, function: Callable[..., Any]) -> None:
            setattr(self, hook, function)

    @hookspecs.hookimpl
    def all_gather(runtime: Any, tensor: Any, group: Any, sync_grads: Any) -> Any:
        return answer(runtime, tensor, group, sync_grads)

    @hookspecs.hookimpl
    def optimizer_step(runtime: Any, optimizer: Any, closure: Any, kwargs: Any) -> Any:
        return answer(runtime, optimizer, closure, kwargs)

    manager = pluggy.PluginManager(hookspecs.PROJECT)
    manager.add_hookspecs(hookspecs)
    innermost = all_gather if hook == "all_gather" else optimizer_step
    for function in (innermost, *(implementation.function for _, implementation in wrappers)):
        manager.register(Holder(function))
    caller: pluggy.HookCaller = getattr(manager.hook, hook)
    return caller
