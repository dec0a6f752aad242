"""The `mpi` environment: the ranks of Open MPI's, MPICH's or Intel MPI's `mpirun`. MPI itself is never started."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Mapping
from pathlib import Path

import core
from builtin_plugins.environments.hostlist import expand_hosts
from builtin_plugins.environments.launched import Scheduled, inner_launcher, this_host
from builtin_plugins.environments.lsf import job_hosts
from builtin_plugins.environments.variables import Variables

# The rank and the size, and the same for this machine.
_OPEN_MPI = tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
_HYDRA = ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")


class Mpi(Scheduled):
    unknown = ("node_rank",)
    ends_at_first_exit = True

    def __init__(self, variables: Variables, names: tuple[str, ...]) -> None:
        variables.require(*names, because=variables.first(*names) or names[0])
        self.read_ranks(variables, *names[:2])
        self.local_rank, self.local_world_size = variables.rank(*names[2:])
        variables.at_most(names[3], names[1])
        one_machine = self.local_world_size == self.world_size
        hosts = [] if one_machine else _hosts(variables)
        self.meet_at(variables, hosts, this_host(variables), _job(variables, one_machine))
        if self.main_address is None:
            raise core.CoreError(
                "mpirun has started ranks on several machines, and does not say where rank 0 is. Name that host with "
                "`-x MASTER_ADDR=HOST` for Open MPI, or `-genv MASTER_ADDR HOST` for MPICH and Intel MPI."
            )


def _hosts(variables: Variables) -> list[str]:
    """List the hosts of the scheduler's job that mpirun runs in."""
    if text := variables.text("SLURM_JOB_NODELIST"):
        return expand_hosts("SLURM_JOB_NODELIST", text)
    return [] if variables.address() else job_hosts(variables)


def _job(variables: Variables, one_machine: bool) -> str:
    """Return an id that is equal on all ranks, and differs from run to run."""
    if name := variables.first("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "I_MPI_HYDRA_UUID"):
        return variables.text(name) or ""
    if hasattr(socket, "SO_PEERCRED"):  # MPICH has no id, but one proxy holds the PMI_FD of a machine's ranks
        with (
            contextlib.suppress(OSError, ValueError),
            socket.fromfd(int(variables.text("PMI_FD") or ""), socket.AF_UNIX, socket.SOCK_STREAM) as line,
        ):
            proxy = line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED)
            if one_machine:
                return str(proxy)
            words = Path(f"/proc/{proxy}/cmdline").read_text().split("\0")
            return words[words.index("--control-port") + 1]  # where its mpirun listens
    return variables.text(variables.first("SLURM_JOB_ID", "LSB_JOBID") or "") or ""


@core.hookimpl
def detect_environment(environ: Mapping[str, str]) -> core.Offer | core.Decline:
    variables = Variables(environ)
    if variables.first(*_OPEN_MPI[:2]):
        names = _OPEN_MPI
    # `srun --mpi=pmi2` sets the first two as well.
    elif variables.first(*_HYDRA[2:]) or (variables.first(*_HYDRA) and not variables.text("SLURM_STEP_NUM_TASKS")):
        names = _HYDRA
    else:
        return core.Decline("mpi", f"neither {_OPEN_MPI[1]} nor {_HYDRA[3]} is set")
    if variables.text("JSM_NAMESPACE_SIZE") == variables.text(names[1]) is not None:
        return core.Decline("mpi", "jsrun has set MPI's variables")
    if inner := inner_launcher(variables, *names[:2]):
        return core.Decline("mpi", inner)
    return core.Offer("mpi", 60, lambda: Mpi(variables, names), f"{variables.first(*names)} is set")
