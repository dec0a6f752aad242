"""The `kubernetes` environment: the pods of an Indexed Job, or of the Indexed Jobs of a JobSet.

Kubernetes tells a pod only its index, and the pods may as well be independent tasks. So the manifest says how many of
them train together.
"""

from __future__ import annotations

import socket
from collections.abc import Mapping

import core
from builtin_plugins.environments.launched import OnePerMachine, decline_alone, is_told_alone, offer_or_stop
from builtin_plugins.environments.variables import Variables

_INDEX, _SIZE = "JOB_COMPLETION_INDEX", "NNODES"
# For a JobSet's replicated job: the manifest copies them from the annotations job-index and replicatedjob-replicas.
_JOB_INDEX, _JOBS = "JOBSET_JOB_INDEX", "JOBSET_REPLICAS"


class Kubernetes(OnePerMachine):
    def __init__(self, variables: Variables, accelerator: core.Accelerator) -> None:
        size, job, jobs = variables.number(_SIZE, least=1), 0, 1
        if found := variables.first(_JOB_INDEX, _JOBS):
            variables.require(_JOB_INDEX, _JOBS, because=found)
            job, jobs = variables.rank(_JOB_INDEX, _JOBS)
        index, pods = variables.number(_INDEX), size // jobs
        if size % jobs or index >= pods:
            raise core.CoreError(
                f"{_SIZE}={size} does not fit pod {index} in one of {jobs} Job(s). Set it to the number of all pods"
            )
        super().__init__(accelerator, job * pods + index, size)
        main = variables.address() or _first_pod([job, index] if found else [index])
        self.meet_at(variables, [main], "", main)


def _first_pod(indices: list[int]) -> str:
    """Derive the first pod's name from this one's, which is NAME-INDEX.SUBDOMAIN.NAMESPACE.svc.CLUSTER."""
    host, _, domain = socket.getfqdn().partition(".")
    suffix = "".join(f"-{index}" for index in indices)
    if not host.endswith(suffix) or "svc" not in domain.split("."):
        raise core.CoreError(
            f"The name of this pod, {host}, does not lead to the first pod, so it would train alone. Give the pods the "
            "`subdomain` of a headless Service, or set MASTER_ADDR to the first pod's address"
        )
    return f"{host.removesuffix(suffix)}{'-0' * len(indices)}.{domain}"


@core.hookimpl
def detect_environment(
    config: core.Config, environ: Mapping[str, str], accelerator: core.Accelerator
) -> core.Offer | core.Decline:
    variables = Variables(environ)
    if not (index := variables.text(_INDEX)):
        return core.Decline("kubernetes", f"{_INDEX} is not set")
    name = variables.first(_SIZE, "PET_NNODES", "WORLD_SIZE")
    if name and (name != _SIZE or variables.text(name) == "1"):
        return core.Decline("kubernetes", f"{name} is {variables.text(name)}")
    if name:
        return offer_or_stop("kubernetes", 14, lambda: Kubernetes(variables, accelerator), config)
    reason = (
        f"{_INDEX}={index} does not say how many pods train together, so this one would train alone. Set {_SIZE} to "
        "the Job's `completions`, or to 1 if its pods are independent tasks"
    )
    if index == "0" and variables.text(_JOB_INDEX) in (None, "0"):  # it may be the only pod
        return core.Decline("kubernetes", reason, warn=not is_told_alone(config))
    return decline_alone("kubernetes", reason, config)
