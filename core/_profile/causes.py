"""From the ranks' times, the slow rank and the likely cause, with its cure."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from core._profile.clock import BACKWARD, DATA, EXCHANGE, FORWARD, SCRIPT, STEP, WAITING

Step = Mapping[str, float]  # seconds by phase

COMPUTE = (FORWARD, BACKWARD, STEP, SCRIPT)
# A rank is slow in a phase if, in nearly every step, it needs more than the others by all of these.
_FACTOR, _SECONDS, _SHARE_OF_STEP, _SHARE_OF_STEPS = 1.5, 0.015, 0.15, 0.8
# It is slow too if it stalls for this many seconds more than once, and that takes a third of the time.
_STALL = 0.2

_LOADER = "Give the DataLoader more num_workers, keep the data on a local disk, or prepare the samples in advance."
_LINK = "Check its network card and cable, and which interface it uses; or leave its machine out."
_OF_COMPUTE = {
    FORWARD: ("in the model's forward", "Its samples may be longer, or its device is throttled, shared or faulty."),
    BACKWARD: ("in the backward", "Its samples may be longer, or its device is throttled, shared or faulty."),
    STEP: ("in the optimizer's step", "Its device may be throttled, shared or faulty."),
    SCRIPT: ("in the script's own code", "Do what only this rank does, such as logging or evaluating, less often."),
}


def seconds_in(steps: Sequence[Step], *phases: str) -> float:
    return statistics.fmean(sum(step.get(phase, 0) for phase in phases) for step in steps)


def _excess(ranks: Sequence[Sequence[Step]], *phases: str) -> tuple[float, int]:
    """Return by how many seconds one rank is slower in these phases of a mean step, or 0, and that rank."""
    times = [[sum(step.get(phase, 0) for phase in phases) for step in steps] for steps in ranks]
    usual = list(map(statistics.median_low, zip(*times, strict=False)))

    def of(rank: int) -> float:
        wholes, delays = [sum(step.values()) for step in ranks[rank]], []
        for own, others, whole in zip(times[rank], usual, wholes, strict=False):
            is_late = own - others >= max((_FACTOR - 1) * others, _SECONDS, _SHARE_OF_STEP * whole)
            delays.append(own - others if is_late else 0)
        stalls = [each for each in delays if each >= _STALL]
        is_steady = sum(map(bool, delays)) >= _SHARE_OF_STEPS * len(delays)
        return statistics.fmean(delays) if is_steady or (len(stalls) > 1 and sum(stalls) >= sum(wholes) / 3) else 0

    return max((of(rank), rank) for rank in range(len(ranks)))


def judge(
    ranks: Sequence[Sequence[Step]], links: Mapping[tuple[int, int], float], run: Mapping[str, Any]
) -> tuple[int | None, str]:
    """Return the slow rank, if any, and the cause. `links` has the seconds of an exchange between two ranks."""
    (data, reader), (compute, worker) = _excess(ranks, DATA), _excess(ranks, *COMPUTE)
    if data and data >= compute:
        return reader, f"Rank {reader} needs {data:.3g} s more than the others for its data in a mean step. {_LOADER}"
    if compute:
        gaps = {
            each: seconds_in(ranks[worker], each) - min(seconds_in(steps, each) for steps in ranks) for each in COMPUTE
        }
        where, cure = _OF_COMPUTE[max(gaps, key=gaps.__getitem__)]
        return (
            worker,
            f"Rank {worker} needs {compute:.3g} s more than the others to compute in a mean step, {where}. {cure}",
        )
    # A rank that is slow to hand its tensors to the back end leaves the others waiting inside that.
    late, sender = _excess(ranks, EXCHANGE)
    if late and max(seconds_in(steps, WAITING) for steps in ranks) - seconds_in(ranks[sender], WAITING) > late / 2:
        return (
            sender,
            f"Rank {sender}'s link is slow: all are waiting {late:.3g} s for its exchanges in a mean step. {_LINK}",
        )
    if (rank := _slow_end(links)) is not None:
        factor = min(seconds for pair, seconds in links.items() if rank in pair) / min(links.values())
        return (
            rank,
            f"Rank {rank}'s link is slow: its peers are waiting {factor:.0f} times as long as others. {_LINK}",
        )
    return None, f"{'No rank is slower than the others. ' * (len(ranks) > 1)}{_of_all(ranks, run)}"


def _slow_end(links: Mapping[tuple[int, int], float]) -> int | None:
    """Find the one rank both of whose links in a ring are slow."""
    slow = [pair for pair, seconds in links.items() if seconds > 3 * min(links.values()) + 0.01]
    ends = [rank for rank in {rank for pair in slow for rank in pair} if sum(rank in pair for pair in slow) == 2]
    return ends[0] if len(ends) == 1 else None


def share_of(ranks: Sequence[Sequence[Step]], *phases: str) -> float:
    total = sum(seconds_in(steps, DATA, *COMPUTE, EXCHANGE, WAITING) for steps in ranks)
    return sum(seconds_in(steps, *phases) for steps in ranks) / total


def _of_all(ranks: Sequence[Sequence[Step]], run: Mapping[str, Any]) -> str:
    if (share := share_of(ranks, DATA)) > 0.25:
        return f"Loading data takes {share:.0%} of a step. {_LOADER}"
    if (share := share_of(ranks, EXCHANGE, WAITING)) > 0.33:
        return (
            f"Waiting for exchanges takes {share:.0%} of a step. Give each rank more work between them, with a larger "
            "batch or with accumulation under no_sync; or check the network, and compare meshes with `core plan`."
        )
    faster = ["torch.compile", *["--precision bf16-mixed"] * (run["precision"] == "32" and run["device"] != "cpu")]
    faster += ["leaving out --recompute"] * run["recompute"]
    return f"Computing takes {share_of(ranks, *COMPUTE):.0%} of a step. To go faster, try {' or '.join(faster)}."
