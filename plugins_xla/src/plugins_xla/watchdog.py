"""Notice a collective that never finishes. A TPU waits for a missing replica for ever."""

from __future__ import annotations

import os
import socket
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable

_PAUSE = 0.5


class Watchdog:
    """Asks whether the device has finished once no more collectives come, and ends the job if it never does."""

    def __init__(self, rank: int, timeout: float, end: Callable[[str], object]) -> None:
        self._rank, self._timeout, self._end, self._main = rank, timeout, end, threading.get_ident()
        self._begun, self._stopped = 0, threading.Event()
        threading.Thread(target=self._run, name="core-watch", daemon=True).start()

    def expect(self) -> None:
        """Note that a collective is about to be sent to the device."""
        self._begun += 1

    def close(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        from torch_xla.core import xla_model

        seen, probe, waited = 0, None, 0.0
        is_finished = True
        while not self._stopped.wait(_PAUSE):
            if seen != self._begun:
                seen, waited, is_finished = self._begun, 0.0, False
            elif probe and probe.is_alive():
                if (waited := waited + _PAUSE) > self._timeout:
                    self._end(self._report())
            elif not is_finished:
                (probe := threading.Thread(target=xla_model.wait_device_ops, daemon=True)).start()
                is_finished = True

    def _report(self) -> str:
        packages = ("core", "builtin_plugins", "plugins_xla", "torch", "torch_xla")
        folders = [each + os.sep for name in packages for each in getattr(sys.modules.get(name), "__path__", ())]
        stdlib, site = sysconfig.get_path("stdlib"), sysconfig.get_path("purelib")
        theirs = [
            each
            for each in traceback.extract_stack(sys._current_frames().get(self._main))
            if not each.filename.startswith((*folders, "<"))
            if each.filename.startswith(site) or not each.filename.startswith(stdlib)
        ]
        return (
            f"The job hangs: a collective has not finished in {self._timeout:g} s.\n"
            f"Waiting: rank {self._rank} on {socket.gethostname()}\n{''.join(traceback.format_list(theirs[-8:]))}"
            "Every rank has to make the same collective calls in the same order. If one is only slow, or a graph takes "
            "that long to compile, raise the timeout."
        )
