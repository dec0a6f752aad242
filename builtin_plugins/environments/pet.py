"""The `pet` environment: one process on each machine, which has the variables that were meant for torchrun.

Kubeflow sets them. A PyTorchJob sets RANK and WORLD_SIZE too, of which the first counts pods and the second processes.
"""

from __future__ import annotations

from collections.abc import Mapping

import core
from builtin_plugins.environments.launched import OnePerMachine, decline_alone, process_group
from builtin_plugins.environments.variables import Variables

_RANK, _SIZE, _PROCESSES = "PET_NODE_RANK", "PET_NNODES", "PET_NPROC_PER_NODE"


class Pet(OnePerMachine):
    def __init__(self, variables: Variables, accelerator: core.Accelerator) -> None:
        address, port = (
            variables.first(f"PET_{name}", name) or f"PET_{name}" for name in ("MASTER_ADDR", "MASTER_PORT")
        )
        variables.number(_SIZE, least=1)
        variables.require(rank := variables.first(_RANK, "RANK") or _RANK, address, because=_SIZE)
        super().__init__(accelerator, *variables.rank(rank, _SIZE))
        self.job_id = variables.text("PET_RDZV_ID") or ""
        self.main_address = variables.address(address) or ""
        self.main_port = variables.number(port, 1, 65535) if variables.text(port) else 29500
        self._asked = variables.text(_PROCESSES) or ""

    def count_devices(self) -> int:
        return int(self._asked) if self._asked.isdecimal() else super().count_devices()


@core.hookimpl
def detect_environment(
    config: core.Config, environ: Mapping[str, str], accelerator: core.Accelerator
) -> core.Offer | core.Decline:
    variables = Variables(environ)
    if not (nodes := variables.text(_SIZE)):
        return core.Decline("pet", f"{_SIZE} is not set")
    if variables.text("LOCAL_RANK") or process_group():
        return core.Decline("pet", "a launcher on this machine has started this process")
    if nodes in ("1", "1:1"):
        if (size := variables.text("WORLD_SIZE")) and size == variables.text(_PROCESSES):
            return core.Offer("pet", 30, core.Environment, "WORLD_SIZE counts the processes that one pod is to start")
        return core.Decline("pet", f"{_SIZE} is {nodes}")
    if ":" in nodes or (variables.text("PET_RDZV_ENDPOINT") and not variables.text(_RANK)):
        cure = "Start it with `core run SCRIPT`, which reads PET_RDZV_ENDPOINT"
        return decline_alone(
            "pet", f"{_SIZE}={nodes} names no ranks, so this process would train alone. {cure}", config
        )
    return core.Offer("pet", 30, lambda: Pet(variables, accelerator), f"{_SIZE} is {nodes}")
