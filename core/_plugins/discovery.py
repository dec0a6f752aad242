"""Find the installed plugins and check each one apart, so that no plugin can harm another."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any

import pluggy
from attrs import define, field, frozen

from core._contracts import hookspecs
from core._contracts.errors import CoreError, describe, suggest, warn
from core._contracts.hookspecs import HOOKS, OPERATION_HOOKS, PROJECT

if TYPE_CHECKING:
    import importlib_metadata as metadata
else:
    try:
        import importlib_metadata as metadata
    except ImportError:
        from importlib import metadata

GROUP = "core.plugins"
ARGUMENTS = {hook: tuple(inspect.signature(getattr(hookspecs, hook)).parameters) for hook in HOOKS}


class Faulty(Exception):
    """A plugin broke a rule. The message is the whole reason."""


@frozen
class Implementation:
    """One marked function of a plugin."""

    hook: str
    function: Callable[..., Any]
    arguments: tuple[str, ...]
    wrapper: bool
    is_last: bool

    def __call__(self, values: Mapping[str, Any]) -> Any:
        return self.function(*[values[name] for name in self.arguments])


@define(eq=False)
class Plugin:
    """An entry point or a plugin object, and what became of it."""

    name: str
    distribution: str | None = None
    version: str | None = None
    requires: Sequence[str] = ()
    status: str = "loaded"
    error: str | None = None
    implementations: Sequence[Implementation] = ()
    offered: set[str] = field(factory=set)

    def __str__(self) -> str:
        return f"{self.name!r} ({f'{self.distribution} {self.version}' if self.distribution else 'from plugins='})"

    @property
    def hooks(self) -> list[str]:
        return [hook for hook in HOOKS if any(each.hook == hook for each in self.implementations)]

    def set_aside(self, reason: str) -> None:
        self.status, self.error = "broken", reason

    def load(self, get: Callable[[], object]) -> None:
        try:
            self.implementations = _implementations(get())
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # sys.exit() in a plugin must not end the program either
            self.set_aside(str(error) if isinstance(error, Faulty) else describe(error))


def discover(environ: Mapping[str, str], objects: Sequence[object] = ()) -> list[Plugin]:
    """Load the installed plugins and then `objects`, in an order that does not depend on the order of installing."""
    disabled = {name.strip().lower() for name in environ.get("CORE_DISABLE_PLUGINS", "").split(",")} - {""}
    plugins = []
    installed = sorted(_installed(), key=lambda found: (found[0].name, found[0].distribution))
    ours = next((plugin.version for plugin, _ in installed if plugin.distribution == PROJECT), None)
    for plugin, get in installed:
        if plugin.name in disabled:
            plugin.status = "disabled"
        elif ours and (unmet := _unmet(plugin.requires, ours)):
            plugin.set_aside(
                f"it requires {unmet}, and core {ours} is installed. Install versions that fit each other."
            )
        else:
            plugin.load(get)
        plugins.append(plugin)
    for given in objects:
        plugin = Plugin((given.__name__ if isinstance(given, ModuleType) else type(given).__name__).lower())
        plugin.load(lambda given=given: given)  # type: ignore[misc]
        plugins.append(plugin)
    return plugins


def _installed() -> Iterator[tuple[Plugin, Callable[[], object]]]:
    # Not `entry_points(group=...)`: that fails on any distribution's malformed file, and lets an empty leftover
    # folder hide the real one.
    seen = set()
    for distribution in metadata.distributions():
        ours = False
        try:
            if not (ours := GROUP in (distribution.read_text("entry_points.txt") or "")):
                continue
            about: Any = distribution.metadata
            name, version, requires = about["Name"], about["Version"], distribution.requires or ()
            if _canonical(name) in seen:
                continue
            points = list(distribution.entry_points.select(group=GROUP))
        except Exception as error:
            if ours:
                where = getattr(distribution, "_path", "a distribution")
                warn(f"The plugins of {where} are ignored: its metadata is damaged ({describe(error)}). Reinstall it.")
            continue
        seen.add(_canonical(name))
        for point in points:
            yield Plugin(point.name.lower(), name, version, requires), point.load


def core_version() -> str:
    """Return the installed version, whatever leftovers of others lie beside it."""
    versions = (plugin.version for plugin, _ in _installed() if plugin.distribution == PROJECT)
    if (version := next(versions, None)) is None:
        raise CoreError("core is not installed, only on the import path. Run `pip install .` in its folder.")
    return version


def _unmet(requirements: Sequence[str], version: str) -> str | None:
    for text in requirements:
        if re.match(rf"{PROJECT}(?![\w.-])", text, re.IGNORECASE):
            from packaging.requirements import InvalidRequirement, Requirement

            try:
                requirement = Requirement(text)
            except InvalidRequirement:
                return f"{text!r}, which is not a valid requirement"
            applies = requirement.marker is None or requirement.marker.evaluate({"extra": ""})
            if applies and not requirement.specifier.contains(version, prereleases=True):
                return f"{PROJECT}{requirement.specifier}"
    return None


def _canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


class _Reader(pluggy.PluginManager):
    def parse_hookimpl_opts(self, plugin: object, name: str) -> pluggy.HookimplOpts | None:
        # pluggy 1.6 reads every attribute, which would run the plugin's properties.
        found = inspect.getattr_static(plugin, name, None)
        if isinstance(found, FunctionType | MethodType | staticmethod | classmethod):
            return super().parse_hookimpl_opts(plugin, name)
        return None


def _implementations(plugin: object) -> list[Implementation]:
    if isinstance(plugin, type) or inspect.isfunction(plugin):
        raise Faulty(f"{plugin.__name__} is a class or a function. Point the entry point at a module or an instance.")
    reader = _Reader(PROJECT)
    found = []
    for name in dir(plugin):
        if (marks := reader.parse_hookimpl_opts(plugin, name)) is not None:
            hook = marks.get("specname") or name
            if hook in HOOKS or not marks.get("optionalhook"):
                found.append(_checked(hook, getattr(plugin, name), marks))
    if not found:
        raise Faulty(f"it implements no hook. Mark one of these with @core.hookimpl: {', '.join(HOOKS)}.")
    return found


def _checked(hook: str, function: Callable[..., Any], marks: pluggy.HookimplOpts) -> Implementation:
    if hook not in HOOKS:
        raise Faulty(f"there is no hook {hook!r}. {suggest(hook, HOOKS)}")
    signature = inspect.signature(function)
    for name, parameter in signature.parameters.items():
        if parameter.default is not parameter.empty or parameter.kind > parameter.POSITIONAL_OR_KEYWORD:
            raise Faulty(
                f"{hook}{signature} would not be given {name!r} by every version of pluggy. "
                "Write plain arguments: no defaults, no keyword-only ones, no * or **."
            )
        if name not in ARGUMENTS[hook]:
            raise Faulty(f"{hook} has no argument {name!r}. {suggest(name, ARGUMENTS[hook])}")
    wrapper = bool(marks.get("wrapper"))
    if marks.get("hookwrapper"):
        raise Faulty(f"{hook} uses hookwrapper=True. Use wrapper=True, and `return (yield)`.")
    if wrapper and hook not in OPERATION_HOOKS:
        raise Faulty(f"{hook} cannot be wrapped; only all_gather and optimizer_step can.")
    if wrapper != inspect.isgeneratorfunction(function):
        raise Faulty(f"{hook} needs both wrapper=True and a `yield`, or neither.")
    return Implementation(hook, function, tuple(signature.parameters), wrapper, bool(marks.get("trylast")))
