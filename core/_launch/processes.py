"""Tie a process's life to its parent's, and to nothing else."""

from __future__ import annotations

import ctypes
import os
import signal
import sys
import threading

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
    signs = {signal.SIGTERM, signal.SIGUSR1}
    signal.pthread_sigmask(signal.SIG_BLOCK, signs)

    def listen() -> None:
        while signal.sigwaitinfo(signs).si_pid != rank_process:
            pass
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
