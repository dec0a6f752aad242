"""The launcher's side of pre-emption: pass a signal on to the ranks, and end them when their time is up."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import socket
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from core._contracts.errors import UsageError
from core._utils.processes import STOP_SIGNALS

GRACE = 120.0


def parse_grace(flag: str | None, environ: Mapping[str, str]) -> float:
    text = flag if flag is not None else environ.get("CORE_GRACE", "").strip() or str(GRACE)
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds <= 1e9:
        written = f"CORE_GRACE={text!r}" if flag is None else f"--grace {text}"
        raise UsageError(f"{written} is not valid. Give the seconds that the ranks get to save, such as 300.")
    return seconds


def reset() -> None:
    for sign in STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ():
        signal.signal(sign, signal.SIG_DFL)


class Relay:
    """A signal handler. The file `note` appears with the signal, and gets it and the cause when the time is up."""

    def __init__(self, grace: float, note: Path) -> None:
        self._grace, self._note = grace, note
        self._told = False

    def __call__(self, sign: int, frame: Any) -> None:
        if not _send(sign) and not self._told:  # no rank is running
            raise SystemExit(128 + sign)
        if not self._told:
            self._told = True
            self._note.touch()
            timer = threading.Timer(self._grace, self._expire, [sign])
            timer.daemon = True
            timer.start()

    def _expire(self, sign: int) -> None:
        text = (
            f"The ranks on {socket.gethostname()} were still running {self._grace:g} s after "
            f"{signal.Signals(sign).name}, and were killed. Call rt.should_stop() more often, or raise --grace."
        )
        self._note.write_text(f"{sign} {text}")
        _send(signal.SIGKILL)


def _send(sign: int) -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    children = multiprocessing.active_children() if multiprocessing else []
    for child in children:
        with contextlib.suppress(ProcessLookupError):
            os.kill(child.pid, sign)
    return bool(children)
