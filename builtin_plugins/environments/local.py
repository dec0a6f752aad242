"""The `local` environment: a process that nothing has launched."""

from __future__ import annotations

from collections.abc import Mapping

import core
from builtin_plugins.environments.launched import decline_alone
from builtin_plugins.environments.variables import Variables

# Variables of launchers that no built-in environment reads: sizes of a job, ranks in one, and lists of its hosts.
_SIZES = (
    *("NNODES", "NUM_NODES", "GROUP_WORLD_SIZE", "AWS_BATCH_JOB_NUM_NODES", "AZUREML_NODE_COUNT", "SM_HOST_COUNT"),
    *("SKYPILOT_NUM_NODES", "PBS_NUM_NODES", "FLUX_JOB_SIZE", "MV2_COMM_WORLD_SIZE", "HOROVOD_SIZE", "LWS_GROUP_SIZE"),
)
_RANKS = ("NODE_RANK", "GROUP_RANK", "PET_NODE_RANK", "PMIX_RANK", "PALS_RANKID")
_LISTS = ("SM_HOSTS", "VC_WORKER_HOSTS")


def _sign_of_others(variables: Variables) -> str | None:
    for name in (*_SIZES, *_RANKS, *_LISTS):
        text = variables.text(name) or ""
        if "," in text if name in _LISTS else text.isdecimal() and float(text) > (name in _SIZES):
            return f"{name}={text[:60]}"
    return None


@core.hookimpl
def detect_environment(config: core.Config, environ: Mapping[str, str]) -> list[core.Offer | core.Decline]:
    answers: list[core.Offer | core.Decline] = [core.Offer("local", 0, core.Environment, "this machine alone")]
    if sign := _sign_of_others(Variables(environ)):
        reason = (
            f"{sign} says that this process is one of several, but not how they find each other, so it would train "
            "alone. Start `core run --nodes N --rendezvous HOST:PORT SCRIPT` on each machine, or set RANK, WORLD_SIZE, "
            "MASTER_ADDR and MASTER_PORT"
        )
        answers.append(decline_alone("cluster", reason, config))
    elif not config.devices and (asked := environ.get("PET_NPROC_PER_NODE", "").strip()).isdecimal() and asked != "1":
        reason = f"PET_NPROC_PER_NODE={asked} is for a launcher, so the other devices are idle. Use `core run SCRIPT`"
        answers.append(core.Decline("cluster", reason, warn=True))
    return answers
