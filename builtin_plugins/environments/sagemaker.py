"""The `sagemaker` environment: the containers of a SageMaker training job, one on each instance.

SageMaker's training toolkit sets the SM_ variables. A container without it has only the file that they are made from.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path

import core
from builtin_plugins.environments.launched import OnePerMachine, decline_alone, offer_or_stop
from builtin_plugins.environments.variables import Variables

_HOSTS, _HERE, _JOB = "SM_HOSTS", "SM_CURRENT_HOST", "TRAINING_JOB_NAME"


def _read(variables: Variables) -> tuple[list[str], str]:
    """Return the job's hosts, sorted as SageMaker ranks them, and this one. Outside SageMaker both are empty."""
    path = Path(variables.text("SAGEMAKER_BASE_DIR") or "/opt/ml", "input/config/resourceconfig.json")
    source = f"{_HOSTS}={variables.text(_HOSTS)}" if variables.text(_HOSTS) else str(path)
    try:
        if text := variables.text(_HOSTS):
            hosts, here = json.loads(text), variables.text(_HERE) or ""
        elif variables.text(_JOB) and path.exists():
            resources = json.loads(path.read_bytes())
            hosts, here = resources["hosts"], resources["current_host"]
        else:
            return [], ""
        if not isinstance(hosts, list) or not all(isinstance(host, str) for host in hosts):
            raise TypeError("it has no list of names")
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise core.CoreError(f"{source} does not list the hosts ({error!r}). Leave it as SageMaker sets it.") from None
    return sorted(hosts), here


def job_hosts(variables: Variables) -> list[str]:
    return _read(variables)[0]


class SageMaker(OnePerMachine):
    def __init__(self, variables: Variables, accelerator: core.Accelerator, hosts: list[str], here: str) -> None:
        if here not in hosts:
            raise core.CoreError(
                f"{_HOSTS}={json.dumps(hosts)} does not hold {_HERE}={here!r}, so this process would train alone. Set "
                "that to this host's name in the list, or start `core run --nodes N --rendezvous HOST:PORT SCRIPT`"
            )
        super().__init__(accelerator, hosts.index(here), len(hosts))
        self.meet_at(variables, hosts, here, variables.text(_JOB) or "")


@core.hookimpl
def detect_environment(
    config: core.Config, environ: Mapping[str, str], accelerator: core.Accelerator
) -> core.Offer | core.Decline:
    variables = Variables(environ)
    try:
        hosts, here = _read(variables)
    except core.CoreError as error:
        return decline_alone("sagemaker", str(error).rstrip("."), config)
    if len(hosts) < 2:
        return core.Decline("sagemaker", f"{_HOSTS} names no other host")
    return offer_or_stop("sagemaker", 15, lambda: SageMaker(variables, accelerator, hosts, here), config)
