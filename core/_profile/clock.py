"""Divide a rank's time among the phases of a step."""

from __future__ import annotations

import functools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.profiler import record_function

from core._utils import compat

# `exchange` is the time in a strategy's collectives, but outside those of torch.distributed, which is `waiting`.
DATA, FORWARD, BACKWARD, STEP, EXCHANGE, WAITING, SCRIPT = (
    "data",
    "forward",
    "backward",
    "step",
    "exchange",
    "waiting",
    "script",
)


class Clock:
    """Counts each moment for the innermost phase.

    Attributes:
        marks: Show the phases to torch's profiler.
    """

    def __init__(self, synchronize: Callable[[], None]) -> None:
        self._synchronize, self._thread = synchronize, threading.current_thread()
        self._phases, self._since = [SCRIPT], time.perf_counter()
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.marks = False

    def tick(self) -> None:
        """Count the time so far, with all that the device was asked to do in it."""
        self._synchronize()
        since, self._since = self._since, time.perf_counter()
        self.seconds[self._phases[-1]] += self._since - since

    def take(self) -> dict[str, float]:
        self.tick()
        seconds, self.seconds = self.seconds, defaultdict(float)
        return dict(seconds)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self.tick()
        self._phases.append(name)
        try:
            with record_function(f"core.{name}") if self.marks else nullcontext():
                yield
        finally:
            self.tick()
            self._phases.pop()

    def timing(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a function. It is not timed in a thread that works beside the rank, such as one that loads ahead."""

        @functools.wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not self._is_for_the_rank():
                return function(*args, **kwargs)
            with self.phase(name):
                return function(*args, **kwargs)

        return timed

    def _is_for_the_rank(self) -> bool:
        """A device's backward runs in a thread of its own, while the rank's waits for it."""
        return threading.current_thread() is self._thread or compat.current_backward() != -1
