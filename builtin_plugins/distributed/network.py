"""Serve a job's store, connect to it, and choose the network interface."""

from __future__ import annotations

import ipaddress
import os
import select
import socket
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from datetime import timedelta

import torch.distributed as dist

import core

LOOPBACK = "127.0.0.1"
_NOTICE_SECONDS, _ANSWER_SECONDS = 10, 60
_OWNER = "core/owner"


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address.partition("%")[0]).is_loopback
    except ValueError:
        return address == "localhost"


def shown(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_this_machine(host: str) -> bool:
    """Return whether one of the name's addresses belongs to this machine, so that an alias counts too."""
    try:
        found = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return False
    for family, kind, _, _, address in found:
        try:
            with socket.socket(family, kind) as probe:
                probe.bind(address)
            return True
        except OSError:
            continue
    return False


def serve_store(host: str, port: int, timeout: float) -> dist.TCPStore:
    """Start a store, on loopback only if `host` is written as loopback. Left to itself, torch listens everywhere."""
    own = LOOPBACK if host == "localhost" or not is_loopback(host) else host
    if is_loopback(host):
        family = socket.AF_INET6 if ":" in own else socket.AF_INET
        listener = socket.create_server((own, port), family=family, backlog=1024)
    elif socket.has_dualstack_ipv6():
        listener = socket.create_server(("", port), family=socket.AF_INET6, backlog=1024, dualstack_ipv6=True)
    else:
        listener = socket.create_server(("", port), backlog=1024)
    return dist.TCPStore(
        own,
        listener.getsockname()[1],
        is_master=True,
        timeout=timedelta(seconds=timeout),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def serve_job(host: str, ports: Sequence[int], job: str, timeout: float) -> dist.TCPStore:
    """Start a store on the first of the ports that is free, and mark it with the job's id."""
    try:
        store = serve_store(host, ports[0], timeout)
    except OSError:
        if len(ports) == 1:
            raise
        return serve_job(host, ports[1:], job, timeout)
    store.set(_OWNER, job)
    return store


def reach_job(
    host: str, ports: Sequence[int], job: str, timeout: float, deadline: float, who: str, cure: str
) -> tuple[dist.TCPStore, socket.socket]:
    """Return the job's store and an idle connection to it, retrying until the deadline.

    Ports that other jobs or programs hold are skipped. torch would retry too, but with long pauses and pages of C++
    frames.
    """
    notice, patience, problem = time.monotonic() + _NOTICE_SECONDS, 2.0, ""
    while True:
        pause = 0.05
        for port in ports:
            try:
                connection = socket.create_connection((host, port), timeout=5 if port == ports[0] else 0.25)
            except (OSError, UnicodeError) as error:
                problem = str(error) if port == ports[0] else problem
                continue
            if len(ports) == 1:
                return join_store(connection, timeout, min(max(timeout, 2), _ANSWER_SECONDS)), connection
            try:
                if (store := join_store(connection, timeout, patience)).check([_OWNER]) and store.get(
                    _OWNER
                ).decode() == job:
                    return store, connection
            except (core.CoreError, RuntimeError, OSError):
                patience = min(2 * patience, _ANSWER_SECONDS)
            connection.close()
            problem, pause = "something else listens there", 0.5
        place = shown(host, ports[0])
        if time.monotonic() > deadline:
            raise core.CoreError(f"{who} could not reach {place} in time ({problem}). {cure}")
        if time.monotonic() > notice:
            notice = deadline + 1
            print(f"core: {who} is still waiting for {place} ({problem}). {cure}", file=sys.stderr)
        time.sleep(pause)


def is_closed(connection: socket.socket | None) -> bool:
    """Return whether the other end of an idle connection has written to it or closed it.

    Ask this before a call to a store, which prints a page of C++ frames if the store has gone.
    """
    if connection is None:
        return False
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    return bool(poller.poll(0))


def join_store(connection: socket.socket, timeout: float, patience: float) -> dist.TCPStore:
    """Connect to the store at the other end. torch would wait for ever, past Ctrl-C, if it is another program."""
    host, port, *_ = connection.getpeername()
    joined: Future[dist.TCPStore] = Future()

    def join() -> None:
        try:
            joined.set_result(dist.TCPStore(host, port, timeout=timedelta(seconds=timeout)))
        except Exception as error:
            joined.set_exception(error)

    threading.Thread(target=join, daemon=True).start()
    if not wait([joined], patience).done:
        raise core.CoreError(f"Another program seems to listen on {shown(host, port)}. Give the job a free port.")
    return joined.result()


def interface_of(address: str) -> str | None:
    if is_loopback(address):
        return next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None)
    import psutil

    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address.partition("%")[0] for entry in entries):
            return str(name)
    return None


@contextmanager
def listening_on(interface: str | None) -> Iterator[None]:
    """Make the process groups that start in this block use `interface`, unless the user has chosen one.

    gloo would listen wherever the host's name points, which may be loopback or the open network. NCCL chooses well
    among networks, but never loopback. It reads its variable once, at its first collective.
    """
    names = ["GLOO_SOCKET_IFNAME", *["NCCL_SOCKET_IFNAME"] * (interface == interface_of(LOOPBACK))]
    ours = {name: interface for name in names if interface and name not in os.environ}
    os.environ.update(ours)
    try:
        yield
    finally:
        for name in ours:
            del os.environ[name]
