"""The `local` environment: this machine alone, whatever else its variables say."""

from __future__ import annotations

import json
from collections.abc import Mapping

import core
from builtin_plugins.environments.launched import stop_at_sign
from builtin_plugins.environments.variables import Variables

# Variables that show other processes but not how to reach them: sizes of a job, ranks in one, and lists of its hosts.
_SIZES = (
    *("NNODES", "NUM_NODES", "GROUP_WORLD_SIZE", "AWS_BATCH_JOB_NUM_NODES", "AZUREML_NODE_COUNT", "SM_HOST_COUNT"),
    *("SKYPILOT_NUM_NODES", "PBS_NUM_NODES", "FLUX_JOB_SIZE", "MV2_COMM_WORLD_SIZE", "HOROVOD_SIZE", "LWS_GROUP_SIZE"),
    "BATCH_TASK_COUNT",
)
_RANKS = ("NODE_RANK", "GROUP_RANK", "PET_NODE_RANK", "PMIX_RANK", "ALPS_APP_PE", "PBS_VNODENUM", "SKYPILOT_NODE_RANK")
_LISTS = ("SM_HOSTS", "VC_WORKER_HOSTS")


def _sign_of_others(variables: Variables) -> str | None:
    for name in (*_SIZES, *_RANKS, *_LISTS):
        text = variables.text(name) or ""
        if "," in text if name in _LISTS else text.isdecimal() and float(text) > (name in _SIZES):
            return f"{name}={text[:60]}"
    try:  # Vertex AI lists the machines of each worker pool
        machines = sum(map(len, json.loads(variables.text("CLUSTER_SPEC") or "")["cluster"].values()))
    except (ValueError, TypeError, KeyError, AttributeError):
        return None
    return f"CLUSTER_SPEC, with {machines} machines," if machines > 1 else None


@core.hookimpl
def detect_environment(config: core.Config, environ: Mapping[str, str]) -> list[core.Offer | core.Decline]:
    variables = Variables(environ)
    answers: list[core.Offer | core.Decline] = [core.Offer("local", 0, core.Environment, "this machine alone")]
    if sign := _sign_of_others(variables):
        answers.append(stop_at_sign("unknown", sign, config))  # by that name, a launcher's own reason comes first
    elif not config.devices and (asked := environ.get("PET_NPROC_PER_NODE", "").strip()).isdecimal() and asked != "1":
        reason = f"PET_NPROC_PER_NODE={asked} is for a launcher, so the other devices are idle. Use `core run SCRIPT`"
        answers.append(core.Decline("cluster", reason, warn=True))
    return answers
