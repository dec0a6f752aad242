"""The GPUs that CUDA would see, asked of NVML."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from typing import Any

from attrs import frozen


class NoDriver(Exception):
    def __init__(self, reason: str, broken: bool) -> None:
        super().__init__(reason)
        self.broken = broken


@frozen
class Card:
    name: str
    uuid: str
    capability: tuple[int, int]
    instances: tuple[str, ...] = ()  # the UUIDs of its MIG instances
    fault: str | None = None  # why the driver cannot reach it


@frozen
class Driver:
    cuda_major: int
    cards: Sequence[Card]


def ask_driver() -> Driver:
    import pynvml as nvml

    try:
        nvml.nvmlInit()
        try:
            cards = []
            for index in range(nvml.nvmlDeviceGetCount()):
                try:
                    cards.append(_card(nvml, nvml.nvmlDeviceGetHandleByIndex(index)))
                except nvml.NVMLError_NoPermission:  # a scheduler has given it to another job
                    continue
                except nvml.NVMLError as error:  # it has fallen off the bus, which need not concern the others
                    cards.append(Card(f"GPU {index}", "", (0, 0), fault=str(error)))
            return Driver(nvml.nvmlSystemGetCudaDriverVersion_v2() // 1000, cards)
        finally:
            nvml.nvmlShutdown()
    except (nvml.NVMLError_LibraryNotFound, nvml.NVMLError_DriverNotLoaded):
        raise NoDriver("no NVIDIA driver is installed or loaded", broken=False) from None
    except nvml.NVMLError as error:
        raise NoDriver(
            f"the NVIDIA driver fails ({error}); check nvidia-smi, and reboot after an update", True
        ) from None


def _card(nvml: Any, handle: object) -> Card:
    instances = []
    with contextlib.suppress(nvml.NVMLError):  # most cards have no MIG
        for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle) if nvml.nvmlDeviceGetMigMode(handle)[0] else 0):
            with contextlib.suppress(nvml.NVMLError_NotFound):
                instances.append(nvml.nvmlDeviceGetUUID(nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index)))
    capability = nvml.nvmlDeviceGetCudaComputeCapability(handle)
    return Card(nvml.nvmlDeviceGetName(handle), nvml.nvmlDeviceGetUUID(handle), capability, tuple(instances))


def visible(cards: Sequence[Card], chosen: str | None) -> list[Card]:
    """Apply CUDA_VISIBLE_DEVICES as CUDA does: the first invalid entry ends the list, and a repeated one empties it."""
    found: list[Card] = []
    entries = [entry.strip() for entry in chosen.split(",")] if chosen is not None else map(str, range(len(cards)))
    by_uuid = (chosen or "").strip().startswith(("GPU-", "MIG-"))
    for entry in entries:
        if by_uuid:
            matches = [card for card in cards if _names(entry, card)]
        else:
            number = re.match(r"\+?[0-9]+", entry)
            matches = list(cards[int(number[0]) : int(number[0]) + 1]) if number else []
        if len(matches) != 1:
            break
        if matches[0].instances:  # a process gets one MIG instance, and nothing beside it
            return matches
        if matches[0] in found:
            return []
        found += matches
    return found


def _names(entry: str, card: Card) -> bool:
    if entry.startswith("MIG-GPU-"):  # the older spelling: MIG-<card>/<instance>/<instance>
        return bool(card.instances) and card.uuid.startswith(entry.removeprefix("MIG-").partition("/")[0])
    return len(entry) > len("GPU-") and any(uuid.startswith(entry) for uuid in (card.uuid, *card.instances))
