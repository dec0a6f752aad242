"""Time an exchange between the neighbours in a ring, to tell one rank's slow link from a slow network."""

from __future__ import annotations

import statistics
import time

import torch

from core._contracts.values import Group
from core._distributed.communicator import Communicator
from core._distributed.objects import gather_objects

_NUMBERS, _REPEATS = 2**17, 7


def time_links(comm: Communicator) -> dict[tuple[int, int], float]:
    """Return the seconds by pair of ranks. On three machines or more, one rank stands for each. It is a collective."""
    strategy, nodes = comm.strategy, gather_objects(comm, comm.strategy.environment.node_rank)
    ring = [nodes.index(node) for node in dict.fromkeys(nodes)] if len(set(nodes)) > 1 else list(range(len(nodes)))
    if len(ring) < 3 or strategy.accelerator.lazy:
        return {}
    pairs = [(min(each), max(each)) for each in zip(ring, [*ring[1:], ring[0]], strict=True)]
    groups, found = {pair: Group(pair, strategy.new_group(pair)) for pair in pairs}, {}
    for turn in (pairs[:-1:2], pairs[1:-1:2], pairs[-1:]):  # no rank is in two pairs of a turn
        for pair in (pair for pair in turn if comm.rank in pair):
            found[pair] = statistics.median(_time_once(comm, groups[pair]) for _ in range(_REPEATS))
        strategy.barrier()
    return {pair: seconds for each in gather_objects(comm, found) for pair, seconds in each.items()}


def _time_once(comm: Communicator, group: Group) -> float:
    numbers, started = torch.zeros(_NUMBERS).to(comm.device), time.perf_counter()
    comm.reduce(numbers, "sum", group)[0].item()
    return time.perf_counter() - started
