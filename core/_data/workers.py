"""What runs in a loader's worker processes."""

from __future__ import annotations

import copy
import os
import threading
from collections.abc import Callable
from typing import Any

from attrs import field, frozen
from torch.utils.data import DataLoader

from core._utils import compat
from core._utils.processes import die_with_parent, outlast_stop_signals
from core._utils.seeds import seed_host


def variant(loader: DataLoader[Any], **changes: Any) -> DataLoader[Any]:
    """A copy with other settings. A subclass keeps its state, which calling its constructor again could lose."""
    result = copy.copy(loader)
    vars(result).update(changes, in_order=True)
    compat.forget_workers(result)
    if result.num_workers:
        result.worker_init_fn = _Start(loader.worker_init_fn, threading.current_thread() is threading.main_thread())
    return result


@frozen
class _Start:
    users: Callable[[int], None] | None
    from_main_thread: bool
    rank_process: int = field(factory=os.getpid)

    def __call__(self, worker: int) -> None:
        if self.from_main_thread:  # a worker that is stuck writing to a dead rank would never notice by itself
            die_with_parent()
        outlast_stop_signals(self.rank_process)
        if self.users:
            self.users(worker)


@frozen
class Seeded:
    """An index that seeds the worker which unpickles it, and arrives as the plain index.

    A batch's random augmentation then depends on its place in the run alone, and not on which worker loads it or on
    what that worker loaded before. The dataset needs no wrapper for it.
    """

    index: Any
    seed: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self.index, self.seed)


def _arrive(index: Any, seed: int) -> Any:
    seed_host(seed)
    return index
