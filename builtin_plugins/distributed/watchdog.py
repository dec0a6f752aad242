"""A thread in each rank that notices a hang, and the roll calls by which ranks learn what became of the others.

It adds nothing to a step. It reads the count of collectives that the process group keeps anyway, which covers DDP's
and FSDP's own, and works where a collective returns at once and the wait comes later, as on a GPU.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import sys
import threading
import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, NoReturn

import attrs
import torch.distributed as dist

import core
from builtin_plugins.distributed.rendezvous import ROUND, Rendezvous
from builtin_plugins.distributed.stacks import Answer, describe_hang, describe_loss, where_is

# The back end gives up this much later than we do, so that the report comes first.
MARGIN_SECONDS = 15


def pack(error: core.RankError) -> str:
    return json.dumps([str(error), error.rank, error.exit_code])


def unpack(store: dist.Store, key: str) -> core.RankError | None:
    return core.RankError(*json.loads(store.get(key))) if store.check([key]) else None


def is_closed(line: Any) -> bool:
    """Asking a store that has gone prints a page of C++ frames, so this is asked first."""
    poller = select.poll()
    poller.register(line, select.POLLIN)
    return bool(poller.poll(0))


class Watchdog:
    def __init__(
        self, strategy: core.Strategy, rendezvous: Rendezvous, count_calls: Callable[[], Mapping[str, int]]
    ) -> None:
        self._rendezvous, self._count_calls, self._timeout = rendezvous, count_calls, strategy.config.timeout
        self._rank, self._size = strategy.environment.global_rank, strategy.environment.world_size
        self._pause = min(0.2 + self._size / 1000, 2)
        # A connection of its own: the group's may be held by a call that waits.
        host, port, *_ = rendezvous.line.getpeername()
        root = dist.TCPStore(host, port, timeout=timedelta(seconds=10))
        self._job, self._store = dist.PrefixStore(rendezvous.job, root), dist.PrefixStore(rendezvous.prefix, root)
        self._main, self._calls, self._since = threading.get_ident(), count_calls(), time.monotonic()
        self._answered, self._checked = 0, False
        self._cause: core.RankError | None = None
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="core-watch", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        with contextlib.suppress(RuntimeError):  # the store has gone
            while not self._stopped.wait(self._pause) and not is_closed(self._rendezvous.line):
                if (calls := self._count_calls()) != self._calls:
                    self._calls, self._since, self._checked = calls, time.monotonic(), False
                self._listen()
                if not self._checked and time.monotonic() - self._since > self._timeout:
                    self._look_for_hang()

    def _listen(self) -> None:
        if (roll := self._store.add("roll", 0)) > self._answered:
            if self._job.check(["hang"]):
                if self._rendezvous.server == self._rank:  # it stays until all have heard of the hang
                    time.sleep(4 * self._pause)
                _exit()
            self._cause = unpack(self._store, "cause")
            answer = self._answer()
            self._checked |= answer.still > self._timeout
            self._store.set(f"answer/{self._rank}", json.dumps([roll, attrs.asdict(answer)]))
            self._answered = roll

    def _answer(self) -> Answer:
        return Answer(self._calls, time.monotonic() - self._since, *where_is(self._main))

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
        if not (found := describe_hang(answers, self._rendezvous.hosts, self._timeout)):
            return
        self._job.set("silent", json.dumps([rank for rank, answer in enumerate(answers) if not answer]))
        report = pack(core.RankError(*found))
        if self._job.compare_set("hang", "", report).decode() == report:
            self._store.add("roll", 1)
            time.sleep(5 * self._pause)  # the others end first, so that this is the last thing on the screen
            if ROUND not in os.environ:  # our launcher prints it itself
                print(f"core: {found[0]}", file=sys.stderr)
        _exit()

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
        if self._cause or rendezvous.server is None:
            return self._cause
        host = rendezvous.hosts[rendezvous.server]
        text = f"Lost rank {rendezvous.server} on {host}: it has ended early, or was killed."
        return core.RankError(text, rendezvous.server)

    def _stop(self) -> None:
        self._stopped.set()
        self._thread.join(5)

    def close(self) -> None:
        self._stop()
        with contextlib.suppress(RuntimeError):
            if not is_closed(self._rendezvous.line):
                ended = Answer(self._count_calls(), 0, False, "", ended=True)
                self._store.set(f"answer/{self._rank}", json.dumps([0, attrs.asdict(ended)]))
        self._rendezvous.line.close()


def _exit() -> NoReturn:
    """The main thread is stuck where no exception can reach it."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(1)
