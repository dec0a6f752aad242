"""`save(wait=False)`: a thread that writes and commits, while the script trains on.

The training's collectives are not for a second thread, so the ranks talk through the store. Each leaves a receipt in
the data folder, and rank 0 commits once it has them all. The others watch the folder for the outcome.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import signal
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Any
from weakref import WeakSet

from core._checkpoint.drafts import TAKEN, UNDER_WAY, Draft
from core._checkpoint.manifests import MANIFEST
from core._checkpoint.snapshot import Snapshot
from core._checkpoint.stores import Listing
from core._checkpoint.transfers import in_threads
from core._contracts.errors import CoreError, describe, warn
from core._distributed.communicator import Communicator
from core._distributed.failures import uncaught_error
from core._distributed.objects import gather_objects
from core._utils import compat
from core._utils.processes import STOP_SIGNALS

_SECONDS_AFTER_A_FAILURE = 20.0


class Background(Future[None]):
    def __init__(self, snapshot: Snapshot, draft: Draft, keep: int, comm: Communicator, failure: str) -> None:
        super().__init__()
        self._draft, self._keep, self._failure = draft, keep, failure
        self._rank, self._ranks, self._patience = comm.rank, comm.world_size, comm.strategy.config.timeout
        self._is_reported, self._process = False, os.getpid()
        self._is_written, self._is_through, self._is_told = (threading.Event() for _ in range(3))
        self._problem: str | None = None  # this rank's, or another's that it has been told of
        for sign in _stop_signals():
            if signal.getsignal(sign) == signal.SIG_DFL:
                signal.signal(sign, self._stop)
        self.set_running_or_notify_cancel()
        _unfinished().add(self)
        threading.Thread(target=self._run, args=(snapshot,), name="core-save", daemon=True).start()

    def result(self, timeout: float | None = None) -> None:
        """Wait until the checkpoint is whole. It is no collective.

        Raises:
            CoreError: The save has failed on any rank.
        """
        self._is_reported |= self.exception(timeout) is not None
        super().result()

    def share_problems(self, comm: Communicator) -> None:
        """Tell the other ranks of a failure.

        It is a collective, since a rank that has lost the store cannot say so there.
        """
        for stage in (self._is_written, self._is_written if self._rank else self._is_through):
            stage.wait()
            if problem := next(filter(None, gather_objects(comm, self._problem)), None):
                self._problem = problem
                self._is_told.set()
                return

    def finish(self) -> None:
        """Raises a failure, unless the script has had it from `result`."""
        error = self.exception()
        for sign in _stop_signals():
            if signal.getsignal(sign) == self._stop:  # else the script has put in a handler of its own since
                signal.signal(sign, signal.SIG_DFL)
        if error is not None and not self._is_reported:
            raise error

    def hurry(self) -> None:
        """Shorten the wait for the other ranks, which may be gone after an exception."""
        self._patience = min(self._patience, _SECONDS_AFTER_A_FAILURE)

    def finish_soon(self) -> None:
        self.hurry()
        try:
            self.finish()
        except CoreError as error:  # the script's own exception is on its way
            warn(str(error))

    def wait_in_own_process(self) -> None:
        if os.getpid() == self._process:  # a forked child, such as a loader's worker, has no such thread
            self._is_through.wait()

    def _stop(self, sign: int, frame: Any) -> None:
        """Let a signal end the process, but only once the save is through."""
        if signal.getsignal(sign) == self._stop:  # else `should_stop` has taken over, and calls the earlier handler
            self.wait_in_own_process()
            if self._problem and not self._is_reported and os.getpid() == self._process:
                os.write(2, f"core: {self._failure}. {self._problem}\n".encode(errors="replace"))
            signal.signal(sign, signal.SIG_DFL)
            signal.raise_signal(sign)

    def _run(self, snapshot: Snapshot) -> None:
        error = None
        try:
            self._write(snapshot)
            self._is_written.set()
            self._follow(snapshot) if self._rank else self._lead(snapshot)
        except Exception as cause:
            self._problem = str(cause) if isinstance(cause, CoreError) else f"{describe(cause)}."
            error = CoreError(f"{self._failure}. {self._problem}")
            error.__cause__ = cause.__cause__ if isinstance(cause, CoreError) else cause
            self._is_written.set()
            if not self._rank:
                self._draft.abandon(self._problem if self._ranks > 1 else None)
        self._is_through.set()
        self.set_exception(error) if error else self.set_result(None)

    def _write(self, snapshot: Snapshot) -> None:
        draft = self._draft
        try:
            if not self._rank:
                draft.make_room()
            with draft.writing():
                snapshot.writer.write(draft.store, draft.folder, lambda _: None)
            self._leave(snapshot.receipt())
        except CoreError as error:
            problem = f"On rank {self._rank}: " * (self._ranks > 1) + str(error)
            with contextlib.suppress(Exception):  # its files go first, so that a full disk has room for the receipt
                draft.store.remove(f"{draft.folder}/{name}" for name in snapshot.writer.files if self._rank)
                self._leave({"error": problem})
            raise CoreError(problem) from error.__cause__

    def _leave(self, receipt: dict[str, Any]) -> None:
        if self._rank:
            with self._draft.writing():
                name = f"{self._draft.folder}/{_receipt(self._rank)}"
                self._draft.store.write(name, [json.dumps(receipt).encode()], is_synced=False)

    def _poll(self, is_ready: Callable[[Listing], object], what: str) -> Listing:
        """Wait until the data folder's files are as wanted, or rank 0 is no longer at work there."""
        started, pause = time.monotonic(), 0.005
        while True:
            with self._draft.store.explaining():
                names = self._draft.store.listing(self._draft.folder)
            if names.get(UNDER_WAY) != 0 or is_ready(names):
                return names
            if time.monotonic() - started > self._patience:
                raise CoreError(
                    f"{what} after {self._patience:g} s. Check that all ranks are alive and reach the store."
                )
            if self._is_told.wait(pause := min(1.5 * pause, 1.0)):
                raise CoreError(self._problem)

    def _lead(self, snapshot: Snapshot) -> None:
        draft, receipts = self._draft, {_receipt(rank): dict[str, Any]() for rank in range(1, self._ranks)}

        def read(name: str) -> None:
            receipts[name] = json.loads(draft.store.read(f"{draft.folder}/{name}"))

        self._poll(lambda names: all(each in names for each in receipts), "A rank's part is missing")
        with draft.writing():
            in_threads(read, receipts, draft.store.threads)
        if problem := next((each["error"] for each in receipts.values() if "error" in each), None):
            raise CoreError(problem)
        draft.commit(snapshot.content([snapshot.receipt(), *receipts.values()]), self._keep)

    def _follow(self, snapshot: Snapshot) -> None:
        draft = self._draft
        names = self._poll(lambda names: MANIFEST in names and draft.is_newest(), "Rank 0 has not finished it")
        if names.get(UNDER_WAY):
            with draft.writing():
                reason = draft.store.read(f"{draft.folder}/{UNDER_WAY}").decode()
            with contextlib.suppress(Exception):
                draft.store.remove(f"{draft.folder}/{name}" for name in snapshot.writer.files if MANIFEST not in names)
            raise CoreError(reason)
        if not draft.is_newest():
            raise CoreError(TAKEN)


def _receipt(rank: int) -> str:
    return f"receipt-{rank}.json"


def _stop_signals() -> Collection[signal.Signals]:
    """Return the signals that end a job, or none outside the main thread, which alone may set a handler."""
    return STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()


@functools.cache
def _unfinished() -> WeakSet[Background]:
    """Return the saves that Python waits for when a script ends without `close`, while a store's driver has threads."""
    saves = WeakSet[Background]()

    def wait() -> None:
        for each in list(saves):
            if uncaught_error():
                each.hurry()
            each.wait_in_own_process()

    compat.before_threads_end(wait)
    return saves
