"""The `skypilot` environment: the `run` command of a task, which SkyPilot starts once on each node."""

from __future__ import annotations

from collections.abc import Mapping

import core
from builtin_plugins.environments.launched import OnePerMachine, offer_or_stop
from builtin_plugins.environments.variables import Variables

_RANK, _HOSTS = "SKYPILOT_NODE_RANK", "SKYPILOT_NODE_IPS"


def job_hosts(variables: Variables) -> list[str]:
    """List the nodes' addresses, which SkyPilot gives one to a line, in the order of their ranks."""
    return (variables.text(_HOSTS) or "").replace(",", " ").split()


class SkyPilot(OnePerMachine):
    def __init__(self, variables: Variables, accelerator: core.Accelerator) -> None:
        hosts = job_hosts(variables)
        super().__init__(accelerator, variables.number(_RANK, most=len(hosts) - 1), len(hosts))
        self.meet_at(variables, hosts, "", variables.text("SKYPILOT_TASK_ID") or "")


@core.hookimpl
def detect_environment(
    config: core.Config, environ: Mapping[str, str], accelerator: core.Accelerator
) -> core.Offer | core.Decline:
    variables = Variables(environ)
    if len(job_hosts(variables)) < 2:
        return core.Decline("skypilot", f"{_HOSTS} names no other node")
    return offer_or_stop("skypilot", 16, lambda: SkyPilot(variables, accelerator), config)
