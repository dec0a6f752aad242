"""torchrun reads each of its flags from a `PET_*` variable too. `core run` takes its place, and so reads the same."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

_FLAGS = {
    "PET_NNODES": "nodes",
    "PET_NPROC_PER_NODE": "devices",
    "PET_RDZV_ENDPOINT": "rendezvous",
    "PET_MAX_RESTARTS": "max_restarts",
    "PET_LOG_DIR": "log_dir",
}
# An environment reads the first three. The others choose among ways that all end alike here.
_KNOWN = ("NODE_RANK", "MASTER_ADDR", "MASTER_PORT", "RDZV_ID", "RDZV_BACKEND", "STANDALONE", "START_METHOD")
_DEFAULT_PORT = 29400


class Default(NamedTuple):
    value: str
    written: str


def torchrun_defaults(environ: Mapping[str, str]) -> tuple[dict[str, Default], list[str]]:
    """Read the variables, by the names of our flags. Also returns a warning for those that we have no flag for."""
    variables = {name: text for name, value in environ.items() if name.startswith("PET_") and (text := value.strip())}
    found = {_FLAGS[name]: Default(text, f"{name}={text}") for name, text in variables.items() if name in _FLAGS}
    if "devices" in found and found["devices"].value.lower() in ("auto", "cpu", "gpu", "xpu"):
        del found["devices"]
    if "nodes" not in found:  # it is 1
        found.pop("rendezvous", None)
    if (place := found.get("rendezvous")) and not re.search(r":\d+$", place.value):
        found["rendezvous"] = Default(f"{place.value}:{_DEFAULT_PORT}", place.written)
    ignored = sorted(name for name in variables if name not in _FLAGS and name[4:] not in _KNOWN)
    return found, [f"core run has no counterpart of torchrun's {', '.join(ignored)}, and ignores it."] * bool(ignored)
