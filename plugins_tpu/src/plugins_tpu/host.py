"""This machine's TPUs, from files alone."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from pathlib import Path

from attrs import frozen

ROOT = Path("/")
_GOOGLE = "0x1ae0"


@frozen
class Generation:
    """A kind of TPU.

    Attributes:
        name: Google's name for it.
        topologies: The shape of the slice, for each number of ranks that one host can run on its own.
        devices_per_chip: Above 1, a shape has this as its fourth number.
    """

    name: str
    topologies: Mapping[int, tuple[int, ...]]
    devices_per_chip: int = 1


_CUBE = {1: (1, 1, 1), 2: (1, 2, 1), 4: (2, 2, 1), 8: (2, 2, 2)}
_FLAT = {1: (1, 1, 1), 4: (2, 2, 1), 8: (2, 4, 1)}
_BY_PCI_ID = {
    "0x005e": Generation("TPU v4", _CUBE),
    "0x0062": Generation("TPU v5p", _CUBE),
    "0x0063": Generation("TPU v5e", _FLAT),
    "0x006f": Generation("TPU v6e", _FLAT),
    "0x0076": Generation("TPU v7", {2: (1, 1, 1, 2), 4: (1, 2, 1, 2), 8: (2, 2, 1, 2)}, devices_per_chip=2),
}
_V2_AND_V3 = "0x0027"


@frozen
class Tpus:
    generation: Generation
    count: int


class NoTpu(Exception):
    def __init__(self, reason: str, is_present: bool) -> None:
        super().__init__(reason)
        self.is_present = is_present


def find_tpus() -> Tpus:
    """Count the devices as TorchTPU does: those on the PCI bus that have a file in /dev/vfio."""
    kinds, count = [], 0
    for card in sorted((ROOT / "sys/bus/pci/devices").glob("*")):
        with contextlib.suppress(OSError):
            if (card / "vendor").read_text().strip() == _GOOGLE:
                kinds.append(kind := (card / "device").read_text().strip())
                count += kind in _BY_PCI_ID and (ROOT / "dev/vfio" / (card / "iommu_group").readlink().name).exists()
    generation = next((_BY_PCI_ID[kind] for kind in kinds if kind in _BY_PCI_ID), None)
    if generation and count:
        return Tpus(generation, count)
    if generation:
        cure = "In a container, start it with access to that folder; on a TPU VM without it, use plugins_xla"
        raise NoTpu(f"this machine has a {generation.name}, but /dev/vfio shows none of its devices. {cure}", True)
    if _V2_AND_V3 in kinds:
        raise NoTpu("TorchTPU does not run on this machine's TPU v2 or v3; use plugins_xla", True)
    raise NoTpu("this machine has no TPU", False)
