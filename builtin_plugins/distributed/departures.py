"""Learn that a rank has gone, on a back end that will not say so.

gloo raises in each rank that waits for a lost one. NCCL's calls return at once, and a later read waits until the
timeout. So each rank keeps an idle connection to the next one, which the kernel closes when that is killed, and one to
the rank that holds the store, since no news of that one can come through the store.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import time
import weakref
from collections.abc import Mapping

import attrs
import torch.distributed as dist
from attrs import frozen

import core
from builtin_plugins.distributed.network import is_closed
from builtin_plugins.distributed.rendezvous import Rendezvous
from builtin_plugins.distributed.stacks import has_closed, is_lost

# A rank that has begun a collective which the other never will is stuck for sure. After a failure, one that has not may
# be stuck too, in a collective that was aborted; or it is about to raise the same error, and to close in order.
_STUCK_SECONDS, _DOUBT_SECONDS = 1.0, 10.0
_listeners: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_in_child() -> None:
    """A loader's worker may outlive its rank."""
    for listener in _listeners:
        listener.close()


os.register_at_fork(after_in_child=_close_in_child)


@frozen
class Departure:
    """`calls` counts the collectives that the rank had begun, by group. `text` is for those that wait for it."""

    rank: int
    calls: Mapping[str, int]
    text: str
    is_failure: bool

    def encode(self) -> str:
        return json.dumps(attrs.asdict(self))


class Departures:
    def __init__(self, rendezvous: Rendezvous, rank: int, calls: Mapping[str, int]) -> None:
        self._rendezvous, self._rank, size = rendezvous, rank, len(rendezvous.hosts)
        self._known: dict[bool, tuple[Departure, float]] = {}  # the first failure, and the first orderly end
        family = socket.AF_INET6 if ":" in rendezvous.address else socket.AF_INET
        self._lines: dict[int, socket.socket] = {}
        self._closed: set[int] = set()
        self._calls: dict[int, Mapping[str, int]] = {}  # the collectives that other ranks had begun, as last read
        self._listener, place = None, []
        with contextlib.suppress(OSError):  # as behind NAT, where this is not our own address
            self._listener = socket.create_server((rendezvous.address, 0), family=family, backlog=size)
            _listeners.add(self._listener)
            place = list(self._listener.getsockname()[:2])
        rendezvous.store.set(f"calls/{rank}", json.dumps(calls))
        rendezvous.store.set(f"alive/{rank}", json.dumps(place))
        for other in {(rank + 1) % size, rendezvous.server or 0} - {rank}:
            with contextlib.suppress(OSError, ValueError):  # then the timeout has to do
                host, port = json.loads(rendezvous.store.get(f"alive/{other}"))
                self._lines[other] = socket.create_connection((host, port), timeout=5)

    def has_lost_store(self) -> bool:
        """The rank that holds it has gone, or is about to."""
        server = self._rendezvous.server
        return server in self._closed or (server in self._lines and is_closed(self._lines[server]))

    def cause(self, store: dist.Store | None, calls: Mapping[str, int]) -> core.RankError | None:
        """Why this rank, which has begun these `calls`, cannot go on."""
        for other in [other for other, line in self._lines.items() if is_closed(line)]:
            self._closed.add(other)
            store = None if other == self._rendezvous.server else store
            if departure := self._last_words(other, store):
                self._learn(departure)
                if store:
                    self._publish(store, departure)
        if store and (server := self._rendezvous.server) in self._lines:  # its count will be lost with it
            self._note_calls(server, store)
        for is_failure in (True, False):
            if store and is_failure not in self._known and store.check([key := f"gone/{is_failure}"]):
                self._learn(Departure(**json.loads(store.get(key))))
        for is_failure, (departure, since) in sorted(self._known.items(), reverse=True):
            is_ahead = any(count > departure.calls.get(group, count) for group, count in calls.items())
            if not is_ahead and not is_failure:
                self._known[False] = departure, time.monotonic()
            elif time.monotonic() - since > (_STUCK_SECONDS if is_ahead else _DOUBT_SECONDS):
                return core.RankError(self._known.get(True, (departure,))[0].text, departure.rank)
        return None

    def first_known(self) -> core.RankError | None:
        """For a rank that has lost a connection, and cannot ask the store."""
        self.cause(None, {})
        departure = self._known[max(self._known)][0] if self._known else None  # a failure comes first
        return core.RankError(departure.text, departure.rank) if departure else None

    def _learn(self, departure: Departure) -> None:
        if departure.rank != self._rank:
            self._known.setdefault(departure.is_failure, (departure, time.monotonic()))

    def _last_words(self, other: int, store: dist.Store | None) -> Departure | None:
        with contextlib.suppress(OSError, ValueError), self._lines.pop(other) as line, line.makefile() as words:
            return Departure(**json.load(words))
        if self._rendezvous.is_launchers:  # which sees the exit code, and that may be 0
            return None
        if store:
            self._note_calls(other, store)
        return Departure(other, self._calls.get(other, {}), is_lost([other], self._rendezvous.hosts), is_failure=True)

    def _note_calls(self, other: int, store: dist.Store) -> None:
        self._calls[other] = json.loads(store.get(f"calls/{other}"))

    @staticmethod
    def _publish(store: dist.Store, departure: Departure) -> None:
        store.compare_set(f"gone/{departure.is_failure}", "", departure.encode())

    def leave(self, store: dist.Store | None, calls: Mapping[str, int], cause: core.RankError | None) -> None:
        text = str(cause) if cause else has_closed([self._rank], self._rendezvous.hosts)
        departure = Departure(self._rank, calls, text, is_failure=cause is not None)
        listener, self._listener = self._listener, None
        if listener:
            listener.setblocking(False)
            with contextlib.suppress(BlockingIOError), listener:
                while True:
                    with listener.accept()[0] as line, contextlib.suppress(OSError):
                        line.settimeout(1)
                        line.sendall(departure.encode().encode())
            time.sleep(0.2 * (self._rendezvous.server == self._rank))  # for calls to its store that are under way
        if store:
            self._publish(store, departure)

    def close(self) -> None:
        while self._lines:
            self._lines.popitem()[1].close()
