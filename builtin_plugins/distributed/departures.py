"""Learn that another rank has gone, and why.

Each rank keeps an idle connection to the next one, which the kernel closes if that rank is killed. A rank that leaves
by itself first writes its reason to that connection and to the store. Each rank is also connected to the one that holds
the store, since news of that rank cannot come through the store.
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
from builtin_plugins.distributed.stacks import closed_message, lost_message

# A rank that has begun a collective which the departed one never will is certainly stuck. After a failure, a rank that
# has not may be stuck too, in a collective that was aborted; or it is about to raise the same error and close in order.
_STUCK_SECONDS, _DOUBT_SECONDS = 1.0, 10.0
# The rank that holds the store stays this long after it has said that it goes, for calls that are under way.
_LINGER_SECONDS = 0.2
_listeners: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_listeners_in_child() -> None:
    """Keep a loader's worker, which may outlive its rank, from holding that rank's connections open."""
    for listener in _listeners:
        listener.close()


os.register_at_fork(after_in_child=_close_listeners_in_child)


@frozen
class Departure:
    """The record of a rank that has gone.

    Attributes:
        rank: The rank that has gone.
        calls: How many collectives it had begun, by group.
        is_failure: Whether the job has failed. If not, only a rank that waits for this one is affected.
        error: The arguments of the `RankError` for the ranks that are affected.
    """

    rank: int
    calls: Mapping[str, int]
    is_failure: bool
    error: tuple[str, int, int]

    def encode(self) -> str:
        return json.dumps(attrs.asdict(self))


class Departures:
    """Announces this rank's departure, and collects those of the others."""

    def __init__(self, rendezvous: Rendezvous, rank: int, calls: Mapping[str, int]) -> None:
        self._rendezvous, self._rank, size = rendezvous, rank, len(rendezvous.hosts)
        # The first failure (True) and the first orderly end (False), each with the time from which its delay counts.
        self._known: dict[bool, tuple[Departure, float]] = {}
        self._connections: dict[int, socket.socket] = {}
        self._has_lost_server = False
        self._calls: dict[int, Mapping[str, int]] = {}  # the collectives that other ranks had begun, as last read
        self._listener, place = None, []
        if not rendezvous.address:  # an adopted process group does not say where its ranks can be reached
            return
        family = socket.AF_INET6 if ":" in rendezvous.address else socket.AF_INET
        with contextlib.suppress(OSError):  # as behind NAT, where this is not our own address
            self._listener = socket.create_server((rendezvous.address, 0), family=family, backlog=size)
            _listeners.add(self._listener)
            place = list(self._listener.getsockname()[:2])
        rendezvous.store.set(f"calls/{rank}", json.dumps(calls))
        rendezvous.store.set(f"alive/{rank}", json.dumps(place))
        for other in {(rank + 1) % size, rendezvous.server or 0} - {rank}:
            with contextlib.suppress(OSError, ValueError):  # without a connection, only the timeout finds a loss
                host, port = json.loads(rendezvous.store.get(f"alive/{other}"))
                self._connections[other] = socket.create_connection((host, port), timeout=5)

    def has_lost_store(self) -> bool:
        """Return whether the store has gone, or its rank has said that it goes."""
        server = self._rendezvous.server
        is_going = server in self._connections and is_closed(self._connections[server])
        return self._has_lost_server or is_going or is_closed(self._rendezvous.connection)

    def poll(self, store: dist.Store | None) -> None:
        """Collect the departures that the connections and the store show."""
        server = self._rendezvous.server
        for other in [other for other, connection in self._connections.items() if is_closed(connection)]:
            if other == server:
                self._has_lost_server, store = True, None
            self._record(self._read_departure(other, store), store)
        if store and server in self._connections:  # its count will be lost with it
            self._read_calls(server, store)
        for is_failure in (True, False):
            if store and is_failure not in self._known and store.check([key := f"gone/{is_failure}"]):
                self._record(Departure(**json.loads(store.get(key))), None)

    def cause(self, is_failure: bool) -> core.RankError | None:
        """Return the error of the first known failure, or of the first known orderly end."""
        return core.RankError(*self._known[is_failure][0].error) if is_failure in self._known else None

    def why_stuck(self, calls: Mapping[str, int]) -> core.RankError | None:
        """Return the cause if this rank, which has begun these `calls`, has waited too long for one that has gone."""
        for is_failure, (departure, since) in list(self._known.items()):
            is_ahead = any(count > departure.calls.get(group, count) for group, count in calls.items())
            if not is_ahead and not is_failure:
                self._known[False] = departure, time.monotonic()
            elif time.monotonic() - since > (_STUCK_SECONDS if is_ahead else _DOUBT_SECONDS):
                return self.cause(is_failure=True) or self.cause(is_failure=False)
        return None

    def _record(self, departure: Departure, store: dist.Store | None) -> None:
        """Remember another rank's departure. With a store, also publish it if it is the first of its kind."""
        if departure.rank != self._rank:
            self._known.setdefault(departure.is_failure, (departure, time.monotonic()))
        if store:
            store.compare_set(f"gone/{departure.is_failure}", "", departure.encode())

    def _read_departure(self, other: int, store: dist.Store | None) -> Departure:
        """Read what a rank has written before it closed its connection. A rank that has written nothing is lost."""
        connection = self._connections.pop(other)
        with contextlib.suppress(OSError, ValueError), connection, connection.makefile() as text:
            return Departure(**json.load(text))
        # Our launcher sees the exit code, which may be 0, and decides whether the job has failed.
        is_failure = not self._rendezvous.launcher_reports
        if store and is_failure:
            self._read_calls(other, store)
        error = lost_message(other, self._rendezvous.hosts), other, 1
        return Departure(other, self._calls.get(other, {}), is_failure, error)

    def _read_calls(self, other: int, store: dist.Store) -> None:
        self._calls[other] = json.loads(store.get(f"calls/{other}"))

    def announce(self, store: dist.Store | None, calls: Mapping[str, int], failure: core.RankError | None) -> None:
        """Tell the other ranks that this one goes, after `failure` or in order."""
        error = failure or core.RankError(closed_message(self._rank, self._rendezvous.hosts), self._rank)
        departure = Departure(self._rank, calls, failure is not None, (str(error), error.rank, error.exit_code))
        listener, self._listener = self._listener, None
        if listener:
            listener.setblocking(False)
            with contextlib.suppress(BlockingIOError), listener:
                while True:
                    with listener.accept()[0] as connection, contextlib.suppress(OSError):
                        connection.settimeout(1)
                        connection.sendall(departure.encode().encode())
            time.sleep(_LINGER_SECONDS if self._rendezvous.server == self._rank else 0)
        self._record(departure, store)

    def close(self) -> None:
        while self._connections:
            self._connections.popitem()[1].close()
