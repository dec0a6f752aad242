"""The CPU accelerator. A "device" is a process with a share of the cores."""

from __future__ import annotations

import contextlib
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING

import core

if TYPE_CHECKING:
    import torch


def cpu_quota(proc: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> float:
    """How many cores' worth of time this process's control groups allow, as in a container with a CPU limit."""
    quota = math.inf
    with contextlib.suppress(OSError):
        for _, controllers, path in (line.split(":", 2) for line in proc.read_text().splitlines()):
            if not controllers or "cpu" in controllers.split(","):
                inner = Path(path.lstrip("/"))
                quota = min(quota, *(_limit(root / controllers / folder) for folder in (inner, *inner.parents)))
    return quota


def _limit(folder: Path) -> float:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # no such file, or the word "max"
            time, period = map(int, " ".join((folder / name).read_text() for name in names).split())
            return time / period if time > 0 else math.inf
    return math.inf


def _allowed(process: int) -> int:
    try:
        return len(os.sched_getaffinity(process))
    except (AttributeError, OSError):
        return os.cpu_count() or 1


class Cpu(core.Accelerator):
    name = "cpu"
    precisions = ("32", "64", "bf16-mixed", "16-mixed", "bf16-true", "16-true")
    distributed_backend = "gloo"
    fork_safe = True

    def device_count(self) -> int:
        return max(1, math.floor(min(_allowed(0), cpu_quota())))

    def select_devices(self, devices: int | tuple[int, ...] | None) -> tuple[int, ...]:
        """One by default, since one process already uses every core. There may be more processes than cores."""
        return devices if isinstance(devices, tuple) else tuple(range(devices or 1))

    def device(self, index: int) -> torch.device:
        import torch

        return torch.device("cpu")

    def setup(self, device: torch.device, environment: core.Environment) -> None:
        import torch

        self._threads_before = torch.get_num_threads()
        if os.environ.get("OMP_NUM_THREADS"):
            return
        ranks = environment.local_world_size
        # Fewer cores than the parent has: the launcher has given this rank cores of its own.
        pinned = environment.may_bind_devices and _allowed(0) < _allowed(os.getppid())
        cores = min(_allowed(0) / (1 if pinned else ranks), cpu_quota() / ranks)
        if (threads := max(1, math.floor(cores))) < self._threads_before:
            torch.set_num_threads(threads)

    def teardown(self, device: torch.device) -> None:
        import torch

        if torch.get_num_threads() != self._threads_before:
            torch.set_num_threads(self._threads_before)


@core.hookimpl
def create_accelerator() -> core.Offer:
    return core.Offer("cpu", 0, Cpu, reason=f"{Cpu().device_count()} usable core(s)")
