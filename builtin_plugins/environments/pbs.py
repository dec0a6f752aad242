"""The `pbs` environment: the ranks of the `mpiexec` or `aprun` of PALS, which HPE's machines have under PBS."""

from __future__ import annotations

import re
import socket
import struct
from collections.abc import Mapping
from pathlib import Path

import core
from builtin_plugins.environments.hostlist import read_hosts
from builtin_plugins.environments.launched import Scheduled, inner_launcher, offer_or_stop, stop_at_sign
from builtin_plugins.environments.variables import Variables

_RANK, _SIZE, _LAYOUT = "PALS_RANKID", "PMI_SIZE", "PALS_APINFO"
_LOCAL_RANKS, _LOCAL_SIZES = ("PALS_LOCAL_RANKID", "PMI_LOCAL_RANK"), ("PALS_LOCAL_SIZE", "PMI_LOCAL_SIZE")
# The file of PALS_APINFO starts with a version and a size. Then come the size of an entry, the offset and the number of
# entries of four tables: network profiles, commands, ranks and nodes. Versions 1 to 5 agree on this much.
_HEADER = struct.Struct("iN" + "NNi" * 4)
_RANK_ENTRY, _NODE_ENTRY = struct.Struct("iii"), struct.Struct("i64s")  # local rank, command, node; id, host name


def job_hosts(variables: Variables) -> list[str]:
    return list(dict.fromkeys(read_hosts(variables, "PBS_NODEFILE")))


def _rank_hosts(variables: Variables) -> list[str]:
    """Read each rank's host from PALS's own file. Returns nothing if that is out of reach, as in a container."""
    try:
        data = Path(variables.text(_LAYOUT) or "").read_bytes()
        version, *_, rank_size, ranks_at, ranks, node_size, nodes_at, _ = _HEADER.unpack_from(data)
        if not 1 <= version <= 5 or rank_size < _RANK_ENTRY.size:
            return []
        nodes = [_RANK_ENTRY.unpack_from(data, ranks_at + rank * rank_size)[2] for rank in range(ranks)]
        names = [_NODE_ENTRY.unpack_from(data, nodes_at + node * node_size)[1] for node in nodes]
        return [name.partition(b"\0")[0].decode() for name in names]
    except (OSError, ValueError, OverflowError, struct.error):
        return []


class Pals(Scheduled):
    ends_at_first_exit = True

    def __init__(self, variables: Variables, rank_hosts: list[str]) -> None:
        if not variables.text(_SIZE):
            raise core.CoreError(
                f"{_RANK}={variables.text(_RANK)} is set, but neither {_SIZE} nor the file of {_LAYOUT} says how many "
                f"ranks there are, so this process would train alone. Give mpiexec `--env {_SIZE}=N`"
            )
        self.read_ranks(variables, _RANK, _SIZE)
        job = variables.text(variables.first("PALS_APID", "PBS_JOBID") or "") or ""
        if len(rank_hosts) == self.world_size:
            self.learn(rank_hosts, ("node_rank", "local_rank", "local_world_size"))
            self.meet_at(variables, list(dict.fromkeys(rank_hosts)), rank_hosts[self.global_rank], job)
            return
        local = [variables.first(*names) or names[0] for names in (_LOCAL_RANKS, _LOCAL_SIZES)]
        variables.require(*local, because=_RANK)
        self.local_rank, self.local_world_size = variables.rank(*local)
        variables.at_most(local[1], _SIZE)
        self.unknown = ("node_rank",)
        is_known = self.local_world_size == self.world_size or variables.address()
        self.meet_at(variables, [] if is_known else job_hosts(variables), socket.gethostname(), job)
        if self.main_address is None:
            raise core.CoreError("PALS does not say where rank 0 is. Give mpiexec `--env MASTER_ADDR=HOST`")


@core.hookimpl
def detect_environment(config: core.Config, environ: Mapping[str, str]) -> core.Offer | core.Decline:
    variables = Variables(environ)
    if variables.first("SLURM_STEP_NUM_TASKS", "FLUX_TASK_RANK"):  # both can stand in for PALS, with its variables
        return core.Decline("pbs", "Slurm or Flux has started this process")
    if not variables.text(_RANK):
        # The job's script has task number 1. The tasks that pbsdsh starts have eight hexadecimal digits.
        if re.fullmatch("[0-9A-F]{8}", task := variables.text("PBS_TASKNUM") or ""):
            return stop_at_sign("pbs", f"PBS_TASKNUM={task}", config)
        return core.Decline("pbs", f"{_RANK} is not set")
    if rank_hosts := _rank_hosts(variables):  # where PALS serves PMIx, no variable counts the ranks
        variables = Variables({_SIZE: str(len(rank_hosts)), **environ})
    if inner := inner_launcher(variables, _RANK, _SIZE):
        return core.Decline("pbs", inner)
    return offer_or_stop("pbs", 48, lambda: Pals(variables, rank_hosts), config)
