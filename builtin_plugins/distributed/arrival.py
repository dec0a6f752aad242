"""How the ranks find each other, before there is a process group."""

from __future__ import annotations

import json
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch.distributed as dist

import core

LOOPBACK = "127.0.0.1"
# An earlier runtime's store goes on listening for as long as anything, torch included, holds its process group.
_served: set[int] = set()


def serve_store(host: str, port: int, timeout: float) -> dist.TCPStore:
    """A store that listens on loopback if `host` is loopback. Left to itself, torch listens everywhere."""
    if host in (LOOPBACK, "localhost"):
        listener = socket.create_server((LOOPBACK, port), backlog=1024)
    elif socket.has_dualstack_ipv6():
        listener = socket.create_server(
            ("::1" if host == "::1" else "", port), family=socket.AF_INET6, backlog=1024, dualstack_ipv6=True
        )
    else:
        listener = socket.create_server(("", port), backlog=1024)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        "::1" if host == "::1" else LOOPBACK,
        port,
        is_master=True,
        timeout=timedelta(seconds=timeout),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


@contextmanager
def loopback_only(enabled: bool) -> Iterator[None]:
    """gloo listens wherever the host's name points, unless it is told an interface."""
    interface = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None)
    if not enabled or not interface or "GLOO_SOCKET_IFNAME" in os.environ:
        yield
        return
    os.environ["GLOO_SOCKET_IFNAME"] = interface
    try:
        yield
    finally:
        del os.environ["GLOO_SOCKET_IFNAME"]


def arrive(strategy: core.Strategy, backend: str) -> dist.Store:
    """Wait for all ranks, and return a store that no earlier runtime of this job has used."""
    environment, deadline = strategy.environment, time.monotonic() + strategy.config.timeout
    if environment.world_size == 1:
        return dist.HashStore()
    while True:
        try:
            store = _connect(environment, strategy.config.timeout, deadline)
            records = _sign_in(store, strategy, backend, deadline)
            break
        except dist.DistNetworkError:
            # It was the store of rank 0's previous runtime, which has closed since.
            if time.monotonic() > deadline or _launcher_serves():
                raise
    for rank, record in enumerate(records):
        if record["backend"] != records[0]["backend"]:
            raise core.CoreError(
                f"The ranks differ: rank 0 has accelerator={records[0]['accelerator']!r}, and rank {rank} has "
                f"accelerator={record['accelerator']!r}. Give all of them the same. See `core list-plugins`."
            )
    environment.locate([record["host"] for record in records])
    return store


def _launcher_serves() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _connect(environment: core.Environment, timeout: float, deadline: float) -> dist.Store:
    host, port, rank = environment.main_address, environment.main_port, environment.global_rank
    if host is None or port is None:
        raise core.CoreError(
            f"The environment {environment.name!r} does not say where the ranks meet. Set MASTER_ADDR and MASTER_PORT."
        )
    if rank == 0 and not _launcher_serves():
        try:
            store = serve_store(host, port, timeout)
            _served.add(port)
        except OSError as error:
            if port not in _served:
                raise core.CoreError(
                    f"Rank 0 cannot listen on port {port}: {os.strerror(error.errno or 0)}. "
                    "Set MASTER_PORT to a free port on every rank."
                ) from error
            store = dist.TCPStore(LOOPBACK, port, timeout=timedelta(seconds=timeout))
    else:
        _wait_for_listener(host, port, rank, deadline)
        store = dist.TCPStore(host, port, timeout=timedelta(seconds=timeout))
    attempt = f"core/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
    return dist.PrefixStore(f"{attempt}/{store.add(f'{attempt}/runtimes/{rank}', 1)}", store)


def _wait_for_listener(host: str, port: int, rank: int, deadline: float) -> None:
    """torch would retry too, but with long pauses and pages of C++ frames."""
    while True:
        try:
            socket.create_connection((host, port), timeout=5).close()
            return
        except OSError as error:
            if time.monotonic() > deadline:
                raise core.CoreError(
                    f"Rank {rank} could not reach rank 0 at {host}:{port} before the timeout ({error}). Check that "
                    "rank 0 has started, and that MASTER_ADDR and MASTER_PORT lead to it from every machine."
                ) from error
            time.sleep(0.05)


def _sign_in(store: dist.Store, strategy: core.Strategy, backend: str, deadline: float) -> list[dict[str, str]]:
    rank, size = strategy.environment.global_rank, strategy.environment.world_size
    record = {"host": socket.gethostname(), "accelerator": strategy.accelerator.name, "backend": backend}
    store.set(f"arrived/{rank}", json.dumps(record))
    keys, pause = [f"arrived/{each}" for each in range(size)], 0.001
    store.add("arrivals", 1)
    while store.add("arrivals", 0) < size:
        if time.monotonic() > deadline:
            missing = [each for each, key in enumerate(keys) if not store.check([key])]
            raise core.CoreError(
                f"After {strategy.config.timeout:g} s, rank(s) {missing} of {size} have not made their Runtime. Check "
                "that they were started and are still alive, or raise the timeout."
            )
        time.sleep(pause := min(pause * 2, 0.1))
    return [json.loads(value) for value in store.multi_get(keys)]
