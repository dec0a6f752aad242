"""What the environments of outside launchers have in common."""

from __future__ import annotations

import socket
import sys
import zlib
from collections.abc import Sequence
from typing import Any

import core
from builtin_plugins.environments.variables import Variables

LOOPBACK_NAMES = ("127.0.0.1", "localhost", "::1")
# Below the ports that Linux hands out by itself.
_FIRST_PORT, _PORTS = 20000, 12007
_TRIES, _STRIDE = 4, 3001


class Launched(core.Environment):
    """Ranks that something else has started. What that does not say is learnt from the ranks' host names."""

    creates_processes_externally = True
    may_bind_devices = True

    def locate(self, hosts: Sequence[str]) -> None:
        ours = hosts[self.global_rank]
        learnt = {
            "local_rank": hosts[: self.global_rank].count(ours),
            "local_world_size": hosts.count(ours),
            "node_rank": list(dict.fromkeys(hosts)).index(ours),
        }
        for name in self.unknown:
            setattr(self, name, learnt[name])


class Scheduled(Launched):
    """Ranks whose launcher names no place to meet."""

    def read_ranks(self, variables: Variables, rank: str, size: str) -> None:
        self.global_rank, self.world_size = variables.rank(rank, size)
        for plain, ours in (("RANK", rank), ("WORLD_SIZE", size)):
            if variables.text(plain) and variables.number(plain) != variables.number(ours):
                raise core.CoreError(
                    f"{plain}={variables.text(plain)} contradicts {ours}={variables.text(ours)}. Unset {plain}, or "
                    "choose it with CORE_ENVIRONMENT=env."
                )

    def meet_at(
        self, variables: Variables, hosts: Sequence[str], here: str, job: str, number: int | None = None
    ) -> None:
        """Choose loopback or the first of `hosts`, and a port that follows from the job. The user's values win."""
        self.job_id = job
        number = zlib.crc32(job.encode()) if number is None else number
        first, *spares = (_FIRST_PORT + (number + _STRIDE * at) % _PORTS for at in range(_TRIES))
        self.main_port = variables.port() or first
        self.spare_ports = spares if job and not variables.port() else []
        one_machine = (
            len(hosts) == 1 if "local_world_size" in self.unknown else self.local_world_size == self.world_size
        )
        self.main_address = variables.address() or (LOOPBACK_NAMES[0] if one_machine else next(iter(hosts), None))
        # That host need not hold rank 0: a scheduler sorts its list anew.
        if not one_machine and (main := _among(self.main_address or "", hosts)) and _among(here, hosts):
            self.listens = main == _among(here, hosts) and self.local_rank == 0


def _among(name: str, hosts: Sequence[str]) -> str | None:
    """Find a host in a list, which may hold short names where the host knows its full one."""
    return next((each for each in (name, name.partition(".")[0]) if each in hosts), None)


def decline_alone(name: str, reason: str, config: core.Config) -> core.Decline:
    """Stop a process that is one of several and cannot find the others, unless its strategy is for one device."""
    return core.Decline(name, reason, stop=not (config.strategy or "").endswith("single"))


def this_host(variables: Variables) -> str:
    return variables.text("SLURMD_NODENAME") or socket.gethostname()


def process_group() -> Any:
    """Return torch.distributed, if the script has already made a group."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def inner_launcher(variables: Variables, rank: str, size: str) -> str | None:
    """Say why these variables are not about this process, if their task has started ranks of its own."""
    outer, inner = variables.text(size) or "", variables.text("WORLD_SIZE") or ""
    if (group := process_group()) and (str(group.get_rank()), str(group.get_world_size())) != (
        variables.text(rank),
        outer,
    ):
        return "a process group with other ranks exists"
    more = outer.isdecimal() and inner.isdecimal() and float(inner) > float(outer)
    if more and variables.text("RANK") and (outer == "1" or variables.text("LOCAL_RANK")):
        return f"WORLD_SIZE={inner} comes from a launcher inside its {outer} task(s)"
    return None
