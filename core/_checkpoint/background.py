"""`save(wait=False)`: a thread that writes and commits, while the script trains on.

The training's collectives are not for a second thread, so the ranks talk through the store. Rank 0 commits once it has
all receipts, and the others watch the folder for the outcome.
"""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Any
from weakref import WeakSet

from core._checkpoint.drafts import FAILED, TAKEN, UNCONFIRMED, Draft
from core._checkpoint.manifests import MANIFEST, Content
from core._checkpoint.receipts import Receipts
from core._checkpoint.snapshot import Snapshot
from core._checkpoint.versions import UNDER_WAY
from core._contracts.errors import CoreError, describe, warn
from core._distributed.communicator import Communicator
from core._distributed.failures import uncaught_error
from core._distributed.objects import first_problem
from core._utils import compat
from core._utils.processes import STOP_SIGNALS

_SECONDS_AFTER_A_FAILURE = 20.0


class Background(Future[None]):
    def __init__(
        self, snapshot: Snapshot, draft: Draft, commit: Callable[[Content], None], comm: Communicator, failure: str
    ) -> None:
        super().__init__()
        self._draft, self._commit, self._failure, self._files = draft, commit, failure, snapshot.writer.files
        self._receipts = Receipts(snapshot, draft, comm.rank, comm.world_size)
        self._rank, self._ranks, self._patience = comm.rank, comm.world_size, comm.strategy.config.timeout
        self._is_reported, self._process = False, os.getpid()
        self._is_written, self._is_through, self._is_told = (threading.Event() for _ in range(3))
        self._problem: str | None = None  # this rank's, or another's that it has been told of
        for sign in _stop_signals():
            if signal.getsignal(sign) == signal.SIG_DFL:
                signal.signal(sign, self._stop)
        self.set_running_or_notify_cancel()
        _unfinished().add(self)
        threading.Thread(target=self._run, name="core-save", daemon=True).start()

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
            if problem := first_problem(comm, self._problem)[0]:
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
        """Wait less long for the other ranks and for a silent store, since this process is about to end."""
        self._patience = self._draft.store.timeout = min(self._patience, _SECONDS_AFTER_A_FAILURE)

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
            self._draft.store.timeout = min(self._patience, _SECONDS_AFTER_A_FAILURE)
            self.wait_in_own_process()
            if self._problem and not self._is_reported and os.getpid() == self._process:
                os.write(2, f"core: {self._problem}\n".encode(errors="replace"))
            signal.signal(sign, signal.SIG_DFL)
            signal.raise_signal(sign)

    def _run(self) -> None:
        error = None
        try:
            self._write()
            self._is_written.set()
            self._follow() if self._rank else self._lead()
        except Exception as cause:
            self._problem = str(cause) if isinstance(cause, CoreError) else f"{describe(cause)}."
            if not self._problem.startswith((self._failure, UNCONFIRMED)):
                self._problem = f"{self._failure}. {self._problem}"
            error = CoreError(self._problem)
            error.__cause__ = cause.__cause__ if isinstance(cause, CoreError) else cause
            self._is_written.set()
            if not self._rank:
                self._draft.abandon(self._problem if self._ranks > 1 else None)
        self._is_through.set()
        self.set_exception(error) if error else self.set_result(None)

    def _write(self) -> None:
        draft = self._draft
        try:
            if not self._rank:
                draft.make_room()
            self._receipts.write(lambda _: None)
        except CoreError as error:
            problem = f"On rank {self._rank}: " * (self._ranks > 1) + str(error)
            with contextlib.suppress(Exception):  # its files go first, so that a full disk has room for the receipt
                draft.store.remove(f"{draft.folder}/{name}" for name in self._files)
                self._receipts.leave({"error": problem})
            raise CoreError(problem) from error.__cause__

    def _poll(self, is_ready: Callable[[], object], what: str) -> None:
        started, pause = time.monotonic(), 0.005
        while not is_ready():
            if time.monotonic() - started > self._patience:
                raise CoreError(
                    f"{what} after {self._patience:g} s. Check that all ranks are alive and reach the store."
                )
            if self._is_told.wait(pause := min(1.5 * pause, 1.0)):
                raise CoreError(self._problem)

    def _lead(self) -> None:
        self._poll(self._receipts.collect, "A rank's part is missing")
        self._commit(self._receipts.content())

    def _follow(self) -> None:
        draft = self._draft
        try:
            self._poll(lambda: draft.look(FAILED) or draft.look(UNDER_WAY) is None, "Rank 0 has not finished it")
            is_saved, reason = draft.look(MANIFEST), draft.look(FAILED)
        except CoreError as error:
            raise error if self._is_told.is_set() else CoreError(f"{UNCONFIRMED} {draft.store}. {error}") from None
        if reason or not is_saved:
            with contextlib.suppress(Exception):
                draft.store.remove(f"{draft.folder}/{name}" for name in self._files if not is_saved)
            raise CoreError(reason.decode() if reason else TAKEN)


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
