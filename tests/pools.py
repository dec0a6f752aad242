"""Ranks that stay up and run one test case after another. A failure ends them, so that it spoils no other case."""

import contextlib
import multiprocessing
import os
import signal
import threading
import time
import traceback
from multiprocessing.connection import Client, Listener, wait

import pytest

import core

# After one rank has failed, the others get this long to say where they are.
_LAST_WORDS_SECONDS = 2
_pools = {}


def run(size, settings, function, *arguments):
    """Call `function(*arguments)` on each of `size` ranks, and fail the test if it fails on any."""
    key = size, repr(settings)
    pool = _pools.pop(key, None) or Pool(size, settings)
    try:
        failures = pool.run(function, arguments)
    except BaseException:
        pool.kill()
        raise
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
    _pools[key] = pool


def close_all():
    errors = [_pools.pop(key).close() for key in list(_pools)]
    assert not any(errors), errors


def _work(launched, address):
    launched.close()
    with Client(address) as connection:
        connection.send((launched.global_rank, os.getpid()))
        while call := connection.recv():
            try:
                call[0](*call[1])
                connection.send(None)
            except BaseException:
                connection.send(traceback.format_exc())


class Pool:
    def __init__(self, size, settings):
        self.ranks, self.pids, self.error = {}, [], None
        self.ended, self._end = multiprocessing.Pipe(duplex=False)
        with Listener(backlog=size) as listener:
            self.thread = threading.Thread(target=self._launch, args=(listener.address, size, settings), daemon=True)
            self.thread.start()
            while len(self.ranks) < size:
                if self.ended in wait([self.ended, listener._listener._socket]):
                    pytest.fail(f"The ranks did not start: {self.error}", pytrace=False)
                rank, pid = (connection := listener.accept()).recv()
                self.ranks[connection] = rank
                self.pids.append(pid)

    def _launch(self, address, size, settings):
        try:
            core.launch(_work, address, devices=size, **settings)
        except Exception as error:
            self.error = error
        self._end.send(None)

    def run(self, function, arguments):
        """Return what has gone wrong, the earliest first. If anything has, the ranks have been ended."""
        for connection in self.ranks:
            with contextlib.suppress(OSError):
                connection.send((function, arguments))
        busy, failures, deadline = dict(self.ranks), [], None
        while busy and (ready := wait([*busy, self.ended], deadline and max(0, deadline - time.monotonic()))):
            for connection in ready:
                try:
                    rank, failure = busy.pop(connection), connection.recv()
                except (KeyError, EOFError, OSError):  # a rank has ended, and the launcher knows why
                    return [*failures, str(self.close() or "A rank has exited.")]
                if failure:
                    failures.append(f"rank {rank}:\n{failure}")
                    deadline = deadline or time.monotonic() + _LAST_WORDS_SECONDS
        if failures:
            self.kill()
        return failures

    def kill(self):
        for pid in self.pids if self.thread.is_alive() else ():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.close()

    def close(self):
        """End the ranks in order. Returns the launcher's error, if it has one."""
        for connection in self.ranks:
            with contextlib.suppress(OSError), connection:
                connection.send(None)
        self.thread.join()
        return self.error
