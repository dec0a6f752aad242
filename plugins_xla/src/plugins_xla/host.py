"""What this machine has, from files and metadata alone."""

from __future__ import annotations

import contextlib
import math
import os
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

PCI = Path("/sys/bus/pci/devices")
_GOOGLE = "0x1ae0"
# Devices on a chip, by PCI id: v2 and v3, v4, v5e, v6e, 7x, and two for testing.
_DEVICES_OF_CHIP = {"0x0027": 2, "0x005e": 1, "0x0063": 1, "0x006f": 1, "0x0076": 1, "0x0056": 1, "0x0062": 1}
_OTHER_PLUGIN = (
    "plugins_tpu, which is for TPUs from v4 on, torch 2.11 to 2.15 and Python 3.11 or newer: in a clone of core, run "
    "`pip install . './plugins_tpu[tpu]'` in an environment without plugins_xla"
)
FOR_SHARDS = f"To shard a model across a pod, use {_OTHER_PLUGIN}."


def chips() -> list[int]:
    """Count the devices of each chip of this machine."""
    found = []
    for card in PCI.glob("*"):
        with contextlib.suppress(OSError):
            if (card / "vendor").read_text().strip() == _GOOGLE:
                found.append(_DEVICES_OF_CHIP.get((card / "device").read_text().strip(), 0))
    return [devices for devices in found if devices]


def _size(bounds: str) -> int | None:
    sizes = [int(each) for each in os.environ.get(bounds, "").split(",") if each.strip().isdecimal()]
    return math.prod(sizes) if sizes else None


def is_one_process() -> bool:
    """Whether the user has told libtpu that one process holds all the chips that take part."""
    return _size("TPU_PROCESS_BOUNDS") == 1


def visible_chips() -> int | None:
    """Count the chips that the user has named. In its workers, torch_xla sets this variable itself."""
    named = {each.strip() for each in os.environ.get("TPU_VISIBLE_CHIPS", "").split(",")} - {""}
    return len(named) if named and (is_one_process() or "PJRT_LOCAL_PROCESS_RANK" not in os.environ) else None


def tpu_devices() -> int:
    return sum(chips()[: visible_chips()])


def requested_runtime() -> str:
    return os.environ.get("PJRT_DEVICE", "").strip().partition("_")[0]


def runtime_name() -> str:
    return requested_runtime() or ("TPU" if tpu_devices() else "CPU")


def is_pod() -> bool:
    """Whether variables show a pod. A TPU VM may keep this in its metadata server, which we do not ask."""
    several = "," in os.environ.get("TPU_WORKER_HOSTNAMES", "").strip(", ") or (_size("TPU_HOST_BOUNDS") or 1) > 1
    return several and not is_one_process()


def _series(distribution: str) -> str | None:
    try:
        return ".".join(metadata.version(distribution).split(".")[:2])
    except metadata.PackageNotFoundError:
        return None


def problem(runtime: str, tpus: int) -> str | None:
    """Say why torch_xla would fail, or fall back to the CPU without saying so; with the cure."""
    ours, torch = _series("torch_xla"), _series("torch")
    instead = f"; or, for a newer torch, use {_OTHER_PLUGIN}" if tpus and torch != "2.9" else ""
    if ours is None:
        return f"torch_xla is not installed; run: pip install 'torch==2.9.*' 'torch_xla==2.9.*'{instead}"
    if ours != torch:
        return f"torch_xla {ours} needs torch {ours}, not {torch}; run: pip install 'torch=={ours}.*'{instead}"
    if runtime != runtime.upper():
        return f"PJRT_DEVICE={runtime} is not a runtime that XLA knows; set PJRT_DEVICE={runtime.upper()}"
    if runtime == "CUDA":
        return "PJRT_DEVICE=CUDA is set, but torch_xla has no CUDA runtime; unset it, and use plugins_cuda"
    if runtime == "TPU" and not tpus:
        return "PJRT_DEVICE=TPU is set, but this machine has no TPU; unset it, or set PJRT_DEVICE=CPU"
    if runtime == "TPU" and not (os.environ.get("TPU_LIBRARY_PATH") or find_spec("libtpu")):
        return (
            "this machine has a TPU, but libtpu is missing; it is the extra plugins_xla[tpu], "
            f"or run: pip install 'torch_xla[tpu]=={ours}.*'"
        )
    return None
