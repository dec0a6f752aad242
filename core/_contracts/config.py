"""The settings of a run: their valid values, and how arguments, flags and variables combine."""

from __future__ import annotations

import json
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import attrs
from attrs import field, frozen

from core._contracts.errors import UsageError, nearest, suggest
from core._contracts.mesh import parse_mesh, written

PRECISIONS = ("32", "64", "bf16-mixed", "16-mixed", "bf16-true", "16-true")
# How other libraries spell them.
_ELSEWHERE = {"32-true": "32", "64-true": "64", "no": "32", "bf16": "bf16-mixed", "16": "16-mixed", "fp16": "16-mixed"}
MEMORY_FORMATS = ("channels_last", "channels_last_3d", "contiguous_format")
MOST_DEVICES = 1024


class _Invalid(UsageError):
    """Keeps the cure apart, so that a flag or a variable can be named in place of the argument."""

    def __init__(self, written: str, cure: str) -> None:
        super().__init__(f"{written} is not valid. {cure}")
        self.cure = cure


def _is_unset(value: object) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in ("", "auto"))


def _setting(name: str, parse: Callable[[Any], Any], default: object = None) -> Any:
    def convert(value: object) -> Any:
        try:
            return default if _is_unset(value) else parse(value)
        except ValueError as error:
            raise _Invalid(f"{name}={value!r}", str(error)) from None

    return field(default=None, converter=convert)


def _integer(value: Any, cure: str) -> int:
    try:
        if not isinstance(value, bool):
            return int(value) if isinstance(value, str) else operator.index(value)
    except (TypeError, ValueError):
        pass
    raise ValueError(cure)


def _name(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("Give a name that `core list-plugins` shows. A plugin object goes in plugins=[...].")
    return value.strip().lower()


def _one_of(*known: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        name = str(value).strip().lower().removeprefix("torch.")
        if name not in known:
            raise ValueError(suggest(name, known))
        return name

    return parse


def _precision(value: object) -> str:
    """Refuse other libraries' spellings. Any plugin may offer a precision, so only the ranking knows all names."""
    if (name := str(value).strip().lower()) in _ELSEWHERE or not isinstance(value, str | int):
        raise ValueError(suggest(_ELSEWHERE.get(name, name), PRECISIONS))
    return name


def _devices(value: Any) -> int | tuple[int, ...]:
    cure = "Give a count of 1 or more, such as 2, or a list of different device indices, such as [0,2]."
    if isinstance(value, str) and ("," in value or "[" in value):
        value = value.strip().removeprefix("[").removesuffix("]").strip().removesuffix(",").split(",")
    too_many = f"One machine may have at most {MOST_DEVICES} devices. Give those of this machine, not of the whole job."
    if isinstance(value, list | tuple | range):
        if value[MOST_DEVICES:]:
            raise ValueError(too_many)
        indices = tuple(_integer(item, cure) for item in value)
        if not indices or min(indices) < 0 or len(set(indices)) < len(indices):
            raise ValueError(cure)
        return indices
    if not 1 <= (count := _integer(value, cure)) <= MOST_DEVICES:
        raise ValueError(cure if count < 1 else too_many)
    return count


def _seed(value: object) -> int:
    cure = "Give a whole number from 0 to 2**64 - 1."
    if not 0 <= (seed := _integer(value, cure)) < 2**64:
        raise ValueError(cure)
    return seed


def _timeout(value: Any) -> float:
    try:
        seconds = value.total_seconds() if hasattr(value, "total_seconds") else float(value)
    except (TypeError, ValueError):
        seconds = math.nan
    if isinstance(value, bool) or not 0 < seconds <= 1e9:
        raise ValueError("Give a number of seconds above 0 and at most 1e9, such as 600.")
    return seconds


def _switch(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("Give true or false.")
    return word in ("1", "true", "yes", "on")


def _options(value: object) -> Mapping[str, Mapping[str, Any]]:
    if not isinstance(value, Mapping) or not all(
        isinstance(name, str) and isinstance(keys, Mapping) for name, keys in value.items()
    ):
        raise ValueError("Key the options by the name that they are for: {'ddp': {'bucket_cap_mb': 50}}.")
    return MappingProxyType({_name(name): MappingProxyType(dict(keys)) for name, keys in value.items()})


def _plugins(value: object) -> tuple[object, ...]:
    if not isinstance(value, list | tuple) or any(item is None or isinstance(item, str | type) for item in value):
        raise ValueError("Give a list of modules or instances (not names or classes) with @core.hookimpl functions.")
    return tuple(value)


@frozen(kw_only=True)
class Config:
    """`Runtime`'s settings, checked and in one spelling. `None` leaves the choice to the plugins.

    A `mesh` has at least `replicate`, `shard` and `tensor`. What a strategy is given has every axis, outermost first,
    and a size in place of -1, except in the launcher.
    """

    accelerator: str | None = _setting("accelerator", _name)
    strategy: str | None = _setting("strategy", _name)
    environment: str | None = _setting("environment", _name)
    devices: int | tuple[int, ...] | None = _setting("devices", _devices)
    mesh: Mapping[str, int] | None = _setting("mesh", parse_mesh)
    precision: str = _setting("precision", _precision, "32")
    seed: int | None = _setting("seed", _seed)
    memory_format: str | None = _setting("memory_format", _one_of(*MEMORY_FORMATS))
    timeout: float = _setting("timeout", _timeout, 1800.0)
    debug: bool = _setting("debug", _switch, False)
    exact: bool = _setting("exact", _switch, False)
    recompute: bool = _setting("recompute", _switch, False)
    offload: bool = _setting("offload", _switch, False)
    options: Mapping[str, Mapping[str, Any]] = _setting("options", _options, MappingProxyType({}))
    plugins: Sequence[object] = _setting("plugins", _plugins, ())

    @property
    def device_count(self) -> int | None:
        """How many devices of this machine `devices` asks for."""
        return len(self.devices) if isinstance(self.devices, tuple) else self.devices


SETTINGS = tuple(setting.name for setting in attrs.fields(Config))
FLAG_SETTINGS = SETTINGS[:-2]


def flag(name: str, value: object = None) -> str:
    """Spell a setting as one types it after `core run`."""
    if isinstance(value, tuple):
        value = ",".join(map(str, value)) + "," * (len(value) == 1)
    elif isinstance(value, Mapping):
        value = written(value)
    return f"--{name.replace('_', '-')}" + ("" if value is None or isinstance(value, bool) else f" {value}")


def misspelt_variables(environ: Mapping[str, str]) -> list[str]:
    """Describe the `CORE_` variables that are close to one of ours. The others may belong to other programs."""
    known, messages = [*FLAG_SETTINGS, "grace", "disable_plugins"], []
    for name in sorted(environ):
        if name.upper().startswith("CORE_") and name not in (f"CORE_{each.upper()}" for each in known):
            if (word := name[5:].lower().replace("-", "_")) in ("nodes", "rendezvous", "max_restarts", "log_dir"):
                messages.append(f"{name} is not a variable of core, so it is ignored. Give `core run` {flag(word)}.")
            elif match := nearest(word, known, cutoff=0.7):
                messages.append(
                    f"{name} is not a variable of core, so it is ignored. Did you mean CORE_{match.upper()}?"
                )
    return messages


def parse_settings(given: Mapping[str, Any], spelt: Callable[[str, Any], str] | None = None) -> dict[str, Any]:
    """Check the settings that are set. `spelt` gives one as the user did, for the error."""
    parsed = {}
    for name, value in given.items():
        if name not in SETTINGS:
            raise UsageError(f"There is no setting {name!r}. {suggest(name, SETTINGS)}")
        if not _is_unset(value):
            try:
                parsed[name] = getattr(Config(**{name: value}), name)
            except _Invalid as error:
                raise UsageError(f"{spelt(name, value)} is not valid. {error.cure}" if spelt else error) from None
    return parsed


@frozen(kw_only=True)
class Launch:
    """What `core run` and `core.launch` tell their ranks, through one variable."""

    VARIABLE = "_CORE_LAUNCH"

    flags: dict[str, Any] = field(converter=parse_settings)
    accelerator: str
    strategy: str
    launcher: str
    outer_environment: str | None  # the launcher's own, if its ranks have to choose theirs anew
    device_count: int
    warned: list[str]

    @classmethod
    def read(cls, environ: Mapping[str, str]) -> Launch | None:
        return cls(**json.loads(environ[cls.VARIABLE])) if environ.get(cls.VARIABLE) else None

    def encode(self) -> str:
        return json.dumps(attrs.asdict(self))


def resolve(arguments: Mapping[str, Any], environ: Mapping[str, str], launch: Launch | None = None) -> Config:
    """Combine the sources. Arguments and flags beat variables, and must not contradict each other."""
    settings = parse_settings(arguments)
    for name, value in launch.flags.items() if launch else ():
        if settings.setdefault(name, value) != value:
            raise UsageError(
                f"The script asks for {name}={settings[name]!r}, but it was started with {flag(name, value)}. "
                f"Remove one of the two, or start it with {flag(name, settings[name])}."
            )
    variables = {name: environ.get(f"CORE_{name.upper()}") for name in FLAG_SETTINGS if name not in settings}
    settings |= parse_settings(variables, lambda name, value: f"CORE_{name.upper()}={value!r}")
    if launch and settings.get("environment") == launch.outer_environment:
        settings.pop("environment", None)
    config = Config(**settings)
    if launch and config.device_count not in (None, launch.device_count):
        raise UsageError(
            f"The script asks for devices={config.devices!r}, but the launcher had to choose before the script ran, "
            f"and chose {launch.device_count}. Add {flag('devices', config.devices)} to `core run`."
        )
    return attrs.evolve(config, devices=launch.device_count) if launch and config.devices is None else config
