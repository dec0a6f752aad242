"""The rendezvous of the launchers, whose store their ranks use too."""

from __future__ import annotations

import os
import socket
import time
import uuid
from datetime import timedelta

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import (
    RendezvousHandler,
    RendezvousInfo,
    RendezvousStoreInfo,
    RendezvousTimeoutError,
)
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler, RendezvousTimeout

import core
from builtin_plugins import compat
from builtin_plugins.distributed.network import (
    LOOPBACK,
    is_closed,
    is_loopback,
    is_this_machine,
    reach_job,
    serve_job,
    serve_store,
    shown,
)
from builtin_plugins.distributed.rendezvous import ROUND, ports_of, serves_store

_NO_SECOND_STORE = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE"
# With MIN:MAX nodes, how long the least number waits for more. A machine that is silent for as long counts as lost.
_LAST_CALL_SECONDS = 10


class OneMachine(RendezvousHandler):
    """Meets on a free port on loopback. torch's own handlers listen on every interface.

    Attributes:
        round_store: The store that the launchers and the ranks of the current round share.
        nodes: How many launchers that round has.
    """

    round_store: dist.Store
    nodes = 1
    max_nodes = 1
    serves = True

    def __init__(self, timeout: float) -> None:
        self._timeout, self._run = timeout, uuid.uuid4().hex

    def next_rendezvous(self) -> RendezvousInfo:
        store = serve_store(LOOPBACK, 0, self._timeout)
        self._begin_round(store, self._run)
        return RendezvousInfo(store, 0, 1, RendezvousStoreInfo(LOOPBACK, store.port))

    def _begin_round(self, store: dist.Store, name: str) -> None:
        os.environ[ROUND] = name
        self.round_store = dist.PrefixStore(f"core/{name}", store)

    def loss_message(self) -> str | None:
        """Return the message for the user if the store has gone."""
        return None

    @property
    def use_agent_store(self) -> bool:
        return True

    def get_backend(self) -> str:
        return "core"

    def get_run_id(self) -> str:
        return self._run

    def is_closed(self) -> bool:
        return False

    def set_closed(self) -> None:
        """Do nothing: the store ends with the job, so no machine can come late."""

    def num_nodes_waiting(self) -> int:
        return 0

    def shutdown(self) -> bool:
        return True


class SeveralMachines(OneMachine):
    """torchelastic's dynamic rendezvous, over one store that the ranks use too: a job needs one open port to start."""

    def __init__(
        self,
        timeout: float,
        nodes: tuple[int, int],
        restarts: int,
        place: tuple[str, int],
        outer: core.Environment | None,
    ) -> None:
        super().__init__(timeout)
        (self._min_nodes, self.max_nodes), (self._host, self._port) = nodes, place
        self._run, self._store = (
            (outer.job_id if outer else os.environ.get("PET_RDZV_ID")) or "core",
            self._connect(outer),
        )
        ours = f"--nodes {nodes[0]}:{nodes[1]} --max-restarts {restarts}"
        if (first := self._store.compare_set(f"{self._run}/flags", "", ours).decode()) != ours:
            raise core.CoreError(f"The job at {shown(*place)} has {first}, and this machine {ours}. Give all the same.")
        self._inner = DynamicRendezvousHandler.from_backend(
            self._run,
            self._store,
            C10dRendezvousBackend(self._store, self._run),
            *nodes,
            # torchelastic only sorts the machines by this. The one that holds the store gets rank 0.
            local_addr=f"{outer.global_rank if outer else int(not self.serves):09}-{socket.gethostname()}",
            timeout=RendezvousTimeout(timedelta(seconds=timeout), timedelta(seconds=_LAST_CALL_SECONDS)),
            keep_alive_interval=2,
            keep_alive_max_attempt=_LAST_CALL_SECONDS // 2,
        )

    def _connect(self, outer: core.Environment | None) -> dist.Store:
        host, port, store = self._host, self._port, None
        ports, job = (ports_of(outer), outer.job_id) if outer else ([port], "")
        if serves_store(outer) if outer else is_this_machine(host):
            try:
                store = serve_job(host, ports, job, self._timeout)
                ports = [store.port]
            except OSError as error:
                if outer:  # else another launcher of this machine was first
                    raise core.CoreError(
                        f"Port {port} cannot be opened: {error}. Set MASTER_PORT to a free one."
                    ) from None
            self._host = host if is_loopback(host) else LOOPBACK
        self.serves = store is not None
        cure = (
            "Check that core run has started there. That machine has to know the name as its own; else give it 0.0.0.0."
        )
        deadline = time.monotonic() + self._timeout
        joined, self._connection = reach_job(self._host, ports, job, self._timeout, deadline, "The launcher", cure)
        self._port, self._place = joined.port, shown(host, joined.port)
        return store or joined

    def next_rendezvous(self) -> RendezvousInfo:
        os.environ[_NO_SECOND_STORE] = "1"
        try:
            info = self._inner.next_rendezvous()
        except RendezvousTimeoutError:
            raise core.CoreError(
                f"After {self._timeout:g} s, fewer than {self._min_nodes} machines have come to {self._place}, or the "
                f"job is full. Start core run on each, and check that the name leads all of them to one machine"
                f"{'; here it leads to this one' * self.serves}."
            ) from None
        finally:
            del os.environ[_NO_SECOND_STORE]
        self.nodes = info.world_size
        self._begin_round(self._store, info.store.compare_set("round", "", uuid.uuid4().hex).decode())
        return RendezvousInfo(info.store, info.rank, info.world_size, RendezvousStoreInfo(self._host, self._port))

    def loss_message(self) -> str | None:
        gone = f"Lost the launcher at {self._place}, where the job meets: it was killed, or its machine is gone."
        return gone if is_closed(self._connection) else None

    def num_nodes_waiting(self) -> int:
        return 0 if self.loss_message() else self._inner.num_nodes_waiting()

    def shutdown(self) -> bool:
        compat.stop_heartbeats(self._inner)  # its own shutdown would close the job for the other machines too
        return True


def choose_rendezvous(job: core.Job, strategy: core.Strategy) -> OneMachine:
    """Choose where to meet from the flags, or else from the scheduler that has started a launcher on each machine."""
    outer, timeout = strategy.environment, strategy.config.timeout
    launchers = outer.world_size if outer.creates_processes_externally else 1
    nodes = job.nodes or (launchers, launchers)
    crowded = (outer.local_world_size > 1 and "local_world_size" not in outer.unknown) or (
        outer.local_rank > 0 and "local_rank" not in outer.unknown
    )
    if launchers > 1 and crowded and len(strategy.accelerator.select_devices(None)) > 1:
        raise core.CoreError(
            f"{outer.name} has started core run {outer.local_world_size} times on this machine, and each would use the "
            "same devices. Start it once on each machine (srun --ntasks-per-node=1), or start `python SCRIPT` instead."
        )
    if nodes[1] == 1:
        return OneMachine(timeout)
    if job.rendezvous:
        return SeveralMachines(timeout, nodes, job.max_restarts, job.rendezvous, None)
    if outer.main_address is None or outer.main_port is None:
        raise core.CoreError(f"{outer.name} does not say where the machines meet. Give each --rendezvous HOST:PORT.")
    if not nodes[0] <= launchers <= nodes[1]:
        raise core.CoreError(f"--nodes contradicts {outer.name}, which has started {launchers}. Leave it out.")
    return SeveralMachines(timeout, nodes, job.max_restarts, (outer.main_address, outer.main_port), outer)
