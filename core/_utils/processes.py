"""What ends a process: the death of its parent, and the signals that ask a job to stop."""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
# How a rank ends its loader's workers, which outlast the stop signals. Nothing else uses it.
DISMISSAL = signal.SIGVTALRM
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def die_with_parent() -> None:
    """Have Linux kill this process when the thread that started it ends, however that happens."""
    if sys.platform == "linux":
        parent = os.getppid()
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        if os.getppid() != parent:
            os.kill(os.getpid(), signal.SIGKILL)


def adopt_orphans() -> None:
    """Have Linux make this process the parent of each descendant that loses its own."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def has_lost_reader() -> bool:
    """Standard output is a pipe whose other end has been closed, as by `head`."""
    poller = select.poll()
    poller.register(1, select.POLLOUT)
    return any(events & (select.POLLERR | select.POLLHUP) for _, events in poller.poll(0))


def tie_forked_workers() -> None:
    """Make forked workers end with their rank. One that is stuck writing to a dead rank would never notice."""
    from multiprocessing import util

    from_main = [False]  # a thread may end long before the workers that it has started

    def note() -> None:
        from_main[0] = threading.current_thread() is threading.main_thread()

    os.register_at_fork(before=note)
    util.register_after_fork(note, lambda _: die_with_parent() if from_main[0] else None)


def outlast_stop_signals() -> None:
    """Let only the rank end this worker. A scheduler signals every process, and the rank may still need batches.

    A signal that is blocked or ignored would stay so in the programs that a dataset starts. A handler does not.
    """

    def undo() -> None:
        for sign in STOP_SIGNALS:
            signal.signal(sign, signal.SIG_DFL)

    for sign in STOP_SIGNALS:
        signal.signal(sign, lambda *_: None)
        signal.siginterrupt(sign, False)
    signal.signal(DISMISSAL, lambda *_: os._exit(0))
    os.register_at_fork(after_in_child=undo)


@contextlib.contextmanager
def handling(handler: Callable[[int, Any], None], signs: Iterable[signal.Signals] = STOP_SIGNALS) -> Iterator[None]:
    """Handle these signals, where Python lets this thread do that."""
    in_main = threading.current_thread() is threading.main_thread()
    before = {sign: signal.signal(sign, handler) for sign in signs if in_main}
    try:
        yield
    finally:
        for sign, earlier in before.items():
            signal.signal(sign, signal.SIG_DFL if earlier is None else earlier)
