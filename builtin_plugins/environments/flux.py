"""The `flux` environment: the tasks of one `flux run` or `flux submit`. A batch script has none of their variables."""

from __future__ import annotations

import contextlib
import socket
import subprocess
from collections.abc import Mapping

import core
from builtin_plugins.environments.hostlist import expand_hosts
from builtin_plugins.environments.launched import Scheduled, inner_launcher
from builtin_plugins.environments.variables import Variables

_RANK, _SIZE, _LOCAL_RANK = "FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID"
_JOB, _NODES = "FLUX_JOB_ID", "FLUX_JOB_NNODES"


def job_hosts(variables: Variables) -> list[str]:
    """Ask Flux for the hosts of this job, or of the allocation outside a job. No variable lists them."""
    if not variables.text("FLUX_URI"):
        return []
    try:
        answer = subprocess.run(["flux", "hostlist", "local"], capture_output=True, text=True, timeout=60, check=True)
    except (OSError, subprocess.SubprocessError) as error:
        detail = str(getattr(error, "stderr", None) or error).strip()
        raise core.CoreError(
            f"`flux hostlist local` did not name the job's hosts ({detail}). Set MASTER_ADDR to the first of them."
        ) from None
    return list(dict.fromkeys(expand_hosts("`flux hostlist local`", answer.stdout.strip())))


class Flux(Scheduled):
    def __init__(self, variables: Variables) -> None:
        variables.require(_RANK, _SIZE, _LOCAL_RANK, _JOB, _NODES, because=_RANK)
        self.read_ranks(variables, _RANK, _SIZE)
        self.local_rank = variables.number(_LOCAL_RANK, most=self.global_rank)
        nodes, self._job = variables.number(_NODES, 1, self.world_size), variables.text(_JOB) or ""
        self.local_world_size = max(self.local_rank + 1, self.world_size // nodes)
        self.unknown = ("node_rank", "local_world_size") if nodes > 1 else ()
        hosts = [] if nodes == 1 or variables.address() else job_hosts(variables)
        # An id is unique within one instance of Flux, and each batch job is an instance.
        self.meet_at(variables, hosts, socket.gethostname(), variables.text("FLUX_JOB_ID_PATH") or self._job)
        if self.main_address is None:
            raise core.CoreError(
                "FLUX_URI is not set, so `flux hostlist` cannot name the job's hosts. Set MASTER_ADDR to the first."
            )

    def cancel(self) -> None:
        """End this job. With `-o exit-timeout=none`, Flux would wait for ever for a task that is stopped."""
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            subprocess.run(["flux", "cancel", self._job], timeout=10, check=False)


@core.hookimpl
def detect_environment(environ: Mapping[str, str]) -> core.Offer | core.Decline:
    variables = Variables(environ)
    if not variables.text(_RANK):
        return core.Decline("flux", f"{_RANK} is not set")
    if inner := inner_launcher(variables, _RANK, _SIZE):
        return core.Decline("flux", inner)
    return core.Offer("flux", 58, lambda: Flux(variables), f"Flux started {variables.text(_SIZE)} task(s)")
