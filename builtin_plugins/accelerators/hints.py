"""Name the plugin to install, and warn where its hardware is present."""

from __future__ import annotations

import contextlib
import os
from importlib.util import find_spec
from pathlib import Path

import core

ROOT = Path("/")
# The PCI ids of the TPUs that TorchTPU runs on, from v4 on, and of those that need torch_xla.
_TPU_VENDOR, _TPUS, _OLD_TPUS = "0x1ae0", ("0x005e", "0x0062", "0x0063", "0x006f", "0x0076"), ("0x0027", "0x0056")


def _has_gpu() -> bool:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")
    return not hidden and any((ROOT / "dev").glob("nvidia[0-9]*"))


def _has_tpu(kinds: tuple[str, ...]) -> bool:
    with contextlib.suppress(OSError):
        return any(
            (card / "vendor").read_text().strip() == _TPU_VENDOR and (card / "device").read_text().strip() in kinds
            for card in (ROOT / "sys/bus/pci/devices").iterdir()
        )
    return False


@core.hookimpl
def create_accelerator(config: core.Config) -> list[core.Decline]:
    declines = []
    if meant := {"gpu": "cuda", "mps": "torch", "xpu": "torch"}.get(asked := config.accelerator or ""):
        declines.append(core.Decline(asked, f"the accelerator for it is named {meant!r}"))
    for name, hardware, present, extra in (
        ("cuda", "an NVIDIA GPU", _has_gpu, ""),
        ("tpu", "a TPU", lambda: _has_tpu(_TPUS), "[tpu]"),
        ("xla", "a TPU", lambda: _has_tpu(_OLD_TPUS), "[tpu]"),
    ):
        spec = find_spec(f"plugins_{name}")
        if not spec or not spec.origin:  # without an origin it is only the source folder of a clone
            cure = f"plugins_{name} is not installed; in a clone of core, run: pip install . './plugins_{name}{extra}'"
            found = present()
            declines.append(core.Decline(name, f"this machine has {hardware}, but {cure}" if found else cure, found))
    return declines
