"""What the environments of outside launchers have in common."""

from __future__ import annotations

import sys
import warnings
import zlib
from collections.abc import Callable, Collection, Sequence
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
        self.learn(hosts, self.unknown)

    def learn(self, hosts: Sequence[str], names: Collection[str]) -> None:
        """Set the attributes in `names` from each rank's host."""
        ours = hosts[self.global_rank]
        learnt = {
            "local_rank": hosts[: self.global_rank].count(ours),
            "local_world_size": hosts.count(ours),
            "node_rank": list(dict.fromkeys(hosts)).index(ours),
        }
        for name in names:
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


class OnePerMachine(Scheduled):
    """One process on each machine, which is a `core run`, or else a rank that drives one of the machine's devices."""

    may_bind_devices = False

    def __init__(self, accelerator: core.Accelerator, rank: int, size: int) -> None:
        self.global_rank, self.node_rank, self.world_size = rank, rank, size
        self._accelerator = accelerator

    def count_devices(self) -> int:
        return len(self._accelerator.select_devices(None))

    def locate(self, hosts: Sequence[str]) -> None:
        """Warn of idle devices. Only a rank comes here, never a launcher."""
        if self.global_rank == 0 and (devices := self.count_devices()) > 1:
            warnings.warn(
                f"Each machine has {devices} devices and one rank, so the others are idle. Start `core run SCRIPT` on "
                "each in place of `python SCRIPT`.",
                core.CoreWarning,
                stacklevel=2,
            )


def _among(name: str, hosts: Sequence[str]) -> str | None:
    """Find a host in a list. Either side may have the short name where the other has the full one."""
    if name in hosts:
        return name
    short = name.partition(".")[0]
    return None if short.isdecimal() else next((each for each in hosts if each.partition(".")[0] == short), None)


def is_told_alone(config: core.Config) -> bool:
    """Return whether the user has named a strategy for one device, such as `single` or `xla_single`."""
    return (config.strategy or "").endswith("single")


def decline_alone(name: str, reason: str, config: core.Config) -> core.Decline:
    """Stop a process that is one of several and cannot find the others, unless its strategy is for one device."""
    return core.Decline(name, reason, stop=not is_told_alone(config))


def stop_at_sign(name: str, sign: str, config: core.Config) -> core.Decline:
    """Stop a process whose launcher shows that there are others, and no more than that."""
    reason = (
        f"{sign} says that this process is one of several, but not how they find each other, so it would train "
        "alone. Start `core run --nodes N --rendezvous HOST:PORT SCRIPT` on each machine, or set RANK, WORLD_SIZE, "
        "MASTER_ADDR and MASTER_PORT"
    )
    return decline_alone(name, reason, config)


def offer_or_stop(
    name: str, priority: int, build: Callable[[], core.Environment], config: core.Config
) -> core.Offer | core.Decline:
    """Offer an environment if it can be built. Its error stops the job only if nothing else joins the processes."""
    try:
        found = build()
    except core.CoreError as error:
        return decline_alone(name, str(error).rstrip("."), config)
    if is_told_alone(config) and found.world_size > 1:
        return core.Decline(name, f"with strategy={config.strategy!r}, each process trains alone")
    return core.Offer(name, priority, lambda: found, f"this is process {found.global_rank} of {found.world_size}")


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
