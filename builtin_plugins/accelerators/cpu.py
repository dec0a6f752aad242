"""The CPU accelerator. A "device" is a process with a share of the cores."""

from __future__ import annotations

from typing import TYPE_CHECKING

import core
from builtin_plugins.cores import limit_threads, usable_cores

if TYPE_CHECKING:
    import torch


class Cpu(core.Accelerator):
    name = "cpu"
    precisions = ("32", "64", "bf16-mixed", "16-mixed", "bf16-true", "16-true")
    distributed_backend = "gloo"
    fork_safe = True

    def device_count(self) -> int:
        return usable_cores()

    def select_devices(self, devices: int | tuple[int, ...] | None) -> tuple[int, ...]:
        """Choose one by default, since one process already uses every core. There may be more than cores."""
        return devices if isinstance(devices, tuple) else tuple(range(devices or 1))

    def device(self, index: int) -> torch.device:
        import torch

        return torch.device("cpu")

    def setup(self, device: torch.device, environment: core.Environment) -> None:
        self._free_threads = limit_threads(environment)

    def teardown(self, device: torch.device) -> None:
        self._free_threads()


@core.hookimpl
def create_accelerator() -> core.Offer:
    return core.Offer("cpu", 0, Cpu, reason=f"{Cpu().device_count()} usable core(s)")
