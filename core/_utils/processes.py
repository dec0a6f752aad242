"""What ends a process: the death of its parent, and the signals that ask a job to stop."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
_PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    """Have Linux kill this process when the thread that started it ends, however that happens."""
    if sys.platform == "linux":
        parent = os.getppid()
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        if os.getppid() != parent:
            os.kill(os.getpid(), signal.SIGKILL)


def tie_forked_workers() -> None:
    """A loader's worker that is stuck writing to a dead rank would never notice by itself."""
    from multiprocessing import util

    from_main = [False]  # a thread may end long before the workers that it has started

    def note() -> None:
        from_main[0] = threading.current_thread() is threading.main_thread()

    os.register_at_fork(before=note)
    util.register_after_fork(note, lambda _: die_with_parent() if from_main[0] else None)


def outlast_stop_signals(rank_process: int) -> None:
    """Let only the rank end this worker. A scheduler signals every process, and the rank may still need batches."""
    if not hasattr(signal, "sigwaitinfo"):
        return
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)

    def listen() -> None:
        while signal.sigwaitinfo(STOP_SIGNALS).si_pid != rank_process:
            pass
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()


@contextlib.contextmanager
def handling(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Handle the signals that ask a job to stop, where Python lets this thread do that."""
    in_main = threading.current_thread() is threading.main_thread()
    before = {sign: signal.signal(sign, handler) for sign in STOP_SIGNALS if in_main}
    try:
        yield
    finally:
        for sign, earlier in before.items():
            signal.signal(sign, signal.SIG_DFL if earlier is None else earlier)
