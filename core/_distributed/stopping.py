"""`should_stop`: a rank's side of pre-emption."""

from __future__ import annotations

import faulthandler
import os
import signal
import tempfile
import threading
from contextlib import ExitStack
from typing import IO, Any

from core._distributed.communicator import Communicator
from core._utils.processes import STOP_SIGNALS, handling


class Stopping:
    def __init__(self, comm: Communicator) -> None:
        self._comm, self._undo = comm, ExitStack()
        self._listening = self._told = False
        self._earlier: dict[int, Any] = {}
        self._trace: IO[bytes] | None = None

    def should_stop(self) -> bool:
        if not self._listening:
            self._listen()
        told = self._told or bool(self._trace and os.fstat(self._trace.fileno()).st_size)
        return any(each for (each,) in self._comm.gather_integers([told]))

    def _listen(self) -> None:
        self._listening = True
        if threading.current_thread() is threading.main_thread():
            self._earlier = {sign: signal.getsignal(sign) for sign in STOP_SIGNALS}
            self._undo.enter_context(handling(self._note))
            return
        # Only the main thread may set a handler. Any may ask faulthandler for one, which writes to a file.
        self._trace = self._undo.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        for sign in STOP_SIGNALS:
            faulthandler.register(sign, self._trace, all_threads=True)
            self._undo.callback(faulthandler.unregister, sign)

    def _note(self, sign: int, frame: Any) -> None:
        self._told = True
        if callable(earlier := self._earlier[sign]):
            earlier(sign, frame)

    def close(self) -> None:
        if not self._told:  # else a second signal, such as the launcher's copy, would cut the orderly end short
            self._undo.close()
