"""A thread in each rank that notices a hang or a lost rank, and ends the job with a report.

It adds no exchange to a step. It reads how many collectives have begun, as the strategy and torch's own back ends count
them. That works too where a collective returns at once and the wait comes later, as on a GPU. When the counts have
stood still for too long, one rank calls the roll through the store, and each rank answers with its counts and stack.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from pathlib import Path
from typing import NoReturn

import attrs
import torch.distributed as dist

import core
from builtin_plugins.distributed.departures import Departures
from builtin_plugins.distributed.rendezvous import ROUND, Rendezvous
from builtin_plugins.distributed.stacks import Answer, describe_hang, locate_thread, silent_store_message

# The back end gives up this much later than we do, so that the report comes first.
MARGIN_SECONDS = 15
# How long the thread sleeps between two looks in a small job, and how long a busy rank may take to answer besides.
_PAUSE_SECONDS, _ANSWER_SECONDS = 0.2, 0.5


def encode_error(error: core.RankError) -> str:
    return json.dumps([str(error), error.rank, error.exit_code])


def read_error(store: dist.Store, key: str) -> core.RankError | None:
    return core.RankError(*json.loads(store.get(key))) if store.check([key]) else None


class Watchdog:
    """Watches the job from one rank.

    gloo raises in a rank that waits for a lost one, and `share_failure` then finds the cause. A back end whose calls
    return at once, as NCCL's do, never raises. With `returns_at_once` the thread therefore ends such a rank itself.
    """

    def __init__(
        self,
        environment: core.Environment,
        rendezvous: Rendezvous,
        timeout: float,
        count_calls: Callable[[], Mapping[str, int]],
        returns_at_once: bool,
    ) -> None:
        self._environment, self._rendezvous, self._count_calls = environment, rendezvous, count_calls
        self._rank, self._size, self._timeout = environment.global_rank, environment.world_size, timeout
        self._pause, self._returns_at_once = min(_PAUSE_SECONDS + self._size / 1000, 2), returns_at_once
        # It needs a connection of its own, since the group's may be held by a call that waits.
        if rendezvous.connection:
            host, port, *_ = rendezvous.connection.getpeername()
            root: dist.Store = dist.TCPStore(host, port, timeout=timedelta(seconds=10))
        else:
            root = rendezvous.root.clone()  # type: ignore[attr-defined]
        self._job, self._store = dist.PrefixStore(rendezvous.job, root), dist.PrefixStore(rendezvous.prefix, root)
        self._departures = Departures(rendezvous, self._rank, count_calls())
        self._main, self._calls, self._since = threading.get_ident(), count_calls(), time.monotonic()
        self._answered_roll, self._has_reported_wait, self._rounds, self._has_left = 0, False, 0, False
        self.listeners: list[Callable[[dist.Store], None]] = []  # the thread calls each in every round
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="core-watch", daemon=True)
        self._thread.start()
        if rendezvous.server not in (None, self._rank):
            threading.Thread(target=self._watch_store, name="core-watch-store", daemon=True).start()

    def _reachable_store(self) -> dist.Store | None:
        return None if self._departures.has_lost_store() else self._store

    def _run(self) -> None:
        while not self._stopped.wait(self._pause):
            with contextlib.suppress(RuntimeError):  # the store has gone, or does not answer
                self._departures.poll(self._reachable_store())
                store = self._reachable_store()
                if not self._has_left and (calls := self._count_calls()) != self._calls:
                    self._calls, self._since, self._has_reported_wait = calls, time.monotonic(), False
                    if store:  # the others may see that they wait only by being ahead of this rank
                        store.set(f"calls/{self._rank}", json.dumps(calls))
                if self._returns_at_once and (cause := self._departures.why_stuck(self._calls)):
                    self._end_stuck_rank(cause)
                if store:
                    self._answer_roll()
                    for listener in self.listeners:
                        listener(store)
                    if not self._has_reported_wait and time.monotonic() - self._since > self._timeout:
                        self._look_for_hang()
                self._rounds += 1

    def _watch_store(self) -> None:
        """End this rank if the main loop is blocked, as it is for ever when the rank with the store is stopped."""
        rounds, seconds = self._rounds, 0.0  # not by the clock, which also runs while the whole job is suspended
        while not self._stopped.wait(self._pause):
            rounds, seconds = self._rounds, seconds + self._pause if self._rounds == rounds else 0
            if seconds > self._timeout + 10 * self._pause and (server := self._rendezvous.server) is not None:
                self._print(core.RankError(silent_store_message(server, self._rendezvous.hosts, self._timeout), server))
                self._exit(has_silent_ranks=True)

    def _end_stuck_rank(self, cause: core.RankError) -> NoReturn:
        self._departures.announce(None, self._calls, cause)
        if self._rendezvous.launcher_reports and self._reachable_store():
            self._job.compare_set("hang", "", encode_error(cause))
        self._print(cause)
        self._exit()

    def _print(self, cause: core.RankError) -> None:
        if not self._rendezvous.launcher_reports:
            print(f"core: {cause}", file=sys.stderr, flush=True)
            report_to_torchrun(cause)

    def _exit(self, has_silent_ranks: bool = False) -> NoReturn:
        """End the process from this thread, since the main one is stuck where no exception can reach it."""
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        if has_silent_ranks:
            time.sleep(5 * self._pause)  # for the report to reach the screen
            self._environment.cancel()
        os._exit(1)

    def _answer_roll(self) -> None:
        """Answer a new roll call. A roll call that follows the report of a hang ends this rank instead."""
        if (roll := self._store.add("roll", 0)) > self._answered_roll:
            if report := read_error(self._job, "hang"):
                report_to_torchrun(report)
                if self._rendezvous.server == self._rank:  # it stays until all have heard of the hang
                    time.sleep(4 * self._pause)
                self._departures.announce(None, self._calls, report)
                self._exit()
            answer = Answer(self._calls, time.monotonic() - self._since, *locate_thread(self._main), self._has_left)
            self._has_reported_wait |= answer.idle_seconds > self._timeout
            self._store.set(f"answer/{self._rank}", json.dumps([roll, attrs.asdict(answer)]))
            self._answered_roll = roll

    def _call_roll(self) -> list[Answer | None]:
        """Return each rank's answer, or `None` for a rank that gives none in time."""
        roll, answers = self._store.add("roll", 1), dict[int, Answer]()
        deadline = time.monotonic() + 3 * self._pause + _ANSWER_SECONDS
        while len(answers) < self._size and time.monotonic() < deadline and self._reachable_store():
            self._answer_roll()
            for rank in range(self._size):
                if rank not in answers and self._store.check([f"answer/{rank}"]):
                    number, fields = json.loads(self._store.get(f"answer/{rank}"))
                    if number >= roll or fields["has_closed"]:
                        answers[rank] = Answer(**fields)
            time.sleep(self._pause / 10)
        return [answers.get(rank) for rank in range(self._size)]

    def _look_for_hang(self) -> None:
        if self._store.add(f"caller/{self._answered_roll}", 1) > 1:  # one rank calls the roll for all
            return
        answers = self._call_roll()
        silent = [rank for rank, answer in enumerate(answers) if not answer]
        keys = [f"calls/{rank}" for rank in silent]
        last_calls = [json.loads(self._store.get(key)) for key in keys if self._store.check([key])]
        if not (report := describe_hang(answers, self._rendezvous.hosts, self._timeout, last_calls)):
            return
        self._job.set("silent", json.dumps(silent))
        if is_first := self._job.compare_set("hang", "", encode_error(report)).decode() == encode_error(report):
            if self._rendezvous.server is None or self._environment.ends_at_first_exit:
                self._print(report)
                time.sleep(5 * self._pause)
                self._store.add("roll", 1)
                time.sleep(2 * self._pause)
            else:  # the others end first, so that this is the last thing on the screen
                self._store.add("roll", 1)
                time.sleep(5 * self._pause)
                self._print(report)
        self._exit(has_silent_ranks=is_first and bool(silent))

    def share_failure(self, failure: core.RankError, is_effect: bool) -> core.RankError | None:
        """Tell the other ranks that this one has failed. Returns the first cause, if that lies with another rank."""
        self._stop()
        deadline = time.monotonic() + (3 * self._pause + _ANSWER_SECONDS) * is_effect
        while True:
            with contextlib.suppress(RuntimeError):
                self._departures.poll(self._reachable_store())
            if (cause := self._departures.cause(is_failure=True)) or time.monotonic() >= deadline:
                break
            time.sleep(self._pause / 10)
        cause = cause or (self._departures.cause(is_failure=False) if is_effect else None)
        report_to_torchrun(cause or failure)
        with contextlib.suppress(RuntimeError):
            self._departures.announce(self._reachable_store(), self._count_calls(), cause or failure)
        return cause

    def _stop(self) -> None:
        self._stopped.set()
        self._thread.join(5)

    @contextlib.contextmanager
    def leaving(self, calls: Mapping[str, int]) -> Iterator[None]:
        """Announce that this rank goes, and watch on while the block ends the process group, which may wait."""
        self._has_left, self._calls = True, calls
        with contextlib.suppress(RuntimeError):
            if store := self._reachable_store():
                closed = Answer(calls, 0, False, "", has_closed=True)
                store.set(f"answer/{self._rank}", json.dumps([0, attrs.asdict(closed)]))
            self._departures.announce(store, calls, None)
        try:
            yield
        finally:
            self._stop()
            self._departures.close()
            if self._rendezvous.connection:
                self._rendezvous.connection.close()


def report_to_torchrun(cause: core.RankError) -> None:
    """Write this rank's error file. torchrun's summary comes last on the screen, and shows the earliest such file."""
    if (path := os.environ.get("TORCHELASTIC_ERROR_FILE")) and ROUND not in os.environ:
        details = {"py_callstack": str(cause), "timestamp": str(int(time.time()) - 1)}
        with contextlib.suppress(OSError):
            Path(f"{path}.draft").write_text(json.dumps({"message": {"message": str(cause), "extraInfo": details}}))
            os.replace(f"{path}.draft", path)
