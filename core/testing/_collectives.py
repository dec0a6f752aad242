"""Checks of the collectives. Each rank can work out what every other sends."""

from __future__ import annotations

import statistics
import time
from typing import Any

import torch
from torch import Tensor

from core._contracts.values import Group
from core._runtime import Runtime
from core.testing._probe import Check, Probe

_LARGE = 4 * 2**20  # float32 numbers


def _dtypes(rt: Runtime) -> list[torch.dtype]:
    """List the dtypes that every device needs, and those of the precisions that the accelerator declares."""
    kinds = {precision.partition("-")[0] for precision in rt.accelerator.precisions}
    optional = {"bf16": torch.bfloat16, "16": torch.float16, "64": torch.float64}
    return [torch.float32, torch.int64, torch.bool, *(dtype for kind, dtype in optional.items() if kind in kinds)]


def _sent(rank: int, dtype: torch.dtype = torch.float32, rows: int = 2) -> Tensor:
    values = (torch.arange(rows * 3).reshape(rows, 3) + 7 * rank) % 101
    if dtype == torch.int64:  # a float32 would round these
        return values + 2**24 + 1
    return values % 2 == 0 if dtype == torch.bool else values.to(dtype)


def _all(rt: Runtime, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.stack([_sent(rank, dtype) for rank in range(rt.world_size)])


def _everyone(rt: Runtime) -> Group | None:
    """Name all ranks where some read the same data, since a sum over those has to be asked for."""
    return rt.new_group(range(rt.world_size)) if rt.data_group else None


def all_gather(probe: Probe) -> None:
    rt, rank = probe.rt, probe.rt.global_rank
    for dtype in _dtypes(rt):
        probe.expect("the gathered tensor", rt.all_gather(_sent(rank, dtype).to(rt.device)), _all(rt, dtype))
    result = rt.all_gather(ours := _sent(rank).to(rt.device, copy=True))
    probe.expect("the device of the result", result.device.type, rt.device.type)
    ours.zero_()
    probe.expect("the result after its input has changed", result, _all(rt))
    ragged = rt.all_gather(_sent(rank, rows=rank % 3).to(rt.device), _everyone(rt), cat_dim=0)
    probe.expect("ragged parts", ragged, torch.cat([_sent(each, rows=each % 3) for each in range(rt.world_size)]))


def gather_gradients(probe: Probe) -> None:
    rt, size = probe.rt, probe.rt.world_size
    ours = _sent(rt.global_rank).to(rt.device).requires_grad_()
    gathered = rt.all_gather(ours, _everyone(rt), sync_grads=True)
    probe.expect("requires_grad with sync_grads=True", gathered.requires_grad, True)
    if gathered.requires_grad:
        torch.autograd.backward((gathered * (_all(rt) * (rt.global_rank % 8 + 1)).to(rt.device)).sum())
        probe.expect("the input's gradient", ours.grad, _sent(rt.global_rank) * sum(at % 8 + 1 for at in range(size)))
    probe.expect("requires_grad without sync_grads", rt.all_gather(ours).requires_grad, False)


def all_reduce(probe: Probe) -> None:
    rt, group = probe.rt, _everyone(probe.rt)
    for dtype in (torch.float32, torch.int64):
        ours, everyone = _sent(rt.global_rank, dtype).to(rt.device), _all(rt, dtype)
        for op, expected in {"sum": everyone.sum(0), "min": everyone.amin(0), "max": everyone.amax(0)}.items():
            probe.expect(f"the {op}", rt.all_reduce(ours, op, group), expected)
        probe.expect("the input afterwards", ours, everyone[rt.global_rank])
    mean = rt.all_reduce(_sent(rt.global_rank).to(rt.device), "mean").cpu()
    probe.expect("the mean times the ranks", (mean * rt.world_size).round(), _all(rt).sum(0))
    factors = torch.tensor([[rank + 2.0 if rank < 4 else 1] for rank in range(rt.world_size)])
    probe.expect("the product", rt.all_reduce(factors[rt.global_rank].to(rt.device), "product", group), factors.prod(0))


def broadcast(probe: Probe) -> None:
    rt = probe.rt
    for src in {0, rt.world_size - 1}:
        for dtype in _dtypes(rt):
            ours = _sent(rt.global_rank, dtype).to(rt.device)
            probe.expect(f"rank {src}'s tensor", rt.broadcast_(ours, src), _sent(src, dtype))
        # A size goes first, and a wrong one would put the ranks out of step.
        if not rt.all_reduce(len(probe.problems), "max"):
            probe.expect(f"rank {src}'s value", rt.broadcast({"from": rt.global_rank}, src), {"from": src})


def all_to_all(probe: Probe) -> None:
    rt, rank, size = probe.rt, probe.rt.global_rank, probe.rt.world_size
    expected = torch.stack([_sent(each, rows=size)[rank] for each in range(size)])
    probe.expect("what arrived", rt.all_to_all(_sent(rank, rows=size).to(rt.device)), expected)


def groups(probe: Probe) -> None:
    rt = probe.rt
    # Where it can, the size divides the world's, which some hardware needs.
    size = next((size for size in range(2, rt.world_size) if rt.world_size % size == 0), 2)
    group = rt.new_group({*range(size - 1), rt.world_size - 1})
    if rt.global_rank in group.ranks:
        ours, members = _sent(rt.global_rank).to(rt.device), _all(rt)[list(group.ranks)]
        probe.expect("the group's gathered tensor", rt.all_gather(ours, group), members)
        probe.expect("the group's sum", rt.all_reduce(ours, "sum", group), members.sum(0))


def barrier(probe: Probe) -> None:
    rt = probe.rt
    started = time.monotonic()
    rt.all_reduce(1, "max")  # no rank leaves this before all have started their clocks
    time.sleep(0.5 if rt.is_distributed and rt.global_rank == rt.world_size - 1 else 0)
    rt.barrier()
    early = rt.all_reduce(int(time.monotonic() - started < 0.4), "max")
    probe.expect("that ranks wait for a late one", not (rt.is_distributed and early), True)


def speed(rt: Runtime) -> dict[str, Any]:
    group = _everyone(rt)

    def median(size: int, repeats: int) -> float:
        tensor, times = torch.zeros(size).to(rt.device), []
        for _ in range(repeats + 1):
            started = time.perf_counter()
            rt.all_reduce(tensor, "sum", group)
            rt.accelerator.synchronize(rt.device)
            times.append(time.perf_counter() - started)
        return statistics.median(times[1:])

    return {"latency": median(1, 30), "bandwidth": 4 * _LARGE / median(_LARGE, 3)}


CHECKS = (
    Check(all_gather, "the all_gather hook and Strategy.all_gather"),
    Check(gather_gradients, "the all_gather hook with sync_grads, and Strategy.all_reduce"),
    Check(all_reduce, "Strategy.all_reduce"),
    Check(broadcast, "Strategy.broadcast"),
    Check(all_to_all, "Strategy.all_to_all"),
    Check(groups, "Strategy.new_group, and `group` in the collectives"),
    Check(barrier, "Strategy.barrier"),
)
