"""Pass each signal on to the ranks once, and end them when their time is up."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import socket
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from core._contracts.errors import UsageError
from core._launch.descendants import ranks_of_launcher
from core._launch.reports import STOP_NOTE
from core._utils.processes import STOP_SIGNALS

GRACE = 120.0
_ENDING = (signal.SIGHUP, signal.SIGQUIT)
# A terminal or a scheduler signals every process, and may take this long to get from one to the next.
_SPREAD_SECONDS = 0.1
# Within this time the same signal again is a copy, as when the caller of `core.launch` passes its own on.
_COPY_SECONDS = 1.0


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


def relayed() -> list[signal.Signals]:
    """Return the signals to pass on to the ranks. Those that are ignored, as under `nohup`, are left out."""
    heeded = [sign for sign in (*_ENDING, signal.SIGUSR2) if signal.getsignal(sign) != signal.SIG_IGN]
    return [*STOP_SIGNALS, signal.SIGINT, *heeded]


def begin_rank(folder: str | None, signs: list[signal.Signals]) -> None:
    """Put Python's own handlers back. With the job's folder, note there each signal that the rank handles."""
    if threading.current_thread() is threading.main_thread():
        for sign in (*STOP_SIGNALS, *_ENDING, signal.SIGUSR2):
            signal.signal(sign, signal.SIG_DFL if sign in signs else signal.SIG_IGN)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if folder:
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK
            signal.set_wakeup_fd(os.open(Path(folder, f"signals-{os.getpid()}"), flags, 0o600))


class Relay:
    """The launcher's signal handler, which passes a signal on to the ranks that have not had it.

    A stop signal leaves a note in the job's folder. When the grace time is up, the ranks are killed, and the note
    gets that cause.
    """

    def __init__(self, grace: float, folder: str) -> None:
        self._grace, self._folder, self._note = grace, folder, Path(folder, STOP_NOTE)
        self._latest: dict[int, float] = {}

    def __call__(self, sign: int, frame: Any) -> None:
        if time.monotonic() - self._latest.get(sign, -math.inf) < _COPY_SECONDS:
            return
        self._latest[sign], ranks = time.monotonic(), ranks_of_launcher()
        is_first_stop = sign in STOP_SIGNALS and not self._note.exists()
        if is_first_stop:
            self._note.write_text(f"{sign} ")
        time.sleep(_SPREAD_SECONDS)
        _send(sign, [rank for rank in ranks if not self._has_received(rank, sign)])
        if sign == signal.SIGINT:
            raise KeyboardInterrupt
        if sign in _ENDING or (is_first_stop and not ranks):
            raise SystemExit(128 + sign)
        if is_first_stop:
            timer = threading.Timer(self._grace, self._kill_after_grace, [sign])
            timer.daemon = True
            timer.start()

    def _has_received(self, rank: Any, sign: int) -> bool:
        path = Path(self._folder, f"signals-{rank.pid}")
        if not path.exists():
            return False
        had = sign in path.read_bytes() and time.time() - path.stat().st_mtime < _COPY_SECONDS
        os.truncate(path, 0)
        return had

    def _kill_after_grace(self, sign: int) -> None:
        text = (
            f"The ranks on {socket.gethostname()} were still running {self._grace:g} s after "
            f"{signal.Signals(sign).name}, and were killed. Call rt.should_stop() more often, or raise --grace."
        )
        self._note.write_text(f"{sign} {text}")
        _send(signal.SIGKILL, ranks_of_launcher())


def _send(sign: int, ranks: list[Any]) -> None:
    for rank in ranks:
        with contextlib.suppress(ProcessLookupError):
            os.kill(rank.pid, sign)
