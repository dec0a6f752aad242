"""Share a machine's cores among its ranks."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable
from pathlib import Path

import core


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


def usable_cores() -> int:
    return max(1, math.floor(min(_allowed(0), cpu_quota())))


def limit_threads(environment: core.Environment) -> Callable[[], None]:
    """Give torch this rank's share, unless the user has set OMP_NUM_THREADS. Returns a function that undoes it."""
    import torch

    before, ranks = torch.get_num_threads(), environment.local_world_size
    # Fewer cores than the parent has: the launcher has given this rank cores of its own.
    pinned = environment.may_bind_devices and _allowed(0) < _allowed(os.getppid())
    threads = max(1, math.floor(min(_allowed(0) / (1 if pinned else ranks), cpu_quota() / ranks)))
    if threads < before and not os.environ.get("OMP_NUM_THREADS"):
        torch.set_num_threads(threads)
    return lambda: torch.set_num_threads(before) if torch.get_num_threads() != before else None
