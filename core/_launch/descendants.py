"""End the processes that ranks have started and left behind, unless they have left the job's session."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from core._utils.processes import adopt_orphans

# How long they get to end by themselves, as one that reads from a rank's pipe does, and then after SIGTERM.
_PATIENCE = 1.0
_REAPING_SECONDS = 60


def ranks_of_launcher() -> list[Any]:
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing.active_children() if multiprocessing else []


@contextlib.contextmanager
def adopting() -> Iterator[None]:
    """Become the parent of each orphaned descendant, and reap those that have ended, as init would."""
    done = threading.Event()

    def reap() -> None:
        ended: list[Any] = []
        while not done.wait(_REAPING_SECONDS):
            for child in ended:  # nobody has asked for its exit code in all this time
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(child.pid, os.WNOHANG) if child.is_running() else None
            ended = [child for child in _children() if _has_ended(child)] if ranks_of_launcher() else []

    adopt_orphans()
    threading.Thread(target=reap, name="core-reaper", daemon=True).start()
    try:
        yield
    finally:
        done.set()


def end_orphans(patient: bool) -> None:
    """Terminate the orphans, then kill them. With `patient`, first give them time to end by themselves.

    Ranks that still run are spared, with all that they have started.
    """
    import psutil

    for end, seconds in (
        (None, _PATIENCE * patient),
        (psutil.Process.terminate, _PATIENCE),
        (psutil.Process.kill, _PATIENCE),
    ):
        deadline, signalled = time.monotonic() + seconds, set[Any]()
        while (left := _orphans()) and time.monotonic() < deadline:
            for process in left - signalled if end else ():
                with contextlib.suppress(psutil.Error):
                    end(process)  # type: ignore[misc]
            signalled |= left
            time.sleep(0.02)
        if not left:
            return


def _children() -> list[Any]:
    import psutil

    return list(psutil.Process().children())


def _has_ended(process: Any) -> bool:
    import psutil

    try:
        return bool(process.status() == psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return True


def _orphans() -> set[Any]:
    import psutil

    ranks, found = {rank.pid for rank in ranks_of_launcher()}, set()
    for child in _children():
        with contextlib.suppress(psutil.Error, OSError):
            # multiprocessing's tracker removes shared memory once the others have gone, and then ends.
            is_spared = child.pid in ranks or "multiprocessing.resource_tracker" in " ".join(child.cmdline())
            if not is_spared and not _has_ended(child) and os.getsid(child.pid) == os.getsid(0):
                found.add(child)  # its own children become ours when it ends
    return found
