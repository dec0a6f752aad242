"""How the back end behaves, where back ends differ. Nothing here passes or fails: it is for a report."""

from __future__ import annotations

import platform
import time
from typing import Any

import torch
import torch.distributed as dist

from core._plugins.discovery import core_version
from core._runtime import Runtime

_LATE = 0.5  # the seconds by which the last rank comes late


def system(rt: Runtime) -> dict[str, Any]:
    name = getattr(getattr(torch, rt.device.type, None), "get_device_name", None)
    return {
        "versions": f"core {core_version()}, torch {torch.__version__}, Python {platform.python_version()}",
        "machine": f"{platform.system()} {platform.machine()}",
        "device": f"{rt.device} ({name(rt.device)})" if name else str(rt.device),
        "memory_figures": bool(rt.accelerator.memory_stats(rt.device)),
        "lazy": rt.accelerator.lazy,
    }


def collectives(rt: Runtime) -> dict[str, Any]:
    """Observe how the collectives behave, as rank 0 sees them. It is a collective."""
    has_group = dist.is_available() and dist.is_initialized()
    rt.strategy.all_reduce(torch.zeros(1).to(rt.device), "sum", None).item()  # a lazy device compiles it
    rt.barrier()
    time.sleep(_LATE * (rt.global_rank == rt.world_size - 1))
    started = time.monotonic()
    result = rt.strategy.all_reduce(torch.zeros(1).to(rt.device), "sum", None)
    returned = time.monotonic() - started
    result.item()
    return {
        "backend": str(dist.get_backend()) if has_group else None,
        "ranks_are_threads": rt.strategy.ranks_share_process,
        "calls_return_at_once": returned < _LATE / 2,
        "takes_cpu_tensors": _takes_cpu_tensors() if has_group else None,
    }


def _takes_cpu_tensors() -> bool:
    try:
        dist.all_reduce(torch.zeros(1, device="cpu"))
    except (RuntimeError, ValueError):
        return False
    return True


def close_waits_for_peers(rt: Runtime) -> bool:
    """Closes the runtime, on the last rank late."""
    rt.barrier()
    time.sleep(2 * _LATE * (rt.global_rank == rt.world_size - 1))
    started = time.monotonic()
    rt.close()
    return time.monotonic() - started > 1.6 * _LATE
