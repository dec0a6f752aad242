"""The `torchrun` environment: ranks of torchelastic, which `core run` and `core.launch` use too."""

from __future__ import annotations

from collections.abc import Mapping

import core
from builtin_plugins.environments.launched import Launched
from builtin_plugins.environments.variables import Variables

_MARK = "TORCHELASTIC_RUN_ID"


class Torchrun(Launched):
    may_bind_devices = False

    def __init__(self, variables: Variables) -> None:
        variables.require(
            "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", because=_MARK
        )
        self.global_rank, self.world_size = variables.rank("RANK", "WORLD_SIZE")
        self.local_rank, self.local_world_size = variables.rank("LOCAL_RANK", "LOCAL_WORLD_SIZE")
        variables.at_most("LOCAL_WORLD_SIZE", "WORLD_SIZE")
        self.node_rank = variables.number("GROUP_RANK") if variables.text("GROUP_RANK") else 0
        # With --virtual-local-rank, torchrun shows each rank one device, and gives all of them LOCAL_RANK=0.
        if not self.local_rank and variables.text("GROUP_WORLD_SIZE") and variables.text("GROUP_RANK"):
            is_even = variables.number("GROUP_WORLD_SIZE") * self.local_world_size == self.world_size
            if is_even and self.global_rank // self.local_world_size == self.node_rank:
                self.local_rank = self.global_rank % self.local_world_size
            self.may_bind_devices = self.local_world_size > 1
        self.main_address, self.main_port = variables.address(), variables.port()


@core.hookimpl
def detect_environment(environ: Mapping[str, str]) -> core.Offer | core.Decline:
    variables = Variables(environ)
    if not variables.text(_MARK):
        return core.Decline("torchrun", f"{_MARK} is not set")
    return core.Offer("torchrun", 80, lambda: Torchrun(variables), f"{_MARK} is set")
