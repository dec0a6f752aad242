"""Where to listen, and how to reach the one who does."""

from __future__ import annotations

import ipaddress
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from datetime import timedelta

import torch.distributed as dist

import core

LOOPBACK = "127.0.0.1"
_NOTICE_SECONDS, _ANSWER_SECONDS = 10, 60


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address.partition("%")[0]).is_loopback
    except ValueError:
        return address == "localhost"


def shown(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_this_machine(host: str) -> bool:
    """By its addresses, so that an alias counts too."""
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
    """A store that listens on loopback if `host` is written as loopback. Left to itself, torch listens everywhere."""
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


def reach(host: str, port: int, deadline: float, who: str, cure: str) -> socket.socket:
    """A connection, once something listens. torch would retry too, but with long pauses and pages of C++ frames."""
    notice = time.monotonic() + _NOTICE_SECONDS
    while True:
        try:
            return socket.create_connection((host, port), timeout=5)
        except (OSError, UnicodeError) as error:
            if time.monotonic() > deadline:
                raise core.CoreError(f"{who} could not reach {shown(host, port)} in time ({error}). {cure}") from None
            if time.monotonic() > notice:
                notice = deadline + 1
                print(f"core: {who} is still waiting for {shown(host, port)} ({error}). {cure}", file=sys.stderr)
            time.sleep(0.05)


def join_store(line: socket.socket, timeout: float) -> dist.TCPStore:
    """The store at the other end. torch would wait for ever, and past Ctrl-C, for another program to answer."""
    host, port, *_ = line.getpeername()
    joined: Future[dist.TCPStore] = Future()

    def join() -> None:
        try:
            joined.set_result(dist.TCPStore(host, port, timeout=timedelta(seconds=timeout)))
        except Exception as error:
            joined.set_exception(error)

    threading.Thread(target=join, daemon=True).start()
    if not wait([joined], min(max(timeout, 2), _ANSWER_SECONDS)).done:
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
def gloo_on(interface: str | None) -> Iterator[None]:
    """gloo listens wherever the host's name points, which may be loopback or the open network, unless it is told."""
    if not interface or "GLOO_SOCKET_IFNAME" in os.environ:
        yield
        return
    os.environ["GLOO_SOCKET_IFNAME"] = interface
    try:
        yield
    finally:
        del os.environ["GLOO_SOCKET_IFNAME"]
