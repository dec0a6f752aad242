"""The `pet` environment: one process on each machine, which has the variables that were meant for torchrun.

Kubeflow sets them. A PyTorchJob sets RANK and WORLD_SIZE too, of which the first counts pods and the second processes.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence

import core
from builtin_plugins.environments.launched import Launched, decline_alone, process_group
from builtin_plugins.environments.variables import Variables

_RANK, _SIZE = "PET_NODE_RANK", "PET_NNODES"


class Pet(Launched):
    may_bind_devices = False

    def __init__(self, variables: Variables, accelerator: core.Accelerator) -> None:
        address, port = (
            variables.first(f"PET_{name}", name) or f"PET_{name}" for name in ("MASTER_ADDR", "MASTER_PORT")
        )
        variables.number(_SIZE, least=1)
        variables.require(rank := variables.first(_RANK, "RANK") or _RANK, address, because=_SIZE)
        self.global_rank, self.world_size = variables.rank(rank, _SIZE)
        self.node_rank, self.job_id = self.global_rank, variables.text("PET_RDZV_ID") or ""
        self.main_address = (variables.text(address) or "").strip("[]")
        self.main_port = variables.number(port, 1, 65535) if variables.text(port) else 29500
        self._accelerator, self._asked = accelerator, variables.text("PET_NPROC_PER_NODE") or ""

    def locate(self, hosts: Sequence[str]) -> None:
        """Warn of idle devices. Only a rank comes here, never a launcher."""
        devices = int(self._asked) if self._asked.isdecimal() else len(self._accelerator.select_devices(None))
        if self.global_rank == 0 and devices > 1:
            warnings.warn(
                f"Each machine has {devices} devices and one rank, so the others are idle. Start `core run SCRIPT` on "
                "each in place of `python SCRIPT`.",
                core.CoreWarning,
                stacklevel=2,
            )


@core.hookimpl
def detect_environment(
    config: core.Config, environ: Mapping[str, str], accelerator: core.Accelerator
) -> core.Offer | core.Decline:
    variables = Variables(environ)
    if (nodes := variables.text(_SIZE)) in (None, "1", "1:1"):
        return core.Decline("pet", f"{_SIZE} is {nodes or 'not set'}")
    if variables.text("LOCAL_RANK") or process_group():
        return core.Decline("pet", "a launcher on this machine has started this process")
    if ":" in nodes or (variables.text("PET_RDZV_ENDPOINT") and not variables.text(_RANK)):
        cure = "Start it with `core run SCRIPT`, which reads PET_RDZV_ENDPOINT"
        return decline_alone(
            "pet", f"{_SIZE}={nodes} names no ranks, so this process would train alone. {cure}", config
        )
    return core.Offer("pet", 30, lambda: Pet(variables, accelerator), f"{_SIZE} is {nodes}")
