"""The `mesh` setting: how it is written, and whether it fits the devices."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Mapping
from typing import Any

from core._contracts.errors import UsageError

OWN_AXES = ("replicate", "shard")  # the others come from plugins
_CURE = "Give a size for each axis that you use, as in replicate=2,shard=-1,tensor=2."
# What other libraries call them.
ELSEWHERE = {"dp": "replicate", "ddp": "replicate", "data": "replicate", "dp_replicate": "replicate"}
ELSEWHERE |= {"fsdp": "shard", "dp_shard": "shard", "tp": "tensor", "model": "tensor"}
ELSEWHERE |= {"cp": "context", "sp": "context", "sequence": "context", "ep": "expert"}


def parse_mesh(value: Any) -> dict[str, int]:
    """Return the size of each axis. Raises a `ValueError` with the cure. Only the ranking knows all axes' names."""
    if isinstance(value, str):
        text = re.sub(r"\s*[=:]\s*", "=", re.sub(r"""[{}"']""", "", value))
        pairs: list[Any] = [item.split("=") for item in re.split(r"[\s,;]+", text) if item]
    else:
        pairs = list(value.items()) if isinstance(value, Mapping) else []
    if not pairs or any(len(pair) != 2 for pair in pairs):
        raise ValueError(_CURE)
    sizes: dict[str, int] = {}
    for name, size in pairs:
        if not (axis := str(name).strip().lower()):
            raise ValueError(_CURE)
        if axis in sizes:
            raise ValueError(f"It names {axis} twice. {_CURE}")
        sizes[axis] = _size(axis, size)
    if list(sizes.values()).count(-1) > 1:
        raise ValueError("Only one axis may be -1, which takes the devices that the others leave.")
    return dict.fromkeys(OWN_AXES, 1) | sizes | {"tensor": sizes.get("tensor", 1)}


def _size(axis: str, value: Any) -> int:
    try:
        size = 0 if isinstance(value, bool) else int(value) if isinstance(value, str) else operator.index(value)
    except (TypeError, ValueError):
        size = 0
    if size != -1 and not 0 < size <= 2**20:
        raise ValueError(f"Give {axis} a whole number from 1 to 2**20, or -1 for the devices that are left.")
    return size


def written(mesh: Mapping[str, int]) -> str:
    return ",".join(f"{axis}={size}" for axis, size in mesh.items() if size != 1) or "replicate=1"


def fixed_size(mesh: Mapping[str, int]) -> int:
    """How many devices the axes need that are not -1."""
    return abs(math.prod(mesh.values()))


def fit(mesh: Mapping[str, int], devices: int) -> dict[str, int]:
    """The mesh on this many devices, with a size in place of -1."""
    needed, is_open = fixed_size(mesh), -1 in mesh.values()
    if devices == needed or (is_open and devices % needed == 0):
        return {axis: devices // needed if size == -1 else size for axis, size in mesh.items()}
    known = {axis: abs(size) for axis, size in mesh.items()}
    named = [axis for axis, size in mesh.items() if size != 1] or [OWN_AXES[0]]
    others = {axis: needed // known[axis] for axis in (*named, OWN_AXES[0])}
    fitting = [written(known | {axis: devices // rest}) for axis, rest in others.items() if devices % rest == 0]
    raise UsageError(
        f"The mesh {written(mesh)} needs {'a multiple of ' * is_open}{needed} device(s), and this run has {devices}. "
        f"Start it on {needed} with `core run --devices {needed}`, or give sizes that multiply to {devices}: "
        f"{' or '.join(dict.fromkeys(fitting)) or written({named[0]: devices})}."
    )
