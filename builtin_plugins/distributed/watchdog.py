"""A thread in each rank that notices a hang, and the roll calls by which ranks learn what became of the others.

It adds nothing to a step. It reads the count of collectives that the process group keeps anyway, which covers DDP's
and FSDP's own, and works where a collective returns at once and the wait comes later, as on a GPU.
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
from builtin_plugins.distributed.network import is_closed
from builtin_plugins.distributed.rendezvous import ROUND, Rendezvous
from builtin_plugins.distributed.stacks import Answer, describe_hang, describe_loss, holds_the_store, where_is

# The back end gives up this much later than we do, so that the report comes first.
MARGIN_SECONDS = 15


def pack(error: core.RankError) -> str:
    return json.dumps([str(error), error.rank, error.exit_code])


def unpack(store: dist.Store, key: str) -> core.RankError | None:
    return core.RankError(*json.loads(store.get(key))) if store.check([key]) else None


class Watchdog:
    """With `returns_at_once`, the back end's calls do, and so it never raises for a rank that has gone."""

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
        self._pause = min(0.2 + self._size / 1000, 2)
        # A connection of its own: the group's may be held by a call that waits.
        if rendezvous.line:
            host, port, *_ = rendezvous.line.getpeername()
            root: dist.Store = dist.TCPStore(host, port, timeout=timedelta(seconds=10))
        else:
            root = rendezvous.root.clone()  # type: ignore[attr-defined]
        self._job, self._store = dist.PrefixStore(rendezvous.job, root), dist.PrefixStore(rendezvous.prefix, root)
        self._departures = Departures(rendezvous, self._rank, count_calls()) if returns_at_once else None
        self._main, self._calls, self._since = threading.get_ident(), count_calls(), time.monotonic()
        self._answered, self._checked, self._rounds, self._has_left = 0, False, 0, False
        self._cause: core.RankError | None = None
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="core-watch", daemon=True)
        self._thread.start()
        if rendezvous.server not in (None, self._rank):
            threading.Thread(target=self._watch_store, name="core-watch-store", daemon=True).start()

    def _open_store(self) -> dist.Store | None:
        is_going = self._departures and self._departures.has_lost_store()
        return None if is_going or is_closed(self._rendezvous.line) else self._store

    def _run(self) -> None:
        while not self._stopped.wait(self._pause) and ((store := self._open_store()) or self._departures):
            with contextlib.suppress(RuntimeError):  # the store has gone, or does not answer
                if not self._has_left and (calls := self._count_calls()) != self._calls:
                    self._calls, self._since, self._checked = calls, time.monotonic(), False
                    if store and self._departures:  # a rank that waits is known only by being ahead of another
                        store.set(f"calls/{self._rank}", json.dumps(calls))
                if self._departures and (cause := self._departures.cause(store, self._calls)):
                    self._end(cause)
                if store:
                    self._listen()
                    if not self._checked and time.monotonic() - self._since > self._timeout:
                        self._look_for_hang()
                self._rounds += 1

    def _watch_store(self) -> None:
        """A call to the store waits for ever if the rank that holds it is stopped."""
        rounds, seconds = self._rounds, 0.0  # not by the clock, which also runs while the whole job is suspended
        while not self._stopped.wait(self._pause) and self._thread.is_alive():
            rounds, seconds = self._rounds, seconds + self._pause if self._rounds == rounds else 0
            if seconds > self._timeout + 10 * self._pause and (server := self._rendezvous.server) is not None:
                self._say(core.RankError(holds_the_store(server, self._rendezvous.hosts, self._timeout), server))
                self._exit(has_silent_ranks=True)

    def _end(self, cause: core.RankError) -> NoReturn:
        if self._departures:
            self._departures.leave(None, self._calls, cause)
        if self._rendezvous.is_launchers and self._open_store():
            self._job.compare_set("hang", "", pack(cause))
        self._say(cause)
        self._exit()

    def _say(self, cause: core.RankError) -> None:
        if not self._rendezvous.is_launchers:  # our launcher prints it itself
            print(f"core: {cause}", file=sys.stderr, flush=True)
            tell_torchrun(cause)

    def _exit(self, has_silent_ranks: bool = False) -> NoReturn:
        """The main thread is stuck where no exception can reach it."""
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        if has_silent_ranks and (cancel := getattr(self._environment, "cancel", None)):
            time.sleep(5 * self._pause)  # for the report to reach the screen
            cancel()
        os._exit(1)

    def _listen(self) -> None:
        if (roll := self._store.add("roll", 0)) > self._answered:
            if self._job.check(["hang"]):
                if report := unpack(self._job, "hang"):
                    tell_torchrun(report)
                    if self._departures:
                        self._departures.leave(None, self._calls, report)
                if self._rendezvous.server == self._rank:  # it stays until all have heard of the hang
                    time.sleep(4 * self._pause)
                self._exit()
            self._cause = unpack(self._store, "cause")
            answer = self._answer()
            self._checked |= answer.still > self._timeout
            self._store.set(f"answer/{self._rank}", json.dumps([roll, attrs.asdict(answer)]))
            self._answered = roll

    def _answer(self) -> Answer:
        return Answer(self._calls, time.monotonic() - self._since, *where_is(self._main), ended=self._has_left)

    def _call_roll(self) -> list[Answer | None]:
        roll, answers = self._store.add("roll", 1), dict[int, Answer]()
        deadline = time.monotonic() + 3 * self._pause + 0.5
        while len(answers) < self._size and time.monotonic() < deadline and not is_closed(self._rendezvous.line):
            self._listen()
            for rank in range(self._size):
                if rank not in answers and self._store.check([f"answer/{rank}"]):
                    number, fields = json.loads(self._store.get(f"answer/{rank}"))
                    if number >= roll or fields["ended"]:
                        answers[rank] = Answer(**fields)
            time.sleep(self._pause / 10)
        return [answers.get(rank) for rank in range(self._size)]

    def _look_for_hang(self) -> None:
        if self._store.add(f"caller/{self._answered}", 1) > 1:  # one rank calls the roll for all
            return
        answers = self._call_roll()
        silent = [rank for rank, answer in enumerate(answers) if not answer]
        keys = [f"calls/{rank}" for rank in silent]
        last_calls = [json.loads(self._store.get(key)) for key in keys if self._store.check([key])]
        if not (found := describe_hang(answers, self._rendezvous.hosts, self._timeout, last_calls)):
            return
        self._job.set("silent", json.dumps(silent))
        report = core.RankError(*found)
        if is_ours := self._job.compare_set("hang", "", pack(report)).decode() == pack(report):
            if self._rendezvous.server is None or self._environment.name == "mpi":  # the first exit ends all ranks
                self._say(report)
                time.sleep(5 * self._pause)
                self._store.add("roll", 1)
                time.sleep(2 * self._pause)
            else:  # the others end first, so that this is the last thing on the screen
                self._store.add("roll", 1)
                time.sleep(5 * self._pause)
                self._say(report)
        self._exit(has_silent_ranks=is_ours and bool(silent))

    def share_failure(self, failure: core.RankError, is_effect: bool) -> core.RankError | None:
        self._stop()
        rendezvous, answers = self._rendezvous, None
        with contextlib.suppress(RuntimeError):
            if not is_closed(rendezvous.line):
                self._listen()
                if not is_effect:
                    self._store.compare_set("cause", "", pack(failure))
                self._cause = unpack(self._store, "cause")
                if rendezvous.server == self._rank or not self._cause:  # all have to hear of it before the store goes
                    answers = self._call_roll()
                if not self._cause and answers and not is_closed(rendezvous.line):
                    found = describe_loss(answers, rendezvous.hosts) or describe_hang(
                        answers, rendezvous.hosts, self._timeout
                    )
                    self._store.compare_set("cause", "", pack(core.RankError(*found) if found else failure))
                    self._cause = unpack(self._store, "cause")
                    if rendezvous.server == self._rank:
                        time.sleep(2 * self._pause)
        if not self._cause and is_effect and self._departures:
            self._cause = self._departures.first_known()
        if not self._cause and is_effect and rendezvous.server is not None:
            text = f"Lost rank {rendezvous.server} on {rendezvous.hosts[rendezvous.server]}"
            self._cause = core.RankError(f"{text}: it has ended early, or was killed.", rendezvous.server)
        if not rendezvous.is_launchers:
            tell_torchrun(self._cause or failure)
        if self._departures:
            with contextlib.suppress(RuntimeError):
                self._departures.leave(self._open_store(), self._count_calls(), self._cause or failure)
        return self._cause

    def _stop(self) -> None:
        self._stopped.set()
        self._thread.join(5)

    @contextlib.contextmanager
    def leaving(self, calls: Mapping[str, int]) -> Iterator[None]:
        """Around the end of the process group. That may wait for other ranks, which have to hear first that we go."""
        self._has_left, self._calls = True, calls
        if not self._departures:
            self._stop()
        with contextlib.suppress(RuntimeError):
            if store := self._open_store():
                ended = Answer(calls, 0, False, "", ended=True)
                store.set(f"answer/{self._rank}", json.dumps([0, attrs.asdict(ended)]))
            if self._departures:
                self._departures.leave(store, calls, None)
        try:
            yield
        finally:
            self._stop()
            if self._departures:
                self._departures.close()
            if self._rendezvous.line:
                self._rendezvous.line.close()


def tell_torchrun(cause: core.RankError) -> None:
    """Its summary comes last on the screen, and shows the earliest of these files as the root cause."""
    if (path := os.environ.get("TORCHELASTIC_ERROR_FILE")) and ROUND not in os.environ:
        details = {"py_callstack": str(cause), "timestamp": str(int(time.time()) - 1)}
        with contextlib.suppress(OSError):
            Path(f"{path}.draft").write_text(json.dumps({"message": {"message": str(cause), "extraInfo": details}}))
            os.replace(f"{path}.draft", path)
