"""Collectives on XLA's CPU runtime. A TPU never comes here.

That runtime pairs only replicas which run the very same executable, and each thread would compile its own. So the
collective gets a graph to itself, and the threads submit it one at a time: the first compiles, the rest hit the cache.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

import core

if TYPE_CHECKING:
    from torch import Tensor

# These belong to the process, because its threads have nothing else in common.
_turn = threading.Lock()
_gates: dict[tuple[int, ...], tuple[threading.Barrier, set[int]]] = {}


def take_turns(
    collective: Callable[[Tensor], Tensor], tensor: Tensor, members: tuple[int, ...], rank: int, timeout: float
) -> Tensor:
    import torch_xla

    gate, waiting = _gates.setdefault(members, (threading.Barrier(len(members)), set()))
    torch_xla.sync(wait=True)  # whatever differs by rank ends here
    result = collective(tensor)
    waiting.add(rank)
    try:
        gate.wait(timeout)
    except threading.BrokenBarrierError:
        raise core.CoreError(
            f"After {timeout:g} s, rank(s) {sorted(set(members) - waiting)} have not joined rank {rank} in a "
            "collective. Every rank has to make the same calls in the same order, `save` included."
        ) from None
    with _turn:
        torch_xla.sync()
    waiting.discard(rank)
    gate.wait()
    return result
