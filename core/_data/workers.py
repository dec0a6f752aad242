"""What runs in a loader's worker processes."""

from __future__ import annotations

import contextlib
import copy
import multiprocessing
import os
import threading
from collections.abc import Callable
from multiprocessing import util
from multiprocessing.context import BaseContext, ForkProcess, ForkServerProcess, SpawnProcess
from multiprocessing.process import BaseProcess
from typing import Any

from attrs import frozen
from torch.utils.data import DataLoader

from core._utils import compat
from core._utils.processes import DISMISSAL, die_with_parent, outlast_stop_signals
from core._utils.seeds import seed_host


def variant(loader: DataLoader[Any], **changes: Any) -> DataLoader[Any]:
    """Copy a loader with other settings. A subclass keeps its state, which calling its constructor could lose."""
    result = copy.copy(loader)
    vars(result).update(changes, in_order=True, _core_variant=True)
    compat.forget_workers(result)
    if result.num_workers:
        result.worker_init_fn = _Start(result.worker_init_fn, threading.current_thread() is threading.main_thread())
        result.multiprocessing_context = _with_our_workers(loader.multiprocessing_context)
    return result


def is_variant(loader: DataLoader[Any]) -> bool:
    return "_core_variant" in vars(loader)


class _Worker(BaseProcess):
    def terminate(self) -> None:
        """End the worker by a signal of our own, since it outlasts SIGTERM."""
        if self.pid and self.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, DISMISSAL)
            self.join(1)
            self.kill()

    def join(self, timeout: float | None = None) -> None:
        """Wait for the worker, and at exit end it first: multiprocessing then sends SIGTERM, and waits for ever."""
        if timeout is None and util.is_exiting():
            self.terminate()
        super().join(timeout)


class _ForkedWorker(_Worker, ForkProcess): ...


class _SpawnedWorker(_Worker, SpawnProcess): ...


class _ServedWorker(_Worker, ForkServerProcess): ...


def _with_our_workers(given: BaseContext | None) -> BaseContext:
    context: Any = copy.copy(given or multiprocessing.get_context())
    context.Process = {"fork": _ForkedWorker, "spawn": _SpawnedWorker}.get(context.get_start_method(), _ServedWorker)
    result: BaseContext = context
    return result


@frozen
class _Start:
    users: Callable[[int], None] | None
    from_main_thread: bool

    def __call__(self, worker: int) -> None:
        if self.from_main_thread:  # a worker that is stuck writing to a dead rank would never notice by itself
            die_with_parent()
        if (rank := multiprocessing.parent_process()) and rank.pid != os.getppid():
            # Its parent is a fork server, which lives for as long as any of its children does.
            threading.Thread(target=_end_after, args=(rank,), daemon=True).start()
        outlast_stop_signals()
        if self.users:
            self.users(worker)


def _end_after(rank: BaseProcess) -> None:
    rank.join()
    os._exit(1)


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
