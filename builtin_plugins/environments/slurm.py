"""The `slurm` environment: the tasks of one `srun`. Only the step's variables show that; the job's are inherited."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
from collections.abc import Mapping

import core
from builtin_plugins.environments.hostlist import expand_counts, expand_hosts
from builtin_plugins.environments.launched import Scheduled, inner_launcher
from builtin_plugins.environments.variables import Variables

_RANK, _SIZE, _STEP = "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_ID"
_HOSTS, _COUNTS = "SLURM_STEP_NODELIST", "SLURM_STEP_TASKS_PER_NODE"
# The ids of salloc's own shell, the batch script and adopted logins. Slurm prints them with a sign or without.
_NO_REAL_STEPS = {str(step + offset) for step in (-6, -5, -4) for offset in (0, 2**32)}


class Slurm(Scheduled):
    def __init__(self, variables: Variables) -> None:
        variables.require(
            _RANK, _SIZE, _STEP, _HOSTS, _COUNTS, "SLURM_JOB_ID", "SLURM_LOCALID", "SLURM_NODEID", because=_SIZE
        )
        self.read_ranks(variables, _RANK, _SIZE)
        hosts = list(dict.fromkeys(expand_hosts(_HOSTS, variables.text(_HOSTS) or "")))
        counts = expand_counts(_COUNTS, variables.text(_COUNTS) or "")
        if sum(counts) != self.world_size or len(counts) != len(hosts):
            raise core.CoreError(
                f"{_COUNTS}={variables.text(_COUNTS)} contradicts {_SIZE}={self.world_size} or "
                f"{_HOSTS}={variables.text(_HOSTS)}. Leave them as Slurm sets them."
            )
        self.node_rank = variables.number("SLURM_NODEID", most=len(counts) - 1)
        self.local_world_size = counts[self.node_rank]
        self.local_rank = variables.number("SLURM_LOCALID", most=self.local_world_size - 1)
        job, step = variables.number("SLURM_JOB_ID"), variables.number(_STEP)
        here = variables.text("SLURMD_NODENAME") or socket.gethostname()
        # Jobs and steps that run at one time have near numbers, and so get different ports.
        self.meet_at(variables, hosts, here, f"{job}.{step}", job * 101 + step)

    def cancel(self) -> None:
        """End this step. srun would wait for ever for a task that is stopped."""
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            subprocess.run(["scancel", "--quiet", "--signal=KILL", self.job_id], timeout=10, check=False)


def _is_shell(variables: Variables) -> bool:
    """Whether this process was typed into the shell of `salloc` or `srun --pty`, whose other tasks stay idle."""
    if variables.text(_STEP) in _NO_REAL_STEPS:
        return True
    if not variables.text("SLURM_PTY_PORT") or variables.text("SLURM_TASK_PID") == str(os.getpid()):
        return False
    try:  # the tasks of an srun inside that shell inherit the variable, but have no terminal
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


def _is_batch_script(variables: Variables) -> bool:
    """Whether this process is part of a batch script. One that a task has submitted inherits that step's variables."""
    import psutil

    with contextlib.suppress(psutil.Error, ValueError, OverflowError):
        daemon = psutil.Process(int(variables.text("SLURM_TASK_PID") or "")).parent()
        return daemon is not None and ".batch]" in " ".join(daemon.cmdline())  # slurmstepd: [JOB.batch]
    return False


@core.hookimpl
def detect_environment(environ: Mapping[str, str]) -> core.Offer | core.Decline:
    variables = Variables(environ)
    if variables.text(_SIZE) and not _is_shell(variables) and not _is_batch_script(variables):
        if inner := inner_launcher(variables, _RANK, _SIZE):
            return core.Decline("slurm", inner)
        return core.Offer("slurm", 50, lambda: Slurm(variables), f"srun started {variables.text(_SIZE)} task(s)")
    if not variables.text("SLURM_JOB_ID"):
        return core.Decline("slurm", f"{_SIZE} is not set")
    nodes, reason = variables.text("SLURM_JOB_NUM_NODES") or "1", "srun has not started this process"
    if nodes == "1" or variables.first("RANK", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"):
        return core.Decline("slurm", reason)
    cure = "Start it with `srun --ntasks-per-node=1 core run SCRIPT`"
    return core.Decline("slurm", f"{reason}, so it uses one of the job's {nodes} nodes. {cure}", warn=True)
