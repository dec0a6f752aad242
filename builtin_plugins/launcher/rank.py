"""The rank's side: make a forked or spawned process behave like one that `python` started."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import faulthandler
import gc
import io
import logging
import multiprocessing
import os
import signal
import sys
import threading

import numpy
import torch
from attrs import field, frozen

import core

# These log torchelastic's own account of a failure. The launcher gives a shorter one, with the first cause.
LOGGERS = ("torch.distributed.elastic", "torch.distributed.elastic.agent.server.api", "torch.multiprocessing.spawn")
# Makes a rank write its stack, whatever it is doing. Unhandled, this signal does nothing.
STACK_SIGNAL = signal.SIGURG


def stack_file(folder: str, rank: int) -> str:
    return os.path.join(folder, f"{rank}.stack")


@frozen
class RankMain:
    job: core.Job
    stdin: int | None
    folder: str
    streams: dict[int, list[str]] = field(factory=dict)  # filled in before each start

    def main(self) -> None:
        self._begin()
        _end(self.job.run(int(os.environ["RANK"])))

    def _begin(self) -> None:
        # Forked ranks would all go on with the launcher's random state.
        torch.default_generator.seed()
        numpy.random.seed()
        multiprocessing.set_start_method(None, force=True)
        for name in LOGGERS:
            logging.getLogger(name).setLevel(logging.NOTSET)
        if self.stdin is not None and os.environ["LOCAL_RANK"] == "0":  # multiprocessing has closed it
            sys.stdin = open(self.stdin)  # noqa: SIM115
        rank = int(os.environ["RANK"])
        for path, stream, number in zip(self.streams.get(rank, ()), (sys.stdout, sys.stderr), (1, 2), strict=False):
            os.dup2(descriptor := os.open(path, os.O_WRONLY | os.O_NOCTTY), number)
            os.close(descriptor)
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(line_buffering=True)
        faulthandler.register(
            STACK_SIGNAL, os.open(stack_file(self.folder, rank), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        )
        gc.freeze()  # so that `_end` looks at the script's objects only


def _end(code: int) -> None:
    """Exit as Python does. multiprocessing leaves these steps out, and the script's logs and files would be cut."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr, *gc.get_objects()):
        if issubclass(type(stream), io.IOBase):
            with contextlib.suppress(Exception):
                stream.flush()
    vars(sys.modules["__main__"]).clear()
    gc.collect()
    ctypes.CDLL(None).fflush(None)
    os._exit(code)
