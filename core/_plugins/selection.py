"""Choose and build the accelerator, the precision, the environment, the axes and the strategy of a run."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, TypeVar

import attrs

from core._contracts.accelerator import Accelerator
from core._contracts.axis import Axis
from core._contracts.config import Config, Launch, flag, misspelt_variables
from core._contracts.environment import Environment
from core._contracts.errors import CoreError, UsageError, describe, nearest, suggest
from core._contracts.mesh import ELSEWHERE, OWN_AXES, fit, fixed_size, written
from core._contracts.precision import Precision
from core._contracts.strategy import Strategy
from core._contracts.values import Decline, Offer
from core._plugins.discovery import Plugin, discover
from core._plugins.ranking import Candidate, Ranking, rank

Part = TypeVar("Part", Accelerator, Axis, Precision, Environment, Strategy)

# From this priority on, an accelerator's plugin has found the hardware that it was written for.
_OWN_HARDWARE = 50


class _StartOver(Exception):
    """A plugin was set aside after some of its answers had been ranked."""


class Selection:
    """The plugins and their rankings. These stay readable when `choose` fails part of the way."""

    accelerator: Accelerator
    precision: Precision
    environment: Environment
    axes: list[Axis]  # outermost first
    strategy: Strategy
    joins_machines = False  # the launcher's own flags say so

    def __init__(self, config: Config, environ: Mapping[str, str]) -> None:
        self.config = config
        self.plugins = discover(environ, config.plugins)
        self.rankings: dict[str, Ranking] = {}
        self._environ = MappingProxyType(dict(environ))

    def choose(self, *, launching: bool = False) -> Selection:
        """Rank and build all parts. When `launching`, unset `devices` means all of them."""
        while True:
            self.rankings.clear()
            try:
                self._choose(launching)
            except _StartOver:
                continue
            return self

    def _choose(self, launching: bool) -> None:
        values: dict[str, Any] = {"config": self.config, "environ": self._environ}
        self.accelerator = values["accelerator"] = self._build(Accelerator, "create_accelerator", values)
        self.precision = self._build(Precision, "create_precision", values)
        self.environment = values["environment"] = self._build(Environment, "detect_environment", values)
        self.axes = self._build_axes(values)
        config = self.config
        if launching or (config.devices and not self.environment.may_bind_devices):
            config = attrs.evolve(config, devices=config.devices or self._default_devices())
            self.accelerator.select_devices(config.devices)
        values["config"] = attrs.evolve(config, mesh=self._fitted_mesh(config, launching))
        self.strategy = self._build(Strategy, "make_strategy", values)
        self.config, self.strategy.mesh_axes = values["config"], self.axes
        for axis in self.axes:
            axis.strategy, axis.size = self.strategy, (self.config.mesh or {}).get(axis.name, 1)

    def _build_axes(self, values: Mapping[str, Any]) -> list[Axis]:
        """Build the best offer for each name. One that fails matters only if the mesh names it."""
        ranking = self.rankings["axis"] = self._rank("axis", None, "create_axis", values)
        offered = list(dict.fromkeys(each.name for each in ranking.candidates if each.priority is not None))
        named = [name for name, size in (self.config.mesh or {}).items() if size != 1]
        known = [*OWN_AXES, *(each.name for each in ranking.candidates), *(each.name for each in self.plugins)]
        for name in (name for name in named if name not in known):
            cure = suggest(ELSEWHERE.get(name, name), [*OWN_AXES, *offered])
            raise UsageError(
                f"The mesh {written(self.config.mesh or {})} is not valid. There is no axis {name!r}. {cure}"
            )
        axes = []
        for name in (name for name in dict.fromkeys([*offered, *named]) if name not in OWN_AXES):
            with contextlib.suppress(*[CoreError] * (name not in named)):
                axes.append(axis := _built(winner := ranking.named(name, self.plugins), Axis))
                axis.name = name
                ranking.chosen += [winner] * (name in named)
        return sorted(axes, key=lambda axis: axis.position)

    def _default_devices(self) -> int:
        """Count all devices. Where that is one and there can be more, as on the CPU, take as many as the mesh needs."""
        count = len(self.accelerator.select_devices(None))
        if count == 1 and self.config.mesh and not (self.joins_machines or self._has_peers()):
            with contextlib.suppress(CoreError):
                return len(self.accelerator.select_devices(Config(devices=fixed_size(self.config.mesh)).devices))
        return count

    def _fitted_mesh(self, config: Config, launching: bool) -> Mapping[str, int] | None:
        mesh, here = config.mesh, config.device_count or 1
        if not mesh:
            return None
        mesh = {name: mesh.get(name, 1) for name in (*OWN_AXES, *(axis.name for axis in self.axes))}
        if not launching:
            return fit(mesh, self.environment.world_size if self._has_peers() else here)
        # A launcher may be one of several, and only the ranks learn how many. It refuses what fits no number.
        if self._has_peers() or -1 in mesh.values() or fixed_size(mesh) % here == 0:
            return mesh
        return fit(mesh, here)

    def _rank(self, kind: str, asked: str | None, hook: str, values: Mapping[str, Any]) -> Ranking:
        ranking = rank(kind, asked, hook, values, self.plugins)
        if any(each.plugin.status != "loaded" for earlier in self.rankings.values() for each in earlier.candidates):
            raise _StartOver
        return ranking

    def _build(self, contract: type[Part], hook: str, values: Mapping[str, Any]) -> Part:
        kind = contract.__name__.lower()
        ranking = self._rank(kind, getattr(self.config, kind), hook, values)
        if contract is Strategy and (valid := self.accelerator.strategies) is not None:
            others = [each for each in ranking.candidates if each.name not in valid]
            ranking.decline(others, f"accelerator {self.accelerator.name} works only with {', '.join(valid)}")
        self.rankings[kind] = ranking
        while True:
            part = _built(winner := ranking.choose(self.plugins), contract)
            if not isinstance(part, Strategy) or not (reason := _shortcoming(part, values["config"])):
                return part
            ranking.decline([winner], reason)
            if ranking.asked and not any(
                each.name == part.name and each.priority is not None for each in ranking.candidates
            ):
                raise CoreError(f"strategy={ranking.asked!r} cannot be used: {reason}. Leave strategy unset.")

    def plugin_of(self, kind: str) -> Plugin:
        winner = self.rankings[kind].winner
        assert winner is not None
        return winner.plugin

    def warnings(self) -> list[str]:
        """List what the user should hear without asking."""
        messages = [
            f"Plugin {plugin} was set aside: {str(plugin.error).rstrip('.')}. "
            + (f"Repair or uninstall it, or set CORE_DISABLE_PLUGINS={plugin.name}." if plugin.distribution else "")
            for plugin in self.plugins
            if plugin.status == "broken"
        ]
        for ranking in self.rankings.values():
            if ranking.kind == "environment" and self._has_company():
                continue  # an environment warns that this process leaves machines idle
            if ranking.kind == "accelerator" and ranking.winner and (ranking.winner.priority or 0) >= _OWN_HARDWARE:
                continue  # another plugin's advice is beside the point, and its install could replace torch
            offered = {each.name for each in ranking.candidates if each.priority is not None}
            messages += [
                f"The {ranking.kind} {each.name!r} is not used: {each.answer.reason}"
                for each in ranking.candidates
                if isinstance(each.answer, Decline) and each.answer.warn
                if not ranking.asked and each.name not in offered
            ]
        return messages + misspelt_variables(self._environ)

    def check_not_alone(self) -> None:
        """Stop a process that was started as one of several and would train alone, unless it was told to."""
        if self.config.environment or self._has_company():
            return
        for each in self.rankings["environment"].candidates:
            if isinstance(each.answer, Decline) and each.answer.stop:
                raise CoreError(f"{each.answer.reason}. If it is meant to train alone, set CORE_ENVIRONMENT=local.")

    def _has_company(self) -> bool:
        """Say whether this process, or the ranks that it launches, will meet others."""
        is_chosen = hasattr(self, "environment")
        return self.joins_machines or self._has_peers() or (is_chosen and self.environment.has_other_machines)

    def _has_peers(self) -> bool:
        return hasattr(self, "environment") and self.environment.world_size > 1

    def check_options(self) -> list[str]:
        """Refuse keys that a chosen part does not know. Returns warnings about names that look misspelt."""
        for part in (self.accelerator, self.precision, self.environment, self.strategy):
            for key in self.config.options.get(part.name, ()):
                if key not in (known := part.option_names()):
                    raise UsageError(f"{part.name!r} has no option {key!r}. {suggest(str(key), known)}")
        names = {name for plugin in self.plugins for name in (plugin.name, *plugin.offered)}
        return [
            f"options[{name!r}] is for nothing that is installed, so it is ignored. Did you mean {match!r}?"
            for name in self.config.options
            if name not in names and (match := nearest(name, names - {axis.name for axis in self.axes}, cutoff=0.65))
        ]

    def as_launch(self, flags: Mapping[str, Any]) -> Launch:
        launcher = type(self.strategy).launch
        has_ranks = (
            (self.config.device_count or 1) > self.strategy.devices_per_rank or self.joins_machines or self._has_peers()
        )
        return Launch(
            flags=dict(flags),
            accelerator=self.accelerator.name,
            strategy=self.strategy.name,
            launcher=f"{launcher.__module__}.{launcher.__qualname__}",
            outer_environment=self.environment.name if has_ranks else None,
            device_count=self.config.device_count or 1,
            warned=self.warnings(),
        )

    def check_launch(self, launch: Launch) -> None:
        """Refuse a choice for which the launcher would have started other ranks than it did."""
        other_launcher = launch.device_count > 1 and self.as_launch({}).launcher != launch.launcher
        other_count = (
            self.accelerator.name != launch.accelerator
            and "devices" not in launch.flags
            and len(self.accelerator.select_devices(None)) != launch.device_count
        )
        if other_launcher or other_count:
            kind = "strategy" if self.accelerator.name == launch.accelerator else "accelerator"
            name = getattr(self, kind).name
            raise UsageError(
                f"The script asks for {kind}={name!r}, but the launcher had to choose before the script ran, and "
                f"chose {getattr(launch, kind)!r}. Add {flag(kind, name)} to `core run`."
            )


def _shortcoming(strategy: Strategy, config: Config) -> str | None:
    """Say why a strategy cannot serve these settings, with a mesh that it could."""
    mesh = config.mesh or {}
    if lacking := [axis for axis, size in mesh.items() if size != 1 and axis not in strategy.axes]:
        spare = "shard" if "shard" in strategy.axes else "replicate"
        other = {axis: size for axis, size in mesh.items() if axis not in lacking}
        other[spare] = max(-1, math.prod(mesh[axis] for axis in {spare, *lacking}))
        return f"it cannot serve the mesh's {' and '.join(lacking)} axis; it can serve {written(other)}"
    return "it cannot offload" if config.offload and not strategy.can_offload else None


def _built(winner: Candidate, contract: type[Part]) -> Part:
    assert isinstance(winner.answer, Offer)
    failed = f"The {contract.__name__.lower()} {winner.name!r} of plugin {winner.plugin} was chosen, but"
    cure = f"Repair the plugin, or block it with CORE_DISABLE_PLUGINS={winner.plugin.name}."
    try:
        part = winner.answer.build()
    except CoreError:
        raise
    except (Exception, SystemExit) as error:
        raise CoreError(f"{failed} its build() raised {describe(error)}. {cure}") from error
    if not isinstance(part, contract):
        raise CoreError(f"{failed} its build() returned {part!r}, not a core.{contract.__name__}. {cure}")
    if not part.name:
        part.name = winner.name
    return part
