"""The `mpi` environment: the ranks of Open MPI's, MPICH's or Intel MPI's `mpirun`. MPI itself is never started."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Mapping
from pathlib import Path

import core
from builtin_plugins.environments import flux, lsf, pbs, sagemaker, skypilot
from builtin_plugins.environments.hostlist import expand_hosts
from builtin_plugins.environments.launched import Scheduled, inner_launcher, stop_at_sign
from builtin_plugins.environments.variables import Variables

# The rank and the size, and the same for this machine.
_OPEN_MPI = tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
_HYDRA = ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
# Slurm, Flux and PALS set PMI_SIZE as well, and their own environments judge it.
_OTHER_PMI = ("SLURM_STEP_NUM_TASKS", "FLUX_TASK_RANK", "PALS_RANKID")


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
        # Not SLURMD_NODENAME: MPICH hands every rank the batch script's.
        self.meet_at(variables, hosts, socket.gethostname(), _job(variables, one_machine))
        if self.main_address is None:
            raise core.CoreError(
                "mpirun has started ranks on several machines, and does not say where rank 0 is. Name that host with "
                "`-x MASTER_ADDR=HOST` for Open MPI, or `-genv MASTER_ADDR HOST` for MPICH and Intel MPI."
            )


def _hosts(variables: Variables) -> list[str]:
    """List the hosts of the scheduler's job that mpirun runs in."""
    if variables.text("FLUX_URI") and not variables.address():  # Flux may run inside any of the others
        return flux.job_hosts(variables)
    if text := variables.text("SLURM_JOB_NODELIST"):
        return expand_hosts("SLURM_JOB_NODELIST", text)
    if variables.address():
        return []
    if name := variables.first("AZ_BATCHAI_MPI_MASTER_NODE", "AZ_BATCH_MASTER_NODE"):  # Azure's; the second has a port
        return [(variables.text(name) or "").partition(":")[0]]
    return next(filter(None, (each.job_hosts(variables) for each in (lsf, pbs, sagemaker, skypilot))), [])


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
    return variables.text(variables.first("SLURM_JOB_ID", "LSB_JOBID", "PBS_JOBID") or "") or ""


@core.hookimpl
def detect_environment(config: core.Config, environ: Mapping[str, str]) -> core.Offer | core.Decline:
    variables = Variables(environ)
    if variables.first(*_OPEN_MPI[:2]):
        names = _OPEN_MPI
    elif variables.first(*_HYDRA[2:]):
        names = _HYDRA
    elif (size := variables.text("PMI_SIZE")) not in (None, "1") and not variables.first(*_OTHER_PMI):
        return stop_at_sign("mpi", f"PMI_SIZE={size}", config)
    else:
        return core.Decline("mpi", f"neither {_OPEN_MPI[1]} nor {_HYDRA[3]} is set")
    for launcher, name in (("jsrun", "JSM_NAMESPACE_SIZE"), ("Flux", "FLUX_JOB_SIZE")):
        if variables.text(name) == variables.text(names[1]) is not None:
            return core.Decline("mpi", f"{launcher} has started these ranks")
    # An instance of Flux that mpirun has started clears PMI_* and PMIX_*, and leaves the other variables.
    if variables.text("FLUX_URI") and not variables.text("PMIX_RANK" if names is _OPEN_MPI else "PMI_RANK"):
        return core.Decline("mpi", "mpirun has started Flux, and not this process")
    if inner := inner_launcher(variables, *names[:2]):
        return core.Decline("mpi", inner)
    return core.Offer("mpi", 60, lambda: Mpi(variables, names), f"{variables.first(*names)} is set")
