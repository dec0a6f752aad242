"""The `lsf` environment: the tasks of one `jsrun`."""

from __future__ import annotations

import socket
import zlib
from collections.abc import Mapping

import core
from builtin_plugins.environments.hostlist import read_hosts
from builtin_plugins.environments.launched import Scheduled, inner_launcher, stop_at_sign
from builtin_plugins.environments.variables import Variables

_RANK, _SIZE = "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"
_LOCAL_RANK, _LOCAL_SIZE = "JSM_NAMESPACE_LOCAL_RANK", "JSM_NAMESPACE_LOCAL_SIZE"


def job_hosts(variables: Variables, ranks: int | None = None) -> list[str]:
    """With `ranks`, without a launch node: a first host with one slot, which the ranks do not need."""
    slots: dict[str, int] = {}
    if name := variables.first("LSB_DJOB_RANKFILE", "LSB_DJOB_HOSTFILE"):
        words = read_hosts(variables, name)
    elif text := variables.text("LSB_MCPU_HOSTS"):
        words, counts = [], text.split()[1::2]
        if len(text.split()) % 2 or not all(each.isascii() and each.isdigit() and len(each) < 10 for each in counts):
            raise core.CoreError(f"LSB_MCPU_HOSTS={text!r} is not valid. It has to be pairs of a host and its slots.")
        slots = dict(zip(text.split()[::2], map(int, counts), strict=True))
    else:
        words = (variables.text("LSB_HOSTS") or "").split()  # empty in large jobs
    for host in words:
        slots[host] = slots.get(host, 0) + 1
    has_launch_node = ranks is not None and next(iter(slots.values()), 0) == 1 and sum(slots.values()) > ranks
    return list(slots)[has_launch_node:]


class Lsf(Scheduled):
    unknown = ("node_rank", "local_world_size")

    def __init__(self, variables: Variables) -> None:
        variables.require(_RANK, _SIZE, _LOCAL_RANK, "LSB_JOBID", because=variables.first(_SIZE, _RANK) or _SIZE)
        self.read_ranks(variables, _RANK, _SIZE)
        self.local_rank = variables.number(_LOCAL_RANK, most=self.global_rank)
        hosts = [] if variables.address() else job_hosts(variables, self.world_size)
        self.local_world_size = self.world_size if len(hosts) == 1 else self.local_rank + 1
        if variables.text(_LOCAL_SIZE):
            self.local_world_size = variables.rank(_LOCAL_RANK, _LOCAL_SIZE)[1]
        job = variables.number("LSB_JOBID")  # the elements of an array share it
        step = ".".join(variables.text(name) or "" for name in ("LSB_JOBINDEX", "PMIX_NAMESPACE"))
        self.meet_at(variables, hosts, socket.gethostname(), f"{job}.{step}", job * 101 + zlib.crc32(step.encode()))


@core.hookimpl
def detect_environment(config: core.Config, environ: Mapping[str, str]) -> core.Offer | core.Decline:
    variables = Variables(environ)
    if not (found := variables.first(_SIZE, _RANK)):
        if (task := variables.text("LSF_PM_TASKID")) not in (None, "0", "1"):  # blaunch counts its tasks from 1
            return stop_at_sign("lsf", f"LSF_PM_TASKID={task}", config)
        return core.Decline("lsf", f"{_SIZE} is not set")
    if inner := inner_launcher(variables, _RANK, _SIZE):
        return core.Decline("lsf", inner)
    return core.Offer("lsf", 55, lambda: Lsf(variables), f"{found} is set")
