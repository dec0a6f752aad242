"""How the ranks find each other, before there is a process group."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import time

import torch.distributed as dist
from attrs import frozen

import core
from builtin_plugins import compat
from builtin_plugins.distributed.network import LOOPBACK, is_loopback, reach_job, serve_job, shown
from builtin_plugins.distributed.stacks import name_ranks

# Set by our launcher, and new for each start of the ranks.
ROUND = "_CORE_ROUND"
# An earlier runtime's store goes on listening for as long as anything, torch included, holds its process group.
_served: set[int] = set()


@frozen
class Rendezvous:
    """What a rank knows once all ranks have met.

    Attributes:
        store: The store, under a prefix that no other runtime of this job uses.
        job: The prefix of this start of the ranks.
        prefix: The prefix of `store`.
        connection: An idle connection to the store, which closes when that goes. A store in a file has none.
        hosts: Each rank's host.
        server: The rank whose process holds the store, or `None` for a launcher or where that is not known.
        address: The address by which the other ranks reach this machine, or `None` for an adopted group.
        root: The store without a prefix.
        launcher_reports: Whether our launcher holds the store, and prints the report that it finds there.
    """

    store: dist.Store
    job: str
    prefix: str
    connection: socket.socket | None
    hosts: list[str]
    server: int | None
    address: str | None
    root: dist.Store
    launcher_reports: bool


def ports_of(environment: core.Environment) -> list[int]:
    """Return the ports to try. One that follows from the job's id may be taken, so it has spares."""
    return [environment.main_port or 0, *environment.spare_ports]


def _job_prefix(environment: core.Environment) -> str:
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
    return f"core/{os.environ.get(ROUND) or f'{environment.job_id}/{restarts}'}"


def _runtime_prefix(root: dist.Store, job: str, rank: int) -> str:
    return f"{job}/{root.add(f'{job}/runtimes/{rank}', 1)}"


def adopt_ranks(environment: core.Environment, hosts: list[str]) -> Rendezvous | None:
    """Meet in the store of a process group that the script has made. Returns `None` if that is out of reach."""
    root, connection = compat.default_store(), None
    while isinstance(root, dist.PrefixStore):
        root = root.underlying_store
    launcher_reports = ROUND in os.environ and str(getattr(root, "port", "")) == os.environ.get("MASTER_PORT")
    if isinstance(root, dist.TCPStore):
        with contextlib.suppress(OSError):
            connection = socket.create_connection((root.host, root.port), timeout=5)
    if not connection and not isinstance(root, dist.FileStore):
        return None
    prefix = _runtime_prefix(root, job := _job_prefix(environment), environment.global_rank)
    return Rendezvous(
        dist.PrefixStore(prefix, root), job, prefix, connection, hosts, None, None, root, launcher_reports
    )


def serves_store(environment: core.Environment) -> bool:
    return environment.global_rank == 0 if environment.listens is None else environment.listens


def join_ranks(strategy: core.Strategy, backend: str) -> Rendezvous:
    """Connect to the job's store, wait for all ranks, and check that they have chosen the same back end."""
    environment, deadline = strategy.environment, time.monotonic() + strategy.config.timeout
    launcher_serves = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    serves = not launcher_serves and serves_store(environment)
    job = _job_prefix(environment)
    while True:
        try:
            root, connection = _connect(strategy, serves, deadline)
            prefix = _runtime_prefix(root, job, environment.global_rank)
            record = {"host": socket.gethostname(), "accelerator": strategy.accelerator.name, "backend": backend}
            record |= {"reached": connection.getpeername()[0], "serves": "yes" * serves}
            records = _sign_in(store := dist.PrefixStore(prefix, root), strategy, record, deadline)
            break
        except _MissingRanks as missing:
            root.set(f"{job}/silent", json.dumps(missing.ranks))  # for the launcher, which can ask for their stacks
            raise core.CoreError(
                f"After {strategy.config.timeout:g} s, {name_ranks(missing.ranks)} of {environment.world_size} did not "
                f"come to {shown(*connection.getpeername()[:2])} to make a Runtime. Check that all were started and "
                "are still alive, or raise the timeout."
            ) from None
        except dist.DistNetworkError:
            # It was the store of an earlier runtime, which has closed since.
            if time.monotonic() > deadline or launcher_serves:
                raise
    for rank, record in enumerate(records):
        if record["backend"] != records[0]["backend"]:
            leave_last(store, serves, len(records))
            raise core.CoreError(
                f"The ranks differ: rank 0 has accelerator={records[0]['accelerator']!r}, and rank {rank} has "
                f"accelerator={record['accelerator']!r}. Give all of them the same. See `core list-plugins`."
            )
    environment.hosts = hosts = [record["host"] for record in records]
    environment.locate(hosts)
    # The main host may know its own name as loopback. The others have found its real address.
    addresses = [connection.getsockname()[0], *(record["reached"] for record in records)]
    address = next((each for each in addresses if not is_loopback(each)), LOOPBACK)
    server = next((rank for rank, record in enumerate(records) if record["serves"]), None)
    return Rendezvous(store, job, prefix, connection, hosts, server, address, root, ROUND in os.environ)


def share_launch_variables(strategy: core.Strategy, store: dist.Store | None) -> None:
    """Have one rank of each machine ask the accelerator for its variables, and set them in all ranks there.

    Without a `store`, the ranks meet in that of the script's own process group.
    """
    environment, ask = strategy.environment, strategy.launch_variables
    is_needed, strategy.needs_launch_variables = strategy.needs_launch_variables, False
    if not is_needed or type(strategy.accelerator).launch_variables is core.Accelerator.launch_variables:
        return
    if store is None:
        root = compat.default_store()
        store = dist.PrefixStore(_runtime_prefix(root, "core/variables", environment.global_rank), root)
        store.set(f"host/{environment.global_rank}", socket.gethostname())
        environment.hosts = [
            each.decode() for each in store.multi_get([f"host/{at}" for at in range(environment.world_size)])
        ]
        environment.locate(environment.hosts)
    key = f"variables/{environment.hosts[environment.global_rank]}/{environment.node_rank}"
    if store.add(f"{key}/askers", 1) == 1:
        try:
            store.set(key, json.dumps(dict(ask(environment.local_world_size))))
        except Exception as error:  # the others would wait for the timeout
            store.set(key, json.dumps(str(error)))
            leave_last(dist.PrefixStore(key, store), True, environment.local_world_size)
            raise
    if isinstance(answer := json.loads(store.get(key)), str):
        leave_last(dist.PrefixStore(key, store), True, environment.local_world_size)
        raise core.CoreError(answer)
    os.environ.update(answer)


def _connect(strategy: core.Strategy, serves: bool, deadline: float) -> tuple[dist.Store, socket.socket]:
    environment, timeout = strategy.environment, strategy.config.timeout
    host, port, who = environment.main_address, environment.main_port, f"Rank {environment.global_rank}"
    if host is None or port is None:
        raise core.CoreError(
            f"The environment {environment.name!r} does not say where the ranks meet: it has main_address={host!r} "
            f"and main_port={port!r}. The built-in ones take these from MASTER_ADDR and MASTER_PORT."
        )
    store, ports = None, ports_of(environment)
    if serves:
        held = [each for each in ports if each in _served]
        try:
            store = serve_job(host, held or ports, environment.job_id, timeout)
            _served.add(store.port)
        except OSError as error:
            if not held:
                raise core.CoreError(
                    f"{who} cannot listen on port {port}: {os.strerror(error.errno or 0)}. "
                    "Set MASTER_PORT to a free port on every rank."
                ) from error
        ports = [store.port] if store else held
        host = host if is_loopback(host) else LOOPBACK  # it may not know the name that the others have for it
    cure = "Check that the main rank has started, and that MASTER_ADDR and MASTER_PORT lead to it from every machine."
    joined, connection = reach_job(host, ports, environment.job_id, timeout, deadline, who, cure)
    return store or joined, connection


class _MissingRanks(Exception):
    def __init__(self, ranks: list[int]) -> None:
        self.ranks = ranks


def _sign_in(store: dist.Store, strategy: core.Strategy, ours: dict[str, str], deadline: float) -> list[dict[str, str]]:
    rank, size = strategy.environment.global_rank, strategy.environment.world_size
    if (first := store.compare_set("size", "", str(size)).decode()) != str(size):
        store.set("mismatch", f"Rank {rank} was told of {size} processes, and another of {first}")
    store.set(f"arrived/{rank}", json.dumps(ours))
    if store.add(f"claims/{rank}", 1) > 1:
        raise core.CoreError(f"Two processes have come as rank {rank}. Give each its own, and each job its own port.")
    keys, pause = [f"arrived/{each}" for each in range(size)], 0.001
    store.add("arrivals", 1)
    while store.add("arrivals", 0) < size and not store.check(["mismatch"]):
        if time.monotonic() > deadline:
            raise _MissingRanks([each for each, key in enumerate(keys) if not store.check([key])])
        time.sleep(pause := min(pause * 2, 0.1))
    if store.check(["mismatch"]):
        mismatch = store.get("mismatch").decode()
        leave_last(store, bool(ours["serves"]), size)
        raise core.CoreError(f"{mismatch}. Give all of them the same WORLD_SIZE, NNODES or list of hosts.")
    return [json.loads(value) for value in store.multi_get(keys)]


def leave_last(store: dist.Store, serves: bool, size: int) -> None:
    """Count this process as leaving. If it holds the store, wait until the others have read the outcome."""
    deadline = time.monotonic() + 2
    store.add("leaving", 1)
    while serves and store.add("leaving", 0) < size and time.monotonic() < deadline:
        time.sleep(0.01)
